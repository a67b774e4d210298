//! Random cursor operations, against a plain model of LWJGL 3.3's rules.

use std::ops::DerefMut;

use fastrand::Rng;
use graphfuse_native::{Buffer, ByteBuffer, MemoryStack, NativeStruct, Result};

use crate::buffer::cursor;
use crate::{Params, params};

#[derive(Clone, Copy, Debug)]
enum Op {
    Position(usize),
    Limit(usize),
    Mark,
    Reset,
    Clear,
    Flip,
    Rewind,
    Compact,
    Current,
    Get,
    GetAt(usize),
    GetMany(usize),
    Put,
    PutAt(usize),
    PutMany(usize),
    FillSlice,
    FillSliceAt(usize, usize),
    PutThroughDuplicate,
}

fn random_op(rng: &mut Rng, capacity: usize) -> Op {
    use Op::*;
    let mut number = || {
        if rng.u8(..20) == 0 {
            usize::MAX - rng.usize(..3)
        } else {
            rng.usize(..capacity + 2)
        }
    };
    let (a, b, few) = (number(), number(), rng.usize(..4));
    #[rustfmt::skip]
    let ops = [
        Position(a), Position(b), Limit(a), Limit(b), Mark, Mark, Reset, Clear, Flip, Rewind, Compact,
        Current, Get, GetAt(a), GetMany(few), Put, PutAt(a), PutMany(few),
        FillSlice, FillSliceAt(a, b), PutThroughDuplicate,
    ];
    ops[rng.usize(..ops.len())]
}

struct Model {
    elements: Vec<Params>,
    mark: Option<usize>,
    position: usize,
    limit: usize,
}

impl Model {
    /// Returns what `op` reads, or `None` if it is refused.
    fn run(&mut self, op: Op, value: Params) -> Option<Vec<Params>> {
        let (position, limit, capacity) = (self.position, self.limit, self.elements.len());
        let (mut read, mut written) = (0..0, 0..0);
        match op {
            Op::Position(to) if to <= limit => self.position = to,
            Op::Limit(to) if to <= capacity => (self.position, self.limit) = (position.min(to), to),
            Op::Mark => self.mark = Some(position),
            Op::Reset => self.position = self.mark?,
            Op::Clear => (self.mark, self.position, self.limit) = (None, 0, capacity),
            Op::Flip => (self.mark, self.position, self.limit) = (None, 0, position),
            Op::Rewind => (self.mark, self.position) = (None, 0),
            Op::Compact => {
                for from in position..limit {
                    self.elements[from - position] = self.elements[from];
                }
                (self.mark, self.position, self.limit) = (None, limit - position, capacity);
            }
            Op::Current if position < limit => read = position..position + 1,
            Op::Get => return self.run(Op::GetMany(1), value),
            Op::GetAt(index) if index < limit => read = index..index + 1,
            Op::GetMany(n) if position + n <= limit => {
                (read, self.position) = (position..position + n, position + n)
            }
            Op::Put => return self.run(Op::PutMany(1), value),
            Op::PutAt(index) if index < limit => written = index..index + 1,
            Op::PutMany(n) if position + n <= limit => {
                (written, self.position) = (position..position + n, position + n)
            }
            Op::FillSlice => written = position..limit,
            Op::FillSliceAt(offset, len)
                if offset <= limit && len <= capacity && position + offset + len <= capacity =>
            {
                written = position + offset..position + offset + len;
            }
            Op::PutThroughDuplicate if position < limit => written = position..position + 1,
            _ => return None,
        }
        if self.mark > Some(self.position) {
            self.mark = None;
        }
        self.elements[written].fill(value);
        Some(self.elements[read].to_vec())
    }
}

fn run<S: DerefMut<Target = [Params]>>(
    buffer: &mut Buffer<S>,
    op: Op,
    value: Params,
) -> Result<Vec<Params>> {
    match op {
        Op::Position(to) => _ = buffer.set_position(to)?,
        Op::Limit(to) => _ = buffer.set_limit(to)?,
        Op::Mark => _ = buffer.mark(),
        Op::Reset => _ = buffer.reset()?,
        Op::Clear => _ = buffer.clear(),
        Op::Flip => _ = buffer.flip(),
        Op::Rewind => _ = buffer.rewind(),
        Op::Compact => _ = buffer.compact(),
        Op::Current => return Ok(vec![*buffer.current()?]),
        Op::Get => return Ok(vec![*buffer.get_next()?]),
        Op::GetAt(index) => return Ok(vec![*buffer.get_at(index)?]),
        Op::GetMany(n) => {
            let mut read = vec![value; n];
            buffer.get_slice(&mut read)?;
            return Ok(read);
        }
        Op::Put => _ = buffer.put(value)?,
        Op::PutAt(index) => _ = buffer.put_at(index, value)?,
        Op::PutMany(n) => _ = buffer.put_slice(&vec![value; n])?,
        Op::FillSlice => buffer.slice_mut().clear().fill(value),
        Op::FillSliceAt(offset, len) => buffer.slice_at_mut(offset, len)?.fill(value),
        Op::PutThroughDuplicate => _ = buffer.duplicate_mut().put(value)?,
    }
    Ok(Vec::new())
}

fn check<S: DerefMut<Target = [Params]>>(mut buffer: Buffer<S>, capacity: usize, seed: u64) {
    let elements = vec![Params::default(); capacity];
    let mut model = Model {
        elements,
        mark: None,
        position: 0,
        limit: capacity,
    };
    let mut rng = Rng::with_seed(seed);
    for step in 0..200 {
        let op = random_op(&mut rng, capacity);
        let outcome = run(&mut buffer, op, params(step)).ok();
        let expected = model.run(op, params(step));
        let Model {
            mark,
            position,
            limit,
            ref elements,
        } = model;
        assert_eq!(
            (outcome, cursor(&buffer), &buffer.storage()[..], &buffer[..]),
            (
                expected,
                (mark, position, limit, capacity),
                &elements[..],
                &elements[position..limit]
            ),
            "seed {seed}, step {step}: {op:?}"
        );
    }
}

#[test]
fn random_operations_agree_with_the_model() {
    for seed in 0..120 {
        let capacity = seed as usize % 10;
        check(Params::calloc_buffer(capacity).unwrap(), capacity, seed);

        let bytes = ByteBuffer::allocate(capacity * 40 + seed as usize % 40).unwrap();
        check(Params::view_buffer(bytes).unwrap(), capacity, seed + 1000);

        MemoryStack::with_thread(|frame| {
            check(
                frame.calloc_buffer(capacity).unwrap(),
                capacity,
                seed + 2000,
            )
        });
    }
}
