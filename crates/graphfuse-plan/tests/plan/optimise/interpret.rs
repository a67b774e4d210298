//! A naive interpreter. It runs one byte at a time, and reads no map.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use graphfuse_plan::graph::{Accesses, Condition, Kind, Node};
use graphfuse_plan::{Op, Plan, Source, Waves, order};

use crate::graphs::{MEMORY, addresses, placed, random_region};

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    memory: Vec<u8>,
    /// A hash of all that each named node has read.
    seen: BTreeMap<Arc<str>, u64>,
}

fn seed(node: &Node) -> u64 {
    node.name.as_ref().map_or(0, |name| name.parse().unwrap())
}

/// What a node that is no plain fill or copy really touches. Where it declares nothing, its name
/// decides, so an event stands for whatever another stream does there.
pub fn true_accesses(node: &Node) -> Accesses {
    let declared = match &node.kind {
        Kind::Transfer(_) | Kind::Batch(_) | Kind::Empty | Kind::Child(_) => {
            return Accesses::default();
        }
        Kind::Kernel(kernel) => kernel.accesses.clone(),
        Kind::OpaqueFill(it) | Kind::OpaqueCopy(it) => it.accesses.clone(),
        Kind::Host(accesses) => accesses.as_deref().cloned(),
        _ => None,
    };
    declared.unwrap_or_else(|| {
        let rng = &mut Rng::with_seed(seed(node));
        Accesses::new(vec![random_region(rng)], vec![placed(rng, 8, 1)])
    })
}

impl Machine {
    pub fn new(rng: &mut Rng) -> Self {
        let mut memory = vec![0; MEMORY as usize];
        rng.fill(&mut memory);
        Self {
            memory,
            seen: BTreeMap::new(),
        }
    }

    /// One launch, with the nodes, and the entries of each wave, in a random legal order.
    pub fn launch(&mut self, plan: &Plan, rng: &mut Rng) {
        for id in order::shuffled(plan, rng.u64(..)).unwrap() {
            let node = &plan[id];
            match &node.kind {
                _ if !node.enabled => {}
                Kind::Empty => {}
                Kind::Transfer(transfer) => self.run(&transfer.op),
                Kind::Batch(batch) => {
                    for wave in Waves::new(&batch.ops).iter() {
                        let mut wave = wave.to_vec();
                        rng.shuffle(&mut wave);
                        wave.iter()
                            .for_each(|&entry| self.run(&batch.ops[entry as usize]));
                    }
                }
                Kind::Child(child) => self.launch(child, rng),
                Kind::Conditional(conditional) => {
                    let value = self.compute(node) as usize % 3;
                    let (body, times) = match conditional.condition {
                        Condition::If => (usize::from(value == 0), 1),
                        Condition::While => (0, value),
                        Condition::Switch => (value, 1),
                    };
                    for body in conditional.bodies.get(body).iter().cycle().take(times) {
                        self.launch(body, rng);
                    }
                }
                _ => _ = self.compute(node),
            }
        }
    }

    fn run(&mut self, op: &Op) {
        match op.source() {
            Source::Value {
                value,
                element_size,
            } => {
                for (at, dst) in addresses(op.dst()).enumerate() {
                    self.memory[dst] = (value >> (at % usize::from(element_size) * 8)) as u8;
                }
            }
            Source::Memory(src) => {
                for (dst, src) in addresses(op.dst()).zip(addresses(src)) {
                    self.memory[dst] = self.memory[src];
                }
            }
        }
    }

    /// Hashes all that the node may read, and writes every other byte that it may write.
    fn compute(&mut self, node: &Node) -> u64 {
        let accesses = true_accesses(node);
        let (reads, writes) = (accesses.reads(), accesses.writes());
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let read = reads
            .iter()
            .chain(writes)
            .flat_map(|&region| addresses(region));
        let hash = self
            .seen
            .entry(node.name.clone().unwrap_or_default())
            .or_insert(seed(node));
        *hash = read.map(|at| self.memory[at]).fold(*hash, mix);
        for at in writes
            .iter()
            .flat_map(|&region| addresses(region))
            .step_by(2)
        {
            self.memory[at] = (*hash >> (at % 8 * 8)) as u8;
        }
        *hash >> 32
    }
}

/// Whether two launches of each plan agree, from random memory.
pub fn agree(a: &Plan, b: &Plan, rng: &mut Rng) -> bool {
    let mut ours = Machine::new(rng);
    let mut theirs = ours.clone();
    (0..2).all(|_| {
        ours.launch(a, rng);
        theirs.launch(b, rng);
        ours == theirs
    })
}
