//! Random plans of every kind of node, and random changes to them.

use std::sync::Arc;

use fastrand::Rng;
use graphfuse_plan::graph::{
    Batch, Condition, Conditional, Edge, EdgeData, Kind, Node, NodePath, Opaque, Place, Transfer,
};
use graphfuse_plan::{NodeId, Op, Plan, Region, order};

use super::interpret::true_accesses;
use crate::graphs::{MEMORY, barrier, closure, placed, random_kernel, random_region, transfer};

fn random_fill(rng: &mut Rng, dst: Region) -> Op {
    let value = [0, 0, 0x0707_0707, 0x0102_0102, 0x0a0b_0c0d][rng.usize(..5)];
    let sizes = [4, 2, 1].into_iter().skip(rng.usize(..3));
    let mut fills = sizes.filter_map(|size| Op::fill(dst, value >> (32 - 8 * size), size));
    fills.next().unwrap()
}

fn random_op(rng: &mut Rng, earlier: &[Op]) -> Op {
    loop {
        let like = rng
            .choice(&earlier[earlier.len().saturating_sub(3)..])
            .copied();
        let copy = |dst, rng: &mut Rng| Op::copy(dst, placed(rng, dst.row(), dst.rows()));
        let dst = random_region(rng);
        let op = match (rng.u8(..10), like) {
            (0, Some(like)) => like.moved(|start| start + like.dst().row()),
            (1, Some(like)) => like.moved(|start| start + like.dst().rows() * like.dst().pitch()),
            (2, Some(like)) => {
                Op::copy(placed(rng, like.dst().row(), like.dst().rows()), like.dst())
            }
            (3, Some(like)) => Some(random_fill(rng, like.dst())),
            (..7, _) => Some(random_fill(rng, dst)),
            _ => copy(dst, rng),
        };
        let valid = |op: &Op| {
            let source = |src: Region| src.end() <= MEMORY && !src.overlaps(&op.dst());
            op.dst().end() <= MEMORY && op.src().is_none_or(source)
        };
        if let Some(op) = op.filter(valid) {
            return op;
        }
    }
}

/// A node that is no plain fill, copy or declared kernel.
fn rare_kind(rng: &mut Rng, depth: u32) -> Kind {
    let Kind::Kernel(mut kernel) = random_kernel(rng) else {
        unreachable!()
    };
    let accesses = kernel.accesses.clone();
    match rng.u8(..if depth < 2 { 16 } else { 14 }) {
        0..3 => Kind::Empty,
        3 | 4 => barrier(),
        5 => Kind::Host(accesses.filter(|_| rng.bool()).map(Arc::new)),
        6 => [Kind::EventRecord, Kind::EventWait, Kind::MemOps][rng.usize(..3)].clone(),
        7 => [Kind::Alloc(None), Kind::Free(None)][rng.usize(..2)].clone(),
        8 => {
            Arc::make_mut(&mut kernel).attributes.priority = -1;
            Kind::Kernel(kernel)
        }
        9 => Kind::Transfer(Transfer {
            op: random_op(rng, &[]),
            dst: Place::Pinned,
            src: Place::Device(0),
        }),
        // The memory is not really apart, which only makes this harder.
        10 | 11 => Kind::Transfer(Transfer::on_device(random_op(rng, &[]), 1)),
        12 => Kind::Batch(Batch::new(
            Vec::from_iter((0..rng.u8(..4)).map(|_| random_op(rng, &[]))),
            0,
        )),
        13 => Kind::OpaqueCopy(Arc::new(Opaque {
            bytes: Some(8),
            accesses,
            device: Some(0),
        })),
        14 => Kind::Child(Box::new(nested(rng, depth + 1))),
        _ => Kind::Conditional(Conditional {
            value: None,
            condition: [Condition::If, Condition::While, Condition::Switch][rng.usize(..3)],
            bodies: (0..rng.u8(1..3)).map(|_| nested(rng, depth + 1)).collect(),
        }),
    }
}

/// A plan with no race: a chain, several chains, or only the edges that it needs and a few more.
pub fn random_plan(rng: &mut Rng) -> Plan {
    let mut plan = nested(rng, 0);
    order_races(&mut plan);
    plan
}

fn nested(rng: &mut Rng, depth: u32) -> Plan {
    let most = if depth > 0 {
        7
    } else {
        [8, 14, 14, 20, 20, 48][rng.usize(..6)]
    };
    let count = rng.u32(..=most);
    let (kernels, rare) = ([0, 15, 40, 80][rng.usize(..4)], [0, 10, 30][rng.usize(..3)]);
    let mut ids: Vec<_> = (0..count).map(NodeId).collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut ids);
    }
    let mut plan = Plan {
        nodes: vec![Kind::Empty.into(); ids.len()],
        edges: Vec::new(),
    };
    let mut ops = Vec::new();
    let mut streams = vec![None; [0, 0, 1, 1, 2, 3][rng.usize(..6)]];
    for (at, &id) in ids.iter().enumerate() {
        let kind = if rng.u8(..100) < rare {
            rare_kind(rng, depth)
        } else if rng.u8(..100) < kernels {
            random_kernel(rng)
        } else {
            ops.push(random_op(rng, &ops));
            transfer(ops[ops.len() - 1])
        };
        plan[id] = Node {
            name: Some(rng.u32(..).to_string().into()),
            kind,
            enabled: rng.u8(..20) > 0,
        };
        let last = rng.choice(&mut streams).and_then(|last| last.replace(id));
        let extra = rng
            .choice(&ids[..at])
            .copied()
            .filter(|&it| rng.u8(..8) == 0 && Some(it) != last);
        for from in last.into_iter().chain(extra) {
            let kernels = [from, id]
                .iter()
                .all(|&it| matches!(plan[it].kind, Kind::Kernel(_)));
            let special = u8::from(kernels && rng.u8(..100) < rare);
            let data = EdgeData {
                from_port: special,
                to_port: 0,
                kind: special,
            };
            plan.edges.push(Edge { from, to: id, data });
        }
    }
    plan
}

/// A bit for each byte that a node reads, and for each that it writes.
#[derive(Clone, Copy, Default)]
pub struct Footprint([[u128; 2]; 2]);

impl Footprint {
    /// With `hidden`, also what the node does not declare.
    pub fn of(node: &Node, hidden: bool) -> Self {
        let mut footprint = Self::default();
        footprint.add(node, hidden);
        footprint
    }

    fn add(&mut self, node: &Node, hidden: bool) {
        let mut mark = |side: usize, region: Region| {
            for start in (0..region.rows()).map(|row| region.start() + row * region.pitch()) {
                for (half, bits) in (0..).zip(&mut self.0[side]) {
                    let below =
                        |at: u64| !u128::MAX.unbounded_shl(at.saturating_sub(128 * half) as u32);
                    *bits |= below(start + region.row()) & !below(start);
                }
            }
        };
        for op in node.kind.ops() {
            op.src().inspect(|&src| mark(0, src));
            mark(1, op.dst());
        }
        if hidden || node.kind.accesses(&mut Vec::new()) {
            let accesses = true_accesses(node);
            accesses.reads().iter().for_each(|&region| mark(0, region));
            accesses.writes().iter().for_each(|&region| mark(1, region));
        }
        for inner in node.kind.bodies().iter().flat_map(|body| &body.nodes) {
            self.add(inner, hidden);
        }
    }

    pub fn conflicts(&self, other: &Self) -> bool {
        let (&[ours, our_writes], &[theirs, their_writes]) = (&self.0, &other.0);
        let meet = |a: [u128; 2], b: [u128; 2]| a[0] & b[0] | a[1] & b[1] != 0;
        meet(our_writes, their_writes) || meet(our_writes, theirs) || meet(ours, their_writes)
    }
}

/// Adds an edge between every two unordered nodes that conflict. Returns whether there were any.
pub fn order_races(plan: &mut Plan) -> bool {
    let bodies = plan
        .nodes
        .iter_mut()
        .flat_map(|node| node.kind.bodies_mut());
    let inside = bodies.fold(false, |any, body| any | order_races(body));
    let (order, edges) = (order::topological(plan).unwrap(), plan.edges.len());
    let reach = closure(order.len(), &plan.edges);
    let footprints: Vec<_> = plan
        .nodes
        .iter()
        .map(|node| Footprint::of(node, true))
        .collect();
    for (at, &to) in order.iter().enumerate() {
        for &from in &order[..at] {
            if reach[from.index()] >> to.0 & 1 == 0
                && footprints[from.index()].conflicts(&footprints[to.index()])
            {
                plan.connect(from, to);
            }
        }
    }
    inside || plan.edges.len() > edges
}

/// One node at any depth, enabled or disabled, or with a new value, new addresses or new arguments.
pub fn random_update(plan: &Plan, rng: &mut Rng) -> Option<(NodePath, Node)> {
    let id = rng.choice(plan.ids())?;
    let mut node = plan[id].clone();
    if let Some((body, inner)) = rng
        .choice(node.kind.bodies().iter().enumerate())
        .filter(|_| rng.u8(..8) > 0)
    {
        let (mut path, node) = random_update(inner, rng)?;
        path.within.insert(0, (id, body as u32));
        return Some((path, node));
    }
    match (rng.u8(..3), &mut node.kind) {
        (0, Kind::Transfer(it)) => it.op = random_fill(rng, it.op.dst()),
        (1, Kind::Transfer(it)) => it.op = random_op(rng, &[it.op]),
        (0, Kind::Kernel(it)) => Arc::make_mut(it).grid = [7, 1, 1],
        (1, Kind::Kernel(_)) => node.kind = random_kernel(rng),
        (0 | 1, Kind::Batch(it)) => it.ops = [random_op(rng, &it.ops)].into(),
        _ => node.enabled = !node.enabled,
    }
    Some((id.into(), node))
}
