//! Something known about sets of bytes. It may be forgotten early, but is never wrong.

use std::collections::VecDeque;

use rangemap::RangeMap;

use crate::Region;

/// How many pitched regions are remembered.
const TILES: usize = 32;
/// A pitched region with no more rows is forgotten row by row, which spares its gaps.
const FEW_ROWS: u64 = 8;

#[derive(Default)]
pub(super) struct Facts<T> {
    runs: RangeMap<u64, T>,
    tiles: VecDeque<(Region, T)>,
}

impl<T: Copy + Eq> Facts<T> {
    /// The fact that holds for all of `region`.
    pub fn get(&self, region: &Region) -> Option<T> {
        match self.runs.get_key_value(&region.start()) {
            Some((run, &fact)) if region.end() <= run.end => Some(fact),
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
        self.runs.insert(region.start()..region.end(), fact);
    }

    pub fn forget(&mut self, region: &Region) {
        self.tiles.retain(|(tile, _)| !tile.overlaps(region));
        if region.rows() > FEW_ROWS {
            return self.runs.remove(region.start()..region.end());
        }
        for start in (0..region.rows()).map(|row| region.start() + row * region.pitch()) {
            self.runs.remove(start..start + region.row());
        }
    }
}
