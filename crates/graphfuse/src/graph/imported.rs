//! A graph that was captured or imported, and runs as one node.

use std::sync::Mutex;

use graphfuse_plan::graph::{Edge, Kind};
use graphfuse_plan::{Plan, Source};
use graphfuse_sys as sys;

use crate::captured::{optimise, read};
use crate::driver::{Body, Context, Graph};
use crate::mutex::{Owner, lock};
use crate::{Error, Result};

pub(super) struct Imported {
    /// With whether it has been optimised.
    graph: Mutex<(Graph, bool)>,
    _owner: Option<Owner>,
}

impl Imported {
    /// `owner` keeps alive what it uses and does not own.
    pub fn captured(mut graph: Graph, owner: Option<Owner>) -> Result<Self> {
        refuse_unclonable(&mut graph)?;
        Ok(Self {
            graph: Mutex::new((graph, false)),
            _owner: owner,
        })
    }

    /// A copy of `graph`. `owner` keeps alive what that uses.
    pub fn copy_of(context: &'static Context, graph: &mut Graph, owner: Owner) -> Result<Self> {
        let entered = context.enter_relaxed()?;
        refuse_unclonable(graph)?;
        Ok(Self {
            graph: Mutex::new((graph.try_clone(&entered)?, false)),
            _owner: Some(owner),
        })
    }

    /// Lends the graph, which is first optimised if `optimised` asks for that.
    pub fn with_graph<R>(
        &self,
        optimised: bool,
        lend: impl FnOnce(&mut Graph) -> Result<R>,
    ) -> Result<R> {
        let (graph, is_optimised) = &mut *lock(&self.graph);
        if optimised && !*is_optimised {
            optimise(graph)?;
            *is_optimised = true;
        }
        lend(graph)
    }

    /// The first kind of node in it that a conditional's body cannot hold.
    pub fn needs_the_host(&self) -> Result<Option<&'static str>> {
        fn first(plan: &Plan) -> Option<&'static str> {
            plan.nodes.iter().find_map(|node| match &node.kind {
                Kind::Child(inner) => first(inner),
                Kind::Kernel(_)
                | Kind::Transfer(_)
                | Kind::OpaqueFill(_)
                | Kind::OpaqueCopy(_)
                | Kind::Empty => None,
                other => Some(other.name()),
            })
        }
        self.with_graph(false, |graph| Ok(first(&read(graph, false)?.input.plan)))
    }

    /// Whether the driver may be asked to put this in place of `old`. It accepts some changes to a
    /// fill's shape that it then gets wrong (see `Command::can_replace`), and keeps a kernel's old
    /// attributes.
    pub fn can_replace(&self, old: &Self, context: &Context, optimised: bool) -> Result<bool> {
        let outline = |graph: &mut Graph| {
            let reading = read(graph, false)?;
            let (plan, mut launches) = (&reading.input.plan, Vec::new());
            reading.handles.each(&mut |path, node| {
                let is_kernel =
                    (plan.get(&path)).is_some_and(|it| matches!(it.kind, Kind::Kernel(_)));
                launches.extend(is_kernel.then(|| graph.fixed_attributes(context, node)));
            });
            let launches = launches.into_iter().collect::<Result<Vec<_>>>()?;
            Ok((fill_shapes(plan), launches, edges(plan)))
        };
        let (new, old) = (
            self.with_graph(optimised, outline)?,
            old.with_graph(optimised, outline)?,
        );
        Ok(new == old && !new.0.contains(&None))
    }
}

fn edges(plan: &Plan) -> Vec<Edge> {
    let inner = plan
        .nodes
        .iter()
        .flat_map(|node| node.kind.bodies())
        .flat_map(edges);
    plan.edges.iter().copied().chain(inner).collect()
}

/// Each fill's element size, row, rows and pitch, where those are known.
fn fill_shapes(plan: &Plan) -> Vec<Option<(u8, [u64; 3])>> {
    let shapes = |kind: &Kind| match kind {
        Kind::OpaqueFill(_) | Kind::Other(_) => vec![None],
        Kind::Transfer(transfer) => match (transfer.op.source(), transfer.op.dst()) {
            (Source::Value { element_size, .. }, dst) => {
                vec![Some((element_size, [dst.row(), dst.rows(), dst.pitch()]))]
            }
            (Source::Memory(_), _) => Vec::new(),
        },
        other => other.bodies().iter().flat_map(fill_shapes).collect(),
    };
    plan.nodes
        .iter()
        .flat_map(|node| shapes(&node.kind))
        .collect()
}

/// The driver can neither clone a graph with these nodes nor make it a child.
fn refuse_unclonable(graph: &mut Graph) -> Result<()> {
    for (index, node) in graph.nodes(Body::default())?.into_iter().enumerate() {
        let what = match graph.node_type(node)? {
            sys::CU_GRAPH_NODE_TYPE_MEM_ALLOC | sys::CU_GRAPH_NODE_TYPE_MEM_FREE => {
                "allocates or frees"
            }
            sys::CU_GRAPH_NODE_TYPE_CONDITIONAL => "is a conditional",
            _ => continue,
        };
        return Err(Error::invalid(
            format_args!(
                "its node {index} {what}, so the driver cannot put it inside another graph"
            ),
            "give the library its workspace beforehand, or run the graph on its own as a CapturedGraph",
        ));
    }
    Ok(())
}
