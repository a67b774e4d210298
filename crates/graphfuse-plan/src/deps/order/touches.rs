//! The accesses of each node of a list. Most regions come up again and again, and are kept once.

use crate::Region;
use crate::graph::Access;

const RECENT_BITS: u32 = 8;

pub(crate) struct Touches {
    /// One that has lost its place in `recent` comes again.
    pub(super) regions: Vec<Region>,
    touches: Vec<Touch>,
    ends: Vec<u32>,
    /// For each hash of a start, the last region with it.
    recent: [u32; 1 << RECENT_BITS],
}

#[derive(Clone, Copy)]
pub(super) struct Touch {
    /// An index into [`Touches::regions`].
    pub region: u32,
    pub writes: bool,
}

impl Touches {
    /// No nodes yet, and room for `nodes` ordinary ones.
    pub fn with_capacity(nodes: usize) -> Self {
        Self {
            regions: Vec::with_capacity(nodes),
            touches: Vec::with_capacity(2 * nodes),
            ends: Vec::with_capacity(nodes),
            recent: [0; _],
        }
    }

    /// Adds a node with the accesses that `list` [adds](Self::add).
    #[inline]
    pub fn push<T>(&mut self, list: impl FnOnce(&mut Self) -> T) -> T {
        let result = list(self);
        self.ends.push(self.touches.len() as u32);
        result
    }

    #[inline(always)]
    pub fn add(&mut self, Access { region, writes }: Access) {
        let hash = region.start().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS);
        let recent = &mut self.recent[hash as usize];
        if self.regions.get(*recent as usize) != Some(&region) {
            *recent = self.regions.len() as u32;
            self.regions.push(region);
        }
        let region = *recent;
        self.touches.push(Touch { region, writes });
    }

    pub(super) fn nodes(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub(super) fn of(&self, node: usize) -> &[Touch] {
        let start = node.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.touches[start as usize..self.ends[node] as usize]
    }
}
