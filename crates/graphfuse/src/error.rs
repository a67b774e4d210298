//! What went wrong, where, and how to mend it.

use std::fmt;

use graphfuse_plan::room::NoRoom;
use graphfuse_plan::rules::{Rule, Violation};
use graphfuse_sys as sys;

/// The result of a graphfuse call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refusal or a failure. Its text names the place, the rule and the fix.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    entry: Option<usize>,
    broken: Option<(Rule, &'static str)>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input breaks a rule or passes a limit. Nothing was changed.
    Invalid,
    /// The device, or a feature of it, is not there.
    Unavailable,
    /// Memory ran out.
    OutOfMemory,
    /// The call is not possible at this moment or from this place, such as inside a host callback.
    Busy,
    /// A driver call failed.
    Driver,
    /// A host closure, or a kernel's CPU twin, panicked.
    Panicked,
    /// It came from the caller's own code, through [`Error::other`].
    Other,
}

impl Error {
    /// Carries another library's error out of a closure, such as a capture's.
    pub fn other(cause: impl fmt::Display) -> Self {
        Self::plain(ErrorKind::Other, cause.to_string())
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The index of the entry that was refused.
    pub fn entry(&self) -> Option<usize> {
        self.0.entry
    }

    /// The rule that a fill or copy broke.
    pub fn rule(&self) -> Option<Rule> {
        self.0.broken.map(|(rule, _)| rule)
    }

    /// The field that broke the [`rule`](Self::rule).
    pub fn field(&self) -> Option<&str> {
        self.0.broken.map(|(_, field)| field)
    }

    #[cold]
    pub(crate) fn plain(kind: ErrorKind, message: String) -> Self {
        Self(Box::new(Details {
            kind,
            message,
            entry: None,
            broken: None,
        }))
    }

    #[cold]
    pub(crate) fn new(
        kind: ErrorKind,
        problem: impl fmt::Display,
        help: impl fmt::Display,
    ) -> Self {
        Self::plain(kind, format!("{problem}\nhelp: {help}"))
    }

    #[cold]
    pub(crate) fn invalid(problem: impl fmt::Display, help: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, problem, help)
    }

    #[cold]
    pub(crate) fn broken(violation: Violation) -> Self {
        let mut error = Self::plain(ErrorKind::Invalid, violation.to_string());
        error.0.broken = Some((violation.rule, violation.field));
        error
    }

    #[cold]
    pub(crate) fn unavailable(cause: &sys::Error) -> Self {
        Self::plain(ErrorKind::Unavailable, cause.to_string())
    }

    /// Says where it happened.
    #[cold]
    pub(crate) fn at(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    #[cold]
    pub(crate) fn at_entry(mut self, index: usize) -> Self {
        self.0.entry = Some(index);
        self.at(format_args!("entry {index}"))
    }
}

#[doc(hidden)]
impl From<sys::Error> for Error {
    #[cold]
    fn from(cause: sys::Error) -> Self {
        match cause.code() {
            None => Self::unavailable(&cause),
            Some(sys::CUDA_ERROR_OUT_OF_MEMORY) => Self::new(
                ErrorKind::OutOfMemory,
                cause,
                "drop buffers, or see in nvidia-smi what else holds memory",
            ),
            Some(
                sys::CUDA_ERROR_ILLEGAL_ADDRESS
                | sys::CUDA_ERROR_MISALIGNED_ADDRESS
                | sys::CUDA_ERROR_ILLEGAL_INSTRUCTION
                | sys::CUDA_ERROR_ASSERT
                | sys::CUDA_ERROR_LAUNCH_FAILED,
            ) => Self::new(
                ErrorKind::Driver,
                cause,
                "a kernel faulted, and this process can no longer use the GPU; compute-sanitizer shows which",
            ),
            Some(sys::CUDA_ERROR_JIT_COMPILATION_DISABLED) => Self::new(
                ErrorKind::Driver,
                cause,
                "graphfuse's kernels are PTX, which the driver compiles: unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",
            ),
            Some(sys::CUDA_ERROR_JIT_COMPILER_NOT_FOUND) => Self::new(
                ErrorKind::Driver,
                cause,
                "graphfuse's kernels are PTX, which the driver compiles: install its libnvidia-ptxjitcompiler, or pass that into the container",
            ),
            Some(_) => Self::plain(ErrorKind::Driver, cause.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<NoRoom> for Error {
    #[cold]
    fn from(cause: NoRoom) -> Self {
        Self::new(
            ErrorKind::OutOfMemory,
            cause,
            "split the work into smaller batches, and run them in turn",
        )
    }
}

/// So that one `?` serves code that builds descriptors and runs them.
impl From<graphfuse_native::Error> for Error {
    fn from(cause: graphfuse_native::Error) -> Self {
        Self::plain(ErrorKind::Invalid, cause.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// The same text as `Display`, because `unwrap` and `main` show this one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
