//! What a list of indices means, and the log of those that were skipped.

use bytemuck::{Pod, Zeroable};

use crate::{Error, Result, Skipped};

const LOGGED: usize = 64;
pub(super) const MAX_PAIRS: usize = 1 << 20;
/// One thread block holds a piece of every block in its registers.
pub(super) const MAX_REORDERED: u32 = 8192;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Pairs,
    Gather,
    Mask,
}

impl Form {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Pairs => "the pairs",
            Self::Gather => "the indices",
            Self::Mask => "the mask's bytes",
        }
    }

    pub fn indices_in_an_item(self) -> usize {
        1 + usize::from(self == Self::Pairs)
    }
}

/// A list in memory.
#[derive(Clone, Copy)]
pub(super) struct List {
    pub form: Form,
    pub address: u64,
    /// Of pairs, or else of blocks.
    pub count: usize,
    pub index_size: usize,
}

/// How many blocks there are to name.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub blocks: u32,
    pub source_blocks: u32,
    /// Whether the sources are another cache's.
    pub is_apart: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Log {
    pub skipped: u64,
    /// A pair's place, its source and its destination.
    records: [[i64; 3]; LOGGED],
}

impl Bounds {
    pub fn check_count(self, form: Form, count: usize) -> Result<()> {
        let Self {
            blocks,
            source_blocks,
            is_apart,
        } = self;
        let (problem, help) = match form {
            Form::Pairs if count <= MAX_PAIRS => return Ok(()),
            Form::Pairs => (format!("there are {count} pairs, but the limit is {MAX_PAIRS}"), "split them over several calls"),
            Form::Gather if count != blocks as usize => (
                format!("there are {count} indices, but a layer has {blocks} blocks"),
                "give one for each block, and -1 for one that stays",
            ),
            Form::Gather if !is_apart && blocks > MAX_REORDERED => (
                format!("a layer has {blocks} blocks, but a gather within one cache takes at most {MAX_REORDERED}"),
                "gather from this cache into a second one",
            ),
            Form::Mask if !is_apart => (
                "a mask says which blocks take their source's contents, but this block copy has no source".into(),
                "make it with a source for each layer",
            ),
            Form::Mask if count != blocks as usize => (
                format!("the mask has {count} elements, but a layer has {blocks} blocks"),
                "give it one for each block",
            ),
            Form::Mask if source_blocks != 1 && source_blocks != blocks => (
                format!("the source has {source_blocks} blocks, but a layer has {blocks}"),
                "a mask needs a source of as many blocks, or of one; otherwise use pairs or a gather",
            ),
            Form::Gather | Form::Mask => return Ok(()),
        };
        Err(Error::invalid(problem, help))
    }

    /// The pair that a gather's index stands for.
    pub fn gathering(block: usize, src: i64) -> [i64; 2] {
        [src, if src == -1 { -1 } else { block as i64 }]
    }

    /// `None` for a pair that does nothing.
    pub fn check(self, place: usize, [src, dst]: [i64; 2]) -> Result<Option<[i32; 2]>> {
        if src == dst && (!self.is_apart || src == -1) {
            return Ok(None);
        }
        let source = if self.is_apart {
            "the source"
        } else {
            "a layer"
        };
        for (side, index, cache, blocks) in [
            ("source", src, source, self.source_blocks),
            ("destination", dst, "a layer", self.blocks),
        ] {
            if !(0..blocks.into()).contains(&index) {
                return Err(Error::invalid(
                    format_args!("its {side} is block {index}, but {cache} has {blocks} blocks"),
                    "count blocks from 0; to pad a list, use pairs of -1 and -1, or indices of -1",
                )
                .at_entry(place));
            }
        }
        Ok(Some([src as i32, dst as i32]))
    }
}

impl Log {
    pub fn push(&mut self, place: usize, [src, dst]: [i64; 2]) {
        if let Some(record) = self.records.get_mut(self.skipped as usize) {
            *record = [place as i64, src, dst];
        }
        self.skipped += 1;
    }

    pub fn explain(mut self, bounds: Bounds) -> Skipped {
        let records = &mut self.records[..self.skipped.min(LOGGED as u64) as usize];
        records.sort_unstable();
        let reason = |&[place, src, dst]: &[i64; 3]| bounds.check(place as usize, [src, dst]).err();
        Skipped {
            count: self.skipped,
            reasons: records.iter().filter_map(reason).collect(),
            excess_count: None,
        }
    }
}
