//! A kernel and a launch of it, without their types.

use std::sync::Arc;

use graphfuse_plan::graph::{self, Accesses, Attributes, Kind};

use super::arguments::Arguments;
use super::check::CheckedArgs;
use super::given::Reader;
use super::guard::guarded;
use super::launch::Launch;
use super::limits::{Limits, Loaded};
use super::param::Signature;
use crate::driver::{self, Operation};
use crate::stream::CpuCode;
use crate::{Device, Error, Result};

pub(super) type Twin = Box<dyn Fn(&Launch, Reader<'_>) + Send + Sync>;

pub(crate) struct Declared {
    pub(super) name: Arc<str>,
    pub(super) device: Device,
    pub(super) barrier: bool,
    pub(super) twin: Option<Twin>,
    pub(super) limits: Limits,
    /// `None` on the CPU.
    pub(super) loaded: Option<Loaded>,
}

/// A launch that has passed every rule.
#[derive(Clone)]
pub(crate) struct KernelCall {
    pub kernel: Arc<Declared>,
    pub launch: Launch,
    pub arguments: Arguments,
}

impl Declared {
    /// The launch as a plan sees it.
    #[inline(always)]
    pub fn describe<S: Signature>(&self, launch: &Launch, args: CheckedArgs<'_, '_, S>) -> Kind {
        let mut accesses = (!self.barrier).then(Accesses::default);
        accesses.iter_mut().for_each(|it| args.list(it));
        Kind::Kernel(Arc::new(graph::Kernel {
            nanos: 0,
            name: self.name.clone(),
            grid: launch.grid,
            block: launch.block,
            shared_bytes: launch.shared_bytes,
            accesses,
            attributes: Attributes {
                cooperative: launch.cooperative,
                cluster: launch.cluster,
                priority: launch.priority,
                ..Attributes::default()
            },
        }))
    }

    #[inline(always)]
    pub(super) fn check(&self, device: &Device, launch: &Launch) -> Result<()> {
        check_device(&self.device, device)?;
        launch.check()?;
        self.limits.check(launch)?;
        match (&self.loaded, &self.twin) {
            (Some(loaded), _) if launch.has_attributes() => loaded.check_attributes(launch),
            (None, None) => Err(no_twin("Declaration")),
            _ => Ok(()),
        }
    }

    pub fn waits(&self) -> bool {
        self.loaded.as_ref().is_some_and(|it| it.waits)
    }
}

#[cold]
pub(super) fn no_twin(declaration: &str) -> Error {
    Error::invalid(
        "it has no CPU twin, and the CPU cannot run GPU code",
        format_args!("give its declaration a Rust function with {declaration}::cpu"),
    )
}

#[inline(always)]
pub(super) fn check_device(declared_for: &Device, device: &Device) -> Result<()> {
    if declared_for == device {
        return Ok(());
    }
    Err(Error::invalid(
        format_args!("it is declared for {declared_for}, but the work is for {device}"),
        format_args!("declare it for {device} too"),
    ))
}

#[cold]
pub(super) fn broken(rule: &str, what: &str) -> Error {
    Error::invalid(
        format_args!("its declaration requires that {rule}"),
        format_args!("change {what} so that this holds"),
    )
}

impl KernelCall {
    #[inline(always)]
    fn function(&self) -> &driver::Function {
        &self
            .kernel
            .loaded
            .as_ref()
            .expect("declared for this GPU")
            .function
    }

    /// `arguments` are this call's, at their real addresses.
    #[inline(always)]
    pub fn operation<'a>(&'a self, arguments: &'a Arguments) -> Operation<'a> {
        Operation::Kernel(self.function(), self.launch.config(), arguments.bytes())
    }

    /// Whether an instance can put this in the place of `old`, on a GPU.
    pub fn can_replace(&self, old: &Self) -> bool {
        self.launch.has_attributes_of(&old.launch)
            && self.function().cluster == old.function().cluster
    }

    /// Whether it is an ordinary launch on a GPU: no barrier, and with no attribute and no clusters.
    pub fn is_ordinary(&self) -> bool {
        !self.kernel.barrier && !self.launch.has_attributes() && self.function().cluster == [0; 3]
    }

    /// # Safety
    /// `arguments` must be this call's, at addresses of host memory that is locked.
    #[allow(unsafe_code)]
    pub unsafe fn run_on_cpu(&self, arguments: &Arguments) -> Result<()> {
        let Declared { name, twin, .. } = &*self.kernel;
        let twin = twin.as_ref().expect("checked with the call");
        guarded("the CPU twin", || twin(&self.launch, arguments.reader()))
            .map_err(|error| error.at(format_args!("kernel {name:?}")))
    }
}

#[allow(unsafe_code)]
impl CpuCode for KernelCall {
    fn is_user_code(&self) -> bool {
        true
    }

    unsafe fn run(&self) -> Result<()> {
        // SAFETY: a task's call has only real addresses, which the caller has locked.
        unsafe { self.run_on_cpu(&self.arguments) }
    }
}
