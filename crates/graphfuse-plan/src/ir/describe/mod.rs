//! Numbers and nodes, in the words that reports and drawings share.

pub(crate) mod symbol;

use crate::graph::{Condition, Kind, Place};
use crate::{Op, Region, Source};

/// `1,499`.
pub(crate) fn grouped(number: usize) -> String {
    let mut text = number.to_string();
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// `1 node`, `3 batches`.
pub(crate) fn counted(number: usize, noun: &str) -> String {
    let noun = match (number, noun) {
        (1, _) => noun.to_owned(),
        (_, "batch" | "branch" | "launch") => format!("{noun}es"),
        (_, "copy" | "entry") => format!("{}ies", &noun[..noun.len() - 1]),
        _ => format!("{noun}s"),
    };
    format!("{} {noun}", grouped(number))
}

/// The noun for a [`Kind::name`].
pub(crate) fn noun(kind: &str) -> &str {
    match kind {
        "host" => "host call",
        "child" => "child graph",
        "empty" => "empty node",
        "event_record" => "event record",
        "event_wait" => "event wait",
        "alloc" => "allocation",
        "mem_ops" => "memory operation node",
        "semaphore_signal" => "semaphore signal",
        "semaphore_wait" => "semaphore wait",
        "other" => "other node",
        _ => kind,
    }
}

/// `48 B`, `3.9 MiB`.
pub(crate) fn bytes(bytes: u64) -> String {
    let power = bytes.max(1).ilog2() / 10;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    let size = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {unit}", size.trim_end_matches(".0"))
}

/// Text that can neither move a terminal's cursor nor reverse what follows it.
pub(crate) fn printable(text: &str, most: usize) -> String {
    let mut shown = String::new();
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == most => return shown + "…",
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => shown.extend(c.escape_unicode()),
            _ if c.is_control() => shown.extend(c.escape_debug()),
            _ => shown.push(c),
        }
    }
    shown
}

/// The bytes that a node's own fills and copies write, where that is known.
pub(crate) fn bytes_written(kind: &Kind) -> u64 {
    match kind {
        Kind::OpaqueFill(opaque) | Kind::OpaqueCopy(opaque) => opaque.bytes.unwrap_or(0),
        _ => (kind.ops().iter()).fold(0, |sum, op| sum.saturating_add(op.dst().bytes())),
    }
}

/// What there is to say of a node beyond its kind and its kernel's name. It may be nothing.
pub(crate) fn detail(kind: &Kind, place: &dyn Fn(u64) -> String) -> String {
    match kind {
        Kind::Transfer(transfer) if transfer.device().is_some() => op(&transfer.op, place),
        Kind::Transfer(transfer) if transfer.op.src().is_none() => {
            format!("{}, in {}", op(&transfer.op, place), memory(transfer.dst))
        }
        Kind::Transfer(transfer) => {
            let (src, dst) = (memory(transfer.src), memory(transfer.dst));
            format!("{}, {src} to {dst}", op(&transfer.op, place))
        }
        Kind::Batch(batch) => {
            let size = bytes(bytes_written(kind));
            format!("{}, {size}", counted(batch.ops.len(), "entry"))
        }
        Kind::OpaqueFill(opaque) | Kind::OpaqueCopy(opaque) => {
            opaque.bytes.map(bytes).unwrap_or_default()
        }
        Kind::Kernel(kernel) if kernel.grid != [0; 3] => {
            let [grid, block] = [kernel.grid, kernel.block].map(|sizes| match sizes {
                [x, 1, 1] => x.to_string(),
                [x, y, 1] => format!("{x}×{y}"),
                [x, y, z] => format!("{x}×{y}×{z}"),
            });
            format!("<<<{grid}, {block}>>>")
        }
        Kind::Conditional(conditional) => match conditional.condition {
            Condition::If => "if".into(),
            Condition::While => "while".into(),
            Condition::Switch => "switch".into(),
        },
        Kind::Alloc(Some(region)) | Kind::Free(Some(region)) => {
            format!("{} at {}", shape(region), place(region.start()))
        }
        Kind::Other(name) => printable(name, 80),
        _ => String::new(),
    }
}

/// `4 KiB of 0x0 at 0x7f00`, `5 × 48 B, a → b+16`.
pub(crate) fn op(op: &Op, place: &dyn Fn(u64) -> String) -> String {
    let (size, dst) = (shape(&op.dst()), place(op.dst().start()));
    match op.source() {
        Source::Value { value: 0, .. } => format!("{size} of zeros at {dst}"),
        Source::Value { value, .. } => format!("{size} of {value:#x} at {dst}"),
        Source::Memory(src) => format!("{size}, {} → {dst}", place(src.start())),
    }
}

fn shape(region: &Region) -> String {
    match region.rows() {
        1 => bytes(region.row()),
        rows => format!("{rows} × {}", bytes(region.row())),
    }
}

fn memory(place: Place) -> String {
    match place {
        Place::Device(ordinal) => format!("device {ordinal}"),
        Place::Pinned => "pinned host memory".into(),
        Place::Pageable => "pageable host memory".into(),
        Place::Host => "host memory".into(),
        Place::Managed => "managed memory".into(),
        Place::Unmapped => "unmapped memory".into(),
        Place::Unknown => "unknown memory".into(),
    }
}

/// `2.4 µs`, `238 µs`, `12.5 ms`.
pub(crate) fn micros(micros: f64) -> String {
    match micros {
        ..99.95 => format!("{micros:.1} µs"),
        ..9999.5 => format!("{micros:.0} µs"),
        _ => format!("{:.1} ms", micros / 1000.0),
    }
}
