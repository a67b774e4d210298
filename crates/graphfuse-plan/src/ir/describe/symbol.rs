//! A kernel's symbol as a person would write it.

use std::fmt;

use cpp_demangle::{DemangleOptions, Symbol};

use super::printable;

/// A short symbol can stand for a name of exponential length, so demangling stops here.
const MAX_DEMANGLED_BYTES: usize = 4096;
const MAX_SHOWN_CHARS: usize = 240;

/// The function's name and template arguments, without namespaces, parameters or result.
///
/// The template arguments stay because they are all that tells PyTorch's elementwise kernels apart.
pub(crate) fn readable(symbol: &str) -> String {
    let name = demangle(symbol).map(|name| without_namespaces(&name));
    printable(name.as_deref().unwrap_or(symbol), MAX_SHOWN_CHARS)
}

fn demangle(symbol: &str) -> Option<String> {
    // A bare type such as `f` would demangle too, to `float`.
    if !symbol.starts_with("_Z") || symbol.len() > MAX_DEMANGLED_BYTES {
        return None;
    }
    let mut name = Bounded(String::new());
    let options = DemangleOptions::new().no_params().no_return_type();
    let symbol = Symbol::new(symbol).ok()?;
    let finished = symbol.structured_demangle(&mut name, &options).is_ok();
    (finished || name.0.len() > MAX_DEMANGLED_BYTES).then_some(name.0)
}

fn without_namespaces(name: &str) -> String {
    let mut short = String::new();
    for piece in name
        .replace("(anonymous namespace)::", "")
        .split_inclusive("::")
    {
        let Some(scope) = piece.strip_suffix("::") else {
            return short + piece;
        };
        // The function or class template around a lambda says what the lambda is for.
        let before = scope.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_');
        let keep = before.len() == scope.len() || scope.ends_with(" const");
        short += if keep { piece } else { before };
    }
    short
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
