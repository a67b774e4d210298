//! The layers of a cache: buffers whose rows are blocks.

use graphfuse_plan::{Op, Region, Waves};

use super::pairs::Bounds;
use crate::memory::{Window, read_only};
use crate::{Device, Error, Result};

/// Layers that have as many blocks each. None shares a byte with another, or with another cache's.
pub(super) struct Layers {
    /// By ascending start. Empty layers are left out, and one that was given twice is here once.
    pub all: Vec<Layer>,
    pub bounds: Bounds,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Layer {
    pub dst: Region,
    /// Within one cache, it is `dst`.
    pub src: Region,
}

impl Layer {
    /// One source block stands for all.
    pub fn src_pitch(&self) -> u64 {
        if self.src.rows() == 1 {
            0
        } else {
            self.src.pitch()
        }
    }
}

impl Layers {
    pub fn new(device: &Device, windows: &[Window], sources: Option<&[Window]>) -> Result<Self> {
        let (blocks, is_apart) = (
            windows.first().map_or(0, |first| first.rows),
            sources.is_some(),
        );
        let sources = sources.unwrap_or(windows);
        let source_blocks = sources
            .iter()
            .map(|it| it.rows)
            .find(|&rows| rows != 1)
            .unwrap_or(1);
        if let most = blocks.max(source_blocks)
            && most > i32::MAX as usize
        {
            return Err(Error::invalid(
                format_args!("a layer has {most} blocks, but the limit is {}", i32::MAX),
                "each row is a block: give the layers longer rows",
            ));
        }
        check_count(windows.len())?;
        if sources.len() != windows.len() {
            return Err(Error::invalid(
                format_args!(
                    "there are {} layers, but {} sources",
                    windows.len(),
                    sources.len()
                ),
                "give each layer one source",
            ));
        }
        let mut all = Vec::new();
        for (index, (window, source)) in windows.iter().zip(sources).enumerate() {
            check_layer(device, window, blocks)
                .map_err(|error| error.at(format_args!("layer {index}")))?;
            check_source(device, source, window, source_blocks)
                .map_err(|error| error.at(format_args!("source {index}")))?;
            all.extend(
                (window.region().zip(source.region()))
                    .map(|(dst, src)| (Layer { dst, src }, index)),
            );
        }
        all.sort_by_key(|(it, _)| (it.dst.start(), it.dst.row(), it.dst.pitch()));
        all.dedup_by_key(|(it, _)| *it);
        if all.is_empty() {
            return Err(Error::invalid(
                "the cache has no layer with a block in it",
                "allocate the cache first",
            ));
        }
        check_apart(&all, is_apart)?;
        Ok(Self {
            all: all.into_iter().map(|(it, _)| it).collect(),
            bounds: Bounds {
                blocks: blocks as u32,
                source_blocks: source_blocks as u32,
                is_apart,
            },
        })
    }
}

pub(super) fn check_count(layers: usize) -> Result<()> {
    const MOST: usize = Waves::MAX_ENTRIES / 2;
    if layers <= MOST {
        return Ok(());
    }
    Err(Error::invalid(
        format_args!("a block copy has at most {MOST} layers"),
        "split them over several",
    ))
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

fn check_source(device: &Device, source: &Window, layer: &Window, blocks: usize) -> Result<()> {
    check_device(device, source)?;
    if source.row != layer.row {
        return Err(Error::invalid(
            format_args!(
                "its blocks have {} bytes, but its layer's have {}",
                source.row, layer.row
            ),
            "each row is a block: give both rows of one length",
        ));
    }
    if source.rows != 1 && source.rows != blocks {
        return Err(Error::invalid(
            format_args!(
                "it has {} blocks, but an earlier source has {blocks}",
                source.rows
            ),
            "give every source as many blocks, or just one that stands for them all",
        ));
    }
    Ok(())
}

/// Writing every layer and then reading every source, only what lands past the first wave can overlap.
fn check_apart(layers: &[(Layer, usize)], is_apart: bool) -> Result<()> {
    let mut ops = Vec::from_iter(layers.iter().filter_map(|it| Op::fill(it.0.dst, 0, 1)));
    // An op must write something, so a source is copied to addresses that no memory has.
    let mut nowhere = 1u64 << 62;
    for (Layer { src, .. }, _) in layers.iter().filter(|_| is_apart) {
        let copy = Region::new(nowhere, src.row(), src.rows(), src.row())
            .and_then(|dst| Op::copy(dst, *src));
        ops.push(copy.ok_or_else(|| {
            Error::invalid(
                "the sources have more than 2⁶³ bytes",
                "split them over several block copies",
            )
        })?);
        nowhere += src.bytes();
    }
    for &later in Waves::try_new(&ops)?.iter().skip(1).flatten() {
        let (op, other) = (
            &ops[later as usize],
            layers[later as usize % layers.len()].1,
        );
        let mut earlier = layers.iter().take(later as usize);
        match (
            earlier.find(|it| it.0.dst.overlaps(&op.src().unwrap_or(op.dst()))),
            op.src(),
        ) {
            (None, _) => {}
            (Some((_, index)), None) => {
                return Err(Error::invalid(
                    format_args!("layers {index} and {other} overlap"),
                    "give each byte to one layer",
                ));
            }
            (Some((_, index)), Some(_)) => {
                return Err(Error::invalid(
                    format_args!("layer {index} and source {other} overlap"),
                    "keep the two caches apart, or make a block copy within one",
                ));
            }
        }
    }
    Ok(())
}
