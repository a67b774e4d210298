//! Finding the driver and starting it.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fmt;
use std::sync::OnceLock;

use crate::error::Texts;
use crate::*;

const LIBRARY: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

/// The CUDA driver, initialised. Each method is the C function of the same name.
pub struct Driver {
    version: Version,
    pub(crate) texts: &'static Texts,
    pub(crate) context: context::Table,
    pub(crate) copy: copy::Table,
    pub(crate) exec: exec::Table,
    pub(crate) fill: fill::Table,
    pub(crate) graph: graph::Table,
    pub(crate) launch: launch::Table,
    pub(crate) mem_op: mem_op::Table,
    pub(crate) memory: memory::Table,
    pub(crate) module: module::Table,
    pub(crate) node: node::Table,
    pub(crate) stream: stream::Table,
}

/// The driver, or why there is no GPU to use. The first call's outcome holds for the process.
#[inline]
pub fn driver() -> Result<&'static Driver, Error> {
    static DRIVER: OnceLock<Result<Driver, Error>> = OnceLock::new();
    // SAFETY: the library of this name is the CUDA driver.
    let open = || unsafe { Driver::open(LIBRARY.as_ref()) };
    DRIVER.get_or_init(open).as_ref().map_err(Error::clone)
}

impl Driver {
    /// The newest CUDA version that this driver supports.
    #[inline]
    pub fn version(&self) -> Version {
        self.version
    }

    /// # Safety
    /// `file`, if it exists, must be the CUDA driver.
    pub(crate) unsafe fn open(file: &OsStr) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the library.
        let mut driver = unsafe {
            let library = library::open(file).map_err(|cause| {
                Error::unavailable(
                    format_args!("no NVIDIA driver was found ({cause})"),
                    "install the NVIDIA driver or, in a container, pass the GPU in (docker run --gpus all)",
                    None,
                )
            })?;
            Self {
                version: Version::new(0, 0),
                texts: Box::leak(Box::new(Texts::load(library))),
                context: context::Table::load(library),
                copy: copy::Table::load(library),
                exec: exec::Table::load(library),
                fill: fill::Table::load(library),
                graph: graph::Table::load(library),
                launch: launch::Table::load(library),
                mem_op: mem_op::Table::load(library),
                memory: memory::Table::load(library),
                module: module::Table::load(library),
                node: node::Table::load(library),
                stream: stream::Table::load(library),
            }
        };

        let mut number = 0;
        // SAFETY: the pointer is valid, and this call needs no `cuInit`.
        unsafe { driver.cuDriverGetVersion(&mut number) }.map_err(explain)?;
        driver.version = Version::decode(number);
        if driver.version < Version::OLDEST {
            let (found, oldest) = (driver.version, Version::OLDEST);
            return Err(Error::unavailable(
                format_args!(
                    "the NVIDIA driver is too old: it supports CUDA {found}, and {oldest} is needed"
                ),
                "update the driver to release 545 or newer",
                None,
            ));
        }

        // SAFETY: it takes no pointer, and may be called any number of times from any thread.
        unsafe { driver.cuInit(0) }.map_err(explain)?;
        Ok(driver)
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver(CUDA {})", self.version)
    }
}

/// Puts a failure to start in plain words.
fn explain(cause: Error) -> Error {
    let (reason, help) = match cause.code() {
        Some(CUDA_ERROR_NO_DEVICE) => (
            "the NVIDIA driver sees no GPU",
            "check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it",
        ),
        Some(CUDA_ERROR_STUB_LIBRARY) => (
            "the CUDA toolkit's stub was loaded in place of the NVIDIA driver",
            "take the toolkit's stubs folder off the library path",
        ),
        Some(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) => (
            "the NVIDIA driver's library and kernel module are of different versions",
            "reboot after a driver update, or take an old cuda-compat folder off the library path",
        ),
        None => (
            "the library that was loaded is not the NVIDIA driver",
            "look for a stray copy on the library path",
        ),
        Some(_) => (
            "the NVIDIA driver did not start",
            "check that nvidia-smi works, and that this process was not forked from one that used CUDA",
        ),
    };
    match cause.code() {
        None => Error::unavailable(reason, help, None),
        code => Error::unavailable(format_args!("{reason} ({cause})"), help, code),
    }
}

#[cfg(all(test, unix))]
mod tests;
