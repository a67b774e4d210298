//! Fills and copies, from the driver's fields or the runtime's.

use std::sync::Arc;

use super::record::Record;
use crate::Region;
use crate::graph::{Accesses, Kind, Opaque, Place, Transfer};
use crate::rules::{self, Violation};

/// A 3D copy with more planes than this is described by one region around them all.
const MAX_EXACT_PLANES: u64 = 16;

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
    match fill.check("dptr") {
        Ok(op) => return Ok(Kind::Transfer(Transfer::on_device(op, DEVICE))),
        Err(violations) => broken.extend(violations),
    }
    // A value that is too wide still lands on the bytes that the shape names.
    let dst = rules::Fill { value: 0, ..fill }.check("dptr").ok();
    Ok(Kind::OpaqueFill(Arc::new(Opaque {
        bytes: dst.map(|op| op.dst().bytes()),
        accesses: dst.map(|op| Accesses {
            reads: Vec::new(),
            writes: vec![op.dst()],
        }),
        device: Some(DEVICE),
    })))
}

/// The source or the destination of a copy.
struct Side {
    base: u64,
    /// Bytes, rows and planes from the base to the first byte.
    position: [u64; 3],
    pitch: u64,
    plane_rows: u64,
    place: Place,
}

impl Side {
    /// Regions that hold the bytes of a copy of this extent.
    fn regions(&self, [width, height, depth]: [u64; 3]) -> Option<Vec<Region>> {
        let [x, y, z] = self.position;
        let rows_from = |plane: u64, rows| {
            let row = z.checked_add(plane)?.checked_mul(self.plane_rows)?;
            let offset = row.checked_add(y)?.checked_mul(self.pitch)?;
            let start = self.base.checked_add(offset)?.checked_add(x)?;
            Region::new(start, width, rows, self.pitch)
        };
        // The driver lets a pitch or a plane's height be left at 0, and then picks its own.
        let spans_planes = z > 0 || depth > 1;
        if (spans_planes && self.plane_rows == 0) || ((spans_planes || y > 0) && self.pitch == 0) {
            return None;
        }
        if depth <= MAX_EXACT_PLANES {
            return (0..depth).map(|plane| rows_from(plane, height)).collect();
        }
        let rows = (depth - 1).checked_mul(self.plane_rows)?;
        Some(vec![rows_from(0, rows.checked_add(height)?)?])
    }
}

pub(super) fn copy(record: &Record<'_>, broken: &mut Vec<Violation>) -> Result<Kind, String> {
    let (extent, sides) = match record.pair("kind", 0).1 {
        Some(kind) => runtime_copy(record, kind)?,
        None => driver_copy(record)?,
    };
    let mut opaque = Opaque {
        bytes: extent.and_then(|extent| extent.into_iter().try_fold(1, u64::checked_mul)),
        ..Opaque::default()
    };
    if let (Some(extent), [Some(src), Some(dst)]) = (extent, sides) {
        let on_device = [src.place, dst.place] == [Place::Device(DEVICE); 2];
        opaque.device = on_device.then_some(DEVICE);
        if let Some((reads, writes)) = src.regions(extent).zip(dst.regions(extent)) {
            let op = (extent[2] == 1).then(|| crate::Op::copy(writes[0], reads[0]));
            match op.flatten().map(|op| rules::check_apart(&op).map(|()| op)) {
                Some(Ok(op)) => {
                    let (dst, src) = (dst.place, src.place);
                    return Ok(Kind::Transfer(Transfer { op, dst, src }));
                }
                Some(Err(violation)) => broken.push(violation),
                None => {}
            }
            opaque.accesses = Some(Accesses { reads, writes });
        }
    }
    Ok(Kind::OpaqueCopy(Arc::new(opaque)))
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
