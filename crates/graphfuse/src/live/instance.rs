//! One instance of an optimised clone, and following changes to the graph that was cloned.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};

use graphfuse_plan::graph::{Kind, Node, NodePath};
use graphfuse_plan::optimise::{Change, Fate, Passes};
use graphfuse_plan::report::Decision;
use graphfuse_sys::*;

use super::decision::decide;
use super::editor::{DriverEditor, Work};
use super::read::{Handles, Reading, ask, read};
use super::rewrite::{Added, Editor, Rewrite, is_left_out};
use crate::cuda::{Command, Context, Exec, Lowering, Queue, RawGraph};
use crate::{Report, Result};

const ONE_INSTANCE: &str =
    "the graph cannot be cloned, and such a graph may have no other instance, such as cudarc's";

/// Nodes are named by their handles in the original. Once a method has answered `false`, the instance
/// no longer follows the original, and must not be launched.
///
/// Each method needs the context to be entered, and the original to be live.
pub(super) struct Instance {
    exec: Exec,
    /// Otherwise it is an instance of the original itself, which must keep all its nodes.
    pub is_clone: bool,
    reading: Reading,
    decision: Decision,
    editor: DriverEditor,
    /// Each node's place in the plan, and its handle in the instance's graph unless it is gone.
    nodes: HashMap<CUgraphNode, (NodePath, CUgraphNode)>,
    batches: HashMap<NodePath, Added<Work>>,
    /// The batches whose entries have changed since they were lowered.
    changed: HashSet<NodePath>,
}

impl Instance {
    /// With `updated`, it gives up the rewrites that most updates would undo.
    pub unsafe fn new(
        context: &'static Context,
        graph: CUgraph,
        flags: u64,
        disabled: &HashSet<CUgraphNode>,
        updated: bool,
    ) -> Result<Self> {
        let driver = context.driver;
        let (passes, lowering) = match updated {
            false => (Passes::ALL, Lowering::Fastest),
            true => (Passes::ALL.patchable(), Lowering::OneKernel),
        };
        // SAFETY: passed on to the caller. The clone is ours.
        let (mut editor, mut reading, clone) = unsafe {
            let clone = ask(|clone| driver.cuGraphClone(clone, graph));
            let clone = clone.ok().map(|raw| RawGraph { context, raw });
            let reading = read(graph)?;
            (DriverEditor::new(lowering, &reading)?, reading, clone)
        };
        // SAFETY: as above.
        let twins = clone
            .as_ref()
            .map(|it| unsafe { twins(driver, &reading.handles, it.raw) });
        let twins = twins.transpose()?;
        let handles = twins.as_ref().unwrap_or(&reading.handles);

        let (mut nodes, mut theirs) = (HashMap::new(), Vec::new());
        handles.each(&mut |_, twin| theirs.push(twin));
        let mut theirs = theirs.into_iter();
        reading.handles.each(&mut |path, node| {
            if let Some(found) = reading.input.plan.get_mut(&path) {
                found.enabled = !disabled.contains(&node);
            }
            nodes.extend(theirs.next().map(|twin| (node, (path, twin))));
        });

        // Without a clone nothing is rewritten, and no fill or copy is disabled.
        let decision = decide(&reading, passes, clone.is_none())?;
        let added = Rewrite::prepare(
            &mut editor,
            handles,
            &reading.input.plan,
            &decision.optimised,
        )?
        .commit(&mut editor)?;
        let is_clone = clone.is_some();
        let exec = match clone {
            Some(clone) => clone.instantiate(flags)?,
            None => Exec {
                graph: RawGraph::new(context)?,
                // SAFETY: passed on to the caller.
                raw: ask(|exec| unsafe { driver.cuGraphInstantiateWithFlags(exec, graph, flags) })
                    .map_err(|error| error.at(ONE_INSTANCE))?,
            },
        };
        for (path, twin) in disabled.iter().map(|node| &nodes[node]) {
            if !reading.input.plan.get(path).is_some_and(is_left_out) {
                // SAFETY: it is a kernel, and those all keep their handles.
                unsafe { driver.cuGraphNodeSetEnabled(exec.raw, *twin, 0) }?;
            }
        }
        Ok(Self {
            exec,
            is_clone,
            reading,
            decision,
            editor,
            nodes,
            batches: added.into_iter().map(|it| (it.at.clone(), it)).collect(),
            changed: HashSet::new(),
        })
    }

    /// Where its nodes on this GPU run.
    pub fn within(&self, context: &Context) -> CUcontext {
        self.editor.contexts.within(context)
    }

    pub fn report(&self) -> Report {
        self.decision.report(self.reading.input.clone())
    }

    /// Every node, and its place in the plan.
    pub fn nodes(&self) -> impl Iterator<Item = (CUgraphNode, &NodePath)> {
        self.nodes.iter().map(|(&node, (path, _))| (node, path))
    }

    /// Follows the original's node, which has just been given `params`.
    pub unsafe fn set(&mut self, node: CUgraphNode, params: &mut CUgraphNodeParams) -> bool {
        let (driver, exec) = (self.exec.graph.context.driver, self.exec.raw);
        // SAFETY: passed on to the caller. The original's node has taken these parameters.
        let mut set = |twin| unsafe { driver.cuGraphExecNodeSetParams(exec, twin, params) }.is_ok();
        let kind = ask(|kind| {
            // SAFETY: passed on to the caller.
            unsafe { driver.cuGraphNodeGetType(node, kind) }
        });
        let Ok(kind @ (CU_GRAPH_NODE_TYPE_MEMSET | CU_GRAPH_NODE_TYPE_MEMCPY)) = kind else {
            // Every other node is a barrier, whatever its parameters.
            return set(self.nodes[&node].1);
        };
        // SAFETY: passed on to the caller.
        match unsafe { self.reading.transfer(node, kind) } {
            Ok(kind) if !self.reading.places.aliased => {
                let old = self.reading.input.plan.get(&self.nodes[&node].0);
                let plain = |kind: &Kind| Command::plain(kind.ops().first()?);
                let commands = plain(&kind).zip(old.and_then(|old| plain(&old.kind)));
                let replaceable = commands.is_some_and(|(new, old)| new.can_replace(&old));
                self.patch(
                    node,
                    |node| node.kind = kind,
                    |twin| replaceable && set(twin),
                )
            }
            _ => false,
        }
    }

    pub unsafe fn set_enabled(&mut self, node: CUgraphNode, enabled: bool) -> bool {
        let (driver, exec) = (self.exec.graph.context.driver, self.exec.raw);
        // SAFETY: the twin is a node of the instance's graph.
        let set =
            |twin| unsafe { driver.cuGraphNodeSetEnabled(exec, twin, enabled.into()) }.is_ok();
        self.patch(node, |node| node.enabled = enabled, set)
    }

    /// `if_kept` makes the change in the instance, for a node that is still one there.
    fn patch(
        &mut self,
        node: CUgraphNode,
        change: impl FnOnce(&mut Node),
        if_kept: impl FnOnce(CUgraphNode) -> bool,
    ) -> bool {
        let (plan, optimised) = (&mut self.reading.input.plan, &mut self.decision.optimised);
        let (path, twin) = &self.nodes[&node];
        let mut new = plan.get(path).expect("the path is this plan's").clone();
        let mut left_out = is_left_out(&new);
        change(&mut new);
        left_out |= is_left_out(&new);
        let Some(patch) = optimised.patch(plan, path, new) else {
            return false;
        };
        match (optimised.fate(path), &patch.change) {
            (Some(Fate::Kept { .. }), _) if left_out || !if_kept(*twin) => return false,
            (Some(Fate::Kept { .. }), _) | (_, Change::Nothing) => {}
            (_, Change::Node { at, .. } | Change::Entry { at, .. }) => {
                _ = self.changed.insert(at.clone())
            }
        }
        optimised.apply(plan, patch);
        true
    }

    /// Gives the instance the batches that have changed: once, however many of their entries did.
    pub unsafe fn settle(&mut self) -> bool {
        let Self {
            exec,
            decision,
            editor,
            batches,
            changed,
            ..
        } = self;
        let mut replace = |at: &NodePath| {
            let kind: &Kind = &decision.optimised.plan.get(at)?.kind;
            let (batch, work) = (batches.get_mut(at)?, editor.lower(kind).ok()?);
            (work.len() == batch.work.len()).then_some(())?;
            for ((new, old), &node) in work.iter().zip(&batch.work).zip(&batch.nodes) {
                let (
                    Work::Launch {
                        context, command, ..
                    },
                    Work::Launch { command: old, .. },
                ) = (new, old)
                else {
                    return None;
                };
                let _entered = context
                    .enter_relaxed()
                    .ok()
                    .filter(|_| command.can_replace(old))?;
                // SAFETY: the context is entered, and the node is of the instance's graph.
                unsafe {
                    command.replace_in(context, editor.contexts.within(context), exec.raw, node)
                }
                .ok()?;
            }
            batch.work = work;
            Some(())
        };
        changed.drain().all(|at| replace(&at).is_some())
    }

    /// # Safety
    /// It must be settled, and all that the original's nodes point at be among the submission's `uses`.
    pub unsafe fn launch(&mut self, queue: &Queue) -> Result<()> {
        // SAFETY: passed on to the caller. A table is retired when its program is dropped.
        unsafe { self.exec.launch(queue) }
    }
}

/// The handles that `clone`, which has not been changed, has for the nodes of `original`.
unsafe fn twins(driver: &Driver, original: &Handles, clone: CUgraph) -> Result<Handles> {
    let mut twins = Handles {
        graph: clone,
        ..Handles::default()
    };
    for &node in &original.nodes {
        // SAFETY: both graphs are live.
        twins.nodes.push(ask(|twin| unsafe {
            driver.cuGraphNodeFindInClone(twin, node, clone)
        })?);
    }
    // A graph that can be cloned has no bodies but its children's.
    for (&id, bodies) in &original.bodies {
        // SAFETY: as above.
        let body = unsafe {
            let child =
                ask(|it| driver.cuGraphChildGraphNodeGetGraph(twins.nodes[id.index()], it))?;
            self::twins(driver, &bodies[0], child)?
        };
        twins.bodies.insert(id, vec![body]);
    }
    Ok(twins)
}
