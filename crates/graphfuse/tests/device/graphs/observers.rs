//! A kernel that waits for a flag then sees the data that was written before the flag.

use graphfuse::{Buffer, Device, Entry, In, InOut, Kernel, Launch, Module, Result, Stream};

use super::kit::{PTX, one, refused};
use crate::Outcome;

tests! {
    Both: [a_fence_belongs_in_a_batch],
    Gpu: [
        a_flag_follows_its_data_in_another_branch,
        a_fence_keeps_a_flag_behind_its_data_for_another_stream,
    ],
}

const CHUNKS: usize = 8;
const WORDS: usize = 1 << 20;

type Consume = (In<u32>, In<u32>, u32, InOut<u32>);

struct Exchange {
    sources: Vec<Buffer<u32>>,
    data: Buffer<u32>,
    flag: Buffer<u32>,
    seen: Buffer<u32>,
    consume: Kernel<Consume>,
    pause: Kernel<(u32,)>,
}

impl Exchange {
    fn new(device: &Device) -> Result<Self> {
        let (module, source) = (Module::from_ptx(PTX), |_| device.upload(&vec![7; WORDS]));
        // SAFETY: `consume` is launched only with the sizes below, and `pause` touches nothing.
        let (consume, pause) = unsafe {
            (
                module.kernel("consume").barrier().declare(device)?,
                module.kernel("pause").barrier().declare(device)?,
            )
        };
        Ok(Self {
            sources: (0..CHUNKS).map(source).collect::<Result<_>>()?,
            data: device.alloc(CHUNKS * WORDS)?,
            flag: device.alloc(1)?,
            seen: device.alloc(CHUNKS)?,
            consume,
            pause,
        })
    }

    fn copies(&self) -> Result<Vec<Entry>> {
        let copy = |(at, source)| {
            Ok(Entry::copy(
                self.data.slice(at * WORDS..(at + 1) * WORDS)?,
                source,
            ))
        };
        self.sources.iter().enumerate().map(copy).collect()
    }

    fn consume_on(&self, stream: &Stream) -> Result<()> {
        let args = (&self.flag, &self.data, WORDS as u32, &self.seen);
        self.consume
            .launch_on(stream, Launch::new(1, CHUNKS as u32), args)
    }

    /// A consumer that gives up, as where a sanitizer runs kernels in turn, reports `u32::MAX`.
    fn check(&self, mut launch: impl FnMut() -> Result<()>) -> Outcome {
        let device = self.data.device();
        for _ in 0..10 {
            device
                .batch([&self.data, &self.flag, &self.seen].map(Entry::zero))?
                .run()?;
            device.synchronize()?;
            launch()?;
            let seen = self.seen.download()?;
            assert!(
                seen == [7; CHUNKS] || crate::quick() && seen == [u32::MAX; CHUNKS],
                "{seen:?}"
            );
        }
        Ok(())
    }
}

fn a_flag_follows_its_data_in_another_branch(device: &Device) -> Outcome {
    let it = Exchange::new(device)?;
    let produce = |stream: &Stream| {
        it.pause.launch_on(stream, one(), (300_000,))?;
        let mut entries = it.copies()?.into_iter().chain([Entry::fill(&it.flag, 1)]);
        entries.try_for_each(|entry| device.batch([entry])?.run_on(stream))
    };

    let mut one_capture = device.graph();
    one_capture.capture(|stream| {
        it.consume_on(&stream.fork()?)
            .and_then(|()| produce(stream))
    })?;
    let mut two_captures = device.graph();
    two_captures
        .infer_order(false)
        .capture(|stream| it.consume_on(stream))?;
    two_captures.capture(produce)?;
    let mut nodes = device.graph();
    nodes
        .infer_order(false)
        .capture(|stream| it.consume_on(stream))?;
    let mut last = nodes.kernel(&it.pause, one(), (300_000,))?;
    for entry in it.copies()?.into_iter().chain([Entry::fill(&it.flag, 1)]) {
        let node = nodes.entry(entry)?;
        nodes.edge(std::mem::replace(&mut last, node), node)?;
    }
    assert!(nodes.report()?.to_json().contains("\"watched\""));

    for graph in [one_capture, two_captures, nodes] {
        let mut step = graph.build()?;
        it.check(|| step.launch())?;
    }
    Ok(())
}

fn a_fence_keeps_a_flag_behind_its_data_for_another_stream(device: &Device) -> Outcome {
    let (it, side) = (Exchange::new(device)?, device.stream()?);
    let mut batch = device.batch(
        it.copies()?
            .into_iter()
            .chain([Entry::fence(), Entry::fill(&it.flag, 1)]),
    )?;
    assert_eq!(batch.launches()?, 2);
    let mut graph = device.graph();
    graph.capture(|stream| batch.run_on(stream))?;
    let mut step = graph.build()?;
    step.launch()?;
    for form in 0..3 {
        it.check(|| {
            it.consume_on(&side)?;
            it.pause.launch(one(), (300_000,))?;
            match form {
                0 => batch.run(),
                1 => batch.replay(),
                _ => step.launch(),
            }
        })?;
    }
    Ok(())
}

fn a_fence_belongs_in_a_batch(device: &Device) -> Outcome {
    let bytes = device.alloc::<u8>(3)?;
    let [a, b, c] = [0, 1, 2].map(|at| Entry::fill(bytes.slice(at..=at).unwrap(), at as u8 + 1));
    let mut batch = device.batch([Entry::fence(), a, b.clone(), c, Entry::fence()])?;
    assert_eq!((batch.len(), batch.launches()?), (5, 1));
    batch.set(2, Entry::fence())?;
    batch.replay()?;
    assert_eq!((batch.launches()?, bytes.download()?), (2, vec![1, 0, 3]));
    batch.set(2, b)?;
    batch.replay()?;
    assert_eq!((batch.launches()?, bytes.download()?), (1, vec![1, 2, 3]));
    refused(device.graph().batch([Entry::fence()]), &["entry 0", "edge"]);
    refused(device.graph().entry(Entry::fence()), &["Device::batch"]);
    Ok(())
}
