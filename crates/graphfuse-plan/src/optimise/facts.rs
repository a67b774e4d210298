//! Something known about sets of bytes. It may be forgotten early, but is never wrong.

use std::collections::{BTreeMap, VecDeque};

use crate::Region;

/// How many pitched regions are remembered.
const TILES: usize = 32;
/// A pitched region with no more rows is forgotten row by row, which spares its gaps.
const FEW_ROWS: u64 = 8;

#[derive(Default)]
pub(super) struct Facts<T> {
    /// Each run's end and fact, under its start. Runs that touch have different facts.
    runs: BTreeMap<u64, (u64, T)>,
    tiles: VecDeque<(Region, T)>,
}

impl<T: Copy + PartialEq> Facts<T> {
    /// The fact that holds for all of `region`.
    pub fn get(&self, region: &Region) -> Option<T> {
        match self.runs.range(..=region.start()).next_back() {
            Some((_, &(end, fact))) if region.end() <= end => Some(fact),
            _ => self
                .tiles
                .iter()
                .find(|(tile, _)| tile.covers(region))
                .map(|&(_, fact)| fact),
        }
    }

    pub fn learn(&mut self, region: Region, fact: T) {
        if self.get(&region) == Some(fact) {
            return;
        }
        self.forget(&region);
        if !region.is_contiguous() {
            self.tiles.truncate(TILES - 1);
            self.tiles.push_front((region, fact));
            return;
        }
        let mut end = region.end();
        if let Some(&(further, _)) = self.runs.get(&end).filter(|run| run.1 == fact) {
            self.runs.remove(&std::mem::replace(&mut end, further));
        }
        match self.runs.range_mut(..region.start()).next_back() {
            Some((_, run)) if *run == (region.start(), fact) => run.0 = end,
            _ => _ = self.runs.insert(region.start(), (end, fact)),
        }
    }

    pub fn forget(&mut self, region: &Region) {
        self.tiles.retain(|(tile, _)| !tile.overlaps(region));
        if region.rows() > FEW_ROWS {
            return self.cut(region.start(), region.end());
        }
        for start in (0..region.rows()).map(|row| region.start() + row * region.pitch()) {
            self.cut(start, start + region.row());
        }
    }

    fn cut(&mut self, from: u64, to: u64) {
        while let Some((&start, run)) = self.runs.range_mut(..to).next_back() {
            let (end, fact) = *run;
            if end <= from {
                return;
            }
            if start < from {
                run.0 = from;
            } else {
                self.runs.remove(&start);
            }
            if to < end {
                self.runs.insert(to, (end, fact));
            }
            if start <= from {
                return;
            }
        }
    }
}
