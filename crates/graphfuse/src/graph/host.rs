//! Closures that run on the host, in a graph's order.
//!
//! Nothing stops another stream from writing pinned memory while the driver's thread runs a closure.
//! So on a GPU the closure never borrows that memory: it works on a private copy.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use graphfuse_plan::Op;
use graphfuse_plan::graph::{Accesses, Kind, Place};

use super::{Payload, Work};
use crate::cuda::{Retiring, as_callback};
use crate::device::State;
use crate::kernel::{Arguments, Checked, Reader, Span};
use crate::{Device, Error, ErrorKind, Result, Signature, cpu, lock};

pub(crate) struct Host {
    state: &'static State,
    arguments: Arguments,
    /// The node, for the message after a panic.
    pub label: OnceLock<String>,
    running: Mutex<Running>,
}

struct Running {
    closure: Box<dyn FnMut(Reader<'_>) + Send>,
    /// On a GPU, room for a copy of each buffer.
    copies: Vec<Line>,
}

/// Aligned for any element.
#[derive(Clone, Copy)]
#[repr(C, align(256))]
struct Line([u8; 256]);

fn lines(span: &Span) -> usize {
    span.bytes().div_ceil(size_of::<Line>())
}

/// Runs users' code where it may neither unwind nor call the driver.
pub(crate) fn guarded(what: &str, code: impl FnOnce()) -> Result<()> {
    as_callback(|| {
        catch_unwind(AssertUnwindSafe(code)).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text
                .or(panic.downcast_ref().copied())
                .unwrap_or("no message");
            let problem = format!("{what} panicked: {text}");
            // Its drop could panic again.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
            let help = "the graph can run again, but what this launch wrote is incomplete";
            Error::new(ErrorKind::Panicked, problem, help)
        })
    })
}

impl Work {
    pub fn host<S: Signature>(
        device: &Device,
        args: S::Args<'_>,
        declared: bool,
        mut closure: impl FnMut(S::Views<'_>) + Send + 'static,
    ) -> Result<Self> {
        let args = Checked::<S>::new(device, &args)?;
        let (arguments, memory) = (Arguments::new(args), args.memory());
        if let Some(index) = memory.iter().position(|it| it.place != Place::Pinned) {
            return Err(Error::invalid(
                format_args!("buffer {index} is device memory, which a host closure cannot see"),
                "copy it to or from a buffer from alloc_pinned, and pass that",
            ));
        }
        let mut copies = Vec::new();
        if device.context().is_some() {
            let len = arguments.spans().map(|span| lines(&span)).sum();
            copies.try_reserve_exact(len).map_err(|_| {
                let problem = "the host cannot allocate the closure's copy of its buffers";
                Error::new(ErrorKind::OutOfMemory, problem, "pass smaller slices")
            })?;
            copies.resize(len, Line([0; 256]));
        }
        // SAFETY: it is only called below, with arguments of `S` that are lent meanwhile.
        let closure = Box::new(move |reader: Reader<'_>| closure(unsafe { S::views(reader) }));
        let mut accesses = Accesses::default();
        args.list(&mut accesses);
        let kind = Kind::Host(declared.then(|| Arc::new(accesses)));
        let host = Host {
            state: device.state,
            arguments,
            label: OnceLock::new(),
            running: Mutex::new(Running { closure, copies }),
        };
        let host = Arc::new(Retiring::new(device.context(), host));
        Ok(Self::new(kind, Payload::Host(host), memory))
    }
}

impl Host {
    /// # Safety
    /// The node must be the CPU's, and its memory locked.
    pub unsafe fn run_on_cpu(&self) -> Result<()> {
        let closure = &mut lock(&self.running).closure;
        guarded("the host closure", || closure(self.arguments.reader()))
    }

    /// What the driver calls.
    ///
    /// # Safety
    /// `host` must point at a live `Host` of a GPU, whose memory is alive and not lent as a slice.
    pub unsafe extern "C" fn call(host: *mut c_void) {
        // SAFETY: passed on to the caller.
        let host = unsafe { &*host.cast::<Self>() };
        let Running { closure, copies } = &mut *lock(&host.running);
        let mut next = copies.as_mut_ptr().expose_provenance();
        let private = host.arguments.moved(|span| {
            (span.start, span.pitch) = (next as u64, span.row);
            next += lines(span) * size_of::<Line>();
        });
        let pairs = || host.arguments.spans().zip(private.spans());
        let copy = |dst: Span, src: Span| {
            // Keeps the closures of two graphs out of each other's bytes.
            static COPYING: Mutex<()> = Mutex::new(());
            let _alone = lock(&COPYING);
            if let Some(op) = dst
                .region()
                .zip(src.region())
                .and_then(|(dst, src)| Op::copy(dst, src))
            {
                // SAFETY: both sides are live and apart, and no thread has a reference to either. A
                // GPU may write the pinned side meanwhile, and any bytes are valid.
                unsafe { cpu::run_here(&op) };
            }
        };
        pairs().for_each(|(pinned, private)| copy(private, pinned));
        let outcome = guarded("the host closure", || closure(private.reader()));
        (pairs().filter(|(pinned, _)| pinned.writes))
            .for_each(|(pinned, private)| copy(pinned, private));
        if let Err(error) = outcome {
            let label = host.label.get().map_or("a node", String::as_str);
            lock(&host.state.panic).get_or_insert(error.at(label));
        }
    }
}
