//! Has the C compiler compare every declaration in this crate with the real `cuda.h`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::*;

/// Records that C leaves unnamed, or lets grow inside a union. They are checked, member by member,
/// through the records that hold them.
const ONLY_NESTED: [&str; 9] = [
    "CUDA_CHILD_GRAPH_NODE_PARAMS",
    "CUDA_EVENT_RECORD_NODE_PARAMS",
    "CUDA_EVENT_WAIT_NODE_PARAMS",
    "CUclusterDim",
    "CUdeviceUpdatableKernelNode",
    "CUprogrammaticEvent",
    "CUstreamMemOpFlagsParams",
    "CUstreamMemOpValueParams",
    ANONYMOUS,
];
/// In C, this union's members are reached with no name in between.
const ANONYMOUS: &str = "CUgraphNodeParamsUnion";

/// One macro's share of the declarations.
pub struct Registration(pub fn(&mut Declarations));
inventory::collect!(Registration);

/// A field of a struct or union.
pub struct Member {
    /// As C spells it.
    pub name: &'static str,
    pub ty: &'static str,
    pub offset: usize,
    pub size: usize,
    pub since: Version,
}

/// A constant's value.
pub trait Bits {
    fn bits(self) -> u64;
}

macro_rules! bits {
    ($($ty:ty $(: $field:tt)?),+) => {$(
        impl Bits for $ty {
            fn bits(self) -> u64 {
                self $(.$field)? as u64
            }
        }
    )+};
}
bits!(u8, u32, *mut c_void, CUstream: 0, CUlaunchAttributeID: 0);

#[derive(Default)]
pub struct Declarations {
    records: BTreeMap<&'static str, Vec<Member>>,
    /// Conditions in C, each with the first version in which it must hold.
    claims: Vec<(Version, String)>,
    constants: Vec<(Version, &'static str)>,
    symbols: Vec<(Version, &'static str)>,
}

impl Declarations {
    pub fn constant(&mut self, since: Version, name: &'static str, value: impl Bits) {
        let claim = format!("(unsigned long long)({name}) == {}", value.bits());
        self.claims.push((since, claim));
        self.constants.push((since, name));
    }

    pub fn size<T>(&mut self, since: Version, ty: &str) {
        let (ty, size, align) = (c_type(ty), size_of::<T>(), align_of::<T>());
        let claim = format!("sizeof({ty}) == {size} && _Alignof({ty}) == {align}");
        self.claims.push((since, claim));
    }

    pub fn record<T>(&mut self, name: &'static str, members: Vec<Member>) {
        if !ONLY_NESTED.contains(&name) {
            self.size::<T>(since!(), name);
        }
        self.records.insert(name, members);
    }

    pub fn function(&mut self, since: Version, symbol: &'static str, arguments: &[&str]) {
        let claim = format!("HAS_TYPE({symbol}, {})", c_function(arguments));
        self.claims.push((since, claim));
        self.symbols.push((since, symbol));
    }

    fn all() -> Self {
        let mut all = Self::default();
        for registration in inventory::iter::<Registration> {
            registration.0(&mut all);
        }
        all
    }

    /// The claims about the members of `record`, which lies at `path`, `base` bytes into `root`.
    fn members(&self, root: &str, path: &str, base: usize, record: &str) -> Vec<(Version, String)> {
        let mut claims = Vec::new();
        // `spare` stands for bytes that C does not name, or names differently in each version.
        for member in self.records[record]
            .iter()
            .filter(|member| member.name != "spare")
        {
            let (place, offset) = (format!("{path}{}", member.name), base + member.offset);
            if member.ty == ANONYMOUS {
                claims.extend(self.members(root, path, offset, member.ty));
            } else if self.records.contains_key(member.ty) {
                let inner = self.members(root, &format!("{place}."), offset, member.ty);
                claims.extend(
                    inner
                        .into_iter()
                        .map(|(since, claim)| (member.since.max(since), claim)),
                );
            } else {
                let (field, ty, size) = (
                    format!("(({root} *)0)->{place}"),
                    c_type(member.ty),
                    member.size,
                );
                claims.push((
                    member.since,
                    format!("offsetof({root}, {place}) == {offset}"),
                ));
                claims.push((
                    member.since,
                    format!("HAS_TYPE({field}, {ty}) && sizeof({field}) == {size}"),
                ));
            }
        }
        claims
    }

    /// A C file that compiles only if the header agrees with every declaration.
    fn to_c(&self) -> String {
        let mut claims = self.claims.clone();
        for name in self
            .records
            .keys()
            .filter(|name| !ONLY_NESTED.contains(name))
        {
            claims.extend(self.members(name, "", 0, name));
        }
        claims.sort();
        claims.dedup();

        let number =
            |version: Version| u32::from(version.major) * 1000 + u32::from(version.minor) * 10;
        let mut c = String::from(PRELUDE);
        for (since, claim) in claims {
            let since = number(since);
            c += &format!("#if CUDA_VERSION >= {since}\nCLAIM({claim});\n#endif\n");
        }
        // The enum clashes with a name that came earlier than we say.
        for &(since, name) in self.constants.iter().chain(&self.symbols) {
            let since = number(since);
            c += &format!("#if CUDA_VERSION < {since}\nenum {{ {name} }};\n#endif\n");
        }
        // A macro means that a later form, perhaps of the same signature, had replaced the symbol.
        for &(since, symbol) in &self.symbols {
            let since = number(since);
            c += &format!("#if CUDA_VERSION == {since} && defined({symbol})\n");
            c += &format!("#error {symbol} needs its version suffix\n#endif\n");
        }
        c
    }
}

const PRELUDE: &str = "\
#include <stddef.h>
#include <cuda.h>
#define CLAIM(claim) _Static_assert(claim, #claim)
#define HAS_TYPE(value, ...) __builtin_types_compatible_p(__typeof__(value), __VA_ARGS__)
";

fn c_function(arguments: &[&str]) -> String {
    let mut list: Vec<_> = arguments.iter().map(|ty| c_type(ty)).collect();
    if list.is_empty() {
        list.push("void".into());
    }
    format!("CUresult({})", list.join(", "))
}

/// The C spelling of a Rust type.
fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(target) = rust.strip_prefix("*mut") {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*const") {
        return format!("{} const *", c_type(target));
    }
    if let Some((element, length)) = rust
        .strip_prefix('[')
        .and_then(|array| array.split_once(';'))
    {
        return format!("{}[{length}", c_type(element));
    }
    match rust {
        "c_void" => "void",
        "c_char" => "char",
        "u8" => "unsigned char",
        "u16" => "unsigned short",
        "u32" => "unsigned int",
        "u64" => "unsigned long long",
        "usize" => "size_t",
        "i32" => "int",
        "i64" => "long long",
        "f32" => "float",
        same => same,
    }
    .into()
}

/// Compiles `declarations` against the header in `include`, and gives the compiler's complaints.
fn compare(declarations: &Declarations, include: &Path) -> Result<(), String> {
    let header = std::fs::read_to_string(include.join("cuda.h")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("check.c");
    std::fs::write(&file, declarations.to_c()).unwrap();

    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-I"]).arg(include).arg(&file);
    // Later headers declare the symbols that they have replaced only under this switch.
    if !header.contains("#define CUDA_VERSION 12030") {
        cc.arg("-D__CUDA_API_VERSION_INTERNAL");
    }
    let output = cc.output().unwrap();
    if output.status.success() {
        return Ok(());
    }
    Err(String::from_utf8_lossy(&output.stderr).into())
}

fn include_folders() -> Vec<std::path::PathBuf> {
    let folders = std::env::var_os("GRAPHFUSE_CUDA_INCLUDE");
    let folders = folders.expect("GRAPHFUSE_CUDA_INCLUDE must list folders that hold a cuda.h");
    std::env::split_paths(&folders).collect()
}

#[test]
#[ignore = "needs cuda.h: run scripts/check-cuda-h"]
fn every_declaration_agrees_with_cuda_h() {
    let all = Declarations::all();
    for include in include_folders() {
        if let Err(complaints) = compare(&all, &include) {
            panic!("{}:\n{complaints}", include.display());
        }
        let (functions, records) = (all.symbols.len(), all.records.len());
        println!(
            "{functions} entry points and {records} records agree with {}",
            include.display()
        );
    }
}

#[test]
#[ignore = "needs cuda.h: run scripts/check-cuda-h"]
fn each_kind_of_mistake_is_caught() {
    type Mistake = fn(&mut Declarations);
    fn member<'a>(all: &'a mut Declarations, record: &str, index: usize) -> &'a mut Member {
        &mut all.records.get_mut(record).unwrap()[index]
    }
    let mistakes: [(&str, Mistake); 7] = [
        ("CUDA_SUCCESS", |all| {
            all.constant(since!(), "CUDA_SUCCESS", 1u32)
        }),
        ("CUgraphEdgeData", |all| {
            all.size::<u64>(since!(), "CUgraphEdgeData")
        }),
        ("elementSize", |all| {
            member(all, "CUDA_MEMSET_NODE_PARAMS", 3).offset += 4
        }),
        ("clusterDim.y", |all| {
            member(all, "CUclusterDim", 1).ty = "f32"
        }),
        ("cuInit", |all| all.function(since!(), "cuInit", &["i32"])),
        ("cuStreamDestroy", |all| {
            all.function(since!(), "cuStreamDestroy", &["CUstream"])
        }),
        ("cuCtxSynchronize", |all| {
            all.function(since!(12, 4), "cuCtxSynchronize", &[])
        }),
    ];
    let oldest = &include_folders()[0];
    for (named, mistake) in mistakes {
        let mut all = Declarations::all();
        mistake(&mut all);
        let complaints = compare(&all, oldest).expect_err(named);
        assert!(complaints.contains(named), "{complaints}");
    }
}
