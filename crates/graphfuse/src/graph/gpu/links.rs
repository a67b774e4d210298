//! Adding the nodes of a [chain](super::chains), with their programmatic edges.

use graphfuse_plan::NodeId;
use graphfuse_plan::graph::EdgeData;
use graphfuse_plan::programmatic::Link;

use super::lower::Lowerer;
use super::lowered::{Launched, Launches, LoweredNode};
use crate::Result;
use crate::driver::{After, Node, Operation};
use crate::graph::level::Payload;
use crate::graph::view::View;
use crate::transfer::{Command, Lowering, Program};

impl Lowerer {
    /// Also gives its last node. Fills and copies become kernels that wait, since no other node can.
    #[inline(never)]
    pub fn in_chain(
        &mut self,
        view: View<'_>,
        id: NodeId,
        after: After<'_>,
        link: Link,
    ) -> Result<(LoweredNode, Node)> {
        let (node, item) = view.node(id);
        if let Some(Payload::Kernel(call)) = item.map(|it| &it.payload) {
            let arguments = self.lowered.addresses.arguments(&call.arguments);
            let node = self.add_linked(&call.operation(&arguments), after, link)?;
            return Ok((LoweredNode::Single(node), node));
        }
        let ops = self.lowered.addresses.ops(node.kind.ops());
        let mut program = Program::in_graph(self.gpu, &ops, self.lowering(node, item))?;
        if matches!(
            program.commands[..],
            [Command::Fill { .. } | Command::Copy { .. }]
        ) {
            program = Program::in_graph(self.gpu, &ops, Lowering::OneKernel)?;
            if program.commands[0].waiting(self.gpu)?.is_none() {
                return self.node(view, id, after);
            }
        }
        let mut nodes = Vec::new();
        for command in &program.commands {
            let (after, link) = match nodes.last() {
                Some(last) => (
                    After::new(after.body, std::slice::from_ref(last)),
                    Link::Later,
                ),
                None => (after, link),
            };
            nodes.push(match command.waiting(self.gpu)? {
                Some(waiting) => self.add_linked(&waiting.operation(), after, link)?,
                None => self.add(&command.operation(), after)?,
            });
        }
        let (end, launches) = (
            *nodes.last().expect("it moves a byte"),
            Launches::Program(program),
        );
        let launched = Launched {
            nodes,
            launches,
            outdated: false,
        };
        Ok((LoweredNode::Launches(launched.into()), end))
    }

    /// Adds a small kernel, which waits unless it is the first.
    fn add_linked(
        &mut self,
        kernel: &Operation<'_>,
        mut after: After<'_>,
        link: Link,
    ) -> Result<Node> {
        let is_early = link == Link::Later && self.lowered.chained.contains_key(&after.nodes[0]);
        if is_early {
            after.data = &[EdgeData::PROGRAMMATIC];
        }
        let node = self.add(kernel, after)?;
        self.lowered.chained.insert(node, is_early);
        if is_early {
            self.lowered.programmatic.extend([after.nodes[0], node]);
        }
        Ok(node)
    }
}
