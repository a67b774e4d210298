//! Cutting PTX text into tokens, and finding its kernels.

use std::ops::Range;

/// Text that may or may not be PTX.
pub(crate) struct Ptx<'a> {
    pub(super) text: &'a str,
    /// Without comments. Each modifier is a token of its own, with its dot.
    pub(super) tokens: Vec<&'a str>,
    pub(super) kernels: Vec<Kernel<'a>>,
}

/// Its ranges count tokens.
pub(super) struct Kernel<'a> {
    pub name: &'a str,
    pub whole: Range<usize>,
    /// The parameters, and the directives after them.
    pub head: Range<usize>,
    /// Between the braces.
    pub body: Range<usize>,
}

fn is_in_name(it: char) -> bool {
    it.is_ascii_alphanumeric() || matches!(it, '_' | '$' | '%')
}

/// Whether the token names a register, a variable, a function or an instruction.
pub(super) fn is_name(token: &str) -> bool {
    token.starts_with(|it| is_in_name(it) && !it.is_ascii_digit())
}

fn tokens(mut rest: &str) -> Vec<&str> {
    let mut all = Vec::new();
    loop {
        rest = rest.trim_start();
        let through = |skip: usize, end: &str| {
            (rest[skip..].find(end)).map_or(rest.len(), |at| skip + at + end.len())
        };
        let (len, is_token) = match rest.chars().next() {
            None => return all,
            Some('/') if rest.starts_with("//") => (through(2, "\n"), false),
            Some('/') if rest.starts_with("/*") => (through(2, "*/"), false),
            Some('"') => (through(1, "\""), true),
            Some(first) if first == '.' || is_in_name(first) => {
                let end = rest[1..].find(|it| !is_in_name(it));
                (end.map_or(rest.len(), |at| at + 1), true)
            }
            Some(other) => (other.len_utf8(), true),
        };
        all.extend(is_token.then(|| &rest[..len]));
        rest = &rest[len..];
    }
}

/// The kernel whose `.entry` is token `at`. If it has no body, the error is where the search ended.
fn kernel<'a>(tokens: &[&'a str], at: usize) -> Result<Kernel<'a>, usize> {
    let is_end =
        |&it: &usize| tokens[it] == "{" || tokens[it] == ";" && !tokens[it - 1].ends_with('"');
    let open = (at + 2..tokens.len()).find(is_end).ok_or(tokens.len())?;
    let mut depth = 0;
    let close = (open..tokens.len()).find(|&it| {
        depth += i64::from(tokens[it] == "{") - i64::from(tokens[it] == "}");
        depth == 0
    });
    let close = close.ok_or(tokens.len())?;
    let has_linkage = tokens[..at]
        .last()
        .is_some_and(|it| [".visible", ".weak"].contains(it));
    (close > open).then_some(()).ok_or(close)?;
    Ok(Kernel {
        name: tokens[at + 1],
        whole: at - usize::from(has_linkage)..close + 1,
        head: at + 2..open,
        body: open + 1..close,
    })
}

impl<'a> Ptx<'a> {
    pub fn new(text: &'a str) -> Self {
        let (tokens, mut kernels, mut at) = (tokens(text), Vec::new(), 0);
        while at < tokens.len() {
            at = match (tokens[at] == ".entry").then(|| kernel(&tokens, at)) {
                Some(Ok(found)) => {
                    let end = found.whole.end;
                    kernels.push(found);
                    end
                }
                Some(Err(end)) => end,
                None => at + 1,
            };
        }
        Self {
            text,
            tokens,
            kernels,
        }
    }

    pub(super) fn kernel(&self, name: &str) -> Option<&Kernel<'a>> {
        self.kernels.iter().find(|it| it.name == name)
    }

    /// The place of what follows a directive of the whole module.
    pub(super) fn after(&self, directive: &str) -> Option<usize> {
        let at = self.tokens.iter().position(|&it| it == directive)? + 1;
        (at + 1 < self.tokens.len()).then_some(at)
    }

    /// The 78 of `.version 7.8`.
    pub(super) fn version(&self) -> Option<u16> {
        let at = self.after(".version")?;
        let (major, minor) = (self.tokens[at], self.tokens[at + 1].strip_prefix('.')?);
        Some(10 * u16::from(major.parse::<u8>().ok()?) + u16::from(minor.parse::<u8>().ok()?))
    }

    /// The 90 of `.target sm_90a`. `None` for text that is no module of PTX.
    pub fn target(&self) -> Option<i32> {
        self.version()?;
        let (_, number) = self.tokens[self.after(".target")?].split_once('_')?;
        number.trim_end_matches(char::is_alphabetic).parse().ok()
    }
}
