//! Finding the latest wave that touched a region.

use super::Side;
use crate::Op;
use crate::deps::index::{Cell, Index, Tree};
use crate::room::{self, NoRoom};

/// The cells that one search may open before it assumes the worst of the rest.
const PATIENCE: u32 = 2048;
const ABSENT: u32 = u32::MAX;

/// One more than the latest wave that wrote, and that touched: a cell, and the tree below it.
#[derive(Clone, Copy, Default)]
struct Latest {
    own: [u32; 2],
    below: [u32; 2],
}

struct Levels {
    cells: Vec<Cell>,
    latest: Vec<Latest>,
}

/// Each entry's wave. Only the `contested` sides can conflict.
pub(super) fn of(ops: &[Op], contested: Vec<Side>) -> Result<Vec<u32>, NoRoom> {
    room::ensure::<u8>(contested.len() * Index::PEAK_BYTES + ops.len() * size_of::<[u32; 3]>())?;
    let Index { cells, cell_of } = Index::new(contested.len(), |at| contested[at].region(ops));
    let mut cells_of_sides = vec![ABSENT; 2 * ops.len()];
    for (side, cell) in contested.into_iter().zip(cell_of) {
        cells_of_sides[side.0 as usize] = cell;
    }
    let latest = vec![Latest::default(); cells.len()];
    let mut levels = Levels { cells, latest };
    let place = |cells: &[u32]| {
        let sides = cells.iter().zip([true, false]).filter(|it| *it.0 != ABSENT);
        let mut wave = 0;
        for (&cell, writes) in sides.clone() {
            let cell = &levels.cells[cell as usize];
            levels.search(cell.cluster, cell, writes, &mut wave, &mut { PATIENCE });
        }
        sides.for_each(|(&cell, writes)| levels.record(cell as usize, writes, wave + 1));
        wave
    };
    Ok(cells_of_sides.chunks_exact(2).map(place).collect())
}

impl Levels {
    /// Raises `wave` past every entry so far that conflicts with touching `ours`.
    fn search(&self, tree: Tree, ours: &Cell, writes: bool, wave: &mut u32, patience: &mut u32) {
        let Some(root) = tree.root() else { return };
        let (theirs, latest, side) = (&self.cells[root], self.latest[root], usize::from(writes));
        if latest.below[side] <= *wave || !theirs.below.meets(&ours.own) {
            return;
        }
        if *patience == 0 {
            *wave = latest.below[side];
            return;
        }
        *patience -= 1;
        if latest.own[side] > *wave
            && theirs.own.meets(&ours.own)
            && theirs.region.overlaps(&ours.region)
        {
            *wave = latest.own[side];
        }
        let mut halves = tree.halves();
        let below = halves.map(|it| it.root().map_or(0, |root| self.latest[root].below[side]));
        if below[0] < below[1] {
            halves.reverse();
        }
        for half in halves {
            self.search(half, ours, writes, wave, patience);
        }
    }

    fn record(&mut self, cell: usize, writes: bool, after: u32) {
        let raise = |latest: &mut [u32; 2]| {
            for it in &mut latest[usize::from(!writes)..] {
                *it = after.max(*it);
            }
        };
        raise(&mut self.latest[cell].own);
        for root in self.cells[cell].cluster.path_to(cell) {
            raise(&mut self.latest[root].below);
        }
    }
}
