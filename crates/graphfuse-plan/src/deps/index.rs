//! The distinct regions of a list, laid out as search trees.
//!
//! Regions whose spans chain together form a cluster. A cluster is a run of cells that reads as a
//! binary tree, with the middle cell at the root. Most clusters are a single cell.

use crate::region::{Columns, Region};

/// A half-open range on each of two axes: addresses, and columns under the cluster's usual pitch.
/// The second tells apart the tiles of an image, whose spans interleave.
#[derive(Clone, Copy)]
pub(super) struct Extent([(u64, u64); 2]);

impl Extent {
    #[inline]
    pub fn meets(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(&other.0)
            .all(|(a, b)| a.0 < b.1 && b.0 < a.1)
    }

    fn hull(self, other: Self) -> Self {
        Self([0, 1].map(|axis| {
            let (a, b) = (self.0[axis], other.0[axis]);
            (a.0.min(b.0), a.1.max(b.1))
        }))
    }

    fn length(&self, axis: usize) -> f64 {
        (self.0[axis].1 - self.0[axis].0) as f64
    }
}

/// A run of cells that forms a tree.
#[derive(Clone, Copy)]
pub(super) struct Tree {
    start: u32,
    end: u32,
}

impl Tree {
    #[inline]
    pub fn is_one_cell(self) -> bool {
        self.end - self.start == 1
    }

    #[inline]
    pub fn root(self) -> Option<usize> {
        (self.start < self.end).then(|| self.start.midpoint(self.end) as usize)
    }

    /// The roots from this tree's down to `cell`.
    #[inline]
    pub fn path_to(self, cell: usize) -> impl Iterator<Item = usize> {
        let down = move |tree: &Self| {
            let root = tree.root().filter(|&root| root != cell)?;
            Some(tree.halves()[usize::from(cell > root)])
        };
        std::iter::successors(Some(self), down).filter_map(Self::root)
    }

    #[inline]
    pub fn halves(self) -> [Self; 2] {
        let root = self.start.midpoint(self.end);
        [
            Self { end: root, ..self },
            Self {
                start: root + 1,
                ..self
            },
        ]
    }
}

pub(super) struct Cell {
    pub region: Region,
    pub own: Extent,
    /// The hull of the tree that this cell is the root of.
    pub below: Extent,
    pub cluster: Tree,
}

pub(super) struct Index {
    pub cells: Vec<Cell>,
    /// The cell of each region given.
    pub cell_of: Vec<u32>,
}

impl Index {
    /// The most memory that one region takes while an index is made.
    pub const PEAK_BYTES: usize = size_of::<(Region, Cell, Member, [u32; 2])>();

    /// Indexes `count` regions.
    pub fn new(count: usize, given: impl Fn(usize) -> Region) -> Self {
        let region = |at: u32| given(at as usize);
        let span = |at| (region(at).start(), region(at).end(), at);
        let mut sorted = Vec::from_iter((0..count as u32).map(span));
        sorted.sort_unstable_by_key(|&(start, end, _)| (start, end));

        let mut regions: Vec<Region> = Vec::with_capacity(count);
        let mut cell_of = vec![0; count];
        for same_span in sorted.chunk_by_mut(|a, b| (a.0, a.1) == (b.0, b.1)) {
            if same_span.len() > 1 {
                same_span.sort_unstable_by_key(|&(.., at)| (region(at).row(), region(at).pitch()));
            }
            for &mut (.., at) in same_span {
                if regions.last() != Some(&region(at)) {
                    regions.push(region(at));
                }
                cell_of[at as usize] = regions.len() as u32 - 1;
            }
        }
        drop(sorted);

        let mut cells = Vec::with_capacity(regions.len());
        let mut moved_to = vec![0; regions.len()];
        let mut members = Vec::new();
        while let Some(first) = regions.get(cells.len()) {
            let start = cells.len();
            let (mut end, mut reach) = (start + 1, first.end());
            while let Some(next) = regions.get(end).filter(|next| next.start() < reach) {
                (end, reach) = (end + 1, reach.max(next.end()));
            }
            let cluster = Tree {
                start: start as u32,
                end: end as u32,
            };
            if end == start + 1 {
                let own = Extent([(first.start(), reach), (0, 1)]);
                moved_to[start] = cluster.start;
                cells.push(Cell {
                    region: *first,
                    own,
                    below: own,
                    cluster,
                });
                continue;
            }
            members.clear();
            members.extend(
                extents(&regions[start..end])
                    .zip(start..)
                    .map(|(own, at)| Member {
                        own,
                        below: own,
                        at,
                    }),
            );
            arrange(&mut members);
            for &Member { own, below, at } in &members {
                moved_to[at] = cells.len() as u32;
                cells.push(Cell {
                    region: regions[at],
                    own,
                    below,
                    cluster,
                });
            }
        }
        for cell in &mut cell_of {
            *cell = moved_to[*cell as usize];
        }
        Self { cells, cell_of }
    }
}

struct Member {
    own: Extent,
    below: Extent,
    at: usize,
}

fn extents(cluster: &[Region]) -> impl Iterator<Item = Extent> {
    let image = Columns::of(cluster.iter().copied());
    cluster.iter().map(move |region| {
        let columns = image.range(region);
        Extent([(region.start(), region.end()), (columns.start, columns.end)])
    })
}

/// Puts the median at the root, along the axis where the members overlap each other least.
fn arrange(members: &mut [Member]) {
    if members.len() < 2 {
        return;
    }
    let hull = members
        .iter()
        .fold(members[0].own, |hull, member| hull.hull(member.own));
    let crowding = |axis| {
        members
            .iter()
            .map(|member| member.own.length(axis))
            .sum::<f64>()
            / hull.length(axis)
    };
    let axis = usize::from(crowding(1) < crowding(0));
    let (low, root, high) =
        members.select_nth_unstable_by_key(members.len() / 2, |member| member.own.0[axis]);
    root.below = hull;
    arrange(low);
    arrange(high);
}
