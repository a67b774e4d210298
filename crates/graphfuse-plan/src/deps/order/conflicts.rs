//! For each node of a list in turn, the earlier nodes that it must wait for.
//!
//! The waits found imply every conflict, but leave out most of those that others imply. Times count
//! nodes from 1, so that 0 means never.

use super::touches::{Touch, Touches};
use crate::Region;
use crate::deps::index::{Index, Tree};

/// The search steps that any list may take, and those that each access adds.
const CREDIT: (i64, i64) = (1 << 18, 192);
/// The steps that one wait counts as, since it also takes memory.
const WAIT_COST: i64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Waits for its conflicts, but becomes a barrier if the search has run out of credit.
    Ordinary,
    /// Waits for its conflicts, whatever that costs.
    Exact,
    /// Waits for all before it, and all after it wait for it.
    Barrier,
}

pub(crate) struct Wait {
    /// The earlier node's index.
    pub node: u32,
    /// The cells that clash. A wait on or by a barrier has none.
    cells: Option<[u32; 2]>,
}

/// What has happened to one cell.
#[derive(Clone, Copy, Default)]
struct History {
    written: u32,
    /// The latest read still of interest, as an index into `reads`.
    read: u32,
    /// The time of the latest read that some later write has waited for. The next reader of the
    /// cell waits for that write, and so for everything that this read did.
    overtaken: u32,
    /// The latest time in the tree below, of a write and of any access. A lone cell keeps none.
    latest: [u32; 2],
}

#[derive(Clone, Copy, Default)]
struct Read {
    time: u32,
    previous: u32,
}

/// What is known of the node at one time.
#[derive(Clone, Copy, Default)]
struct Past {
    /// A time up to which every node is this one or comes before it.
    floor: u32,
    /// The latest node that waits for it.
    awaited: u32,
}

#[derive(Clone, Copy)]
struct Query {
    cell: usize,
    writes: bool,
    /// Conflicts up to this time are implied by a wait that this query finds.
    implied: u32,
}

pub(crate) struct Conflicts<'a> {
    touches: &'a Touches,
    index: Index,
    histories: Vec<History>,
    reads: Vec<Read>,
    past: Vec<Past>,
    now: u32,
    /// The nodes that none waits for.
    loose: u32,
    barrier: u32,
    credit: i64,
    floor: u32,
    waits: Vec<Wait>,
}

impl<'a> Conflicts<'a> {
    pub fn new(touches: &'a Touches) -> Self {
        let index = Index::new(touches.regions.len(), |at| touches.regions[at]);
        Self {
            touches,
            histories: vec![History::default(); index.cells.len()],
            index,
            reads: vec![Read::default()],
            past: vec![Past::default(); touches.nodes() + 1],
            now: 0,
            loose: 0,
            barrier: 0,
            credit: CREDIT.0,
            floor: 0,
            waits: Vec::new(),
        }
    }

    /// The waits of the next node.
    #[inline]
    pub fn next(&mut self, role: Role) -> &[Wait] {
        let touches = self.touches.of(self.now as usize);
        self.now += 1;
        self.waits.clear();
        self.floor = self.barrier;
        self.credit += CREDIT.1 * touches.len() as i64;

        let mut barrier = role == Role::Barrier;
        for &touch in touches {
            barrier |= self.credit < 0 && role == Role::Ordinary;
            if barrier {
                break;
            }
            self.query(touch);
        }
        if barrier {
            self.wait_for_all();
        } else {
            if self.waits.is_empty() && self.barrier > 0 {
                self.wait(self.barrier, None);
            }
            for &touch in touches {
                self.record(touch);
            }
        }
        self.loose += 1;
        let floor = if self.loose == 1 {
            self.now
        } else {
            self.floor
        };
        self.past[self.now as usize].floor = floor;
        &self.waits
    }

    /// The waits of the node last given, each with the two regions that clash.
    pub fn clashes(&self) -> impl Iterator<Item = (u32, Option<[Region; 2]>)> {
        let region = |cell: u32| self.index.cells[cell as usize].region;
        self.waits
            .iter()
            .map(move |wait| (wait.node, wait.cells.map(|cells| cells.map(region))))
    }

    #[inline(always)]
    fn wait(&mut self, time: u32, cells: Option<[usize; 2]>) {
        let past = &mut self.past[time as usize];
        let before = std::mem::replace(&mut past.awaited, self.now);
        self.credit -= 1;
        if before != self.now {
            self.loose -= u32::from(before == 0);
            self.floor = self.floor.max(past.floor);
            self.credit -= WAIT_COST;
            self.waits.push(Wait {
                node: time - 1,
                cells: cells.map(|cells| cells.map(|cell| cell as u32)),
            });
        }
    }

    fn wait_for_all(&mut self) {
        for time in self.barrier.max(1)..self.now {
            if self.past[time as usize].awaited == 0 {
                self.wait(time, None);
            }
        }
        self.barrier = self.now;
        self.credit = self.credit.max(0);
    }

    /// Waits for `read` and those before it, back to the time `implied`.
    #[inline(always)]
    fn wait_for_reads(&mut self, mut read: Read, implied: u32, cells: Option<[usize; 2]>) {
        while read.time > self.floor.max(implied) {
            self.wait(read.time, cells);
            read = self.reads[read.previous as usize];
        }
    }

    #[inline(always)]
    fn query(&mut self, Touch { region, writes }: Touch) {
        let cell = self.index.cell_of[region as usize] as usize;
        let cluster = self.index.cells[cell].cluster;
        let History {
            written,
            read,
            overtaken,
            ..
        } = self.histories[cell];
        if !cluster.is_one_cell() {
            let implied = written.max(if writes { 0 } else { overtaken });
            self.search(
                cluster,
                Query {
                    cell,
                    writes,
                    implied,
                },
            );
        } else if writes && self.reads[read as usize].time > written {
            // Each of these reads has waited for the write.
            return self.wait_for_reads(self.reads[read as usize], written, Some([cell; 2]));
        }
        if written > self.floor {
            self.wait(written, Some([cell; 2]));
        }
    }

    fn latest(&self, tree: Tree) -> [u32; 2] {
        tree.root()
            .map_or([0; 2], |root| self.histories[root].latest)
    }

    /// Takes the latest first, since each wait found may raise the floor above the rest.
    fn search(&mut self, tree: Tree, query: Query) {
        let Some(root) = tree.root() else { return };
        let side = usize::from(query.writes);
        let latest = self.histories[root].latest[side];
        if latest <= self.floor.max(query.implied)
            || !self.index.cells[root]
                .below
                .meets(&self.index.cells[query.cell].own)
        {
            return;
        }
        self.credit -= 1;
        let mut halves = tree.halves();
        if self.latest(halves[0])[side] < self.latest(halves[1])[side] {
            halves.reverse();
        }
        let root_first = self.latest(halves[0])[side] < latest;
        if root_first {
            self.visit(root, query);
        }
        self.search(halves[0], query);
        if !root_first {
            self.visit(root, query);
        }
        self.search(halves[1], query);

        if query.writes {
            let History { written, read, .. } = self.histories[root];
            let own = [written, written.max(self.reads[read as usize].time)];
            let [a, b] = halves.map(|half| self.latest(half));
            self.histories[root].latest = [0, 1].map(|side| own[side].max(a[side]).max(b[side]));
        }
    }

    fn visit(&mut self, cell: usize, query: Query) {
        let (ours, theirs) = (&self.index.cells[query.cell], &self.index.cells[cell]);
        if !ours.own.meets(&theirs.own)
            || (cell != query.cell && !ours.region.overlaps(&theirs.region))
        {
            return;
        }
        let covered = query.writes && ours.region.covers(&theirs.region);
        let cells = Some([cell, query.cell]);
        let History { written, read, .. } = self.histories[cell];
        if query.writes && read != 0 {
            let read = self.reads[read as usize];
            self.histories[cell].overtaken = read.time;
            self.wait_for_reads(read, query.implied, cells);
        }
        if written > self.floor.max(query.implied) {
            self.wait(written, cells);
        }
        if covered {
            (self.histories[cell].written, self.histories[cell].read) = (0, 0);
        }
    }

    #[inline(always)]
    fn record(&mut self, Touch { region, writes }: Touch) {
        let (cell, now) = (self.index.cell_of[region as usize] as usize, self.now);
        let history = &mut self.histories[cell];
        if writes {
            (history.written, history.read) = (now, 0);
        } else {
            let current = self.reads[history.read as usize].time > history.overtaken;
            self.reads.push(Read {
                time: now,
                previous: if current { history.read } else { 0 },
            });
            history.read = self.reads.len() as u32 - 1;
        }
        let cluster = self.index.cells[cell].cluster;
        if !cluster.is_one_cell() {
            for root in cluster.path_to(cell) {
                self.histories[root].latest[usize::from(!writes)..].fill(now);
            }
        }
    }
}
