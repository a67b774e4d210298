//! A graph that is ready to launch.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use graphfuse_plan::graph::Node as PlanNode;
use graphfuse_plan::optimise::{self, Map, Optimised, Origin, Passes};
use graphfuse_plan::{NodeId, Plan};

use super::refill::Refills;
use super::scratch::Scratch;
use super::{Graph, Item, Level, order};
use crate::cuda::{Instance, Style};
use crate::memory::Held;
use crate::{Device, Error, Result, Stream, cpu};

/// A graph that has been checked, optimised and instantiated.
///
/// Each verb of [`Graph`] replaces a node here, for later launches. A refused update changes nothing.
/// It keeps alive all that it uses, and may be updated or dropped while a launch is in flight. Its
/// launches run one after another, on whichever streams.
#[doc(alias = "CUgraphExec")]
pub struct Executable {
    /// First, so that it goes before all that it points at.
    pub(super) backend: Backend,
    pub(super) device: Device,
    /// The plan as the user sees it, with its edges. `None` while that is the optimised one too.
    pub(super) given: Option<Plan>,
    pub(super) optimised: Optimised,
    pub(super) passes: Passes,
    pub(super) level: Level,
    pub(super) scratch: Vec<Scratch>,
    pub(super) ways: Ways,
    pub(super) refills: Refills,
    /// What a launch locks. `None` once an update may have changed that.
    pub(super) gated: Option<Held>,
}

/// The way into each inner graph, by its id.
pub(super) type Ways = HashMap<u64, Vec<(NodeId, u32)>>;

pub(super) enum Backend {
    Cpu(cpu::Runner),
    Cuda(Box<Instance>),
}

/// One level of an optimised plan, with the payloads of the nodes that were kept.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub plan: &'a Plan,
    map: &'a Map,
    level: &'a Level,
}

impl<'a> View<'a> {
    #[inline]
    pub(super) fn new(optimised: &'a Optimised, level: &'a Level) -> Self {
        let (plan, map) = (&optimised.plan, &optimised.map);
        Self { plan, map, level }
    }

    fn origin(&self, id: NodeId) -> Option<NodeId> {
        match self.map.origins[id.index()] {
            Origin::Kept(origin) => Some(origin),
            Origin::Batch | Origin::Join => None,
        }
    }

    /// There is no item for a batch or an empty node that the optimiser has made.
    #[inline]
    pub fn node(&self, id: NodeId) -> (&'a PlanNode, Option<&'a Item>) {
        let item = self
            .origin(id)
            .map(|origin| &self.level.items[origin.index()]);
        (&self.plan[id], item)
    }

    pub fn body(&self, id: NodeId, index: usize) -> Self {
        let origin = self.origin(id).expect("nodes with bodies are kept");
        Self {
            plan: &self.plan[id].kind.bodies()[index],
            map: &self.map.bodies[&origin][index],
            level: &self.level.items[origin.index()].payload.bodies()[index],
        }
    }

    /// Whether this level and all inside it infer their order.
    pub fn infers_all_order(&self) -> bool {
        let mut all = self.level.infers_order;
        (self.level).each_inner(&mut Vec::new(), &mut |inner, _| all &= inner.infers_order);
        all
    }

    /// Says which of the user's nodes the error is about.
    #[cold]
    pub fn blame(&self, id: NodeId, error: Error) -> Error {
        match self.origin(id) {
            Some(origin) => error.at(graphfuse_plan::graph::Label(
                origin,
                self.plan[id].name.as_deref(),
            )),
            None => error.at("a batch of fused nodes"),
        }
    }

    /// Whether every node, at every depth, stands for the same one of the user's in both.
    pub(super) fn has_origins_of(&self, other: &Self) -> bool {
        fn same(a: &Map, b: &Map) -> bool {
            let mut bodies = (a.bodies.values().flatten()).zip(b.bodies.values().flatten());
            a.origins == b.origins && bodies.all(|(a, b)| same(a, b))
        }
        same(self.map, other.map)
    }
}

/// Orders `plan`, checks the order and optimises it. Gives the plan back unless it runs as it is.
pub(super) fn prepare(
    mut plan: Plan,
    level: &Level,
    scratch: &[Scratch],
    passes: Passes,
) -> Result<(Optimised, Option<Plan>)> {
    order::settle(&mut plan, level, scratch)?;
    order::refuse_races(&plan, level)?;
    let all_inferred = level.infers_order && level.edges.is_empty();
    if passes == Passes::NONE || all_inferred && optimise::is_futile(&plan) {
        return Ok((Optimised::untouched(plan), None));
    }
    let optimised = optimise::optimise(&plan, &passes.into()).map_err(order::cycle)?;
    let given = optimised.changed().then_some(plan);
    Ok((optimised, given))
}

impl Graph {
    pub(super) fn passes(&self) -> Passes {
        if self.optimise {
            Passes::ALL
        } else {
            Passes::NONE
        }
    }

    /// Orders the nodes, optimises the graph and instantiates it. Nothing runs.
    #[doc(alias = "instantiate")]
    pub fn build(mut self) -> Result<Executable> {
        self.name = None;
        self.free_the_rest();
        let passes = self.passes();
        let Self {
            device,
            plan,
            level,
            scratch,
            ..
        } = self;
        let (optimised, given) = prepare(plan, &level, &scratch, passes)?;
        let view = View::new(&optimised, &level);
        let backend = match device.context() {
            Some(context) => {
                Backend::Cuda(Instance::new(context, view, Style::new(self.optimise))?.into())
            }
            None => Backend::Cpu(cpu::Runner::new(self.shuffle)),
        };
        let mut executable = Executable {
            backend,
            device,
            given,
            optimised,
            passes,
            level,
            scratch,
            ways: HashMap::new(),
            refills: Refills::default(),
            gated: None,
        };
        executable.find_ways();
        Ok(executable)
    }
}

impl Executable {
    /// The device that runs it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// [`launch_on`](Self::launch_on) the default stream.
    #[inline]
    pub fn launch(&mut self) -> Result<()> {
        self.launch_on(self.device.default_stream()?)
    }

    /// Launches the graph without waiting for it. The CPU has run it by the time that this returns.
    #[inline(always)]
    pub fn launch_on(&mut self, stream: &Stream) -> Result<()> {
        if let (Backend::Cuda(instance), Some(lane)) = (&mut self.backend, stream.lane())
            && stream.branch().is_none()
            && self.gated.as_ref().is_some_and(|it| it.all().is_empty())
            && instance.is_ready_on(lane)
        {
            // SAFETY: it is ready, and none of its memory has a lock.
            return unsafe { instance.launch_again(lane) };
        }
        self.prepare_and_launch(stream)
    }

    #[inline(never)]
    fn prepare_and_launch(&mut self, stream: &Stream) -> Result<()> {
        let lane = stream.lane_on(&self.device)?;
        if let Some(branch) = stream.branch() {
            return Err(branch.refuse("Executable::launch_on", crate::cuda::launched_in_capture()));
        }
        let _locked = self
            .gated
            .get_or_insert_with(|| gated(&self.level))
            .lock()?;
        let view = View::new(&self.optimised, &self.level);
        // SAFETY: the back end follows this view, whose items hold its memory, and that is locked.
        unsafe {
            match (&mut self.backend, lane) {
                (Backend::Cuda(instance), Some(lane)) => instance.launch(view, lane),
                (Backend::Cpu(runner), _) => runner.run(view),
                (Backend::Cuda(_), None) => unreachable!("a GPU's stream has a lane"),
            }
        }
    }

    /// A new `CUgraph` of the optimised nodes as they are now, which the caller must destroy.
    ///
    /// It keeps alive all that it uses, and so do its clones and instances. Whoever launches one must
    /// keep the host out of its pinned buffers meanwhile.
    pub fn to_raw(&mut self) -> Result<*mut c_void> {
        match &self.backend {
            Backend::Cuda(instance) => {
                let view = View::new(&self.optimised, &self.level);
                Ok(instance.export(view, Arc::new(self.level.clone()))?.0)
            }
            Backend::Cpu(_) => Err(Error::invalid(
                "a graph for the CPU has no CUgraph",
                "build it for a GPU, or write it out with to_dot",
            )),
        }
    }

    /// As the user sees it, with its edges.
    pub(super) fn plan(&self) -> &Plan {
        self.given.as_ref().unwrap_or(&self.optimised.plan)
    }

    pub(super) fn find_ways(&mut self) {
        self.ways.clear();
        let mut note = |inner: &Level, way: &[_]| _ = self.ways.insert(inner.id, way.to_vec());
        self.level.each_inner(&mut Vec::new(), &mut note);
    }
}

#[cold]
fn gated(level: &Level) -> Held {
    let mut gated = Vec::new();
    level.each_allocation(&mut |memory| gated.extend(memory.is_gated().then(|| memory.clone())));
    gated.into_iter().collect()
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Executable({} nodes on {})",
            self.plan().nodes.len(),
            self.device
        )
    }
}
