//! Fills and copies, from the driver's fields or the runtime's.

use super::record::Record;
use crate::graph::{Kind, Place};
use crate::lift::{self, Side};
use crate::rules::{self, Violation};

/// A dump does not say which device holds an address.
const DEVICE: u32 = 0;

pub(super) fn fill(record: &Record<'_>, broken: &mut Vec<Violation>) -> Result<Kind, String> {
    let field = |name| record.column("elementSize", name, 0).number();
    let fill = rules::Fill {
        element_size: field("elementSize")?,
        dst: field("dptr")?,
        pitch: field("pitch")?,
        value: field("value")?,
        width: field("width")?,
        height: field("height")?,
    };
    Ok(lift::fill(fill, "dptr", |_| Place::Device(DEVICE), broken))
}

pub(super) fn copy(record: &Record<'_>, broken: &mut Vec<Violation>) -> Result<Kind, String> {
    let (extent, sides) = match record.pair("kind", 0).1 {
        Some(kind) => runtime_copy(record, kind)?,
        None => driver_copy(record)?,
    };
    Ok(lift::copy(extent, sides, broken))
}

/// Whether a copy's source is host memory, whatever its shape.
pub(super) fn reads_host(record: &Record<'_>) -> bool {
    let driver = || record.column("MemoryType", "MemoryType", 0).1;
    let words = record.pair("kind", 0).1.or_else(driver).unwrap_or_default();
    let found = words.split_once('(').map_or(words, |(_, found)| found);
    found.starts_with("HOST") || found.starts_with("Hto")
}

/// The extent in bytes, rows and planes, then the source and the destination. An array has no side.
type Shape = (Option<[u64; 3]>, [Option<Side>; 2]);

/// `CUDA_MEMCPY3D`, as `cuGraphDebugDotPrint` writes it.
fn driver_copy(record: &Record<'_>) -> Result<Shape, String> {
    let side = |nth| -> Result<_, String> {
        let field = |name| record.column("MemoryType", name, nth);
        // What the caller said, then what the driver found: `UNIFIED (HOST PINNED)`.
        let memory = field("MemoryType").text()?;
        let (said, found) = memory.split_once('(').unwrap_or((memory, memory));
        let base = match said.trim() {
            "HOST" => field("Host"),
            "DEVICE" | "UNIFIED" => field("Device"),
            _ => return Ok(None),
        };
        Ok(Some(Side {
            base: base.number()?,
            position: three(["XInBytes", "Y", "Z"], |name| field(name).number())?,
            pitch: field("Pitch").number()?,
            plane_rows: field("Height").number()?,
            place: place(found),
        }))
    };
    let extent = three(["WidthInBytes", "Height", "Depth"], |name| {
        record.column("WidthInBytes", name, 0).number()
    })?;
    Ok((Some(extent), [side(0)?, side(1)?]))
}

/// `cudaMemcpy3DParms`, as `cudaGraphDebugDotPrint` writes it. `kind` reads `HtoD (HOST PINNED to DEVICE)`.
fn runtime_copy(record: &Record<'_>, kind: &str) -> Result<Shape, String> {
    // With an array the width counts elements, whose size the dump leaves out.
    if record.cells().any(|cell| cell.ends_with("Array")) {
        return Ok((None, [None, None]));
    }
    let (said, found) = kind.split_once('(').unwrap_or((kind, ""));
    let places = found.split_once(" to ").or_else(|| said.split_once("to"));
    let places: [&str; 2] = places.unwrap_or_default().into();
    let side = |nth| -> Result<_, String> {
        let field = |name| record.column("xsize", name, nth).number();
        Ok(Some(Side {
            base: field("ptr")?,
            position: three(["x", "y", "z"], |name| record.pair(name, nth).number())?,
            pitch: field("pitch")?,
            plane_rows: field("ysize")?,
            place: place(places[nth]),
        }))
    };
    let extent = three(["Width", "Height", "Depth"], |name| {
        record.pair(name, 0).number()
    })?;
    Ok((Some(extent), [side(0)?, side(1)?]))
}

fn three(
    [a, b, c]: [&'static str; 3],
    number: impl Fn(&'static str) -> Result<u64, String>,
) -> Result<[u64; 3], String> {
    Ok([number(a)?, number(b)?, number(c)?])
}

fn place(words: &str) -> Place {
    match words.trim_end_matches(')').trim() {
        "DEVICE" | "D" => Place::Device(DEVICE),
        "HOST PINNED" => Place::Pinned,
        "HOST PAGEABLE" => Place::Pageable,
        "HOST" | "H" => Place::Host,
        "MANAGED" => Place::Managed,
        _ => Place::Unknown,
    }
}
