//! What declaring needs to know of a module, read once for all its kernels.

use std::collections::BTreeMap;

use super::read::{Kernel, Ptx};

pub(crate) struct Outline {
    /// The architecture. `None` for text that is no module of PTX.
    pub target: Option<i32>,
    pub kernels: BTreeMap<String, KernelOutline>,
}

pub(crate) struct KernelOutline {
    /// `None` if it spells them in a way that we do not follow.
    pub parameters: Option<Vec<Parameter>>,
    /// What its bounds allow in a block, if it has any.
    pub most_threads: Option<u32>,
    /// Whether it has a `griddepcontrol.wait`, or calls a function that may.
    pub may_wait: bool,
}

/// How a parameter's bits are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A floating-point number.
    Float,
    /// An integer or, in PTX, an address that is not seen to be one.
    Integer,
    /// The address of global memory.
    Pointer,
    /// A struct, or bits of no stated type.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Parameter {
    pub size: usize,
    pub class: Class,
}

impl Outline {
    pub fn of(text: &str) -> Self {
        let ptx = Ptx::new(text);
        let outline = |it: &Kernel<'_>| {
            let [head, body] = [&it.head, &it.body].map(|part| &ptx.tokens[part.clone()]);
            let outline = KernelOutline {
                parameters: parameters(head, body),
                most_threads: most_threads(head),
                may_wait: body
                    .windows(2)
                    .any(|it| it == ["griddepcontrol", ".wait"] || it[0] == "call"),
            };
            (it.name.into(), outline)
        };
        Self {
            target: ptx.target(),
            kernels: ptx.kernels.iter().map(outline).collect(),
        }
    }
}

fn parameters(head: &[&str], body: &[&str]) -> Option<Vec<Parameter>> {
    let list = head
        .strip_prefix(&["("])
        .unwrap_or_default()
        .split(|&it| it == ")")
        .next()?;
    let (declarations, pointers) = (
        list.split(|&it| it == ",").filter(|it| !it.is_empty()),
        pointers(body),
    );
    declarations.map(|it| parameter(it, &pointers)).collect()
}

fn most_threads(head: &[&str]) -> Option<u32> {
    let bound = head
        .iter()
        .position(|it| [".maxntid", ".reqntid"].contains(it))?;
    let sizes = head[bound + 1..].iter().filter(|&&it| it != ",");
    sizes
        .map_while(|it| it.parse().ok())
        .reduce(u32::saturating_mul)
}

/// The parameters whose value is first used to make a global address, as compilers do with a pointer.
fn pointers<'a>(body: &[&'a str]) -> Vec<&'a str> {
    let (mut unused, mut found) = (BTreeMap::new(), Vec::new());
    for statement in body.split(|&it| it == ";") {
        match *statement {
            [
                ..,
                "ld",
                ".param",
                ".u64" | ".b64",
                register,
                ",",
                "[",
                name,
                "]",
            ] => _ = unused.insert(register, name),
            [.., "cvta", ".to", ".global", _, _, ",", register] => {
                found.extend(unused.remove(register))
            }
            _ => statement.iter().for_each(|it| _ = unused.remove(it)),
        }
    }
    found
}

/// Of `.param .u64 name` or `.param .align 8 .b8 name[24]`.
fn parameter(declaration: &[&str], pointers: &[&str]) -> Option<Parameter> {
    let (letter, bits) = declaration.iter().find_map(|token| {
        let (letter, digits) = token.strip_prefix('.')?.split_at_checked(1)?;
        Some((letter, digits.parse::<usize>().ok()?))
    })?;
    let (count, class) = match (declaration, letter) {
        ([.., "[", count, "]"], _) => (count.parse().ok()?, Class::Unknown),
        ([.., "]"], _) => return None,
        (_, "f") => (1, Class::Float),
        ([.., name], _) if declaration.contains(&".ptr") || pointers.contains(name) => {
            (1, Class::Pointer)
        }
        (_, "u" | "s") => (1, Class::Integer),
        _ => (1, Class::Unknown),
    };
    let size = (bits / 8).checked_mul(count)?;
    Some(Parameter { size, class })
}
