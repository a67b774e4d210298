//! A graph as plain data: nodes, the bytes that each touches, and edges.
//!
//! A plan holds what deciding on order needs, and no more. Kernel arguments, closures, events and
//! other payloads stay with whoever built it, keyed by [`NodeId`] or [`NodePath`].
//!
//! Addresses form one flat space, as under CUDA's unified addressing. Two different addresses are
//! taken to be two different bytes.

mod kind;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use kind::{
    Access, Accesses, Attributes, Batch, Condition, Conditional, Kernel, Kind, Opaque, Place,
    Transfer,
};

/// How deep child plans and conditional bodies may nest. Whoever builds a plan refuses more, so
/// whoever reads one may recurse.
pub const MAX_DEPTH: usize = 64;

/// A node's index in the [`Plan`] that directly holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The index into [`Plan::nodes`].
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A node at any depth of a plan.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodePath {
    /// The way in, outermost first: a node, and an index into its [`Kind::bodies`].
    pub within: Vec<(NodeId, u32)>,
    /// The node, in the innermost plan.
    pub node: NodeId,
}

impl From<NodeId> for NodePath {
    fn from(node: NodeId) -> Self {
        Self {
            within: Vec::new(),
            node,
        }
    }
}

/// One node of a [`Plan`].
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The user's name for it.
    pub name: Option<Arc<str>>,
    /// What it does.
    pub kind: Kind,
    /// A disabled node does nothing, but still passes order along its edges.
    pub enabled: bool,
}

impl From<Kind> for Node {
    #[inline]
    fn from(kind: Kind) -> Self {
        Self {
            name: None,
            kind,
            enabled: true,
        }
    }
}

/// The driver's `CUgraphEdgeData`. All zeros is an ordinary edge.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "[u8; 3]", into = "[u8; 3]")]
pub struct EdgeData {
    /// When the first node counts as done: 0 on completion, 1 at its programmatic trigger, 2 once
    /// all its blocks have begun.
    pub from_port: u8,
    /// Which part of the second node waits. 0 is all of it.
    pub to_port: u8,
    /// The `CUgraphDependencyType`: 0 is a full dependency, 1 a programmatic one.
    pub kind: u8,
}

impl From<[u8; 3]> for EdgeData {
    fn from([from_port, to_port, kind]: [u8; 3]) -> Self {
        Self {
            from_port,
            to_port,
            kind,
        }
    }
}

impl From<EdgeData> for [u8; 3] {
    fn from(it: EdgeData) -> Self {
        [it.from_port, it.to_port, it.kind]
    }
}

impl EdgeData {
    /// The second kernel may start at the first one's trigger, and waits for its end by itself.
    pub const PROGRAMMATIC: Self = Self {
        from_port: 1,
        to_port: 0,
        kind: 1,
    };

    /// Whether the second node starts only once the first has finished.
    #[inline]
    pub fn is_ordinary(self) -> bool {
        self == Self::default()
    }

    /// Whether the second node ends only once the first has, as behind a programmatic edge too.
    #[inline]
    pub fn orders_ends(self) -> bool {
        self.from_port < 2 && (self.kind == 1 || self.is_ordinary())
    }
}

/// `to` runs after `from`. Both lie in the same plan.
///
/// Edges sort by `to` first, which puts all that a node waits for together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Edge {
    /// The later node.
    pub to: NodeId,
    /// The earlier node.
    pub from: NodeId,
    /// How the later one waits.
    pub data: EdgeData,
}

impl Edge {
    /// An ordinary edge.
    #[inline]
    pub fn new(from: NodeId, to: NodeId) -> Self {
        Self {
            from,
            to,
            data: EdgeData::default(),
        }
    }
}

/// A graph. Only its edges order its nodes; their positions in `nodes` do not.
///
/// Functions that take a plan may panic on an edge whose end is not one of its nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The nodes, indexed by [`NodeId`].
    pub nodes: Vec<Node>,
    /// The edges, in any order.
    pub edges: Vec<Edge>,
}

impl Plan {
    /// Adds a node, or a bare [`Kind`], with no edges.
    #[inline]
    pub fn add(&mut self, node: impl Into<Node>) -> NodeId {
        let id = u32::try_from(self.nodes.len()).expect("memory runs out before the ids do");
        self.nodes.push(node.into());
        NodeId(id)
    }

    /// Adds an ordinary edge.
    pub fn connect(&mut self, from: NodeId, to: NodeId) {
        self.edges.push(Edge::new(from, to));
    }

    /// The ids of the nodes, bodies left out.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + ExactSizeIterator + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// The number of nodes, those in bodies included.
    pub fn total_nodes(&self) -> usize {
        let bodies = self.nodes.iter().flat_map(|node| node.kind.bodies());
        self.nodes.len() + bodies.map(Self::total_nodes).sum::<usize>()
    }

    /// The node at `path`, if there is one.
    pub fn get(&self, path: &NodePath) -> Option<&Node> {
        let mut plan = self;
        for &(node, body) in &path.within {
            plan = plan
                .nodes
                .get(node.index())?
                .kind
                .bodies()
                .get(body as usize)?;
        }
        plan.nodes.get(path.node.index())
    }

    /// The node at `path`, if there is one.
    pub fn get_mut(&mut self, path: &NodePath) -> Option<&mut Node> {
        let mut plan = self;
        for &(node, body) in &path.within {
            plan = plan
                .nodes
                .get_mut(node.index())?
                .kind
                .bodies_mut()
                .get_mut(body as usize)?;
        }
        plan.nodes.get_mut(path.node.index())
    }

    /// How messages refer to a node: `node 3 "clear border"`.
    pub fn label(&self, id: NodeId) -> Label<'_> {
        Label(id, self[id].name.as_deref())
    }
}

impl std::ops::Index<NodeId> for Plan {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl std::ops::IndexMut<NodeId> for Plan {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.index()]
    }
}

/// A node's number and name, for a message.
#[derive(Clone, Copy, Debug)]
pub struct Label<'a>(pub NodeId, pub Option<&'a str>);

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.0.0)?;
        self.1.map_or(Ok(()), |name| write!(f, " {name:?}"))
    }
}
