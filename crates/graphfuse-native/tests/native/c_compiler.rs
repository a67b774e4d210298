//! The layout calculator against the C compiler (`$CC`, or `cc`), on seeded random types.

use std::ffi::{c_int, c_long, c_short, c_void};
use std::fmt::Write;
use std::process::Command;
use std::{env, fs};

use fastrand::Rng;
use graphfuse_native::layout::{DEFAULT_ALIGN_AS, DEFAULT_PACK_ALIGNMENT, Member};

use crate::layout::measure;

const SCALARS: [(&str, Member); 8] = [
    ("char", Member::new(1)),
    ("short", Member::of::<c_short>()),
    ("int", Member::of::<c_int>()),
    ("long", Member::of::<c_long>()),
    ("float", Member::of::<f32>()),
    ("double", Member::of::<f64>()),
    ("void *", Member::of::<*mut c_void>()),
    ("__int128", Member::of::<i128>()),
];

/// A type that the C source defines.
#[derive(Clone)]
struct Type<'a> {
    name: String,
    member: Member<'a>,
    /// How C names each member, in the calculator's order.
    paths: Vec<String>,
}

struct Generator<'a> {
    rng: Rng,
    arena: &'a bumpalo::Bump,
    source: String,
    types: Vec<Type<'a>>,
}

impl<'a> Generator<'a> {
    fn maybe_power_of_two(&mut self, one_in: u8) -> Option<usize> {
        (self.rng.u8(..one_in) == 0).then(|| 1 << self.rng.u8(..5))
    }

    fn any_type(&mut self, depth: u8) -> Type<'a> {
        if depth < 3 && self.rng.u8(..5) == 0 {
            return self.aggregate(depth + 1);
        }
        let (name, member) = SCALARS[self.rng.usize(..SCALARS.len())];
        Type {
            name: name.to_owned(),
            member,
            paths: Vec::new(),
        }
    }

    /// `#pragma pack` lowers even an explicit alignment, and the `packed` attribute does not, so the
    /// attribute is C's spelling of a forced one. It always packs to 1.
    fn aggregate(&mut self, depth: u8) -> Type<'a> {
        let (pack, align_as) = (
            self.maybe_power_of_two(2),
            self.maybe_power_of_two(4).map(|n| n * 4),
        );
        let forced = pack.is_none_or(|pack| pack == 1) && self.rng.bool();
        let (mut members, mut paths, mut body) = (Vec::new(), Vec::new(), String::new());

        for index in 0..self.rng.usize(1..7) {
            let Type {
                name,
                mut member,
                paths: mut nested,
            } = self.any_type(depth);
            write!(body, " {name} m{index}").unwrap();
            while self.rng.u8(..4) == 0 {
                let len = self.rng.usize(..6);
                write!(body, "[{len}]").unwrap();
                (member, nested) = (member.array(len), Vec::new());
            }
            if let Some(align) = self.maybe_power_of_two(5) {
                write!(body, " __attribute__((packed, aligned({align})))").unwrap();
                member = if forced {
                    member.force_aligned(align)
                } else {
                    member.aligned(align)
                };
            }
            body.push(';');
            members.push(member);
            paths.push(format!("m{index}"));
            paths.extend(nested.iter().map(|path| format!("m{index}.{path}")));
        }

        let (pragma, mut attributes) = match pack {
            Some(_) if forced => (String::new(), String::from("packed")),
            Some(pack) => (pack.to_string(), String::new()),
            None => Default::default(),
        };
        if let Some(align) = align_as {
            write!(attributes, ", aligned({align})").unwrap();
        }
        let (pack, align_as) = (
            pack.unwrap_or(DEFAULT_PACK_ALIGNMENT),
            align_as.unwrap_or(DEFAULT_ALIGN_AS),
        );
        let members = self.arena.alloc_slice_copy(&members);
        let (keyword, member) = match self.rng.u8(..3) {
            0 => ("union", Member::union_with(pack, align_as, members)),
            _ => ("struct", Member::struct_with(pack, align_as, members)),
        };
        let name = format!("{keyword} t{}", self.types.len());
        writeln!(
            self.source,
            "#pragma pack({pragma})\n{name} {{{body} }} __attribute__(({attributes}));"
        )
        .unwrap();

        let defined = Type {
            name,
            member,
            paths,
        };
        self.types.push(defined.clone());
        defined
    }
}

#[test]
fn random_types_match_the_c_compiler() {
    let arena = bumpalo::Bump::new();
    let mut generator = Generator {
        rng: Rng::with_seed(3),
        arena: &arena,
        source: String::new(),
        types: Vec::new(),
    };
    while generator.types.len() < 2000 {
        generator.aggregate(0);
    }

    let Generator {
        mut source, types, ..
    } = generator;
    for Type {
        name,
        member,
        paths,
    } in types
    {
        let (size, align, offsets) = measure(member);
        assert_eq!(offsets.len(), paths.len(), "{name}");
        write!(
            source,
            "_Static_assert(sizeof({name}) == {size} && _Alignof({name}) == {align}"
        )
        .unwrap();
        for (path, offset) in paths.iter().zip(offsets) {
            write!(source, " && __builtin_offsetof({name}, {path}) == {offset}").unwrap();
        }
        writeln!(source, ", \"{name}\");").unwrap();
    }

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("layouts.c");
    fs::write(&path, source).unwrap();
    let compiler = env::var_os("CC").unwrap_or("cc".into());
    let output = Command::new(compiler)
        .args(["-fsyntax-only", "-w"])
        .arg(&path)
        .output()
        .expect("a C compiler");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{}/layouts.c:\n{errors:.2000}",
        directory.keep().display()
    );
}
