//! Other people's kernels: declared once, then launched by safe code.

mod arguments;
mod check;
mod declare;
mod launch;
mod module;
mod param;
mod ptx;
mod rows;

use std::fmt;
use std::sync::Arc;

use graphfuse_plan::graph::{self, Accesses, Attributes};

pub(crate) use arguments::{Arguments, Reader, Span};
pub(crate) use check::Checked;
pub use declare::Declaration;
pub(crate) use launch::volume;
pub use launch::{Dims, Launch};
pub use module::Module;
pub(crate) use param::MOST_PARAMS;
pub use param::{In, In2d, InOut, InOut2d, Param, Signature};
pub use rows::{Rows, RowsMut};

use crate::cuda::LoadedFunction;
use crate::graph::Work;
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

    /// Applies every rule.
    #[inline(always)]
    pub(crate) fn check<'a, 'b>(
        &self,
        device: &Device,
        launch: &Launch,
        args: &'a S::Args<'b>,
    ) -> Result<Checked<'a, 'b, S>> {
        let blame = |error: Error| error.at(format_args!("kernel {:?}", self.name()));
        self.function.check(device, launch).map_err(blame)?;
        let checked = Checked::<S>::new(device, args).map_err(blame)?;
        if let Some(rule) = self.broken_rule(launch, args) {
            return Err(blame(Error::invalid(
                format_args!("its declaration requires that {rule}"),
                "change the arguments or the launch so that this holds",
            )));
        }
        Ok(checked)
    }
}

impl Function {
    /// The launch as a plan sees it. Made in its place, it costs half of what moving it there would.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn describe<S: Signature>(
        &self,
        launch: &Launch,
        args: Checked<'_, '_, S>,
    ) -> Arc<graph::Kernel> {
        let shared = Arc::<graph::Kernel>::new_uninit();
        // SAFETY: nothing else refers to the new allocation.
        let place = unsafe { &mut *Arc::as_ptr(&shared).cast_mut() };
        let kernel = place.write(graph::Kernel {
            name: self.name.clone(),
            grid: launch.grid,
            block: launch.block,
            shared_bytes: launch.shared_bytes,
            accesses: (!self.barrier).then(Accesses::default),
            attributes: Attributes {
                cooperative: launch.cooperative,
                cluster: launch.cluster,
                priority: launch.priority,
                ..Attributes::default()
            },
        });
        if let Some(accesses) = &mut kernel.accesses {
            args.list(accesses);
        }
        // SAFETY: it has just been written.
        unsafe { shared.assume_init() }
    }

    #[inline(always)]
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
