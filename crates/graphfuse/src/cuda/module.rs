//! Users' modules and kernels, loaded into a context.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use graphfuse_sys::*;

use super::Context;
use crate::kernel::volume;
use crate::{Error, ErrorKind, Launch, Result};

pub(crate) struct LoadedModule {
    context: &'static Context,
    raw: CUmodule,
}

/// A kernel, with the limits on its launches.
pub(crate) struct LoadedFunction {
    pub module: Arc<LoadedModule>,
    pub raw: CUfunction,
    pub cluster: [i32; 3],
    most_threads: u32,
    most_shared: u32,
}

/// The cluster size that a kernel was compiled with, or zeros. Driver 580 lets an instance's node take
/// a kernel with another, and then runs it in the old clusters.
///
/// # Safety
/// The function must be live or, if it is null, the kernel.
pub(crate) unsafe fn compiled_cluster(
    context: &Context,
    function: CUfunction,
    kernel: CUkernel,
) -> [i32; 3] {
    let axes = [
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    ];
    axes.map(|axis| {
        let mut size = 0;
        // SAFETY: passed on to the caller. On a GPU without clusters, the size stays zero.
        _ = unsafe {
            match function.is_null() {
                false => context.driver.cuFuncGetAttribute(&mut size, axis, function),
                true => {
                    (context.driver).cuKernelGetAttribute(&mut size, axis, kernel, context.device)
                }
            }
        };
        size
    })
}

impl Context {
    /// The 90 of `sm_90`.
    pub fn architecture(&self) -> Result<i32> {
        Ok(10 * self.major + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }
}

impl LoadedModule {
    /// # Safety
    /// `image` must be text that ends in a zero, or a whole cubin or fatbin.
    pub unsafe fn new(context: &'static Context, image: &[u8]) -> Result<Self> {
        let (mut raw, mut log) = (CUmodule::NULL, [0u8; 4096]);
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values: [*mut c_void; 2] = [
            log.as_mut_ptr().cast(),
            without_provenance_mut(log.len() - 1),
        ];
        // SAFETY: passed on to the caller. The log has the room that we state.
        let loaded = unsafe {
            context.enter_relaxed()?.cuModuleLoadDataEx(
                &mut raw,
                image.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        let Err(cause) = loaded else {
            return Ok(Self { context, raw });
        };
        let help = match cause.code() {
            Some(CUDA_ERROR_INVALID_PTX | CUDA_ERROR_INVALID_IMAGE | CUDA_ERROR_INVALID_SOURCE) => {
                "pass the compiler's output whole; CUDA C goes to Module::from_cuda".into()
            }
            Some(CUDA_ERROR_NO_BINARY_FOR_GPU) => {
                format!("compile it for sm_{}, or pass PTX", context.architecture()?)
            }
            Some(CUDA_ERROR_UNSUPPORTED_PTX_VERSION) => {
                format!(
                    "compile it with a toolkit no newer than {}",
                    context.driver.version()
                )
            }
            _ => return Err(cause.into()),
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        let problem = format!("{cause}\n{}", log.to_string_lossy());
        Err(Error::invalid(problem.trim_end(), help))
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        let Self { context, raw } = *self;
        // SAFETY: the module is ours, and its last launch has ended.
        context.retire(move || _ = unsafe { context.driver.cuModuleUnload(raw) });
    }
}

impl LoadedFunction {
    pub fn new(module: Arc<LoadedModule>, name: &str) -> Result<Self> {
        let missing = || {
            Error::invalid(
                "the module has no kernel of this name",
                "mark the kernel extern \"C\", or give its mangled symbol",
            )
        };
        let (context, mut raw) = (module.context, CUfunction::NULL);
        let (driver, name) = (
            context.enter_relaxed()?,
            CString::new(name).map_err(|_| missing())?,
        );
        // SAFETY: the module is live, and the pointers are valid.
        match unsafe { driver.cuModuleGetFunction(&mut raw, module.raw, name.as_ptr()) } {
            Err(cause) if cause.code() == Some(CUDA_ERROR_NOT_FOUND) => return Err(missing()),
            other => other?,
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the function is live, and the pointer valid.
            unsafe { driver.cuFuncGetAttribute(&mut value, which, raw) }.map(|()| value)
        };
        let most_shared = (context
            .attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?)
        .max(context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?)
            - attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        // This only lifts the limit of 48 KiB. A launch takes what it asks for.
        // SAFETY: the function is live.
        unsafe {
            driver.cuFuncSetAttribute(
                raw,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                most_shared,
            )
        }?;
        Ok(Self {
            most_threads: attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u32,
            most_shared: most_shared as u32,
            // SAFETY: the function is live.
            cluster: unsafe { compiled_cluster(context, raw, CUkernel::NULL) },
            module,
            raw,
        })
    }

    /// `None` if the driver is too old to tell.
    pub fn parameter_sizes(&self) -> Option<Vec<usize>> {
        let (driver, mut sizes) = (self.module.context.enter_relaxed().ok()?, Vec::new());
        loop {
            let mut size = 0;
            // SAFETY: the function is live, and the pointers are valid.
            match unsafe { driver.cuFuncGetParamInfo(self.raw, sizes.len(), &mut 0, &mut size) } {
                Ok(()) => sizes.push(size),
                Err(end) => return (end.code() == Some(CUDA_ERROR_INVALID_VALUE)).then_some(sizes),
            }
        }
    }

    /// The rules that depend on this kernel and its GPU, for a launch that has passed the others.
    #[inline(always)]
    pub fn check(&self, launch: &Launch) -> Result<()> {
        let threads = launch.block.iter().product::<u32>();
        if threads > self.most_threads {
            return Err(Error::invalid(
                format_args!(
                    "block has {threads} threads, but the kernel's registers and bounds allow {}",
                    self.most_threads
                ),
                "use more blocks of fewer threads",
            ));
        }
        if launch.shared_bytes > self.most_shared {
            return Err(Error::invalid(
                format_args!(
                    "shared_bytes is {}, but this GPU leaves the kernel {}",
                    launch.shared_bytes, self.most_shared
                ),
                "use smaller tiles",
            ));
        }
        match launch.has_attributes() {
            true => self.check_attributes(launch, threads),
            false => Ok(()),
        }
    }

    fn check_attributes(&self, launch: &Launch, threads: u32) -> Result<()> {
        let context = self.module.context;
        if launch.cluster.is_some() && context.attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? == 0 {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!("cluster is set, but the {} has no clusters", context.name),
                "leave it out, or use a GPU of compute capability 9.0 or later",
            ));
        }
        if launch.cooperative {
            let (mut each, shared) = (0, launch.shared_bytes as usize);
            // SAFETY: the function is live, and the pointer valid.
            unsafe {
                (context.enter_relaxed()?).cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut each,
                    self.raw,
                    threads as i32,
                    shared,
                )
            }?;
            let resident = each * context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            if volume(launch.grid) > resident as u64 {
                return Err(Error::invalid(
                    format_args!(
                        "grid has {} blocks, but a cooperative launch needs them resident, and {resident} fit",
                        volume(launch.grid)
                    ),
                    "use fewer blocks, and loop inside the kernel",
                ));
            }
        }
        Ok(())
    }
}
