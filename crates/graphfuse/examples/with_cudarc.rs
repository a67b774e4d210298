//! Adds graphfuse to a cudarc program that clears many histograms before a kernel counts into them.
//!
//! `cargo run --release --example with_cudarc --features cudarc,cudarc/nvrtc,cudarc/cuda-12030`
#![allow(unsafe_code)]

use std::time::Instant;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use graphfuse::cudarc::{Shared, capture};
use graphfuse::{Device, Entry, Result, Stream};

const HISTOGRAMS: usize = 200;
const BINS: usize = 256;
const SAMPLES: u32 = 4096;

/// `atomicAdd(&bins[samples[blockIdx.x * blockDim.x + threadIdx.x]], 1)`
const COUNT: &str = "
.version 7.0
.target sm_50
.address_size 64
.visible .entry count(.param .u64 bins, .param .u64 samples) {
    .reg .u32 %r<4>;
    .reg .u64 %a<3>;
    ld.param.u64 %a0, [bins];
    ld.param.u64 %a1, [samples];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r0, %r0, %r1, %r2;
    mad.wide.u32 %a1, %r0, 1, %a1;
    ld.u8 %r3, [%a1];
    mad.wide.u32 %a0, %r3, 4, %a0;
    red.add.u32 [%a0], 1;
    ret;
}";

fn main() -> Result<()> {
    // cudarc panics where there is no driver, so ask graphfuse first.
    Device::cuda(0)?;
    let context = CudaContext::new(0)?;
    // SAFETY: all work runs on one stream. Only the capture below needs this.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let count = context.load_module(COUNT.into())?.load_function("count")?;
    let data: Vec<u8> = (0..SAMPLES).map(|i| (i * i / 7) as u8).collect();
    let samples = stream.clone_htod(&data)?;

    // Wrapping a slice leaves the code that uses it as it was.
    let mut histograms = (0..HISTOGRAMS)
        .map(|_| Shared::new(stream.alloc_zeros::<u32>(BINS)?))
        .collect::<Result<Vec<_>>>()?;
    let count_into = |bins: &mut Shared<u32>| {
        let mut launch = stream.launch_builder(&count);
        // SAFETY: there is a sample for each thread, and a bin for each byte.
        unsafe {
            launch
                .arg(bins)
                .arg(&samples)
                .launch(LaunchConfig::for_num_elems(SAMPLES))
        }?;
        Ok(())
    };
    let plain_step = |histograms: &mut [Shared<u32>]| {
        (histograms.iter_mut()).try_for_each(|bins| stream.memset_zeros(bins))?;
        count_into(&mut histograms[0])
    };

    // One way: a batch in place of the loop.
    let ours = Stream::try_from(&stream)?;
    let mut clear = ours.device().batch(histograms.iter().map(Entry::zero))?;

    // Another: capture the step as it is, and let graphfuse find the fills.
    let graph = capture(&stream, || plain_step(&mut histograms))?;
    // SAFETY: the slices and the module outlive the launches.
    let mut graph = unsafe { graph.instantiate(&ours.device(), 0) }?;
    println!("{}", graph.report()?);

    let mut expected = vec![0; BINS];
    data.iter()
        .for_each(|&sample| expected[usize::from(sample)] += 1);
    for way in ["cudarc alone", "with a batch", "optimised graph"] {
        let start = Instant::now();
        for _ in 0..100 {
            match way {
                "cudarc alone" => plain_step(&mut histograms)?,
                "with a batch" => clear
                    .run_on(&ours)
                    .and_then(|()| count_into(&mut histograms[0]))?,
                _ => graph.launch_on(&ours)?,
            }
        }
        stream.synchronize()?;
        println!("{way:<16}{:>10.1?} a step", start.elapsed() / 100);
        assert_eq!(stream.clone_dtoh(&histograms[0])?, expected);
    }
    Ok(())
}
