//! Reading and writing fields. Both sides of a race work on the same bytes.

use std::hint::black_box;
use std::ops::DerefMut;

use graphfuse_native::{Buffer, ByteBuffer, MemoryStack, NativeStruct};

use crate::Params;
use crate::race::{PLACES, placed, race};

/// Small enough for the L1 cache, where waiting for memory cannot hide any overhead.
const LEN: usize = 512;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Plain {
    dst: u64,
    pitch: usize,
    value: u32,
    element_size: u32,
    width: usize,
    height: usize,
}

/// A loop over the structs, which is also given their indices in random order.
type Loop<B> = [fn(&mut B, &[usize]) -> Option<usize>; PLACES];

struct Case<S> {
    name: &'static str,
    plain: Loop<[Plain]>,
    native: Loop<Buffer<S>>,
}

fn cases<S: DerefMut<Target = [Params]>>() -> [Case<S>; 7] {
    [
        Case {
            name: "iterate and read",
            plain: placed!(|all, _| Some(all.iter().map(|p| p.width * p.height).sum())),
            native: placed!(|all, _| Some(all.iter().map(|p| p.width * p.height).sum())),
        },
        Case {
            name: "iterate with chained setters",
            plain: placed!(|all, _| {
                for (i, p) in all.iter_mut().enumerate() {
                    (p.pitch, p.value, p.height) = (i, 7, 2);
                }
                None
            }),
            native: placed!(|all, _| {
                for (i, p) in all.iter_mut().enumerate() {
                    p.set_pitch(i).set_value(7).set_height(2);
                }
                None
            }),
        },
        Case {
            name: "read `buffer[i].width`",
            plain: placed!(|all, order| Some(order.iter().map(|&i| all[i].width).sum())),
            native: placed!(|all, order| Some(order.iter().map(|&i| all[i].width).sum())),
        },
        Case {
            name: "write `buffer[i].width`",
            plain: placed!(|all, order| {
                for &i in order {
                    all[i].width = i;
                }
                None
            }),
            native: placed!(|all, order| {
                for &i in order {
                    all[i].width = i;
                }
                None
            }),
        },
        Case {
            name: "`get_at(i)`, against `get(i)`",
            plain: placed!(|all, order| {
                let mut sum = 0;
                for &i in order {
                    sum += all.get(i)?.width;
                }
                Some(sum)
            }),
            native: placed!(|all, order| {
                let mut sum = 0;
                for &i in order {
                    sum += all.get_at(i).ok()?.width;
                }
                Some(sum)
            }),
        },
        Case {
            name: "`get_next`, against iterating",
            plain: placed!(|all, _| Some(all.iter().map(|p| p.width * p.height).sum())),
            native: placed!(|all, _| {
                let mut sum = 0;
                while let Ok(p) = all.get_next() {
                    sum += p.width * p.height;
                }
                Some(sum)
            }),
        },
        Case {
            name: "`put`, against `slice[i] = value`",
            plain: placed!(|all, order| {
                for (i, &width) in order.iter().enumerate() {
                    all[i] = Plain {
                        dst: 1,
                        pitch: 0,
                        value: 7,
                        element_size: 4,
                        width,
                        height: 1,
                    };
                }
                None
            }),
            native: placed!(|all, order| {
                for &width in order {
                    all.put(Params {
                        dst: 1,
                        pitch: 0,
                        value: 7,
                        element_size: 4,
                        width,
                        height: 1,
                    })
                    .ok()?;
                }
                None
            }),
        },
    ]
}

/// Each case's name, and its nanoseconds per element on a plain slice and on `buffer`.
fn measure<S: DerefMut<Target = [Params]>>(mut buffer: Buffer<S>) -> [(&'static str, [f64; 2]); 7] {
    let mut order: Vec<usize> = (0..LEN).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    cases::<S>().map(|case| {
        let times = race(|contender, place| {
            let buffer = buffer.rewind();
            black_box(match contender {
                0 => black_box(case.plain[place])(bytemuck::cast_slice_mut(buffer), &order),
                _ => black_box(case.native[place])(buffer, &order),
            });
        });
        (case.name, times.map(|ns| ns / LEN as f64))
    })
}

pub fn report() {
    let bytes = ByteBuffer::allocate(LEN * Params::SIZEOF).unwrap();
    let kinds = [
        measure(Params::calloc_buffer(LEN).unwrap()),
        MemoryStack::with_thread(|frame| measure(frame.calloc_buffer(LEN).unwrap())),
        measure(Params::view_buffer(bytes).unwrap()),
    ];
    println!("| time ÷ plain slice | plain, ns each | heap | stack or address | container |");
    println!("|---|--:|--:|--:|--:|");
    for (row, (name, [plain, _])) in kinds[0].iter().enumerate() {
        let [heap, stack, container] = kinds
            .map(|kind| kind[row].1)
            .map(|[plain, ours]| ours / plain);
        println!("| {name} | {plain:.2} | {heap:.3} | {stack:.3} | {container:.3} |");
    }
}
