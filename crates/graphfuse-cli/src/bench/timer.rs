//! Timing contenders side by side.

use std::time::{Duration, Instant};

use graphfuse::{Result, Stream};

const SAMPLES: usize = 11;
/// Launches of under 10 µs wait for the host, whose pace wavers, so they get more samples.
const SHORT_SAMPLES: usize = 41;
/// Long enough that the final wait is under half a percent of it.
const SAMPLE_TIME: Duration = Duration::from_millis(4);

/// Launches its work once, without waiting.
pub type Contender<'a> = Option<Box<dyn FnMut(&Stream) -> Result<()> + 'a>>;

pub fn contender<'a>(launch: impl FnMut(&Stream) -> Result<()> + 'a) -> Contender<'a> {
    Some(Box::new(launch))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Each contender's median microseconds a launch, launched back to back. They take turns, so that
/// a drift of the clocks touches all alike.
pub fn race<const N: usize>(
    stream: &Stream,
    mut contenders: [Contender; N],
) -> Result<[Option<f64>; N]> {
    let mut repeats = [1; N];
    let mut samples = [(); N].map(|()| Vec::new());
    // The first round instantiates and warms up, and the next two find the number of repeats.
    for round in 0..3 + SHORT_SAMPLES {
        if round == 3 + SAMPLES && samples.iter().flatten().any(|&time| time > 10.0) {
            break;
        }
        for index in (0..N).map(|turn| if round % 2 == 0 { turn } else { N - 1 - turn }) {
            let Some(launch) = &mut contenders[index] else {
                continue;
            };
            let start = Instant::now();
            (0..repeats[index]).try_for_each(|_| launch(stream))?;
            stream.synchronize()?;
            let each = start.elapsed().as_secs_f64() / f64::from(repeats[index]);
            match round {
                0 => {}
                1 | 2 => repeats[index] = (SAMPLE_TIME.as_secs_f64() / each).ceil().min(1e6) as u32,
                _ => samples[index].push(each * 1e6),
            }
        }
    }
    Ok(samples.map(|samples| (!samples.is_empty()).then(|| median(samples))))
}
