//! Shared libraries that stay loaded until the process ends.
#![allow(unsafe_code)]

use std::ffi::OsStr;

use libloading::Library;

/// Loads a library for good: NVIDIA's run threads of their own, and hand out static strings.
///
/// # Safety
/// Loading runs the library's initialisers, which must be sound.
pub(crate) unsafe fn open(file: &OsStr) -> Result<&'static Library, libloading::Error> {
    // SAFETY: the caller vouches for the library.
    unsafe { Library::new(file) }.map(|library| &*Box::leak(Box::new(library)))
}

/// Looks up a function.
///
/// # Safety
/// `F` must be a function pointer with the signature of the symbol `name`.
pub(crate) unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library outlives any copy of the pointer.
    unsafe { library.get::<F>(name.as_bytes()) }
        .ok()
        .map(|symbol| *symbol)
}
