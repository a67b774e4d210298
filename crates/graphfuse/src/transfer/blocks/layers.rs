//! The layers of a cache: buffers whose rows are blocks.

use graphfuse_plan::{Op, Region, Waves};

use crate::memory::{Window, read_only};
use crate::{Device, Error, Result};

/// Layers that have as many blocks each, and share no byte.
pub(super) struct Layers {
    /// By ascending start. Empty layers are left out, and one that was given twice is here once.
    pub regions: Vec<Region>,
    pub blocks: u32,
}

impl Layers {
    pub fn new(device: &Device, windows: &[Window]) -> Result<Self> {
        let blocks = windows.first().map_or(0, |first| first.rows);
        if blocks > i32::MAX as usize {
            return Err(Error::invalid(
                format_args!("a layer has {blocks} blocks, but the limit is {}", i32::MAX),
                "each row is a block: give the layers longer rows",
            ));
        }
        if windows.len() > Waves::MAX_ENTRIES {
            return Err(Error::invalid(
                format_args!("a block copy has at most {} layers", Waves::MAX_ENTRIES),
                "split them over several",
            ));
        }
        let mut regions = Vec::new();
        for (index, window) in windows.iter().enumerate() {
            check_layer(device, window, blocks)
                .map_err(|error| error.at(format_args!("layer {index}")))?;
            regions.extend(window.region().map(|region| (region, index)));
        }
        regions.sort_by_key(|(region, _)| (region.start(), region.row(), region.pitch()));
        regions.dedup_by_key(|(region, _)| *region);
        check_apart(&regions)?;
        Ok(Self {
            regions: regions.into_iter().map(|(region, _)| region).collect(),
            blocks: blocks as u32,
        })
    }

    /// The copies, one for each layer, that a checked pair stands for.
    pub fn ops(&self, pair: [i32; 2]) -> impl Iterator<Item = Op> {
        self.regions.iter().filter_map(move |layer| {
            let block = |at| Region::linear(layer.start() + at as u64 * layer.pitch(), layer.row());
            Op::copy(block(pair[1])?, block(pair[0])?)
        })
    }
}

pub(super) fn check_device(device: &Device, window: &Window) -> Result<()> {
    window.allocation.refuse_scratch()?;
    match window.allocation.state.device() {
        theirs if theirs == *device => Ok(()),
        theirs => Err(Error::invalid(
            format_args!("this is memory of {theirs}, but the block copy is for {device}"),
            format_args!("allocate it on {device}"),
        )),
    }
}

fn check_layer(device: &Device, window: &Window, blocks: usize) -> Result<()> {
    check_device(device, window)?;
    if !window.allocation.writable {
        return Err(Error::broken(read_only()));
    }
    if window.rows != blocks {
        return Err(Error::invalid(
            format_args!("it has {} blocks, but layer 0 has {blocks}", window.rows),
            "each row is a block: give every layer as many",
        ));
    }
    Ok(())
}

/// Only a layer that lands past the first wave can overlap an earlier one.
fn check_apart(regions: &[(Region, usize)]) -> Result<()> {
    let writes = Vec::from_iter(regions.iter().filter_map(|it| Op::fill(it.0, 0, 1)));
    for &later in Waves::try_new(&writes)?.iter().skip(1).flatten() {
        let (region, other) = &regions[later as usize];
        if let Some((_, index)) =
            (regions[..later as usize].iter()).find(|it| it.0.overlaps(region))
        {
            return Err(Error::invalid(
                format_args!("layers {index} and {other} overlap"),
                "give each byte to one layer",
            ));
        }
    }
    Ok(())
}
