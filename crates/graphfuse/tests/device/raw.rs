//! The driver, used directly, as another library in the process would use it.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};

use graphfuse::{Device, Stream};
use graphfuse_sys::*;

pub fn cuda() -> &'static Driver {
    driver().unwrap()
}

/// A function of the driver's that graphfuse has no use for.
///
/// # Safety
/// `F` must be its signature.
pub unsafe fn symbol<F: Copy>(name: &str) -> F {
    let library = if cfg!(windows) {
        "nvcuda.dll"
    } else {
        "libcuda.so.1"
    };
    // SAFETY: the caller promises the signature, and graphfuse keeps the library loaded.
    unsafe {
        let library = libloading::Library::new(library).unwrap();
        *library.get(name.as_bytes()).unwrap()
    }
}

pub fn is_hopper() -> bool {
    let (mut major, asked) = (0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    // SAFETY: the pointer is valid.
    unsafe { cuda().cuDeviceGetAttribute(&mut major, asked, 0) }.unwrap();
    major >= 9
}

pub fn handle(stream: &Stream) -> CUstream {
    CUstream(stream.as_raw().unwrap())
}

/// What another library may leave as a thread's current context.
#[derive(Clone, Copy, Debug)]
pub enum Left {
    Ours,
    Nothing,
    Foreign,
}

impl Left {
    pub const ALL: [Self; 3] = [Self::Ours, Self::Nothing, Self::Foreign];

    /// Runs `work` in this state, where `device` is a GPU. A foreign context is made for it, and destroyed.
    pub fn during<R>(self, device: &Device, work: impl FnOnce() -> R) -> R {
        match self {
            _ if device.ordinal().is_none() => work(),
            Self::Ours => work(),
            Self::Nothing => with_context(CUcontext::NULL, work),
            Self::Foreign => Foreign::new(0).during(work),
        }
    }
}

fn with_context<R>(context: CUcontext, work: impl FnOnce() -> R) -> R {
    let (mut before, mut after) = Default::default();
    // SAFETY: the pointers are valid, and both contexts are live or null.
    unsafe {
        cuda().cuCtxGetCurrent(&mut before).unwrap();
        cuda().cuCtxSetCurrent(context).unwrap();
        let result = work();
        cuda().cuCtxGetCurrent(&mut after).unwrap();
        cuda().cuCtxSetCurrent(before).unwrap();
        assert!(
            context.is_null() || after == context,
            "the other library's context stays current"
        );
        result
    }
}

/// Another library's context on the first GPU.
pub struct Foreign(pub CUcontext);

impl Foreign {
    pub fn new(flags: u32) -> Self {
        type Create = unsafe extern "system" fn(*mut CUcontext, u32, CUdevice) -> i32;
        let mut context = CUcontext::NULL;
        // SAFETY: this is the function's signature, and the pointers are valid.
        unsafe {
            assert_eq!(
                symbol::<Create>("cuCtxCreate_v2")(&mut context, flags, 0),
                0
            );
            cuda().cuCtxPopCurrent(&mut CUcontext::default()).unwrap();
        }
        Self(context)
    }

    pub fn during<R>(&self, work: impl FnOnce() -> R) -> R {
        with_context(self.0, work)
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: this is the function's signature, and we made the context.
        unsafe { symbol::<unsafe extern "system" fn(CUcontext) -> i32>("cuCtxDestroy_v2")(self.0) };
    }
}

/// A graph that was captured in the strictest mode, of which only the instance is left.
pub struct Captured {
    exec: CUgraphExec,
    pub nodes: usize,
}

impl Captured {
    pub fn new(
        stream: CUstream,
        work: impl FnOnce() -> graphfuse::Result<()>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let (mut graph, mut exec, mut nodes) = (CUgraph::NULL, CUgraphExec::NULL, 0);
        // SAFETY: the stream is live, and the pointers are valid.
        unsafe {
            cuda().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let done = work();
            let ended = cuda().cuStreamEndCapture(stream, &mut graph);
            done?;
            ended?;
            cuda().cuGraphGetNodes(graph, std::ptr::null_mut(), &mut nodes)?;
            cuda().cuGraphInstantiateWithFlags(&mut exec, graph, 0)?;
            cuda().cuGraphDestroy(graph)?;
        }
        Ok(Self { exec, nodes })
    }

    pub fn run(&self, stream: CUstream) -> Result<(), Error> {
        // SAFETY: graphfuse promises that the graph keeps its memory alive.
        unsafe {
            cuda().cuGraphLaunch(self.exec, stream)?;
            cuda().cuStreamSynchronize(stream)
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: the instance is ours.
        unsafe { cuda().cuGraphExecDestroy(self.exec) }.unwrap();
    }
}

/// Holds a GPU stream still until the result is dropped, or for five seconds.
pub fn stall(stream: &Stream) -> Sender<()> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: this is the box from below.
        let receiver = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) };
        _ = receiver.recv_timeout(std::time::Duration::from_secs(5));
    }
    let (sender, receiver) = channel::<()>();
    if let Some(raw) = stream.as_raw() {
        // SAFETY: the stream is live, and the function takes the box.
        unsafe {
            cuda().cuLaunchHostFunc(
                CUstream(raw),
                Some(wait),
                Box::into_raw(Box::new(receiver)).cast(),
            )
        }
        .unwrap();
    }
    sender
}

pub const BLOCK: usize = 2 << 20;

/// Maps the blocks of physical memory with these numbers `pitch` apart, with nothing mapped around them.
pub fn map_blocks(numbers: &[usize], pitch: usize) -> u64 {
    let location = CUmemLocation {
        type_: CU_MEM_LOCATION_TYPE_DEVICE,
        id: 0,
    };
    let access = CUmemAccessDesc {
        location,
        flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // A `CUmemAllocationProp`: pinned, with no handle type, on device 0.
    let properties: [u64; 4] = [1, 1, 0, 0];
    let (mut base, mut blocks, bytes) = (0, vec![0; numbers.len()], pitch * (numbers.len() + 2));
    // SAFETY: these are the signatures of the driver's functions, which graphfuse has no use for.
    unsafe {
        type Create = unsafe extern "system" fn(&mut u64, usize, &[u64; 4], u64) -> u32;
        type Reserve = unsafe extern "system" fn(&mut u64, usize, usize, u64, u64) -> u32;
        type Map = unsafe extern "system" fn(u64, usize, usize, u64, u64) -> u32;
        type Allow = unsafe extern "system" fn(u64, usize, &CUmemAccessDesc, usize) -> u32;
        for block in &mut blocks {
            assert_eq!(
                symbol::<Create>("cuMemCreate")(block, BLOCK, &properties, 0),
                0
            );
        }
        assert_eq!(
            symbol::<Reserve>("cuMemAddressReserve")(&mut base, bytes, 0, 0, 0),
            0
        );
        base += pitch as u64;
        for (address, &number) in (base..).step_by(pitch).zip(numbers) {
            assert_eq!(
                symbol::<Map>("cuMemMap")(address, BLOCK, 0, blocks[number], 0),
                0
            );
            assert_eq!(
                symbol::<Allow>("cuMemSetAccess")(address, BLOCK, &access, 1),
                0
            );
        }
    }
    base
}
