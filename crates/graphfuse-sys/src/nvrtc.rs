//! Compiling CUDA C with NVRTC, which is loaded at run time and needs no GPU.
//!
//! The environment variable `GRAPHFUSE_NVRTC` names the library file to use. Without it, NVRTC 13
//! and then 12 are looked for on the library path.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use crate::{Version, library};

const LIBRARIES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12"]
};

/// Why CUDA C could not be compiled.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// NVRTC could not be loaded, for this reason.
    #[error(
        "compiling CUDA C needs NVRTC, which could not be loaded ({0})\n\
         help: install the CUDA toolkit or the nvidia-cuda-nvrtc wheel and set GRAPHFUSE_NVRTC to its \
         library file, or pass PTX instead"
    )]
    Absent(String),
    /// NVRTC refused the source or an option.
    #[error("compiling {name} failed with {status}\n{log}")]
    Compile {
        /// The name that the source was given.
        name: String,
        /// NVRTC's name for the failure.
        status: String,
        /// The compiler's messages.
        log: String,
    },
    /// The named input holds a NUL, at this offset in bytes.
    #[error("{0} has a NUL character at byte {1}\nhelp: remove it; NVRTC would stop reading there")]
    Nul(&'static str, usize),
    /// The options made NVRTC produce something other than what was asked for.
    #[error("NVRTC made no {wanted} with these options\nhelp: {help}")]
    NoOutput {
        /// `PTX` or `cubin`.
        wanted: &'static str,
        /// What to change.
        help: &'static str,
    },
}

/// Compiles `source` to PTX. The compiler's messages call it `name`. Options are NVRTC's, such as
/// `--gpu-architecture=compute_75`.
///
/// A driver refuses PTX from an NVRTC newer than itself; see [`compile_cubin`].
pub fn compile(source: &str, name: &str, options: &[&str]) -> Result<String, Error> {
    let program = Program::compile(source, name, options)?;
    let ptx = text(&program.output(program.api.ptx)?);
    if ptx.is_empty() {
        let (wanted, help) = ("PTX", "leave out -dlto and --optix-ir");
        return Err(Error::NoOutput { wanted, help });
    }
    Ok(ptx)
}

/// Compiles `source` to machine code, which any driver of NVRTC's major version can load.
/// `options` must name a real architecture, such as `--gpu-architecture=sm_90`.
pub fn compile_cubin(source: &str, name: &str, options: &[&str]) -> Result<Vec<u8>, Error> {
    let program = Program::compile(source, name, options)?;
    let cubin = program.output(program.api.cubin)?;
    if cubin.is_empty() {
        let (wanted, help) = (
            "cubin",
            "name a real architecture, as in --gpu-architecture=sm_90",
        );
        return Err(Error::NoOutput { wanted, help });
    }
    Ok(cubin)
}

/// The version of the NVRTC in use.
pub fn version() -> Result<Version, Error> {
    Ok(api()?.version)
}

type Status = u32;
type Handle = *mut c_void;
type Strings = *const *const c_char;

/// The pair of calls that reads one product of a compilation.
#[derive(Clone, Copy)]
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
    read: unsafe extern "C" fn(Handle, *mut u8) -> Status,
}

struct Api {
    version: Version,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    create: unsafe extern "C" fn(
        *mut Handle,
        *const c_char,
        *const c_char,
        i32,
        Strings,
        Strings,
    ) -> Status,
    compile: unsafe extern "C" fn(Handle, i32, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    log: Output,
    ptx: Output,
    cubin: Output,
}

fn api() -> Result<&'static Api, Error> {
    static API: OnceLock<Result<Api, Error>> = OnceLock::new();
    let load = || match std::env::var_os("GRAPHFUSE_NVRTC") {
        Some(file) if !file.is_empty() => Api::open(&[file]),
        _ => Api::open(&LIBRARIES.map(OsString::from)),
    };
    API.get_or_init(load).as_ref().map_err(Error::clone)
}

impl Api {
    fn open(files: &[OsString]) -> Result<Self, Error> {
        let mut causes = Vec::new();
        for file in files {
            // SAFETY: the file has NVRTC's name, or the user has said that it is NVRTC.
            match unsafe { library::open(file).map(|library| Self::load(library)) } {
                Ok(Some(api)) => return Ok(api),
                Ok(None) => causes.push(format!("{} is some other library", file.display())),
                Err(cause) => causes.push(cause.to_string()),
            }
        }
        Err(Error::Absent(causes.join("; ")))
    }

    /// # Safety
    /// Any symbol of `library` that is named like one of NVRTC's must be that function.
    unsafe fn load(library: &'static libloading::Library) -> Option<Self> {
        // SAFETY: the types are those of `nvrtc.h`, and `nvrtcVersion` gets valid pointers.
        unsafe {
            let output = |read: &str| {
                Some(Output {
                    size: library::symbol(library, &format!("{read}Size"))?,
                    read: library::symbol(library, read)?,
                })
            };
            let version: unsafe extern "C" fn(*mut i32, *mut i32) -> Status =
                library::symbol(library, "nvrtcVersion")?;
            let (mut major, mut minor) = (0, 0);
            version(&mut major, &mut minor);
            Some(Self {
                version: Version::new(major as u16, minor as u16),
                describe: library::symbol(library, "nvrtcGetErrorString")?,
                create: library::symbol(library, "nvrtcCreateProgram")?,
                compile: library::symbol(library, "nvrtcCompileProgram")?,
                destroy: library::symbol(library, "nvrtcDestroyProgram")?,
                log: output("nvrtcGetProgramLog")?,
                ptx: output("nvrtcGetPTX")?,
                cubin: output("nvrtcGetCUBIN")?,
            })
        }
    }
}

struct Program<'a> {
    api: &'static Api,
    handle: Handle,
    name: &'a str,
}

impl<'a> Program<'a> {
    fn compile(source: &str, name: &'a str, options: &[&str]) -> Result<Self, Error> {
        let c_string =
            |what, text| CString::new(text).map_err(|nul| Error::Nul(what, nul.nul_position()));
        let (c_source, c_name) = (c_string("the source", source)?, c_string("the name", name)?);
        let options = options.iter().map(|option| c_string("an option", option));
        let options = options.collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let (api, handle) = (api()?, null_mut());
        let mut program = Self { api, handle, name };
        let (source, name) = (c_source.as_ptr(), c_name.as_ptr());
        // SAFETY: both strings are terminated, and there are no headers.
        let status = unsafe { (api.create)(&mut program.handle, source, name, 0, null(), null()) };
        program.check(status)?;
        // SAFETY: the program is live, and `pointers` holds that many terminated strings.
        let status =
            unsafe { (api.compile)(program.handle, pointers.len() as i32, pointers.as_ptr()) };
        program.check(status)?;
        Ok(program)
    }

    fn output(&self, output: Output) -> Result<Vec<u8>, Error> {
        self.read(output).map_err(|status| self.failure(status))
    }

    fn read(&self, output: Output) -> Result<Vec<u8>, Status> {
        let mut size = 0;
        // SAFETY: the handle is live, or null, which NVRTC refuses.
        let mut status = unsafe { (output.size)(self.handle, &mut size) };
        let mut bytes = vec![0; size];
        if status == 0 && size > 0 {
            // SAFETY: the buffer has the size that NVRTC asked for.
            status = unsafe { (output.read)(self.handle, bytes.as_mut_ptr()) };
        }
        if status == 0 { Ok(bytes) } else { Err(status) }
    }

    fn check(&self, status: Status) -> Result<(), Error> {
        match status {
            0 => Ok(()),
            _ => Err(self.failure(status)),
        }
    }

    fn failure(&self, status: Status) -> Error {
        // SAFETY: NVRTC returns a static C string for any status.
        let status = unsafe { CStr::from_ptr((self.api.describe)(status)) };
        let log = text(&self.read(self.api.log).unwrap_or_default());
        Error::Compile {
            name: self.name.into(),
            status: status.to_string_lossy().into(),
            log: log.trim_end().into(),
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, or null, which NVRTC refuses. It is not used again.
        unsafe { (self.api.destroy)(&mut self.handle) };
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

#[cfg(test)]
mod tests;
