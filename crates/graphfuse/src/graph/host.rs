//! Closures that run on the host, in a graph's order.
//!
//! Nothing stops another stream from writing pinned memory while the driver's thread runs a closure.
//! So on a GPU the closure never borrows that memory: it works on a private copy.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::sync::{Arc, Mutex, OnceLock};

use graphfuse_plan::Op;
use graphfuse_plan::graph::Place;

use crate::device::{Retiring, State};
use crate::driver::{HostFunction, Operation};
use crate::kernel::{Arguments, CheckedArgs, Reader, Span, guarded};
use crate::mutex::lock;
use crate::{Device, Error, ErrorKind, Result, Signature, memory};

pub(super) struct HostNode {
    closure: Arc<Closure>,
    /// What the driver calls. `None` on the CPU.
    function: Option<Retiring<HostFunction>>,
}

struct Closure {
    state: &'static State,
    arguments: Arguments,
    /// The node, for the message after a panic.
    label: OnceLock<String>,
    running: Mutex<Running>,
}

struct Running {
    code: Box<dyn FnMut(Reader<'_>) + Send>,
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

impl HostNode {
    /// Its node must hold the memory of `args`.
    pub fn new<S: Signature>(
        device: &Device,
        args: CheckedArgs<'_, '_, S>,
        mut code: impl FnMut(S::Views<'_>) + Send + 'static,
    ) -> Result<Self> {
        if let Some(index) =
            (args.uses().iter()).position(|it| it.allocation.place != Place::Pinned)
        {
            return Err(Error::invalid(
                format_args!("buffer {index} is device memory, which a host closure cannot see"),
                "copy it to or from a buffer from alloc_pinned, and pass that",
            ));
        }
        let (arguments, mut copies) = (Arguments::new(args), Vec::new());
        if device.gpu().is_some() {
            let len = arguments.spans().map(|span| lines(&span)).sum();
            copies.try_reserve_exact(len).map_err(|_| {
                let problem = "the host cannot allocate the closure's copy of its buffers";
                Error::new(ErrorKind::OutOfMemory, problem, "pass smaller slices")
            })?;
            copies.resize(len, Line([0; 256]));
        }
        // SAFETY: it is only called below, with arguments of `S` that are lent meanwhile.
        let code = Box::new(move |reader: Reader<'_>| code(unsafe { S::views(reader) }));
        let closure = Arc::new(Closure {
            state: device.state,
            arguments,
            label: OnceLock::new(),
            running: Mutex::new(Running { code, copies }),
        });
        let function = device.gpu().map(|gpu| {
            let closure = closure.clone();
            // SAFETY: the driver calls it only in a launch of the node, which holds the memory until that
            // has ended, and for which a slice of it waits.
            Retiring::new(
                gpu,
                HostFunction::new(move || unsafe { closure.run_on_copies() }),
            )
        });
        Ok(Self { closure, function })
    }

    pub fn set_label(&self, label: impl Display) {
        self.closure.label.get_or_init(|| label.to_string());
    }

    pub fn operation(&self, enabled: bool) -> Operation<'_> {
        Operation::Host(self.function.as_deref().filter(|_| enabled))
    }

    /// # Safety
    /// The node must be the CPU's, and its memory locked.
    pub unsafe fn run_on_cpu(&self) -> Result<()> {
        let code = &mut lock(&self.closure.running).code;
        guarded("the host closure", || code(self.closure.arguments.reader()))
    }
}

impl Closure {
    /// # Safety
    /// Its memory must be alive, and not lent as a slice.
    unsafe fn run_on_copies(&self) {
        let Running { code, copies } = &mut *lock(&self.running);
        let mut next = copies.as_mut_ptr().expose_provenance();
        let private = self.arguments.moved(|span| {
            (span.start, span.pitch) = (next as u64, span.row);
            next += lines(span) * size_of::<Line>();
        });
        let pairs = || self.arguments.spans().zip(private.spans());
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
                unsafe { memory::run_here(&op) };
            }
        };
        pairs().for_each(|(pinned, private)| copy(private, pinned));
        let outcome = guarded("the host closure", || code(private.reader()));
        (pairs().filter(|(pinned, _)| pinned.writes))
            .for_each(|(pinned, private)| copy(pinned, private));
        if let Err(error) = outcome {
            let label = self.label.get().map_or("a node", String::as_str);
            lock(&self.state.panic).get_or_insert(error.at(label));
        }
    }
}
