//! Threads that want the same host memory finish, or get an error. None hangs.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread::{scope, sleep, spawn};
use std::time::{Duration, Instant};

use graphfuse::{Device, Entry, ErrorKind, In, InOut, Kernel, Module, Result};
use rayon::prelude::*;

use crate::Outcome;
use crate::graphs::kit::{PTX, one};
use crate::raw::{Captured, handle};

tests! {
    Both: [
        a_batch_that_waits_for_one_buffer_holds_no_other,
        slices_nest_in_opposite_orders,
    ],
    Cpu: [
        a_twin_uses_rayon_while_rayon_launches_it,
        a_twin_uses_rayon_while_rayon_downloads_its_input,
        launches_that_only_read_overlap,
        readers_do_not_starve_a_writer,
    ],
    Gpu: [another_librarys_graph_cannot_change_a_slice],
}

const A_MOMENT: Duration = Duration::from_millis(50);

/// Fails the test, in place of hanging it.
fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    spawn(move || sender.send(work()));
    (receiver.recv_timeout(Duration::from_secs(60))).expect("it hung or panicked")
}

type Mix = (InOut<u32>, In<u32>, u32, u32);

/// A kernel of the CPU's that reads its second buffer, and runs `twin` meanwhile.
fn reader(twin: impl Fn(&mut [u32], &[u32]) + Send + Sync + 'static) -> Result<Kernel<Mix>> {
    let declaration = Module::from_ptx(PTX).kernel::<Mix>("mix");
    let declaration = declaration.cpu(move |_, (dst, src, ..)| twin(dst, src));
    // SAFETY: the CPU asks for nothing.
    unsafe { declaration.declare(&Device::cpu()) }
}

fn a_batch_that_waits_for_one_buffer_holds_no_other(device: &Device) -> Outcome {
    let [first, second] = [device.alloc_pinned::<u32>(1)?, device.alloc_pinned(1)?];
    // Whichever has the lower address.
    for (a, b) in [(first.clone(), second.clone()), (second, first)] {
        b.upload(&[1])?;
        let mut batch = device.batch([Entry::copy(&b, &a)])?;
        let seen = in_time(move || -> Result<_> {
            let (runner, before) = a.with_slice(|a| {
                let runner = spawn(move || batch.run());
                sleep(A_MOMENT);
                a[0] = 2;
                (runner, b.download())
            })?;
            runner.join().unwrap()?;
            Ok([before?, b.download()?])
        });
        assert_eq!(seen?, [[1], [2]]);
    }
    Ok(())
}

fn slices_nest_in_opposite_orders(device: &Device) -> Outcome {
    let (a, b) = (device.alloc_pinned::<u32>(1)?, device.alloc_pinned(1)?);
    let outcomes = in_time(move || {
        let both_open = &Barrier::new(2);
        scope(|scope| {
            let nest = |(outer, inner): (graphfuse::Buffer<u32>, graphfuse::Buffer<u32>)| {
                scope.spawn(move || {
                    outer.with_slice(|_| (both_open.wait(), inner.with_slice(|_| ())).1)?
                })
            };
            [(a.clone(), b.clone()), (b, a)]
                .map(nest)
                .map(|it| it.join().unwrap())
        })
    });
    let [Err(refusal)] = &Vec::from_iter(outcomes.into_iter().filter(Result::is_err))[..] else {
        panic!("exactly one gives way");
    };
    assert_eq!(refusal.kind(), ErrorKind::Busy);
    assert!(refusal.help().is_some_and(|it| it.contains("same order")));
    Ok(())
}

fn a_twin_uses_rayon_while_rayon_launches_it(device: &Device) -> Outcome {
    let (dst, src) = (device.alloc::<u32>(64)?, device.alloc::<u32>(1)?);
    let (begun, has_begun) = mpsc::channel();
    let kernel = reader(move |dst, _| {
        // Long enough for the first launch to see every worker wait for it.
        if begun.send(()).is_ok() {
            sleep(A_MOMENT);
        }
        dst.par_iter_mut().for_each(|it| *it += 1);
    })?;
    let (outcomes, found) = in_time(move || {
        let launch = || kernel.launch(one(), (&dst, &src, 0, 0));
        let outcomes = scope(|scope| {
            let first = scope.spawn(launch);
            has_begun.recv().unwrap();
            drop(has_begun);
            let mut outcomes: Vec<_> = (0..64).into_par_iter().map(|_| launch()).collect();
            outcomes.push(first.join().unwrap());
            outcomes
        });
        (outcomes, dst.download())
    });
    let refusals = Vec::from_iter(outcomes.iter().filter_map(|it| it.as_ref().err()));
    assert!(refusals.iter().all(|it| it.kind() == ErrorKind::Busy));
    assert!(outcomes[64].is_ok());
    assert_eq!(found?, [65 - refusals.len() as u32; 64]);
    Ok(())
}

fn a_twin_uses_rayon_while_rayon_downloads_its_input(device: &Device) -> Outcome {
    let (dst, src) = (device.alloc::<u32>(64)?, device.upload(&[7u32; 64])?);
    let (begun, has_begun) = mpsc::channel();
    let kernel = reader(move |dst, src| {
        begun.send(()).unwrap();
        sleep(A_MOMENT);
        (dst.par_iter_mut().zip(src)).for_each(|(dst, src)| *dst = *src);
    })?;
    let found = in_time(move || {
        scope(|scope| {
            let launch = scope.spawn(|| kernel.launch(one(), (&dst, &src, 0, 0)));
            has_begun.recv().unwrap();
            (0..64)
                .into_par_iter()
                .try_for_each(|_| src.download().map(drop))?;
            launch.join().unwrap().and_then(|()| dst.download())
        })
    });
    assert_eq!(found?, [7; 64]);
    Ok(())
}

fn launches_that_only_read_overlap(device: &Device) -> Outcome {
    let (src, arrived) = (device.alloc::<u32>(1)?, AtomicU32::new(0));
    let kernel = reader(move |dst, _| {
        arrived.fetch_add(1, SeqCst);
        let start = Instant::now();
        while arrived.load(SeqCst) < 4 && start.elapsed().as_secs() < 10 {
            sleep(A_MOMENT / 10);
        }
        dst[0] = arrived.load(SeqCst);
    })?;
    let seen = scope(|scope| {
        let launch = || {
            let dst = device.alloc(1)?;
            kernel.launch(one(), (&dst, &src, 0, 0))?;
            dst.download()
        };
        [(); 4]
            .map(|()| scope.spawn(launch))
            .map(|it| it.join().unwrap().unwrap())
    });
    assert_eq!(seen, [[4]; 4]);
    Ok(())
}

fn readers_do_not_starve_a_writer(device: &Device) -> Outcome {
    let (src, stop) = (device.alloc::<u32>(1)?, Arc::new(AtomicBool::new(false)));
    let kernel = reader(|_, _| sleep(A_MOMENT / 2))?;
    let readers = [0, 1, 2, 3].map(|index| {
        let (kernel, src, stop, dst) = (
            kernel.clone(),
            src.clone(),
            stop.clone(),
            device.alloc(1).unwrap(),
        );
        spawn(move || {
            sleep(A_MOMENT / 8 * index);
            while !stop.load(SeqCst) {
                kernel.launch(one(), (&dst, &src, 0, 0)).unwrap();
            }
        })
    });
    sleep(A_MOMENT);
    let written = in_time(move || src.upload(&[1]).and_then(|()| src.download()));
    stop.store(true, SeqCst);
    readers.into_iter().for_each(|it| it.join().unwrap());
    assert_eq!(written?, [1]);
    Ok(())
}

fn another_librarys_graph_cannot_change_a_slice(device: &Device) -> Outcome {
    let (pinned, stream) = (device.alloc_pinned::<u32>(3)?, device.stream()?);
    let mut batch = device.batch([Entry::fill(pinned.slice(..2)?, 7)])?;
    let captured = Captured::new(handle(&stream), || batch.run_on(&stream))?;
    let seen = pinned.with_slice(|slice| {
        slice[2] = 9;
        captured.run(handle(&stream)).unwrap();
        std::hint::black_box(slice).to_vec()
    })?;
    assert_eq!((seen, pinned.download()?), (vec![0, 0, 9], vec![7, 7, 9]));
    Ok(())
}
