//! For each node of a list in turn, the earlier nodes that it must wait for.
//!
//! The waits found imply every conflict, but leave out most of those that others imply. Times count
//! nodes from 1, so that 0 means never.

use super::index::{Index, Tree};
use crate::Region;
use crate::graph::Access;

/// The search steps that any list may take, and those that each access adds.
const CREDIT: (i64, i64) = (1 << 18, 192);
/// The steps that one wait counts as, since it also takes memory.
const WAIT_COST: i64 = 16;

/// The accesses of each node of a list.
pub(crate) struct Touches {
    accesses: Vec<Access>,
    ends: Vec<usize>,
}

impl Touches {
    /// No nodes yet, and room for `nodes` with one access each.
    pub fn with_capacity(nodes: usize) -> Self {
        Self {
            accesses: Vec::with_capacity(nodes),
            ends: Vec::with_capacity(nodes),
        }
    }

    /// Adds a node with the accesses that `list` appends.
    pub fn push<T>(&mut self, list: impl FnOnce(&mut Vec<Access>) -> T) -> T {
        let result = list(&mut self.accesses);
        self.ends.push(self.accesses.len());
        result
    }
}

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
    /// The latest time in the tree below, of a write and of any access.
    latest: [u32; 2],
}

#[derive(Clone, Copy, Default)]
struct Read {
    time: u32,
    previous: u32,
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
    /// For each time, one up to which every node is that node or comes before it.
    floors: Vec<u32>,
    /// For each time, the latest node that waits for it.
    awaited: Vec<u32>,
    /// The nodes that none waits for.
    loose: u32,
    barrier: u32,
    credit: i64,
    floor: u32,
    waits: Vec<Wait>,
}

impl<'a> Conflicts<'a> {
    pub fn new(touches: &'a Touches) -> Self {
        let index = Index::new(&touches.accesses);
        let mut floors = Vec::with_capacity(touches.ends.len() + 1);
        floors.push(0);
        Self {
            touches,
            histories: vec![History::default(); index.cells.len()],
            index,
            reads: vec![Read::default()],
            floors,
            awaited: vec![0; touches.ends.len() + 1],
            loose: 0,
            barrier: 0,
            credit: CREDIT.0,
            floor: 0,
            waits: Vec::new(),
        }
    }

    /// The waits of the next node.
    pub fn next(&mut self, role: Role) -> &[Wait] {
        let now = self.floors.len() as u32;
        let ends = &self.touches.ends[..now as usize];
        let accesses =
            ends.len().checked_sub(2).map_or(0, |before| ends[before])..ends[ends.len() - 1];
        self.waits.clear();
        self.floor = self.barrier;
        self.credit += CREDIT.1 * accesses.len() as i64;

        let mut barrier = role == Role::Barrier;
        for access in accesses.clone() {
            barrier |= role == Role::Ordinary && self.credit < 0;
            if barrier {
                break;
            }
            self.query(access);
        }
        if barrier {
            for time in self.barrier.max(1)..now {
                if self.awaited[time as usize] == 0 {
                    self.wait(time, None);
                }
            }
            self.barrier = now;
            self.credit = self.credit.max(0);
        } else {
            if self.waits.is_empty() && self.barrier > 0 {
                self.wait(self.barrier, None);
            }
            for access in accesses {
                self.record(access, now);
            }
        }
        self.loose += 1;
        self.floors
            .push(if self.loose == 1 { now } else { self.floor });
        &self.waits
    }

    /// The waits of the node last given, each with the two regions that clash.
    pub fn clashes(&self) -> impl Iterator<Item = (u32, Option<[Region; 2]>)> {
        let region = |cell: u32| self.index.cells[cell as usize].region;
        self.waits
            .iter()
            .map(move |wait| (wait.node, wait.cells.map(|cells| cells.map(region))))
    }

    fn wait(&mut self, time: u32, cells: Option<[usize; 2]>) {
        let now = self.floors.len() as u32;
        let before = std::mem::replace(&mut self.awaited[time as usize], now);
        self.credit -= 1;
        if before != now {
            self.loose -= u32::from(before == 0);
            self.floor = self.floor.max(self.floors[time as usize]);
            self.credit -= WAIT_COST;
            self.waits.push(Wait {
                node: time - 1,
                cells: cells.map(|cells| cells.map(|cell| cell as u32)),
            });
        }
    }

    fn query(&mut self, access: usize) {
        let cell = self.index.cell_of[access] as usize;
        let writes = self.touches.accesses[access].writes;
        let History {
            written, overtaken, ..
        } = self.histories[cell];
        let implied = if writes {
            written
        } else {
            written.max(overtaken)
        };
        self.search(
            self.index.cells[cell].cluster,
            Query {
                cell,
                writes,
                implied,
            },
        );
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
            let mut read = self.reads[read as usize];
            self.histories[cell].overtaken = read.time;
            while read.time > self.floor.max(query.implied) {
                self.wait(read.time, cells);
                read = self.reads[read.previous as usize];
            }
        }
        if written > self.floor.max(query.implied) {
            self.wait(written, cells);
        }
        if covered {
            (self.histories[cell].written, self.histories[cell].read) = (0, 0);
        }
    }

    fn record(&mut self, access: usize, now: u32) {
        let cell = self.index.cell_of[access] as usize;
        let writes = self.touches.accesses[access].writes;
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
        let mut tree = self.index.cells[cell].cluster;
        while let Some(root) = tree.root() {
            self.histories[root].latest[usize::from(!writes)..].fill(now);
            if root == cell {
                break;
            }
            tree = tree.halves()[usize::from(cell > root)];
        }
    }
}
