//! Memory lives as long as it is used, and no longer.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};

use graphfuse::{Access, Buffer, Device, Entry, Pod};

use crate::model::fill;
use crate::{Outcome, cases, raw};

tests! {
    Both: [a_batch_holds_what_its_descriptors_name, a_replay_allocates_nothing, threads_share_buffers_without_tearing],
    Gpu: [a_launch_in_flight_holds_its_memory, many_rounds_leak_no_device_memory, a_drop_gives_its_thread_no_context],
}

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });
thread_local!(static LIVE_HERE: Cell<i64> = const { Cell::new(0) });
static LIVE: AtomicI64 = AtomicI64::new(0);

fn count(bytes: i64) {
    LIVE_HERE.set(LIVE_HERE.get() + bytes);
    LIVE.fetch_add(bytes, Ordering::Relaxed);
}

/// The bytes allocated and not freed: by the whole process, or by this thread alone.
pub fn live_bytes(everywhere: bool) -> i64 {
    if everywhere {
        LIVE.load(Ordering::Relaxed)
    } else {
        LIVE_HERE.get()
    }
}

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        count(layout.size() as i64);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        count(layout.size() as i64);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as i64));
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Sees whether the owner of some wrapped memory has been dropped.
pub struct Watch(Weak<()>);

impl Watch {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// The driver lets go of a graph's objects on a thread of its own.
    pub fn wait_until_dropped(&self, device: &Device) -> Outcome {
        for _ in 0..2000 {
            device.synchronize()?;
            if !self.is_alive() {
                return Ok(());
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Err("the memory was never released".into())
    }
}

/// The buffer as foreign memory.
pub fn watched<T: Pod>(buffer: &Buffer<T>) -> graphfuse::Result<(Buffer<T>, Watch)> {
    let token = Arc::new(());
    let watch = Watch(Arc::downgrade(&token));
    // SAFETY: the owner holds the memory, and tests use the two buffers on one thread.
    let wrapped = unsafe {
        buffer.device().wrap(
            buffer.address(),
            buffer.len(),
            Access::ReadWrite,
            (buffer.clone(), token),
        )
    }?;
    Ok((wrapped, watch))
}

fn a_batch_holds_what_its_descriptors_name(device: &Device) -> Outcome {
    let (source, out) = (device.upload(&[5u8; 99])?, device.alloc::<u8>(99)?);
    let mut batch = device.batch([crate::model::copy(out.address(), source.address(), 99)])?;
    drop(source);
    let _would_reuse_it = device.upload(&[6u8; 99])?;
    batch.run()?;
    assert_eq!(out.download()?, [5; 99]);

    let (wrapped, watch) = watched(&out)?;
    batch.set(0, Entry::zero(wrapped))?;
    batch.run()?;
    device.synchronize()?;
    assert!(watch.is_alive());
    batch.set(0, Entry::zero(&out))?;
    batch.run()?;
    watch.wait_until_dropped(device)
}

fn a_launch_in_flight_holds_its_memory(device: &Device) -> Outcome {
    let (stream, out) = (device.stream()?, device.alloc::<u8>(99)?);
    let (source, watch) = watched(&device.upload(&[5u8; 99])?)?;
    let mut batch = device.batch([Entry::copy(&out, source)])?;
    batch.replay_on(&stream)?;
    out.upload(&[0; 99])?;
    let stalled = raw::stall(&stream);
    batch.replay_on(&stream)?;
    drop((batch, stream));
    assert!(watch.is_alive());
    drop(stalled);
    assert_eq!(out.download()?, [5; 99]);
    watch.wait_until_dropped(device)
}

fn a_replay_allocates_nothing(device: &Device) -> Outcome {
    let buffers = (0..200)
        .map(|_| device.alloc::<u32>(100))
        .collect::<Result<Vec<_>, _>>()?;
    let mut batch = device.batch(
        buffers
            .iter()
            .map(Entry::zero)
            .chain([Entry::copy(&buffers[0], &buffers[1])]),
    )?;
    let (fills, count) = (
        device.upload(&[fill(buffers[0].address(), 1, 4, 100)])?,
        device.upload(&[1])?,
    );
    let mut table = device.table(&fills, &count).write(&buffers[0]).build()?;
    let mut launch = || batch.replay().and(batch.run()).and(table.replay());
    launch()?;
    let before = ALLOCATIONS.get();
    (0..100).try_for_each(|_| launch())?;
    assert_eq!(ALLOCATIONS.get(), before);
    assert!(before > 0);
    Ok(())
}

fn threads_share_buffers_without_tearing(device: &Device) -> Outcome {
    let (a, b) = (
        device.alloc_pinned::<u32>(20_000)?,
        device.alloc_pinned::<u32>(20_000)?,
    );
    std::thread::scope(|scope| {
        for (value, first, second) in [(1, &a, &b), (2, &b, &a), (3, &a, &b)] {
            scope.spawn(move || {
                let mut batch = device
                    .batch([Entry::fill(first, value), Entry::fill(second, value)])
                    .unwrap();
                for _ in cases(100) {
                    batch.run().unwrap();
                    assert!(
                        first
                            .with_slice(|cells| cells.iter().all(|&cell| cell == cells[0]))
                            .unwrap()
                    );
                }
            });
        }
    });
    Ok(())
}

fn many_rounds_leak_no_device_memory(device: &Device) -> Outcome {
    let round = || {
        let (stream, memory) = (device.stream()?, device.alloc::<u32>(1 << 18)?);
        device
            .batch((0..1000).map(|i| fill(memory.address() + 8 * i, 1, 4, 1)))?
            .replay_on(&stream)
    };
    let free = || {
        device
            .synchronize()
            .and_then(|()| device.memory())
            .map(|memory| memory.unwrap().0)
    };
    (0..20).try_for_each(|_| round())?;
    let before = free()?;
    cases(1000).try_for_each(|_| round())?;
    assert!(
        free()? + (8 << 20) > before,
        "{} bytes were lost",
        before - free()?
    );
    Ok(())
}

fn a_drop_gives_its_thread_no_context(device: &Device) -> Outcome {
    let (bytes, mut graph) = (device.alloc::<u8>(8)?, device.graph());
    let mut batch = device.batch([Entry::zero(&bytes)])?;
    batch.replay()?;
    graph.zero(&bytes)?;
    let things: [Box<dyn Send>; 5] = [
        Box::new(batch),
        Box::new(graph.build()?),
        Box::new(bytes),
        Box::new(device.stream()?),
        Box::new(device.event()?),
    ];
    for (index, thing) in things.into_iter().enumerate() {
        let current = raw::Left::Nothing.during(device, || {
            drop(thing);
            let mut current = graphfuse_sys::CUcontext::NULL;
            // SAFETY: the pointer is valid.
            unsafe { raw::cuda().cuCtxGetCurrent(&mut current) }.map(|()| current)
        })?;
        assert!(current.is_null(), "thing {index}");
    }
    Ok(())
}
