//! Why the driver could not be loaded, or a call failed.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt;
use std::sync::Arc;

use crate::*;

/// A failed driver call, or the reason that there is no GPU.
///
/// Making one for a call allocates nothing, so polling for [`CUDA_ERROR_NOT_READY`] is cheap.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Reason);

#[derive(Clone, Debug, thiserror::Error)]
enum Reason {
    #[error("{} failed with {}", .entry.name, .texts.describe(*.code))]
    Call {
        entry: &'static Entry,
        code: CUresult,
        texts: &'static Texts,
    },
    #[error(
        "{} needs a driver for CUDA {} or newer, and this one, for CUDA {found}, lacks it\n\
         help: update the NVIDIA driver",
        .entry.name, .entry.since
    )]
    Missing {
        entry: &'static Entry,
        found: Version,
    },
    #[error("{message}")]
    Unavailable {
        message: Arc<str>,
        code: Option<CUresult>,
    },
}

impl Error {
    /// The status that the driver returned, unless the failure came before any call.
    pub fn code(&self) -> Option<CUresult> {
        match self.0 {
            Reason::Call { code, .. } => Some(code),
            Reason::Missing { .. } => None,
            Reason::Unavailable { code, .. } => code,
        }
    }

    /// The version that the call needs, if it failed because this driver lacks the entry point.
    pub fn needed_version(&self) -> Option<Version> {
        match self.0 {
            Reason::Missing { entry, .. } => Some(entry.since),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn call(entry: &'static Entry, code: CUresult, texts: &'static Texts) -> Self {
        Self(Reason::Call { entry, code, texts })
    }

    #[cold]
    pub(crate) fn missing(entry: &'static Entry, found: Version) -> Self {
        Self(Reason::Missing { entry, found })
    }

    pub(crate) fn unavailable(
        reason: impl fmt::Display,
        help: &str,
        code: Option<CUresult>,
    ) -> Self {
        let message = format!("{reason}\nhelp: {help}").into();
        Self(Reason::Unavailable { message, code })
    }
}

/// What an error says about an entry point.
#[derive(Debug)]
pub(crate) struct Entry {
    pub name: &'static str,
    pub since: Version,
}

type Lookup = Option<unsafe extern "system" fn(CUresult, *mut *const c_char) -> CUresult>;

/// The driver's words for its status codes. They work before `cuInit`, and after it has failed.
#[derive(Debug)]
pub(crate) struct Texts {
    name: Lookup,
    text: Lookup,
}

impl Texts {
    /// # Safety
    /// `library` must be the CUDA driver.
    pub(crate) unsafe fn load(library: &'static libloading::Library) -> Self {
        // SAFETY: `Lookup` is the signature of both.
        unsafe {
            Self {
                name: library::symbol(library, "cuGetErrorName"),
                text: library::symbol(library, "cuGetErrorString"),
            }
        }
    }

    fn describe(&self, code: CUresult) -> String {
        let ask = |lookup: Lookup| {
            let mut text = std::ptr::null();
            // SAFETY: the call takes any code, and writes null or a static C string.
            unsafe {
                let found = lookup?(code, &mut text) == CUDA_SUCCESS && !text.is_null();
                found.then(|| CStr::from_ptr(text).to_string_lossy())
            }
        };
        match (ask(self.name), ask(self.text)) {
            (Some(name), Some(text)) => format!("{name}: {text}"),
            _ => format!("{code:?}"),
        }
    }
}

register! { all =>
    for symbol in ["cuGetErrorName", "cuGetErrorString"] {
        all.function(since!(), symbol, &["CUresult", "*mut *const c_char"]);
    }
}
