//! The built-in plans.

use std::path::Path;

use fastrand::Rng;
use graphfuse_plan::file::{Buffer, PlanFile};
use graphfuse_plan::{Op, Region};

pub struct Case {
    pub name: String,
    /// Makes the plan when its turn comes.
    pub plan: Box<dyn Fn() -> PlanFile>,
    /// The buffer that lies in host memory.
    pub pinned: Option<usize>,
}

fn case(name: impl Into<String>, plan: impl Fn() -> PlanFile + 'static) -> Case {
    Case {
        name: name.into(),
        plan: Box::new(plan),
        pinned: None,
    }
}

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../workloads/", $name, ".json")))),*] };
}

pub fn real() -> Vec<Case> {
    let files = embedded![
        "small-fills",
        "resnet50-zero",
        "gpt2-zero",
        "small-copies",
        "resnet50-copy",
        "gpt2-copy",
        "kv-blocks",
        "narrow-rows"
    ];
    let parse =
        |text| PlanFile::parse(text, Path::new("")).expect("a test reads each of these files");
    files
        .into_iter()
        .map(|(name, text)| case(name, move || parse(text)))
        .collect()
}

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A row, the number of rows, and their pitch.
type Shape = (u64, u64, u64);

fn line(bytes: u64) -> Shape {
    (bytes, 1, bytes)
}

/// Sizes from 128 bytes to 8 MiB, each doubling as likely as another, 512 MiB in all.
fn mixed(grain: u64) -> Vec<Shape> {
    let (mut rng, mut total) = (Rng::with_seed(1), 0);
    std::iter::from_fn(|| {
        let bytes = (2f64.powf(7.0 + 16.0 * rng.f64()) as u64).next_multiple_of(grain);
        (total < 512 * MIB)
            .then(|| line(bytes))
            .inspect(|_| total += bytes)
    })
    .collect()
}

/// Each shape as fills and as copies.
pub fn shapes() -> Vec<Case> {
    let many = |count, bytes| vec![line(bytes); count];
    let rows = |row, pitch| vec![(row, 256 * MIB / row + 1, pitch)];
    let aligned = [
        ("1x64B", many(1, 64)),
        ("1x4KiB", many(1, 4 * KIB)),
        ("1x1MiB", many(1, MIB)),
        ("1x16MiB", many(1, 16 * MIB)),
        ("1x64MiB", many(1, 64 * MIB)),
        ("1x512MiB", many(1, 512 * MIB)),
        ("tile-16x1KiB", vec![(KIB, 16, 2 * KIB)]),
        ("tile-200x256B", vec![(256, 200, 512)]),
        ("tile-600x64B", vec![(64, 600, 512)]),
        ("tile-4096x256B", vec![(256, 4096, 512)]),
        ("tile-64x16KiB", vec![(16 * KIB, 64, 17 * KIB)]),
        ("tile-1080x7680B", vec![(7680, 1080, 8192)]),
        ("tile-100x1MiB", vec![(MIB, 100, MIB + 512)]),
        ("2x64B", many(2, 64)),
        ("2x4KiB", many(2, 4 * KIB)),
        ("2x8MiB", many(2, 8 * MIB)),
        ("2x256MiB", many(2, 256 * MIB)),
        ("16x4KiB", many(16, 4 * KIB)),
        ("64x4KiB", many(64, 4 * KIB)),
        ("1000x512B", many(1000, 512)),
        ("65536x64B", many(65536, 64)),
        ("1024x32KiB", many(1024, 32 * KIB)),
        ("512x1MiB", many(512, MIB)),
        (
            "mix-huge+tiny",
            [many(2000, 128), many(1, 512 * MIB), many(2000, 128)].concat(),
        ),
        ("mix-sizes", mixed(32)),
        ("mix-262144x1KiB", many(262_144, KIB)),
        ("mix-2097152x128B", many(2_097_152, 128)),
        ("mix-rows-128/256", rows(128, 256)),
        ("mix-rows-128/512", rows(128, 512)),
        ("mix-rows-192/256", rows(192, 256)),
        ("mix-rows-224/256", rows(224, 256)),
        ("mix-rows-208/256", rows(208, 256)),
        ("mix-rows-200/256", rows(200, 256)),
        ("mix-rows-1000/1024", rows(1000, 1024)),
        ("mix-rows-7680/8192", rows(7680, 8192)),
    ];
    let odd = [
        ("odd-1x4KiB", many(1, 4099)),
        ("odd-1x1MiB", many(1, MIB + 3)),
        ("odd-tile-1600x30B", vec![(30, 1600, 101)]),
        ("odd-2x64B", many(2, 67)),
        ("odd-2x4KiB", many(2, 4099)),
        ("odd-2xtile-100x30B", vec![(30, 100, 101); 2]),
        ("odd-2x100KiB", many(2, 100 * KIB + 3)),
        ("odd-1x512MiB", many(1, 512 * MIB + 3)),
        ("mix-odd-sizes", mixed(1)),
        ("mix-odd-rows-1001", rows(1001, 1027)),
    ];
    let mut cases: Vec<Case> = Vec::new();
    for (kind, copies) in [("fill", false), ("copy", true)] {
        for (skew, (name, shapes)) in aligned
            .iter()
            .map(|case| (0, case))
            .chain(odd.iter().map(|case| (1, case)))
        {
            let shapes = shapes.clone();
            cases.push(case(format!("{kind}-{name}"), move || {
                apart(&shapes, copies, skew)
            }));
        }
    }
    // Unlike values make the records of a packed table wider.
    cases.push(case("fill-mix-values-1KiB", move || {
        let mut plan = apart(&many(262_144, KIB), false, 0);
        for (value, op) in (0..).zip(&mut plan.ops) {
            *op = Op::fill(op.dst(), value, 4).expect("an aligned shape");
        }
        plan
    }));
    for (name, links, bytes) in [
        ("chain-2x4KiB", 2, 4 * KIB),
        ("chain-64x4KiB", 64, 4 * KIB),
        ("chain-16x1MiB", 16, MIB),
    ] {
        cases.push(case(name, move || chain(links, bytes)));
    }
    for (way, pinned) in [("download", Some(0)), ("upload", Some(1))] {
        for (name, shapes) in [
            ("2x64B", many(2, 64)),
            ("odd-2x32KiB", many(2, 32 * KIB + 3)),
            ("256x4KiB", many(256, 4 * KIB)),
            ("64x128KiB", many(64, 128 * KIB)),
            ("32x1MiB", many(32, MIB)),
            ("2x16MiB", many(2, 16 * MIB)),
            ("rows-1000/1024", vec![(1000, 8192, 1024)]),
        ] {
            cases.push(Case {
                pinned,
                ..case(format!("{way}-{name}"), move || apart(&shapes, true, 0))
            });
        }
    }
    cases
}

fn plan(ops: Vec<Op>, sizes: &[u64]) -> PlanFile {
    let buffer = |(index, &bytes): (u64, _)| Buffer {
        name: format!("{index}"),
        bytes,
        from: None,
        address: index << 40,
    };
    PlanFile {
        buffers: (0..).zip(sizes).map(buffer).collect(),
        names: Vec::new(),
        ops,
    }
}

/// Independent entries, spaced unevenly where their size allows. With a `skew`, no side is aligned, nor like the other.
fn apart(shapes: &[Shape], copies: bool, skew: u64) -> PlanFile {
    let (mut rng, mut end) = (Rng::with_seed(1), 0);
    let ops = shapes.iter().map(|&(row, rows, pitch)| {
        let side = |start| Region::new(start, row, rows, pitch).expect("a valid shape");
        let (dst, src) = (side(end + skew), side((1 << 40) + end + 6 * skew));
        end = (dst.end() + 6 * skew + rng.u64(..2)).next_multiple_of(128);
        let op = match (copies, skew) {
            (true, _) => Op::copy(dst, src),
            (false, 0) => Op::fill(dst, 1, 4),
            (false, _) => Op::fill(dst, 1, 1),
        };
        op.expect("an aligned shape")
    });
    plan(ops.collect(), &[end; 2][..1 + usize::from(copies)])
}

/// Each copy reads what the one before wrote.
fn chain(links: u64, bytes: u64) -> PlanFile {
    let link = |index| {
        Op::copy(
            Region::linear((index + 1) * bytes, bytes)?,
            Region::linear(index * bytes, bytes)?,
        )
    };
    plan(
        (0..links).filter_map(link).collect(),
        &[(links + 1) * bytes],
    )
}
