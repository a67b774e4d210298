//! Making a kernel wait for the one before it, as a dependent launch requires.
//!
//! The wait becomes the kernel's first instruction, so it precedes every access on every path. The
//! assembler may still move a non-coherent load above it, so those become ordinary loads.

use std::collections::HashMap;
use std::ops::Range;

use super::read::{Ptx, is_name};
use crate::{Error, Result};

/// The first architecture that has the instruction.
pub(crate) const FIRST_TO_WAIT: i32 = 90;
/// The first version of PTX that has it.
const FIRST_VERSION: u16 = 78;
/// Code for an older architecture runs each warp in lockstep, also on a newer GPU.
const FIRST_WITHOUT_LOCKSTEP: i32 = 70;

/// What lets threads see one another's progress.
const COOPERATION: [&str; 7] = [
    ".shared",
    ".volatile",
    "shfl",
    "vote",
    "activemask",
    "bar",
    "barrier",
];
const TEXTURES: [&str; 3] = ["tex", "tld4", "suld"];
/// The beginnings of the names of the compiler's own tables and strings, and of its two reporting calls.
const HARMLESS: [&str; 5] = ["__cudart_", "$str", "__unnamed_", "vprintf", "__assertfail"];

const BY_HAND: &str = "call cudaGridDependencySynchronize in the kernel and declare it with waits, or leave insert_wait out";

fn unproven(reason: impl std::fmt::Display, help: &str) -> Error {
    Error::invalid(
        format_args!("a wait cannot be inserted, because {reason}"),
        help,
    )
}

impl Ptx<'_> {
    /// A module of this kernel alone, which waits first and otherwise does what it did.
    pub fn with_wait(&self, name: &str) -> Result<String> {
        let (Some(target), Some(_)) = (self.target(), self.kernel(name)) else {
            let help = "pass the compiler's output whole, and give the kernel's symbol";
            return Err(unproven("the text is not PTX with such a kernel", help));
        };
        let others = self.kernels.iter().filter(|it| it.name != name);
        let (mut kept, mut next) = (Vec::new(), 0);
        for whole in others.clone().map(|it| &it.whole) {
            kept.push(std::mem::replace(&mut next, whole.end)..whole.start);
        }
        kept.push(next..self.tokens.len());
        let tokens = Vec::from_iter(kept.iter().flat_map(|it| &self.tokens[it.clone()]).copied());
        check_instructions(&tokens, target)?;
        check_symbols(&tokens, others.map(|it| it.name))?;
        Ok(self.rewritten(&kept))
    }

    /// The module with every kernel waiting first, for code that is known to allow it.
    pub fn with_all_waiting(&self) -> String {
        self.rewritten(std::slice::from_ref(&(0..self.tokens.len())))
    }

    /// The text of the `kept` tokens, which are those of a module.
    fn rewritten(&self, kept: &[Range<usize>]) -> String {
        let mut changes = HashMap::new();
        if let Some(at) = self
            .after(".version")
            .filter(|_| self.version() < Some(FIRST_VERSION))
        {
            changes.extend([(at, "7.8"), (at + 1, "")]);
        }
        if self.target() < Some(FIRST_TO_WAIT) {
            changes.extend(self.after(".target").map(|at| (at, "sm_90")));
        }
        changes
            .extend((self.kernels.iter()).map(|it| (it.body.start - 1, "{ griddepcontrol.wait;")));

        let offset = |token: &str| token.as_ptr().addr() - self.text.as_ptr().addr();
        let mut text = String::with_capacity(self.text.len());
        for at in kept.iter().cloned().flatten() {
            let (token, next) = (self.tokens[at], self.tokens.get(at + 1).copied());
            text += match token {
                ".nc" => "",
                "ldu" if next.is_some_and(|it| it.starts_with('.')) => "ld",
                _ => changes.get(&at).unwrap_or(&token),
            };
            text += &self.text[offset(token) + token.len()..next.map_or(self.text.len(), offset)];
        }
        text
    }
}

fn check_instructions(tokens: &[&str], target: i32) -> Result<()> {
    let mut depth = 0;
    for pair in tokens.windows(2) {
        depth += i64::from(pair[0] == "{") - i64::from(pair[0] == "}");
        let is_instruction = depth > 0 && pair.iter().any(|it| it.starts_with('.'));
        match pair {
            ["#", _] => {
                return Err(unproven(
                    "the text has a preprocessor's line",
                    "preprocess it first",
                ));
            }
            [",", "debug"] => {
                return Err(unproven(
                    "the code is built for debugging",
                    "compile it without -G",
                ));
            }
            [it, _] if is_instruction && TEXTURES.contains(it) => {
                let reason = format_args!(
                    "it reads a texture or surface with {it}, which the wait does not order"
                );
                return Err(unproven(
                    reason,
                    "read a buffer instead, or leave insert_wait out",
                ));
            }
            [it, _]
                if is_instruction
                    && target < FIRST_WITHOUT_LOCKSTEP
                    && COOPERATION.contains(it) =>
            {
                let reason = format_args!(
                    "its threads cooperate through {it}, and may count on the lockstep of sm_{target}, which code with a wait lacks"
                );
                return Err(unproven(reason, "compile it for compute_70 or later"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The kernel moves to a module of its own, where it would have its own copy of each variable.
fn check_symbols<'a>(tokens: &[&'a str], mut kernels: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut mentions = HashMap::<_, usize>::new();
    tokens
        .iter()
        .for_each(|&it| *mentions.entry(it).or_default() += 1);
    if let Some(other) = kernels.find(|it| mentions.contains_key(it)) {
        return Err(unproven(
            format_args!("it refers to the kernel {other}"),
            BY_HAND,
        ));
    }
    for statement in tokens.split(|it| [";", "{", "}", "="].contains(it)) {
        let Some(at) = statement
            .iter()
            .position(|it| [".global", ".func"].contains(it))
        else {
            continue;
        };
        // In an instruction or a parameter, .global comes after its name or within parentheses.
        let before = statement[..at].last().copied().unwrap_or(".visible");
        let what = match (before, statement[at]) {
            (".extern", ".func") => "calls the outside function",
            (".visible" | ".extern" | ".weak" | ".common", ".global") => "uses the global variable",
            (_, ".global") if !is_name(before) && !before.starts_with('.') => {
                "uses the global variable"
            }
            _ => continue,
        };
        let mut depth = 0;
        let used = statement[at..].iter().find(|&&it| {
            depth += i32::from(it == "(") - i32::from(it == ")");
            depth == 0
                && is_name(it)
                && mentions[it] > 1
                && !HARMLESS.iter().any(|start| it.starts_with(start))
        });
        if let Some(name) = used {
            return Err(unproven(format_args!("it {what} {name}"), BY_HAND));
        }
    }
    Ok(())
}
