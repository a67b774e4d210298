//! Doing the work, on a stream's thread.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use graphfuse_sys::*;

use crate::call::{Outcome, complain};
use crate::kernels;
use crate::memory::{Origin, memory, touch};
use crate::work::{Params, Signal, UserObject, Work, call_back};

/// Whether a kernel has trapped, after which every wait fails.
pub(crate) static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

/// A graph as an instance has it.
#[derive(Clone, Default)]
pub(crate) struct Program {
    /// Each after all that it follows.
    pub steps: Vec<Step>,
    pub _held: Vec<Arc<UserObject>>,
    pub conditions: Vec<(u64, u32)>,
}

#[derive(Clone)]
pub(crate) struct Step {
    pub node: usize,
    pub work: Work,
    pub is_enabled: bool,
    /// Whether a programmatic edge leads into it.
    pub is_early: bool,
    pub after: Vec<usize>,
    pub bodies: Vec<Program>,
    /// For a record or a wait, once it has been launched.
    pub signal: Option<Arc<Signal>>,
}

pub(crate) struct Job {
    pub after: Option<Arc<Signal>>,
    pub program: Program,
    pub end: Arc<Signal>,
}

impl Program {
    pub fn of(work: Work) -> Self {
        let step = Step {
            node: 0,
            work,
            is_enabled: true,
            is_early: false,
            after: Vec::new(),
            bodies: Vec::new(),
            signal: None,
        };
        Self {
            steps: vec![step],
            ..Self::default()
        }
    }

    /// Visits its steps and its bodies'.
    pub fn each(&mut self, visit: &mut impl FnMut(&mut Step) -> Outcome) -> Outcome {
        self.steps.iter_mut().try_for_each(|step| {
            visit(step)?;
            step.bodies.iter_mut().try_for_each(|it| it.each(visit))
        })
    }

    fn run(&self, rng: &mut fastrand::Rng, conditions: &mut HashMap<u64, u32>) {
        conditions.extend(self.conditions.iter().copied());
        let mut waits = Vec::from_iter(self.steps.iter().map(|it| it.after.len()));
        let mut later = vec![Vec::new(); waits.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.after.iter().for_each(|&it| later[it].push(index));
        }
        let mut ready = Vec::from_iter((0..waits.len()).filter(|&it| waits[it] == 0));
        while !ready.is_empty() {
            let index = ready.swap_remove(rng.usize(..ready.len()));
            // A failure has been complained of, and what waits for later steps must not hang.
            _ = self.steps[index].run(rng, conditions);
            for &next in &later[index] {
                waits[next] -= 1;
                ready.extend((waits[next] == 0).then_some(next));
            }
        }
    }
}

impl Step {
    fn run(&self, rng: &mut fastrand::Rng, conditions: &mut HashMap<u64, u32>) -> Outcome {
        match &self.work {
            _ if !self.is_enabled => {}
            Work::Empty | Work::Semaphore(_) => {}
            Work::Kernel(kernel) if !kernel.function.is_loaded.load(Ordering::SeqCst) => {
                return Err(complain("the kernel's module has been unloaded"));
            }
            Work::Kernel(kernel) if kernel.function.name == c"fault" => {
                HAS_FAULTED.store(true, Ordering::SeqCst)
            }
            Work::Kernel(kernel) => kernels::run(kernel, conditions)?,
            Work::Fill(it) => {
                let (size, value) = (it.element_size as usize, it.value.to_le_bytes());
                kernels::fill(
                    it.dst,
                    it.pitch,
                    [it.width * size, it.height],
                    &value[..size],
                )?;
            }
            Work::Copy(Params(it)) => copy(it)?,
            Work::Host(function) => call_back(*function),
            Work::Record(_) => self.signal.iter().for_each(|it| it.set()),
            Work::Wait(_) => self.signal.iter().for_each(|it| it.wait()),
            Work::MemOps(ops) => ops.iter().try_for_each(mem_op)?,
            &Work::Alloc(address, bytes) => memory().commit(address, bytes, Origin::Pool),
            &Work::Free(address) => memory().free(address, Origin::Pool)?,
            Work::Child(_) => self.bodies[0].run(rng, conditions),
            &Work::Conditional(handle, kind, _) => loop {
                let value = conditions[&handle] as usize;
                let is_switch = kind == CU_GRAPH_COND_TYPE_SWITCH;
                let Some(body) = self.bodies.get(if is_switch {
                    value
                } else {
                    (value == 0).into()
                }) else {
                    break;
                };
                body.run(rng, conditions);
                if kind != CU_GRAPH_COND_TYPE_WHILE {
                    break;
                }
            },
        }
        Ok(())
    }
}

fn copy(it: &CUDA_MEMCPY3D) -> Outcome {
    let side = |kind, host: usize, device, [x, y, z, pitch, rows]: [usize; 5]| {
        let base = if kind == CU_MEMORYTYPE_HOST {
            host as u64
        } else {
            device
        };
        move |layer: usize, row: usize| {
            let address = base + (((z + layer) * rows + y + row) * pitch + x) as u64;
            let is_ours = memory().covers(address);
            match is_ours {
                true => touch(address, it.width_in_bytes),
                false => Ok(std::ptr::with_exposed_provenance_mut(address as usize)),
            }
        }
    };
    let src = [
        it.src_x_in_bytes,
        it.src_y,
        it.src_z,
        it.src_pitch,
        it.src_height,
    ];
    let dst = [
        it.dst_x_in_bytes,
        it.dst_y,
        it.dst_z,
        it.dst_pitch,
        it.dst_height,
    ];
    let src = side(
        it.src_memory_type,
        it.src_host.expose_provenance(),
        it.src_device,
        src,
    );
    let dst = side(
        it.dst_memory_type,
        it.dst_host.expose_provenance(),
        it.dst_device,
        dst,
    );
    for (layer, row) in (0..it.depth).flat_map(|z| (0..it.height).map(move |y| (z, y))) {
        // SAFETY: each side is live memory of ours, or the caller's own, which it keeps until it has waited.
        unsafe { dst(layer, row)?.copy_from(src(layer, row)?, it.width_in_bytes) };
    }
    Ok(())
}

fn mem_op(op: &CUstreamMemOpValueParams) -> Outcome {
    let is_wide = [
        CU_STREAM_MEM_OP_WRITE_VALUE_64,
        CU_STREAM_MEM_OP_WAIT_VALUE_64,
    ]
    .contains(&op.operation);
    let bytes = if is_wide { 8 } else { 4 };
    if [
        CU_STREAM_MEM_OP_WRITE_VALUE_32,
        CU_STREAM_MEM_OP_WRITE_VALUE_64,
    ]
    .contains(&op.operation)
    {
        return kernels::fill(op.address, 0, [bytes, 1], &op.value.to_le_bytes()[..bytes]);
    }
    loop {
        let found = match is_wide {
            true => kernels::load(op.address)?,
            false => u64::from(kernels::load::<u32>(op.address)?),
        };
        if match op.flags {
            CU_STREAM_WAIT_VALUE_EQ => found == op.value,
            CU_STREAM_WAIT_VALUE_AND => found & op.value != 0,
            _ => found.wrapping_sub(op.value) >> (8 * bytes - 1) & 1 == 0,
        } {
            return Ok(());
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// A thread that does the jobs in turn, until the sender is gone.
pub(crate) fn worker() -> mpsc::Sender<Job> {
    static SEED: AtomicU64 = AtomicU64::new(0);
    let (sender, jobs) = mpsc::channel();
    let mut rng = fastrand::Rng::with_seed(SEED.fetch_add(1, Ordering::Relaxed));
    std::thread::spawn(move || {
        for Job {
            after,
            program,
            end,
        } in jobs
        {
            after.iter().for_each(|it| it.wait());
            program.run(&mut rng, &mut HashMap::new());
            drop(program);
            end.set();
        }
    });
    sender
}
