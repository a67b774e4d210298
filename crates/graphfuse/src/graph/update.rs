//! Changing one node of a graph that has been optimised and instantiated.
//!
//! In order of cost: patch the instance; order and optimise again, and patch it if that gave the same
//! shape; instantiate again. Each step works on copies until it has succeeded.

use std::borrow::Cow;
use std::sync::Arc;

use graphfuse_plan::graph::{Kind, Label, Node as PlanNode, NodePath};
use graphfuse_plan::optimise::{Change, Fate, Optimised};

use super::builder::{Node, stranger};
use super::executable::{Backend, Executable};
use super::gpu::Edit;
use super::level::Payload;
use super::new_node::NewNode;
use super::order::prepare;
use super::view::View;
use super::{nesting, scratch};
use crate::{Error, Result};

/// How an update took effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// The instance was changed where it stood.
    InPlace,
    /// The graph was instantiated again, which takes about as long as building it did, for this reason.
    Rebuilt(String),
}

const NEW_ORDER: &str =
    "the node now depends on other nodes than before, or a rewrite relied on it";
const NEW_BODIES: &str = "the graphs inside a node were replaced";

impl Executable {
    /// Makes later launches skip `node`, though not the order that passes through it.
    pub fn disable(&mut self, node: Node) -> Result<Update> {
        self.set_enabled(node, false)
    }

    /// Undoes [`disable`](Self::disable). Updates made meanwhile count.
    pub fn enable(&mut self, node: Node) -> Result<Update> {
        self.set_enabled(node, true)
    }

    fn set_enabled(&mut self, node: Node, enabled: bool) -> Result<Update> {
        let path = self.path(node)?;
        let old = self.node(&path);
        if matches!(old.kind, Kind::Free(_)) {
            let error = Error::invalid("a free cannot be disabled", "leave it out of the graph");
            return Err(self.blame(&path, error));
        }
        if old.enabled == enabled {
            return Ok(Update::InPlace);
        }
        let new = PlanNode {
            enabled,
            ..old.clone()
        };
        (self.change(&path, new, None, None)).map_err(|error| self.blame(&path, error))
    }

    pub(super) fn replace(&mut self, node: Node, new: Result<NewNode>) -> Result<Update> {
        let path = self.path(node)?;
        let new = new.and_then(|new| self.check_place(&path, new));
        let NewNode { kind, mut item } = new.map_err(|error| self.blame(&path, error))?;
        let (old, old_node) = (&self.level[&path], self.node(&path));
        let (name, enabled) = (old_node.name.clone(), old_node.enabled);
        if let Payload::Host(host) = &item.payload {
            host.set_label(Label(path.node, name.as_deref()));
        }
        item.flexible = old.flexible;

        let nests = !(item.payload.bodies().is_empty() && old.payload.bodies().is_empty());
        let (before, after) = (scratch::used_by(old), scratch::used_by(&item));
        let known = |new: &&Arc<_>| before.iter().any(|old| Arc::ptr_eq(old, new));
        let unpatchable = match nests {
            true => Some(NEW_BODIES),
            false => (!after.iter().all(known)).then_some(NEW_ORDER),
        };
        if nests || (item.uses.iter().chain(&old.uses)).any(|it| it.allocation.is_host_memory()) {
            self.host_memory = None;
        }

        let old = self.level.replace(&path, item);
        let new = PlanNode {
            name,
            kind,
            enabled,
        };
        let outcome = self.change(&path, new, Some(&old.payload), unpatchable);
        match outcome {
            Ok(_) if nests => self.find_inner_paths(),
            Ok(_) => {}
            Err(_) => self.level[&path] = old,
        }
        outcome.map_err(|error| self.blame(&path, error))
    }

    /// The rules that depend on what the new node replaces, and where that lies.
    fn check_place(&self, path: &NodePath, new: NewNode) -> Result<NewNode> {
        let (was, is) = (self.level[path].payload.noun(), new.item.payload.noun());
        if was != is {
            return Err(Error::invalid(
                format_args!("it is {was}, and cannot become {is}"),
                "check the handle, or add both nodes and disable one",
            ));
        }
        let outermost = path.within.first().map_or(path.node, |&(id, _)| id);
        scratch::check_live(
            self.plan(),
            self.level.id,
            &self.scratch,
            outermost,
            &new.item,
        )?;
        let mut plan = self.plan();
        for &(id, body) in &path.within {
            if matches!(plan[id].kind, Kind::Conditional(_)) {
                nesting::refuse_in_body(&new.kind, &new.item.payload)?;
            }
            plan = &plan[id].kind.bodies()[body as usize];
        }
        new.within_depth(path.within.len())
    }

    /// Makes `new` the plan's node at `path`, whose item is already in place. `replaced` is the payload
    /// before it, or `None` if only `enabled` changes.
    fn change(
        &mut self,
        path: &NodePath,
        new: PlanNode,
        replaced: Option<&Payload>,
        unpatchable: Option<&'static str>,
    ) -> Result<Update> {
        self.device.state.refuse_in_callback()?;
        let given = (self.given).get_or_insert_with(|| self.optimised.plan.clone());
        let patch = match unpatchable {
            None => self.optimised.patch(given, path, new.clone()),
            Some(_) => None,
        };
        let mut refusal = None;
        if let Some(patch) = patch {
            match self.follow(path, &patch.change, replaced) {
                Ok(()) => {
                    let given = self.given.as_mut().expect("made above");
                    self.optimised.apply(given, patch);
                    return Ok(Update::InPlace);
                }
                Err(cause) => refusal = Some(cause),
            }
        }

        let mut plan = self.plan().clone();
        *plan.get_mut(path).expect("the path was found") = new;
        // A graph that has outgrown one rewrite is likely to be updated again.
        let passes = if refusal.is_none() {
            self.passes.patchable()
        } else {
            self.passes
        };
        let (optimised, given) = prepare(plan, &self.level, &self.scratch, passes)?;
        let mut update = Update::Rebuilt(unpatchable.unwrap_or(NEW_ORDER).into());
        if refusal.is_none()
            && unpatchable != Some(NEW_BODIES)
            && let Some(change) = self.sole_difference(path, &optimised)
        {
            refusal = self.follow(path, &change, replaced).err();
            update = Update::InPlace;
        }
        if let Some(cause) = &refusal {
            update = Update::Rebuilt(cause.message().lines().next().unwrap_or_default().into());
            self.level[path].flexible = true;
        }
        if let (Backend::Gpu(backend), Update::Rebuilt(_)) = (&mut self.backend, &update) {
            backend.rebuild(View::new(&optimised, &self.level))?;
        }
        (self.given, self.optimised, self.passes) = (given, optimised, passes);
        Ok(update)
    }

    /// The change that turns the optimised plan into `new`, if only the node for `path` differs.
    fn sole_difference(&self, path: &NodePath, new: &Optimised) -> Option<Change> {
        let at = new
            .locate(path)
            .filter(|at| self.optimised.locate(path).as_ref() == Some(at))?;
        let (node, mut patched) = (new.plan.get(&at)?.clone(), self.optimised.plan.clone());
        *patched.get_mut(&at)? = node.clone();
        let [old, view] = [&self.optimised, new].map(|it| View::new(it, &self.level));
        (patched == new.plan && old.has_origins_of(&view)).then_some(Change::Node { at, node })
    }

    /// Makes the instance follow a change that the optimised plan has yet to make.
    fn follow(
        &mut self,
        path: &NodePath,
        change: &Change,
        replaced: Option<&Payload>,
    ) -> Result<()> {
        let Backend::Gpu(backend) = &mut self.backend else {
            return Ok(());
        };
        let kept = matches!(self.optimised.fate(path), Some(Fate::Kept { .. }));
        let item = &self.level[path];
        match (change, replaced) {
            (Change::Nothing, _) => Ok(()),
            (Change::Node { at, node }, None) if kept => {
                backend.edit(at, Edit::Enable(item, node.enabled))
            }
            (Change::Node { at, node }, Some(old)) if kept => {
                let was = self
                    .optimised
                    .plan
                    .get(at)
                    .expect("the patch is this plan's");
                let old = (&was.kind, old);
                backend.edit(at, Edit::Replace { node, item, old })
            }
            (Change::Node { at, node }, _) => {
                backend.edit(at, Edit::Fused(&|| node.kind.ops().into()))
            }
            (Change::Entry { at, entry, op }, _) => {
                let ops = || {
                    let batch = self
                        .optimised
                        .plan
                        .get(at)
                        .expect("the patch is this plan's");
                    let mut ops = batch.kind.ops().to_vec();
                    ops[*entry as usize] = *op;
                    Cow::Owned(ops)
                };
                backend.edit(at, Edit::Fused(&ops))
            }
        }
    }

    #[inline]
    pub(super) fn path(&self, node: Node) -> Result<NodePath> {
        let within = match node.graph == self.level.id {
            true => Vec::new(),
            false => self
                .inner_paths
                .get(&node.graph)
                .ok_or_else(|| stranger(node))?
                .clone(),
        };
        Ok(NodePath {
            within,
            node: node.id,
        })
    }

    fn node(&self, path: &NodePath) -> &PlanNode {
        self.plan().get(path).expect("a handle names a node")
    }

    #[cold]
    fn blame(&self, path: &NodePath, error: Error) -> Error {
        error.at(Label(path.node, self.node(path).name.as_deref()))
    }
}
