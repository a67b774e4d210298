//! A buffer's members, one example each. `cursor_model` covers their combinations.

use std::ops::Deref;

use graphfuse_native::{Buffer, ByteBuffer, Heap, MemoryStack, NativeStruct};
use rayon::prelude::*;

use crate::{Params, numbered, params, refusal};

/// Elements 0 to 5, with the mark at 1, the position at 2 and the limit at 4.
fn midway() -> Buffer<Heap<[Params]>> {
    let mut buffer = numbered(6);
    buffer.set_position(1).unwrap().mark();
    buffer.set_position(2).unwrap().set_limit(4).unwrap();
    buffer
}

/// The mark, position, limit and capacity.
pub fn cursor<T, S: Deref<Target = [T]>>(
    buffer: &Buffer<S>,
) -> (Option<usize>, usize, usize, usize) {
    let mark = buffer.duplicate().reset().ok().map(|copy| copy.position());
    (mark, buffer.position(), buffer.limit(), buffer.capacity())
}

#[test]
fn buffer_sizes() {
    let mut buffer = midway();
    assert_eq!(cursor(&buffer), (Some(1), 2, 4, 6));
    assert_eq!(
        (buffer.sizeof(), buffer.remaining(), buffer.has_remaining()),
        (40, 2, true)
    );
    assert!(!buffer.set_position(4).unwrap().has_remaining());
}

#[test]
fn buffer_addresses() {
    let buffer = midway();
    let start = buffer.storage().as_ptr().addr();
    assert_eq!(buffer.as_ptr().addr(), start + 80);
    assert_eq!(buffer.storage()[5].address().addr(), start + 200);
}

#[test]
fn move_the_position() {
    let mut buffer = midway();
    assert_eq!(
        refusal(buffer.set_position(5)),
        "position 5 is past the buffer's limit, 4"
    );
    assert_eq!(cursor(buffer.set_position(1).unwrap()), (Some(1), 1, 4, 6));
    assert_eq!(cursor(buffer.set_position(0).unwrap()), (None, 0, 4, 6));
}

#[test]
fn move_the_limit() {
    let mut buffer = midway();
    assert_eq!(
        refusal(buffer.set_limit(7)),
        "limit 7 is past the buffer's capacity, 6"
    );
    assert_eq!(cursor(buffer.set_limit(1).unwrap()), (Some(1), 1, 1, 6));
    assert_eq!(cursor(buffer.set_limit(0).unwrap()), (None, 0, 0, 6));
}

#[test]
fn mark_and_reset() {
    let mut buffer = midway();
    buffer.mark().set_position(4).unwrap();
    assert_eq!(cursor(buffer.reset().unwrap()), (Some(2), 2, 4, 6));
    assert_eq!(
        refusal(numbered(3).reset()),
        "the buffer has no mark to reset to (position 0, limit 3)"
    );
}

#[test]
fn clear_flip_and_rewind() {
    assert_eq!(cursor(midway().clear()), (None, 0, 6, 6));
    assert_eq!(midway().clear()[..], numbered(6)[..]);
    assert_eq!(cursor(midway().flip()), (None, 0, 2, 6));
    assert_eq!(cursor(midway().rewind()), (None, 0, 4, 6));
}

#[test]
fn compact() {
    let mut buffer = numbered(5);
    buffer.mark().set_position(1).unwrap().set_limit(4).unwrap();
    assert_eq!(cursor(buffer.compact()), (None, 3, 5, 5));
    assert_eq!(buffer.storage()[..], [1, 2, 3, 3, 4].map(params));
}

#[test]
fn slice_shares_memory() {
    let mut buffer = midway();
    assert_eq!(cursor(&buffer.slice()), (None, 0, 2, 2));
    buffer.slice_mut().put(params(9)).unwrap();
    assert_eq!(buffer[..], [params(9), params(3)]);
}

#[test]
fn slice_at_an_offset() {
    let mut buffer = midway();
    assert_eq!(buffer.slice_at(1, 3).unwrap()[..], [3, 4, 5].map(params));
    assert_eq!(
        refusal(buffer.slice_at(1, 4)),
        "a slice of 4 elements at offset 1 does not fit the buffer (position 2, limit 4, capacity 6)"
    );
    buffer.slice_at_mut(1, 1).unwrap().put(params(9)).unwrap();
    assert_eq!(buffer[..], [params(2), params(9)]);
}

#[test]
fn duplicate_shares_memory() {
    let mut buffer = midway();
    let mut duplicate = buffer.duplicate_mut();
    assert_eq!(cursor(&duplicate), (Some(1), 2, 4, 6));
    duplicate.put(params(9)).unwrap();
    assert_eq!(buffer.duplicate().flip()[..], [params(0), params(1)]);
    assert_eq!(buffer[..], [params(9), params(3)]);
}

#[test]
fn fields_at_the_position() {
    let mut buffer = midway();
    assert_eq!(buffer.current().unwrap().width, 25);
    buffer.current_mut().unwrap().set_width(1).set_height(2);
    assert_eq!(
        buffer[0],
        Params {
            width: 1,
            height: 2,
            ..params(2)
        }
    );
    assert!(buffer.set_position(4).unwrap().current().is_err());
}

#[test]
fn relative_get() {
    let mut buffer = midway();
    assert_eq!(buffer.get_next(), Ok(&params(2)));
    buffer.get_next_mut().unwrap().dst = 0;
    assert_eq!(buffer.storage()[3].dst, 0);
    assert_eq!(
        refusal(buffer.get_next()),
        "the buffer has 0 elements left (position 4, limit 4), but the call needs 1"
    );
}

#[test]
fn absolute_get() {
    let mut buffer = midway();
    assert_eq!(buffer.get_at(0), Ok(&params(0)));
    buffer.get_at_mut(3).unwrap().dst = 0;
    assert_eq!(buffer[1].dst, 0);
    assert_eq!(
        refusal(buffer.get_at(4)),
        "index 4 is not below the buffer's limit, 4"
    );
}

#[test]
fn get_into_a_struct() {
    let (mut buffer, mut value) = (midway(), Params::default());
    assert_eq!(*value.set_from(buffer.get_next().unwrap()), params(2));
    assert_eq!(*value.set_from(buffer.get_at(1).unwrap()), params(1));
}

#[test]
fn relative_and_absolute_put() {
    let mut buffer = midway();
    buffer.put(params(8)).unwrap().put_at(0, params(9)).unwrap();
    assert_eq!(buffer.position(), 3);
    assert_eq!(buffer.storage()[..], [9, 1, 8, 3, 4, 5].map(params));
}

#[test]
fn bulk_get_and_put() {
    let (mut source, mut buffer) = (midway(), numbered(3));
    buffer.put_slice(&source).unwrap();
    assert_eq!((source.position(), buffer.position()), (2, 2));
    assert!(buffer.put_slice(&source).is_err());
    assert_eq!(buffer.storage()[..], [2, 3, 2].map(params));

    let mut copies = [Params::default(); 2];
    assert_eq!(source.get_slice(&mut copies).unwrap().position(), 4);
    assert_eq!(copies, [params(2), params(3)]);
}

#[test]
fn apply() {
    let mut buffer = midway();
    buffer
        .apply(|p| p.dst += 100)
        .unwrap()
        .apply_at(0, |p| p.dst += 200)
        .unwrap();
    assert_eq!(buffer.position(), 3);
    assert_eq!(
        (buffer.storage()[2].dst, buffer.storage()[0].dst),
        (121, 201)
    );
}

#[test]
fn for_each() {
    let mut buffer = midway();
    buffer.for_each(|p| *p = params(9));
    assert_eq!(buffer.position(), 2);
    assert_eq!(buffer.storage()[..], [0, 1, 9, 9, 4, 5].map(params));
}

#[test]
fn iterators() {
    let mut buffer = midway();
    for p in &mut buffer {
        p.dst += 100;
    }
    assert_eq!(
        buffer.iter().rev().map(|p| p.dst).collect::<Vec<_>>(),
        [131, 121]
    );
}

#[test]
fn every_kind_of_buffer_iterates_alike() {
    fn collect<'a>(batch: impl IntoIterator<Item = &'a Params>) -> Vec<Params> {
        batch.into_iter().copied().collect()
    }

    let (mut heap, expected) = (midway(), [params(2), params(3)]);
    assert_eq!(collect(&heap), expected);

    let mut container = Params::view_buffer(ByteBuffer::allocate(200).unwrap()).unwrap();
    container.put_slice(&heap).unwrap().flip();
    assert_eq!(collect(&container), expected);

    // SAFETY: two elements remain in `heap`.
    let address = unsafe { Params::buffer_from_address(heap.as_mut_ptr(), 2) }.unwrap();
    assert_eq!(collect(&address), expected);

    MemoryStack::with_thread(|frame| {
        let stack = frame.malloc_buffer(2).unwrap().fill_with(|i| params(i + 2));
        assert_eq!(collect(&stack), expected);
    });
}

#[test]
fn parallel_iterators() {
    let mut buffer = numbered(1000);
    buffer.set_position(100).unwrap().set_limit(900).unwrap();
    (&mut buffer).into_par_iter().for_each(|p| p.value = 0);
    assert_eq!(
        buffer.storage().iter().filter(|p| p.value == 0).count(),
        800
    );

    let widths: Vec<_> = buffer.par_iter().map(|p| p.width).collect();
    assert_eq!(widths, (100..900).map(|i| 10 * i + 5).collect::<Vec<_>>());
}

#[test]
fn debug_shows_the_cursor() {
    let mut buffer = Buffer::new(vec![1, 2, 3]);
    assert_eq!(
        format!("{:?}", buffer.mark().set_position(1).unwrap()),
        "Buffer { mark: Some(0), position: 1, limit: 3, capacity: 3, remaining: [2, 3] }"
    );
}
