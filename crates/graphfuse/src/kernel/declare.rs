//! Declaring a foreign kernel: the one unsafe step.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::call::{Declared, Twin};
use super::given::Reader;
use super::handle::{Kernel, Rule};
use super::launch::Launch;
use super::limits::Loaded;
use super::module::Module;
use super::param::Signature;
use crate::device::Gpu;
use crate::{Device, Error, Result, driver};

/// What is known of a kernel. [`declare`](Self::declare) makes it one that safe code can launch.
#[must_use]
pub struct Declaration<S: Signature> {
    module: Module,
    name: Arc<str>,
    rules: Vec<Rule<S>>,
    twin: Option<Twin>,
    barrier: bool,
}

impl Module {
    /// Begins to declare the kernel with this symbol, whose parameters are the tuple `S`.
    pub fn kernel<S: Signature>(&self, name: &str) -> Declaration<S> {
        Declaration {
            module: self.clone(),
            name: name.into(),
            rules: Vec::new(),
            twin: None,
            barrier: false,
        }
    }
}

impl<S: Signature> Declaration<S> {
    /// Refuses every launch for which `holds` is false, with `rule` in the message.
    ///
    /// This is where a count is tied to a buffer's length, and a pitch to its pitch.
    pub fn require(
        mut self,
        rule: &'static str,
        holds: impl Fn(&Launch, S::Args<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let holds = move |launch: &Launch, args: &S::Args<'_>| holds(launch, *args);
        self.rules.push((rule, Box::new(holds)));
        self
    }

    /// Gives the kernel its CPU twin, which does the work of the whole grid in one call.
    pub fn cpu(mut self, twin: impl Fn(&Launch, S::Views<'_>) + Send + Sync + 'static) -> Self {
        // SAFETY: only `Call::run_on_cpu` calls this, with arguments of `S` that are lent meanwhile.
        let call =
            move |launch: &Launch, reader: Reader<'_>| twin(launch, unsafe { S::views(reader) });
        self.twin = Some(Box::new(call));
        self
    }

    /// Says that the kernel has effects that its arguments do not show, such as on a global variable,
    /// or that it waits for another kernel. Nothing is then moved across it.
    pub fn barrier(mut self) -> Self {
        self.barrier = true;
        self
    }

    /// Loads the kernel, and compares the sizes of its parameters with `S`.
    ///
    /// # Safety
    /// On the CPU there is nothing to uphold. On a GPU:
    /// - The module must be valid code, and the kernel's parameters have the types that `S` states.
    /// - For **any** launch and arguments that pass every [`require`](Self::require), and whatever
    ///   the buffers hold, the kernel must stay inside its shared memory and touch no global memory but
    ///   its buffers' elements, writing only those of `InOut` and `InOut2d`.
    /// - A [`barrier`](Self::barrier) may touch other memory too, which you must keep alive and out of
    ///   the host's use while it runs.
    pub unsafe fn declare(self, device: &Device) -> Result<Kernel<S>> {
        let here = |error: Error| error.at(format_args!("kernel {:?}", self.name));
        let load = |gpu: &'static Gpu| {
            // SAFETY: the image ends where the driver will look for its end, and the caller promises valid code.
            let load = |image: &[u8]| unsafe { driver::Module::new(gpu.context, image) };
            let module = self.module.loaded(gpu.context, load)?;
            // SAFETY: the caller promises that the parameters have the types of `S`.
            Loaded::new(gpu, unsafe { module.function(&self.name, S::SIZES) }?)
        };
        let loaded = device.gpu().map(load).transpose().map_err(here)?;
        // The driver tells the number of parameters only by failing, which a sanitizer reports.
        let stated = self.module.stated_sizes(&self.name);
        if let Some(real) = stated.or_else(|| loaded.as_ref()?.function.parameter_sizes()) {
            compare(S::SIZES, &real).map_err(here)?;
        }
        let declared = Declared {
            name: self.name,
            device: device.clone(),
            barrier: self.barrier,
            twin: self.twin,
            loaded,
        };
        Ok(Kernel {
            declared: Arc::new(declared),
            rules: self.rules.into(),
        })
    }
}

fn compare(declared: &[usize], real: &[usize]) -> Result<()> {
    if declared.len() != real.len() {
        return Err(Error::invalid(
            format_args!(
                "it is declared with {} parameters, but has {}, of {real:?} bytes",
                declared.len(),
                real.len()
            ),
            "list one type for each; a buffer passes only its address, not its length",
        ));
    }
    match (0..real.len()).find(|&index| declared[index] != real[index]) {
        None => Ok(()),
        Some(index) => Err(Error::invalid(
            format_args!(
                "parameter {index} is declared with {} bytes, but has {}",
                declared[index], real[index]
            ),
            "int is i32, size_t is usize, float is f32 and a pointer is In or InOut",
        )),
    }
}

impl<S: Signature> fmt::Debug for Declaration<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Declaration({:?})", self.name)
    }
}
