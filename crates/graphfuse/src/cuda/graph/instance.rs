//! An instantiated graph that follows the changes to its optimised plan.
#![allow(unsafe_code)]

use std::any::Any;
use std::borrow::Cow;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use graphfuse_plan::Op;
use graphfuse_plan::graph::{Kind, Node, NodePath};
use graphfuse_sys::*;

use super::lower::{Lowered, Style, lower};
use super::params;
use super::places::Places;
use super::spot::Spot;
use super::transfers::{Launches, plain};
use crate::cuda::{Command, Context, Exec, Lane, Lowering, Queue, keep_alive};
use crate::graph::{Item, Payload, View};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Instance {
    context: &'static Context,
    /// Before `lowered`, which holds what it points at.
    exec: Exec,
    lowered: Lowered,
    style: Style,
    /// Batches whose entries have changed. Many updates then cost one new table, at the next launch.
    outdated: Vec<NodePath>,
    /// Whether an update may have been half made, so that it must be instantiated again before a launch.
    spoilt: bool,
    /// Where it last ran, and whether an earlier instance did that.
    last: Option<(Arc<Lane>, bool)>,
}

/// What becomes of one node of the optimised plan.
pub(crate) enum Edit<'a> {
    Enable(&'a Item, bool),
    Replace {
        node: &'a Node,
        item: &'a Item,
        old: (&'a Kind, &'a Payload),
    },
    /// One of the optimiser's batches gets these entries.
    Fused(&'a dyn Fn() -> Cow<'a, [Op]>),
}

pub(crate) fn launched_in_capture() -> Error {
    Error::new(
        ErrorKind::Busy,
        "a graph cannot be launched on a stream that is being captured",
        "make it a child of the outer graph, or give another library its to_raw",
    )
}

const NEW_SHAPE: &str = "change a 2D shape, a node's kind or the number of launches";

fn cannot(what: &str) -> Error {
    Error::plain(
        ErrorKind::Driver,
        format!("the driver cannot {what} in an instance"),
    )
}

fn instantiate(context: &'static Context, view: View<'_>, style: Style) -> Result<(Exec, Lowered)> {
    let driver = context.enter_relaxed()?;
    let (graph, lowered) = lower(context, view, style)?;
    let flags = if lowered.has_priorities {
        CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
    } else {
        0
    };
    let mut params = CUDA_GRAPH_INSTANTIATE_PARAMS {
        flags: flags.into(),
        ..Default::default()
    };
    let mut raw = CUgraphExec::NULL;
    // SAFETY: the graph is live, and the pointers are valid.
    let made = unsafe { driver.cuGraphInstantiateWithParams(&mut raw, graph.raw, &mut params) };
    if let Err(cause) = made {
        let error = Error::from(cause);
        return Err(blame(view, &lowered.spots, params.h_err_node_out, &error).unwrap_or(error));
    }
    let exec = Exec { graph, raw };
    // SAFETY: the nodes are those of the instance's graph.
    let disable = |&node| unsafe { driver.cuGraphNodeSetEnabled(exec.raw, node, 0) };
    match lowered.disabled.iter().try_for_each(disable) {
        Ok(()) => Ok((exec, lowered)),
        Err(_) => instantiate(
            context,
            view,
            Style {
                omit_disabled: true,
                ..style
            },
        ),
    }
}

/// The error, with the user's node that `node` stands for, if there is one.
fn blame(view: View<'_>, spots: &[Spot], node: CUgraphNode, error: &Error) -> Option<Error> {
    view.plan.ids().zip(spots).find_map(|(id, spot)| {
        let error = match spot {
            Spot::Bodies(bodies) => (bodies.iter().enumerate())
                .find_map(|(index, spots)| blame(view.body(id, index), spots, node, error)),
            spot => spot.nodes().contains(&node).then(|| error.clone()),
        };
        Some(view.blame(id, error?))
    })
}

#[inline]
fn spot<'a>(spots: &'a mut [Spot], at: &NodePath) -> Option<&'a mut Spot> {
    let mut spots = spots;
    for &(id, body) in &at.within {
        let Spot::Bodies(bodies) = &mut spots[id.index()] else {
            return None;
        };
        spots = &mut bodies[body as usize];
    }
    spots.get_mut(at.node.index())
}

impl Instance {
    pub fn new(context: &'static Context, view: View<'_>, style: Style) -> Result<Self> {
        let style = style.fit_for(view);
        let (exec, lowered) = instantiate(context, view, style)?;
        Ok(Self {
            context,
            exec,
            lowered,
            style,
            outdated: Vec::new(),
            spoilt: false,
            last: None,
        })
    }

    /// Follows another view. After an error it still follows the old one.
    pub fn rebuild(&mut self, view: View<'_>) -> Result<()> {
        self.style = self.style.fit_for(view);
        (self.exec, self.lowered) = instantiate(self.context, view, self.style)?;
        self.outdated.clear();
        self.spoilt = false;
        self.last = self.last.take().map(|(lane, _)| (lane, true));
        Ok(())
    }

    /// A new graph that owns `uses`, which must hold all that the view's payloads point at.
    pub fn export(&self, view: View<'_>, uses: Arc<dyn Any + Send + Sync>) -> Result<CUgraph> {
        let style = Style {
            omit_disabled: true,
            exported: true,
            ..self.style
        };
        let (graph, lowered) = lower(self.context, view, style)?;
        // SAFETY: the graph is ours.
        unsafe {
            keep_alive(
                &*self.context.enter_relaxed()?,
                graph.raw,
                Arc::new((uses, lowered)),
            )
        }?;
        Ok(ManuallyDrop::new(graph).raw)
    }

    /// Whether a launch on `lane` needs nothing but the driver's call, as most in a loop do.
    #[inline(always)]
    pub fn is_ready_on(&self, lane: &Arc<Lane>) -> bool {
        self.is_up_to_date() && self.ran_last_on(lane) && lane.is_ready()
    }

    #[inline(always)]
    pub fn is_up_to_date(&self) -> bool {
        !self.spoilt && self.outdated.is_empty()
    }

    #[inline(always)]
    fn ran_last_on(&self, lane: &Arc<Lane>) -> bool {
        matches!(&self.last, Some((last, false)) if Arc::ptr_eq(last, lane))
    }

    /// # Safety
    /// It must be [ready](Self::is_ready_on), and its memory locked.
    #[inline(always)]
    pub unsafe fn launch_again(&mut self, lane: &Lane) -> Result<()> {
        // SAFETY: as in `launch`.
        unsafe { lane.launch(&mut self.exec) }
    }

    /// # Safety
    /// It must follow `view`, whose memory is locked.
    #[inline]
    pub unsafe fn launch(&mut self, view: View<'_>, lane: &Arc<Lane>) -> Result<()> {
        if !self.is_up_to_date() {
            self.catch_up(view)?;
        }
        static NOTHING: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);
        lane.submit(&NOTHING, |queue| {
            if queue.capturing {
                return Err(launched_in_capture());
            }
            if !self.ran_last_on(lane) {
                self.move_to(lane, queue)?;
            }
            // SAFETY: the view's items and `lowered` hold all that the nodes point at, and retire it.
            unsafe { self.exec.launch(queue) }
        })
    }

    #[cold]
    fn move_to(&mut self, lane: &Arc<Lane>, queue: &Queue) -> Result<()> {
        // The driver orders the launches of one instance, but knows nothing of the one before.
        if let Some((last, true)) = &self.last {
            last.precede(queue)?;
        }
        self.last = Some((lane.clone(), false));
        Ok(())
    }

    #[cold]
    fn catch_up(&mut self, view: View<'_>) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        while let Some(at) = self.outdated.pop().filter(|_| !self.spoilt) {
            let inner =
                (at.within.iter()).fold(view, |view, &(id, body)| view.body(id, body as usize));
            let ops = match inner.node(at.node) {
                (
                    _,
                    Some(Item {
                        payload: Payload::Solid(solid),
                        ..
                    }),
                ) => &solid.layers,
                (node, _) => node.kind.ops(),
            };
            self.spoilt = self.set_ops(&at, ops, Lowering::OneKernel).is_err();
        }
        if self.spoilt {
            self.rebuild(view)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn places(&self) -> Places<'_> {
        Places {
            exec: &self.exec,
            addresses: &self.lowered.addresses,
            spots: &self.lowered.spots,
        }
    }

    /// After an error, it goes on following the plan as it was, if need be by instantiating it again.
    pub fn edit(&mut self, at: &NodePath, edit: Edit<'_>) -> Result<()> {
        let _entered = self.context.enter()?;
        let outcome = match edit {
            Edit::Enable(item, enabled) => self.enable(at, item, enabled),
            Edit::Replace { node, item, old } => self.replace(at, node, item, old),
            Edit::Fused(ops) => {
                let outcome = self.change_ops(at, ops);
                self.style.flexible |= outcome.is_err();
                outcome
            }
        };
        self.spoilt |= outcome.is_err();
        outcome
    }

    fn enable(&mut self, at: &NodePath, item: &Item, enabled: bool) -> Result<()> {
        let (driver, exec) = (self.context.driver, self.exec.raw);
        match (&item.payload, spot(&mut self.lowered.spots, at)) {
            (Payload::Empty, _) => Ok(()),
            (Payload::Host(_), _) => self.set_node(at, &item.payload, enabled),
            (_, Some(spot)) if spot.has_fill_node() => Err(cannot(
                "disable its own fill node, and keep the order through it,",
            )),
            (
                Payload::Ops | Payload::Solid(_) | Payload::Table(_) | Payload::Kernel(_),
                Some(spot),
            ) if !spot.nodes().is_empty()
                && !self.lowered.programmatic.contains(&spot.nodes()[0]) =>
            {
                // SAFETY: the nodes are this instance's.
                let set =
                    |&node| unsafe { driver.cuGraphNodeSetEnabled(exec, node, enabled.into()) };
                Ok(spot.nodes().iter().try_for_each(set)?)
            }
            (payload, _) => Err(cannot(&format!(
                "enable or disable this node, {},",
                payload.noun()
            ))),
        }
    }

    fn replace(
        &mut self,
        at: &NodePath,
        node: &Node,
        item: &Item,
        (was, old): (&Kind, &Payload),
    ) -> Result<()> {
        if let Some(&mut Spot::Plain { node: raw, .. }) = spot(&mut self.lowered.spots, at) {
            return self.set_plain(raw, was, &node.kind);
        }
        match (&item.payload, old) {
            (Payload::Ops, _) => self.change_ops(at, &|| node.kind.ops().into()),
            (Payload::Solid(solid), _) => self.change_ops(at, &|| solid.layers[..].into()),
            (Payload::Table(table), _) => self.set_launches(at, Launches::of_table(table)),
            (Payload::Kernel(new), Payload::Kernel(old))
                if !new.launch.has_attributes_of(&old.launch)
                    || params::function(new).cluster != params::function(old).cluster =>
            {
                Err(cannot(
                    "change a kernel's cluster, priority or being cooperative",
                ))
            }
            (Payload::Imported(new), Payload::Imported(old))
                if !new.can_replace(old, self.context, self.style.optimise)? =>
            {
                Err(cannot(
                    "change a captured graph's edges, its fills' shapes or its kernels' attributes",
                ))
            }
            (payload, _) => self.set_node(at, payload, node.enabled),
        }
    }

    fn set_plain(&self, node: CUgraphNode, old: &Kind, new: &Kind) -> Result<()> {
        let [old, new] = [old, new].map(|kind| match kind.ops() {
            [op] => plain(&self.lowered.addresses, op),
            _ => None,
        });
        match (old, new) {
            // SAFETY: callers have entered the context, and the node is this instance's.
            (Some(old), Some(new)) if new.can_replace(&old) => unsafe {
                new.replace(self.context, self.exec.raw, node)
            },
            _ => Err(cannot(NEW_SHAPE)),
        }
    }

    fn set_node(&mut self, at: &NodePath, payload: &Payload, enabled: bool) -> Result<()> {
        let Some(&mut Spot::Node(node)) = spot(&mut self.lowered.spots, at) else {
            return Err(cannot("update a node that was left out"));
        };
        let driver = self.context.enter_relaxed()?;
        let set = |params: &mut _| {
            // SAFETY: the node is this instance's, and the driver copies the parameters.
            Ok(unsafe { driver.cuGraphExecNodeSetParams(self.exec.raw, node, params) }?)
        };
        match payload {
            Payload::Kernel(call) => params::with_kernel(call, &self.lowered.addresses, |params| {
                // SAFETY: as above.
                Ok(unsafe { driver.cuGraphExecKernelNodeSetParams(self.exec.raw, node, params) }?)
            }),
            Payload::Host(_) if !enabled => set(&mut params::idle_host()),
            _ => params::with_node(self.context, payload, self.style.optimise, set),
        }
    }

    fn change_ops<'a>(&mut self, at: &NodePath, ops: &dyn Fn() -> Cow<'a, [Op]>) -> Result<()> {
        match spot(&mut self.lowered.spots, at) {
            Some(Spot::Launches(it)) if it.launches.is_one_kernel() => {
                if !std::mem::replace(&mut it.outdated, true) {
                    self.outdated.push(at.clone());
                }
                Ok(())
            }
            _ => self.set_ops(at, &ops(), Lowering::Fastest),
        }
    }

    fn set_ops(&mut self, at: &NodePath, ops: &[Op], lowering: Lowering) -> Result<()> {
        let new = Launches::new(self.context, &self.lowered.addresses.ops(ops), lowering)?;
        self.set_launches(at, new)
    }

    fn set_launches(&mut self, at: &NodePath, new: Launches) -> Result<()> {
        let Some(Spot::Launches(it)) = spot(&mut self.lowered.spots, at) else {
            return Err(cannot("update a 3D copy, or a node that did nothing,"));
        };
        let commands = new.commands();
        if !Command::can_replace_all(commands, it.launches.commands()) {
            return Err(cannot(NEW_SHAPE));
        }
        for (command, &node) in commands.iter().zip(&it.nodes) {
            // SAFETY: callers have entered the context, and the node is this instance's.
            unsafe { command.replace(self.context, self.exec.raw, node) }?;
        }
        (it.launches, it.outdated) = (new, false);
        Ok(())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if !self.lowered.addresses.is_empty() {
            let context = self.context;
            // The driver would keep the allocation nodes' memory for the next graph.
            context.retire(move || {
                // SAFETY: it takes no pointer.
                _ = unsafe { context.driver.cuDeviceGraphMemTrim(context.device) };
            });
        }
    }
}
