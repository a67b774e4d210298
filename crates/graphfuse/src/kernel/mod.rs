//! Other people's kernels: declared once, then launched by safe code.

mod arguments;
mod declare;
mod launch;
mod module;
mod param;
mod ptx;
mod rows;

use std::fmt;
use std::sync::Arc;

pub(crate) use arguments::{Arguments, Reader, Span};
pub use declare::Declaration;
pub(crate) use launch::volume;
pub use launch::{Dims, Launch};
pub use module::Module;
pub(crate) use param::MOST_PARAMS;
pub use param::{In, In2d, InOut, InOut2d, Param, Signature};
pub use rows::{Rows, RowsMut};

use crate::cuda::LoadedFunction;
use crate::graph::{Memory, Work};
use crate::{Device, Error, Result, Stream};

/// A kernel whose parameters are the tuple `S`. It comes from [`Module::kernel`].
pub struct Kernel<S: Signature> {
    pub(crate) function: Arc<Function>,
    rules: Arc<[Rule<S>]>,
}

type Rule<S> = (
    &'static str,
    Box<dyn Fn(&Launch, &<S as Signature>::Args<'_>) -> bool + Send + Sync>,
);

type Twin = Box<dyn Fn(&Launch, Reader<'_>) + Send + Sync>;

/// A kernel without its type.
pub(crate) struct Function {
    pub name: Arc<str>,
    device: Device,
    pub sizes: &'static [usize],
    pub barrier: bool,
    twin: Option<Twin>,
    /// `None` on the CPU.
    pub loaded: Option<LoadedFunction>,
}

/// A launch that has passed every rule.
#[derive(Clone)]
pub(crate) struct Call {
    pub function: Arc<Function>,
    pub launch: Launch,
    pub arguments: Arguments,
}

impl<S: Signature> Kernel<S> {
    /// Its symbol.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// The device that it was declared for.
    pub fn device(&self) -> &Device {
        &self.function.device
    }

    /// [`launch_on`](Self::launch_on) the default stream.
    pub fn launch(&self, launch: Launch, args: S::Args<'_>) -> Result<()> {
        self.launch_on(self.device().default_stream()?, launch, args)
    }

    /// Launches it without waiting for it.
    pub fn launch_on(&self, stream: &Stream, launch: Launch, args: S::Args<'_>) -> Result<()> {
        let work = Work::kernel(&stream.device(), self, launch, args);
        stream.submit("Kernel::launch_on", work)
    }

    /// The first of the declaration's rules that the launch breaks.
    #[inline]
    pub(crate) fn broken_rule(&self, launch: &Launch, args: &S::Args<'_>) -> Option<&'static str> {
        let broken = self.rules.iter().find(|(_, holds)| !holds(launch, args));
        broken.map(|&(rule, _)| rule)
    }

    /// Adds the allocation behind each buffer to `memory`.
    #[inline]
    pub(crate) fn call(
        &self,
        device: &Device,
        launch: Launch,
        args: S::Args<'_>,
        memory: &mut Memory,
    ) -> Result<Box<Call>> {
        let mut call = Box::new(Call {
            function: self.function.clone(),
            launch,
            arguments: Arguments::default(),
        });
        let mut check = || {
            self.function.check(device, &launch)?;
            call.arguments.take::<S>(device, &args, memory)?;
            match self.broken_rule(&call.launch, &args) {
                None => Ok(()),
                Some(rule) => Err(Error::invalid(
                    format_args!("its declaration requires that {rule}"),
                    "change the arguments or the launch so that this holds",
                )),
            }
        };
        check().map_err(|error| error.at(format_args!("kernel {:?}", self.name())))?;
        Ok(call)
    }
}

impl Function {
    #[inline]
    fn check(&self, device: &Device, launch: &Launch) -> Result<()> {
        if self.device != *device {
            return Err(Error::invalid(
                format_args!(
                    "it is declared for {}, but the work is for {device}",
                    self.device
                ),
                format_args!("declare it for {device} too"),
            ));
        }
        launch.check()?;
        match (&self.loaded, &self.twin) {
            (Some(loaded), _) => loaded.check(launch),
            (None, Some(_)) => Ok(()),
            (None, None) => Err(Error::invalid(
                "it has no CPU twin, and the CPU cannot run GPU code",
                "give its declaration a Rust function with Declaration::cpu",
            )),
        }
    }
}

impl Call {
    /// # Safety
    /// `arguments` must be this call's, at addresses of host memory that is locked.
    #[allow(unsafe_code)]
    pub unsafe fn run_on_cpu(&self, arguments: &Arguments) {
        let twin = self.function.twin.as_ref().expect("checked with the call");
        twin(&self.launch, arguments.reader());
    }
}

impl<S: Signature> Clone for Kernel<S> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            rules: self.rules.clone(),
        }
    }
}

impl<S: Signature> fmt::Debug for Kernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} on {})", self.name(), self.device())
    }
}
