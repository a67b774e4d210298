//! A bounding-box tree that finds the latest wave which touched a region.
//!
//! Tiles of one image interleave in memory, so spans alone cannot tell them apart. Each region gets
//! a second coordinate, its columns under the pitch that its neighbours use, and the tree splits
//! along whichever coordinate separates better.

use super::Side;
use crate::Op;
use crate::region::Columns;
use crate::room::{self, NoRoom};

const LEAF: usize = 8;
/// The nodes that one search may open before it assumes the worst of the rest.
const PATIENCE: u32 = 512;
const ABSENT: u32 = u32::MAX;

/// Half-open ranges of addresses and of columns.
#[derive(Clone, Copy, Default)]
struct Bounds {
    span: [u64; 2],
    columns: [u32; 2],
}

impl Bounds {
    fn meets(&self, other: &Self) -> bool {
        self.span[0] < other.span[1]
            && other.span[0] < self.span[1]
            && self.columns[0] < other.columns[1]
            && other.columns[0] < self.columns[1]
    }

    fn join(self, other: Self) -> Self {
        Self {
            span: [
                self.span[0].min(other.span[0]),
                self.span[1].max(other.span[1]),
            ],
            columns: [
                self.columns[0].min(other.columns[0]),
                self.columns[1].max(other.columns[1]),
            ],
        }
    }
}

struct Item {
    bounds: Bounds,
    side: Side,
    /// One more than its entry's wave, or 0 until that is placed.
    after: u32,
}

#[derive(Clone, Copy, Default)]
struct Node {
    bounds: Bounds,
    /// The largest `after` below this node, among writes and among all.
    after: [u32; 2],
}

/// A node, and the items below it. Its children halve them.
#[derive(Clone, Copy)]
struct Cursor {
    node: usize,
    first: usize,
    len: usize,
}

impl Cursor {
    fn children(self) -> Option<[Self; 2]> {
        let Self { node, first, len } = self;
        (len > LEAF).then_some([
            Self {
                node: 2 * node,
                first,
                len: len / 2,
            },
            Self {
                node: 2 * node + 1,
                first: first + len / 2,
                len: len - len / 2,
            },
        ])
    }
}

pub(super) struct Tree<'a> {
    ops: &'a [Op],
    items: Vec<Item>,
    nodes: Vec<Node>,
    /// Each side's index in `items`.
    positions: Vec<u32>,
}

impl<'a> Tree<'a> {
    pub fn new(ops: &'a [Op]) -> Self {
        Self {
            ops,
            items: Vec::new(),
            nodes: Vec::new(),
            positions: Vec::new(),
        }
    }

    /// Adds sides, in address order, whose spans meet no side of another cluster.
    pub fn add_cluster(
        &mut self,
        sides: impl ExactSizeIterator<Item = Side> + Clone,
    ) -> Result<(), NoRoom> {
        room::reserve(&mut self.items, sides.len())?;
        room::ensure::<[u64; 2]>(sides.len())?;
        let regions = sides.clone().map(|side| side.region(self.ops));
        let image = Columns::of(regions.clone());
        self.items.extend(sides.zip(regions).map(|(side, region)| {
            let columns = image.range(&region);
            let bounds = Bounds {
                span: [region.start(), region.end()],
                columns: match u32::try_from(columns.end) {
                    Ok(end) => [columns.start as u32, end],
                    Err(_) => [0, u32::MAX],
                },
            };
            Item {
                bounds,
                side,
                after: 0,
            }
        }));
        Ok(())
    }

    /// Builds the tree, unless nothing was added.
    pub fn finish(mut self) -> Result<Option<Self>, NoRoom> {
        if self.items.is_empty() {
            return Ok(None);
        }
        let nodes = 2 * self.items.len().div_ceil(LEAF).next_power_of_two();
        room::ensure::<u8>(nodes * size_of::<Node>() + self.ops.len() * size_of::<[u32; 2]>())?;
        self.nodes = vec![Node::default(); nodes];
        self.build(self.root());
        self.positions = vec![ABSENT; 2 * self.ops.len()];
        for (position, item) in (0..).zip(&self.items) {
            self.positions[item.side.0 as usize] = position;
        }
        Ok(Some(self))
    }

    fn root(&self) -> Cursor {
        Cursor {
            node: 1,
            first: 0,
            len: self.items.len(),
        }
    }

    fn build(&mut self, at: Cursor) {
        let items = &mut self.items[at.first..][..at.len];
        let bounds = items
            .iter()
            .map(|item| item.bounds)
            .reduce(Bounds::join)
            .unwrap_or_default();
        self.nodes[at.node].bounds = bounds;
        let Some(children) = at.children() else {
            return;
        };

        // How much of the node's extent its items cover, summed: the lower, the cleaner the cut.
        let length = |b: &Bounds| (b.span[1] - b.span[0]) as f64;
        let width = |b: &Bounds| f64::from(b.columns[1] - b.columns[0]);
        let cover = |size: &dyn Fn(&Bounds) -> f64| {
            items.iter().map(|item| size(&item.bounds)).sum::<f64>() / size(&bounds)
        };
        if cover(&width) < cover(&length) {
            items.select_nth_unstable_by_key(at.len / 2, |item| item.bounds.columns);
        } else {
            items.select_nth_unstable_by_key(at.len / 2, |item| item.bounds.span);
        }
        for child in children {
            self.build(child);
        }
    }

    /// Gives the wave of `entry`, and records it. Entries must come in order.
    pub fn place(&mut self, entry: u32) -> u32 {
        let sides = [0, 1].map(|side| self.positions[(2 * entry + side) as usize]);
        let sides = sides
            .into_iter()
            .filter(|&position| position != ABSENT)
            .map(|position| position as usize);
        let mut wave = 0;
        for position in sides.clone() {
            self.search(self.root(), &self.items[position], &mut wave, &mut {
                PATIENCE
            });
        }
        for position in sides {
            self.record(position, wave + 1);
        }
        wave
    }

    /// Raises `wave` past every placed item that conflicts with `item`.
    fn search(&self, at: Cursor, item: &Item, wave: &mut u32, patience: &mut u32) {
        let writes = item.side.writes();
        let latest = |at: &Cursor| self.nodes[at.node].after[usize::from(writes)];
        if latest(&at) <= *wave || !self.nodes[at.node].bounds.meets(&item.bounds) {
            return;
        }
        if *patience == 0 {
            *wave = latest(&at);
            return;
        }
        *patience -= 1;
        if let Some([left, right]) = at.children() {
            for child in if latest(&left) > latest(&right) {
                [left, right]
            } else {
                [right, left]
            } {
                self.search(child, item, wave, patience);
            }
            return;
        }
        for other in &self.items[at.first..][..at.len] {
            if other.after > *wave
                && (writes || other.side.writes())
                && other.bounds.meets(&item.bounds)
                && other
                    .side
                    .region(self.ops)
                    .overlaps(&item.side.region(self.ops))
            {
                *wave = other.after;
            }
        }
    }

    fn record(&mut self, position: usize, after: u32) {
        self.items[position].after = after;
        let write = if self.items[position].side.writes() {
            after
        } else {
            0
        };
        let mut at = self.root();
        loop {
            let node = &mut self.nodes[at.node].after;
            *node = [node[0].max(write), node[1].max(after)];
            let Some([left, right]) = at.children() else {
                return;
            };
            at = if position < right.first { left } else { right };
        }
    }
}
