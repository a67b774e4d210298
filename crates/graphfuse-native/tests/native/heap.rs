//! Structs on C's heap and Rust's. `scripts/check-native-memory` sees the leaks and bad frees.

use std::hint::black_box;
use std::ptr;

use graphfuse_native::{Buffer, ByteBuffer, Error, Heap, NativeStruct};

use crate::{OverAligned, Params, numbered, params, refusal};

/// Leaves freed blocks of `capacity` structs that are not zero, for the allocator to reuse.
fn dirty_the_heap(capacity: usize) {
    black_box([numbered(capacity), numbered(capacity)]);
}

#[test]
fn malloc_one() {
    assert_eq!(*Params::malloc().unwrap().write(params(1)), params(1));
}

#[test]
fn calloc_one() {
    dirty_the_heap(1);
    assert_eq!(bytemuck::bytes_of(&*Params::calloc().unwrap()), [0; 40]);
}

#[test]
fn create_one() {
    dirty_the_heap(1);
    assert_eq!(Params::create().unwrap(), Box::default());
}

#[test]
fn malloc_many() {
    dirty_the_heap(4);
    let mut uninit = Params::malloc_buffer(4).unwrap();
    uninit
        .put(params(7))
        .unwrap()
        .put_slice(&[params(8)])
        .unwrap();
    assert_eq!(
        refusal(uninit.put_slice(&[params(9); 3])),
        "the buffer has 2 elements left (position 2, limit 4), but the call needs 3"
    );
    assert_eq!((uninit.position(), uninit.capacity()), (2, 4));

    let mut buffer = uninit.flip();
    assert_eq!(buffer[..], [params(7), params(8)]);
    assert_eq!(buffer.clear()[2..], [Params::default(); 2]);
}

#[test]
fn fill_with_keeps_what_was_put() {
    let mut uninit = Params::malloc_buffer(3).unwrap();
    uninit.put(params(9)).unwrap();
    assert_eq!(
        uninit.fill_with(params)[..],
        [params(9), params(1), params(2)]
    );
    assert!(Params::malloc_buffer(0).unwrap().put(params(0)).is_err());
}

#[test]
fn c_can_fill_an_uninitialised_buffer() {
    let mut uninit = Params::malloc_buffer(3).unwrap();
    uninit.put(params(9)).unwrap();
    // SAFETY: C writes the two elements that were not put.
    let buffer = unsafe {
        libc::memcpy(uninit.as_mut_ptr().cast(), numbered(2).as_ptr().cast(), 80);
        uninit.assume_init()
    };
    assert_eq!(buffer[..], [params(9), params(0), params(1)]);
}

#[test]
fn calloc_many() {
    dirty_the_heap(5);
    let buffer = Params::calloc_buffer(5).unwrap();
    assert_eq!(
        (buffer.position(), buffer.limit(), buffer.capacity()),
        (0, 5, 5)
    );
    assert_eq!(buffer[..], [Params::default(); 5]);
    assert!(Params::calloc_buffer(0).unwrap().is_empty());
}

#[test]
fn create_many() {
    dirty_the_heap(5);
    let elements = Params::create_buffer(5).unwrap().into_storage().into_vec();
    assert_eq!(elements, [Params::default(); 5]);
    assert!(Params::create_buffer(0).unwrap().is_empty());
}

#[test]
fn byte_buffer() {
    let bytes = ByteBuffer::allocate(3).unwrap();
    assert_eq!(bytes[..], [0; 3]);
    assert_eq!(bytes.as_ptr().addr() % 16, 0);
}

#[test]
fn free_and_drop() {
    let (one, mut many) = (Params::calloc().unwrap(), numbered(3));
    // The block starts before the position, and another thread may free it.
    assert_eq!(many.set_position(2).unwrap()[..], [params(2)]);
    let free = move || {
        one.free();
        many.free();
    };
    std::thread::spawn(free).join().unwrap();
}

#[test]
fn ownership_goes_to_c_and_back() {
    let mut many = numbered(2);
    many.set_position(1).unwrap();
    // SAFETY: each block has one owner at a time, and is initialised before it is taken back.
    unsafe {
        libc::free(Params::calloc().unwrap().into_raw().cast());

        let one = libc::malloc(Params::SIZEOF).cast::<Params>();
        one.write(params(4));
        assert_eq!(*Heap::from_raw(one).unwrap(), params(4));

        let grown = libc::realloc(many.into_raw().cast(), 120).cast::<Params>();
        grown.add(2).write(params(2));
        assert_eq!(Buffer::from_raw(grown, 3).unwrap()[..], numbered(3)[..]);

        assert_eq!(
            refusal(Heap::<Params>::from_raw(ptr::null_mut())),
            "the address is null"
        );
    }
}

#[test]
fn over_aligned_structs_are_aligned() {
    let (mut uninit, zeroed) = (
        OverAligned::malloc().unwrap(),
        OverAligned::calloc_buffer(3).unwrap(),
    );
    let boxed = OverAligned::create().unwrap();
    for address in [uninit.as_mut_ptr(), zeroed.as_ptr(), boxed.address()] {
        assert_eq!(address.addr() % 256, 0);
    }
    assert!(zeroed.iter().all(|element| element.word == 0));
}

fn heap_errors(capacity: usize) -> [Error; 3] {
    // Without `black_box`, the optimiser may drop an unused allocation and call it a success.
    [
        black_box(Params::malloc_buffer(capacity)).map(drop),
        black_box(Params::calloc_buffer(capacity)).map(drop),
        black_box(Params::create_buffer(capacity)).map(drop),
    ]
    .map(Result::unwrap_err)
}

#[test]
fn capacity_overflow() {
    for capacity in [isize::MAX as usize / 40 + 1, 1 << 61, usize::MAX] {
        let expected = Error::CapacityOverflow { capacity, size: 40 };
        assert_eq!(heap_errors(capacity), [(); 3].map(|()| expected.clone()));
        assert_eq!(Params::calloc_stack_buffer(capacity, |_| ()), Err(expected));
    }
    assert_eq!(
        refusal(Params::calloc_buffer(1 << 61)),
        "2305843009213693952 elements of 40 bytes are more than the 9223372036854775807 bytes that one allocation can have"
    );
}

#[test]
fn failed_allocation() {
    for error in heap_errors(100_000_000_000_000_000) {
        assert_eq!(
            refusal(Err::<(), _>(error)),
            "could not allocate 4000000000000000000 bytes aligned to 8"
        );
    }
    let over_aligned = black_box(OverAligned::malloc_buffer(1 << 54));
    assert_eq!(
        over_aligned.unwrap_err(),
        Error::OutOfMemory {
            size: 1 << 62,
            align: 256
        }
    );
}
