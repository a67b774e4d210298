//! Frames, on explicit stacks and on the thread's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::{ptr, thread};

use graphfuse_native::{Field, Frame, MemoryStack, NativeStruct};

use crate::{OverAligned, Params, params, refusal};

/// Fills the free part of the stack with ones.
fn dirty(frame: &Frame) {
    frame.push(|inner| {
        inner
            .calloc_buffer(inner.stack().pointer())
            .unwrap()
            .fill(0xff_u8)
    });
}

fn thread_stack_in_use() -> usize {
    MemoryStack::with_thread(|frame| frame.stack().size() - frame.stack().pointer())
}

#[test]
fn malloc_on_a_stack() {
    MemoryStack::default().push(|frame| {
        let first = frame.malloc().unwrap().write(params(1));
        let second = frame.malloc().unwrap().write(params(2));
        assert_eq!((*first, *second), (params(1), params(2)));
        assert_eq!(first.address().addr() - second.address().addr(), 40);
    });
}

#[test]
fn calloc_on_a_stack() {
    MemoryStack::default().push(|frame| {
        dirty(frame);
        assert_eq!(*frame.calloc::<Params>().unwrap(), Params::default());
    });
}

#[test]
fn malloc_many_on_a_stack() {
    MemoryStack::new(120).unwrap().push(|frame| {
        dirty(frame);
        let mut uninit = frame.malloc_buffer(3).unwrap();
        uninit.put(params(1)).unwrap();
        let mut buffer = uninit.flip();
        assert_eq!(buffer[..], [params(1)]);
        assert_eq!(buffer.clear()[1..], [Params::default(); 2]);
    });
}

#[test]
fn calloc_many_on_a_stack() {
    MemoryStack::new(120).unwrap().push(|frame| {
        dirty(frame);
        assert_eq!(
            frame.calloc_buffer::<Params>(3).unwrap()[..],
            [Params::default(); 3]
        );
        assert!(frame.calloc_buffer::<Params>(0).unwrap().is_empty());
    });
}

#[test]
fn stack_bytes_are_a_container() {
    MemoryStack::new(64).unwrap().push(|frame| {
        dirty(frame);
        frame.calloc::<u8>().unwrap();
        let bytes = frame.calloc_bytes(43).unwrap();
        assert_eq!((bytes.len(), frame.stack().pointer()), (43, 16));
        assert_eq!(*Params::view(bytes).unwrap(), Params::default());
        assert_eq!(
            refusal(frame.calloc_bytes(17)),
            "the stack has 16 of its 64 bytes free, too few for 17 bytes aligned to 8"
        );
        assert!(frame.calloc_bytes(usize::MAX).is_err());
    });
}

#[test]
fn malloc_on_the_threads_stack() {
    let seen = Params::malloc_stack(|uninit| (*uninit.write(params(1)), thread_stack_in_use()));
    assert_eq!(seen, Ok((params(1), 40)));
    let seen = Params::malloc_stack_buffer(3, |uninit| {
        (uninit.fill_with(params)[2], thread_stack_in_use())
    });
    assert_eq!(seen, Ok((params(2), 120)));
    assert_eq!(thread_stack_in_use(), 0);
}

#[test]
fn calloc_on_the_threads_stack() {
    MemoryStack::with_thread(dirty);
    let seen = Params::calloc_stack(|one| (*one, thread_stack_in_use()));
    assert_eq!(seen, Ok((Params::default(), 40)));
    let seen = Params::calloc_stack_buffer(3, |many| (many[2], thread_stack_in_use()));
    assert_eq!(seen, Ok((Params::default(), 120)));
    assert_eq!(thread_stack_in_use(), 0);
}

#[test]
fn each_thread_has_a_stack() {
    MemoryStack::with_thread(|frame| {
        frame.calloc::<Params>().unwrap();
        assert_eq!((frame.stack().size(), thread_stack_in_use()), (65536, 40));
        assert_eq!(thread::spawn(thread_stack_in_use).join().unwrap(), 0);
    });
}

#[test]
fn the_threads_stack_works_while_the_thread_ends() {
    struct AtExit(mpsc::Sender<Params>);

    impl Drop for AtExit {
        fn drop(&mut self) {
            Params::calloc_stack(|p| self.0.send(*p.set_from(&params(1))).unwrap()).unwrap();
        }
    }

    thread_local! {
        static BEFORE: std::cell::Cell<Option<AtExit>> = const { std::cell::Cell::new(None) };
        static AFTER: std::cell::Cell<Option<AtExit>> = const { std::cell::Cell::new(None) };
    }
    let (sender, receiver) = mpsc::channel();
    // One of the two is destroyed after the stack, whichever order the platform uses.
    let worker = thread::spawn(move || {
        BEFORE.set(Some(AtExit(sender.clone())));
        thread_stack_in_use();
        AFTER.set(Some(AtExit(sender)));
    });
    worker.join().unwrap();
    assert_eq!(receiver.iter().collect::<Vec<_>>(), [params(1); 2]);
}

#[test]
fn frames_nest() {
    let stack = MemoryStack::new(256).unwrap();
    let state = || (stack.size(), stack.frame_index(), stack.pointer());
    stack.push(|outer| {
        let kept = outer.calloc::<Params>().unwrap();
        let freed = outer.push(|inner| {
            *kept = params(1);
            let address = inner.calloc::<Params>().unwrap().address();
            assert_eq!(state(), (256, 2, 176));
            assert_eq!(
                refusal(outer.calloc::<u8>()),
                "frame 1 cannot allocate while frame 2 is open inside it"
            );
            address
        });
        assert_eq!(state(), (256, 1, 216));
        assert_eq!(outer.calloc::<Params>().unwrap().address(), freed);
        assert_eq!(*kept, params(1));
    });
    assert_eq!(state(), (256, 0, 256));
}

#[test]
fn a_panic_pops_the_frame() {
    let stack = MemoryStack::new(64).unwrap();
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        stack.push(|frame| panic!("{:?}", frame.calloc::<Params>()));
    }));
    assert!(unwound.is_err());
    assert_eq!((stack.frame_index(), stack.pointer()), (0, 64));
}

#[test]
fn a_full_stack_is_left_as_it_was() {
    MemoryStack::new(72).unwrap().push(|frame| {
        frame.calloc::<Params>().unwrap();
        assert_eq!(
            refusal(frame.malloc::<Params>()),
            "the stack has 32 of its 72 bytes free, too few for 40 bytes aligned to 8"
        );
        assert!(frame.malloc_buffer::<u8>(isize::MAX as usize).is_err());
        assert_eq!(frame.calloc_buffer::<u64>(4).unwrap().len(), 4);
        assert_eq!(frame.stack().pointer(), 0);
    });
    assert!(
        MemoryStack::new(0)
            .unwrap()
            .push(|frame| frame.calloc::<u8>().is_err())
    );
}

#[test]
fn a_stack_past_the_limit_is_refused() {
    assert_eq!(
        refusal(MemoryStack::new(1 << 32)),
        "a stack of 4294967296 bytes is larger than the limit, 4294967295"
    );
}

/// Allocates, and compares with the highest aligned address that fits, found by counting down.
fn check_allocation<T: Field>(frame: &Frame, base: usize, capacity: usize) {
    let before = frame.stack().pointer();
    let fits = |at: &usize| {
        (base + at).is_multiple_of(align_of::<T>()) && at + capacity * size_of::<T>() <= before
    };
    let expected = (0..=before).rev().find(fits);
    let found = frame.calloc_buffer::<T>(capacity).ok();
    assert_eq!(found.map(|buffer| buffer.as_ptr().addr() - base), expected);
    assert_eq!(frame.stack().pointer(), expected.unwrap_or(before));
}

fn random_frame(frame: &Frame, base: usize, rng: &mut fastrand::Rng) {
    for _ in 0..rng.usize(..10) {
        let (capacity, before) = (rng.usize(..6), frame.stack().pointer());
        match rng.u8(..5) {
            0 => check_allocation::<u8>(frame, base, capacity),
            1 => check_allocation::<[u16; 3]>(frame, base, capacity),
            2 => check_allocation::<Params>(frame, base, capacity),
            3 => check_allocation::<OverAligned>(frame, base, capacity / 4),
            _ => {
                frame.push(|inner| random_frame(inner, base, rng));
                assert_eq!(frame.stack().pointer(), before);
            }
        }
    }
}

#[test]
fn the_stack_grows_down_and_aligns_addresses() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let stack = MemoryStack::new(rng.usize(..900)).unwrap();
        stack.push(|frame| {
            let end = ptr::from_mut(frame.calloc::<[u8; 0]>().unwrap()).addr();
            random_frame(frame, end - stack.size(), &mut rng);
        });
    }
}
