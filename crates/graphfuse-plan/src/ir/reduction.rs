//! Combining many elements into few, in one exact order.

use graphfuse_codegen::{Formula, Scalar};

/// Each lane takes its share of a row into some states, and then the lanes' states are joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduction {
    /// The states before any element. Joining them with themselves changes nothing.
    pub start: Vec<Scalar>,
    /// The next states, from the present ones and the operands' elements.
    pub step: Vec<Formula>,
    /// Two lanes' states as one. The other lane's are numbered after the own.
    pub join: Vec<Formula>,
    /// Which lane takes which element, and when.
    pub order: Order,
}

/// The order of a [`Reduction`]. A lane takes its elements in ascending order.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// A row has so many lines, of so many elements.
    pub lengths: [u64; 2],
    /// So many lanes take different lines, and so many share a line. Both are powers of two.
    pub lanes: [u32; 2],
    /// The neighbours that a lane takes at once.
    pub run: u64,
    /// The sets of states that a lane's elements go to in turn. At the end, it joins them from the first to the last.
    pub sets: u64,
    /// What becomes of the elements that fill no run.
    pub ends: Ends,
    /// With several, they share a line as more lanes would. Each has a result, along the statement's outermost axis.
    pub blocks: u64,
    /// The lanes whose numbers differ in one bit are joined, for each of these in turn. `None` stands for lanes that
    /// have taken nothing.
    pub tree: Vec<Option<u32>>,
}

/// The ends of a row that has one line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ends {
    /// The last run is cut short.
    None,
    /// Runs are aligned in memory. The elements before the first and after the last go to the first set of one lane
    /// each, by their places in their runs.
    Aligned,
    /// The elements that are left once every lane has as many runs are taken one at a time.
    Singly,
}

impl Order {
    /// One line, whose lanes are joined by `tree`. Bits beyond their number stand for lanes that have taken nothing.
    pub fn of_line(length: u64, lanes: u32, run: u64, tree: impl IntoIterator<Item = u32>) -> Self {
        Self {
            lengths: [1, length],
            lanes: [1, lanes],
            run,
            sets: 1,
            ends: Ends::None,
            blocks: 1,
            tree: tree.into_iter().map(Some).collect(),
        }
    }

    /// The same order, with no more lanes than take something.
    #[must_use]
    pub fn trimmed(mut self) -> Self {
        let [down, across] = self.lanes.map(u32::ilog2);
        let needed = [self.lengths[0], self.lengths[1].div_ceil(self.run)];
        if self.ends == Ends::None && self.blocks == 1 {
            self.lanes =
                [0, 1].map(|at| needed[at].next_power_of_two().min(self.lanes[at].into()) as u32);
        }
        let [kept_down, kept_across] = self.lanes.map(u32::ilog2);
        for bit in &mut self.tree {
            *bit = bit.and_then(|it| match it.checked_sub(across) {
                None => (it < kept_across).then_some(it),
                Some(it) => (it < down.min(kept_down)).then_some(it + kept_across),
            });
        }
        self
    }

    /// The elements in a row.
    pub fn length(&self) -> u64 {
        self.lengths[0] * self.lengths[1]
    }

    /// All the lanes of one block.
    pub fn width(&self) -> u32 {
        self.lanes[0] * self.lanes[1]
    }
}
