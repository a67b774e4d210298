//! The kernels that the tests share, and ways to look at what happened.

use graphfuse::{
    Buffer, Device, ErrorKind, Executable, In, InOut, Kernel, Launch, Module, Result, Update,
};

pub const PTX: &str = include_str!("kernels.ptx");

pub type Bump = (InOut<u32>, u32, u32);

#[derive(Clone)]
pub struct Kit {
    /// `x = 5x + k`.
    pub bump: Kernel<Bump>,
    /// The same, as a barrier.
    pub opaque: Kernel<Bump>,
    /// `dst = 3 dst + src + k`.
    pub mix: Kernel<(InOut<u32>, In<u32>, u32, u32)>,
    pub count_down: Kernel<(InOut<u32>,)>,
}

pub fn one() -> Launch {
    Launch::new(1, 64)
}

pub fn is_linear(launch: &Launch) -> bool {
    launch.grid[1..] == [1, 1] && launch.block[1..] == [1, 1]
}

pub fn bump(module: &Module) -> graphfuse::Declaration<Bump> {
    module
        .kernel::<Bump>("bump")
        .require("n is within x", |_, (x, n, _)| n as usize <= x.len())
        .cpu(|_, (x, n, k)| {
            x[..n as usize]
                .iter_mut()
                .for_each(|x| *x = x.wrapping_mul(5).wrapping_add(k))
        })
}

impl Kit {
    pub fn new(device: &Device) -> Result<Self> {
        let module = Module::from_ptx(PTX);
        let mix = module
            .kernel::<(InOut<u32>, In<u32>, u32, u32)>("mix")
            .require("n is within both", |_, (dst, src, n, _)| {
                n as usize <= dst.len().min(src.len())
            })
            .cpu(|_, (dst, src, n, k)| {
                for (dst, src) in dst.iter_mut().zip(&src[..n as usize]) {
                    *dst = dst.wrapping_mul(3).wrapping_add(*src).wrapping_add(k);
                }
            });
        let count_down = module
            .kernel::<(InOut<u32>,)>("count_down")
            .require("there is a counter", |_, (counter,)| !counter.is_empty())
            .cpu(|_, (counter,)| counter[0] = counter[0].saturating_sub(1));
        // SAFETY: each touches only the elements that its rule has checked.
        unsafe {
            Ok(Self {
                bump: bump(&module).declare(device)?,
                opaque: bump(&module).barrier().declare(device)?,
                mix: mix.declare(device)?,
                count_down: count_down.declare(device)?,
            })
        }
    }
}

/// Launches, and gives what `out` then holds.
pub fn run<T: graphfuse::Pod>(step: &mut Executable, out: &Buffer<T>) -> Result<Vec<T>> {
    step.launch()?;
    out.download()
}

#[track_caller]
pub fn in_place(update: Result<Update>) {
    assert_eq!(update.unwrap(), Update::InPlace);
}

/// Asserts a refusal whose text has each of `words`, and says how to mend it.
#[track_caller]
pub fn refused<T>(result: Result<T>, words: &[&str]) -> ErrorKind {
    let Err(error) = result else {
        panic!("accepted, in place of {words:?}")
    };
    let text = error.to_string();
    for word in words.iter().chain(&["\nhelp: "]) {
        assert!(text.contains(word), "no {word:?} in: {text}");
    }
    error.kind()
}
