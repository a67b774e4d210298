//! Running a graph on the calling thread, one node at a time.
#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use graphfuse_plan::graph::{Condition, Kind};
use graphfuse_plan::{NodeId, Op, Waves, order};

use super::addresses::Addresses;
use super::level::{Item, Payload};
use super::mem_op::Word;
use super::view::View;
use crate::memory::{self, Allocation};
use crate::{Device, Error, ErrorKind, Result};

/// What an allocation node's bytes start as, so that code which counts on zeros fails here too.
const POISON: u8 = 0xa5;
/// With fewer bytes, a batch is done before its waves would be sorted and its threads woken.
const WAVES_FROM: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Runner {
    /// The seed of the next shuffle.
    seed: Option<u64>,
    addresses: Addresses,
    /// What allocation nodes have allocated, by its real address.
    allocated: std::collections::HashMap<u64, Arc<Allocation>>,
}

impl Runner {
    pub fn new(seed: Option<u64>) -> Self {
        // Spread out, so that neighbouring seeds share no orders.
        let seed = seed.map(|seed| seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Self {
            seed,
            ..Self::default()
        }
    }

    /// It stops at the first node that fails.
    ///
    /// # Safety
    /// The view must be of an outermost graph for the CPU, whose memory is locked.
    pub unsafe fn run(&mut self, view: View<'_>) -> Result<()> {
        // SAFETY: the caller has locked the graph's memory, and edges keep each use of scratch
        // memory inside its life.
        let outcome = unsafe { self.level(view) };
        self.allocated.clear();
        outcome
    }

    /// Gives the microseconds of each outermost node.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_timed(&mut self, view: View<'_>) -> Result<Vec<f64>> {
        let mut times = vec![0.0; view.plan.nodes.len()];
        let outcome = order::topological(view.plan)
            .expect("cycles are refused")
            .into_iter()
            .try_for_each(|id| {
                let began = std::time::Instant::now();
                // SAFETY: the caller has locked the graph's memory, and the order keeps each use of scratch
                // memory inside its life.
                unsafe { self.node(view, id) }.map_err(|error| view.blame(id, error))?;
                times[id.index()] = began.elapsed().as_secs_f64() * 1e6;
                Ok(())
            });
        self.allocated.clear();
        outcome.map(|()| times)
    }

    /// # Safety
    /// The memory that the view uses must be locked, or allocated by this.
    unsafe fn level(&mut self, view: View<'_>) -> Result<()> {
        let order = match &mut self.seed {
            Some(seed) => order::shuffled(view.plan, std::mem::replace(seed, seed.wrapping_add(1))),
            None => order::topological(view.plan),
        };
        for id in order.expect("cycles are refused") {
            // SAFETY: the node is one of the view's, whose memory the caller vouches for.
            unsafe { self.node(view, id) }.map_err(|error| view.blame(id, error))?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`level`](Self::level).
    unsafe fn node(&mut self, view: View<'_>, id: NodeId) -> Result<()> {
        let (node, item) = view.node(id);
        // SAFETY: a body's memory is part of the view's, as is a condition's aligned word.
        unsafe {
            match &node.kind {
                _ if !node.enabled => Ok(()),
                Kind::Child(_) => self.level(view.body(id, 0)),
                Kind::Conditional(it) => loop {
                    let value = read(self.addresses.value_of(it), size_of::<u32>()) as usize;
                    let body = match it.condition {
                        Condition::Switch => value,
                        Condition::If | Condition::While => usize::from(value == 0),
                    };
                    if body >= it.bodies.len() {
                        break Ok(());
                    }
                    self.level(view.body(id, body))?;
                    if it.condition != Condition::While {
                        break Ok(());
                    }
                },
                kind => self.leaf(kind, item),
            }
        }
    }

    /// Runs a node that has no bodies.
    ///
    /// # Safety
    /// As for [`level`](Self::level).
    unsafe fn leaf(&mut self, kind: &Kind, item: Option<&Item>) -> Result<()> {
        let memory = || &item.expect("it has a payload").uses[0].allocation;
        // SAFETY: each payload was checked against its item's uses, which the caller vouches for, and
        // is given their real addresses. A new allocation has as many bytes as are poisoned.
        unsafe {
            match item.map_or(&Payload::Ops, |item| &item.payload) {
                Payload::Ops => run_ops(&self.addresses.ops(kind.ops()))?,
                Payload::Copy3d(copy) => run_ops(&self.addresses.ops(&copy.layers))?,
                Payload::Routine(it) => it.run()?,
                Payload::Recorded(code) | Payload::CpuCall(code) => code.run()?,
                Payload::Kernel(call) => {
                    call.run_on_cpu(&self.addresses.arguments(&call.arguments))?
                }
                Payload::Host(host) => host.run_on_cpu()?,
                Payload::Record(event) => event.record_on_cpu(),
                Payload::Wait(_) | Payload::Empty => {}
                Payload::Alloc => {
                    let bytes = memory().bytes.max(1) as usize;
                    let real = Allocation::new(Device::cpu().state, bytes, false)?;
                    with_exposed_provenance_mut::<u8>(real.start as usize)
                        .write_bytes(POISON, bytes);
                    self.addresses.set(memory().start, real.start);
                    self.allocated.insert(real.start, real);
                }
                Payload::Free => _ = self.allocated.remove(&self.addresses.real(memory().start)),
                Payload::MemOps(words) => {
                    for (index, word) in words.iter().enumerate() {
                        mem_op(word).map_err(|error| error.at_entry(index))?;
                    }
                }
                Payload::Child(_)
                | Payload::Conditional(_)
                | Payload::Call(_)
                | Payload::Imported(_)
                | Payload::Semaphore(_) => unreachable!("these have bodies, or need a GPU"),
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`memory::run`].
unsafe fn run_ops(ops: &[Op]) -> Result<()> {
    if ops.iter().map(|op| op.dst().bytes()).sum::<u64>() >= WAVES_FROM {
        // SAFETY: the caller vouches for the ops, and the waves are theirs.
        return unsafe { memory::run(ops, &Waves::try_new(ops)?, &mut Default::default()) };
    }
    // SAFETY: the caller vouches for each op.
    ops.iter().for_each(|op| unsafe { memory::run_one(op) });
    Ok(())
}

/// # Safety
/// The 4 or 8 bytes must be live, aligned and locked.
unsafe fn read(address: u64, bytes: usize) -> u64 {
    // SAFETY: the caller promises an aligned word of this size.
    unsafe {
        match bytes {
            4 => with_exposed_provenance_mut::<u32>(address as usize)
                .read()
                .into(),
            _ => with_exposed_provenance_mut::<u64>(address as usize).read(),
        }
    }
}

/// # Safety
/// As for [`read`].
unsafe fn mem_op(word: &Word) -> Result<()> {
    let address = word.address;
    // SAFETY: the caller vouches for the word.
    let found = unsafe { read(address, word.bytes) };
    match word.until {
        // SAFETY: the caller vouches for the word, and the value has at least as many bytes.
        None => unsafe {
            with_exposed_provenance_mut::<u8>(address as usize)
                .copy_from(word.value.to_le_bytes().as_ptr(), word.bytes);
        },
        Some(until) if !word.accepts(found) => {
            return Err(Error::new(
                ErrorKind::Busy,
                format_args!(
                    "the wait for {until:?} {:#x} would never end: the word is {found:#x}, and the CPU runs nothing else meanwhile",
                    word.value
                ),
                "launch the work that writes the word first",
            ));
        }
        Some(_) => {}
    }
    Ok(())
}
