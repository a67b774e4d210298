//! The kernels of `kernels/batch.cu` and `kernels/wide.cu`.

use super::pieces::Shapes::{self, Lines, Ragged, Tiles};
use crate::Result;
use crate::device::{Gpu, Library};
use crate::driver::Function;

/// The pieces that a launch's argument holds.
pub(super) const INLINE_PIECES: usize = 120;
/// The same for `kernels/wide.cu`.
pub(super) const WIDE_PIECES: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BatchKernel {
    /// A wave whose pieces are in a table.
    Many(Shapes),
    /// A wave whose pieces are in its argument.
    Few(Shapes),
    /// The same for a [short](super::wave::Wave::is_short) ragged one, with four times the threads.
    FewBytes,
    /// A wave with a larger argument.
    Wide(Shapes),
    /// A wave whose table is packed into records of this many words.
    Packed(usize),
    Serial,
    Steps,
}

/// A file's PTX as it is and with waits, and its kernels in the order of their names.
struct File([Library; 2], &'static [BatchKernel]);

macro_rules! file {
    ($ptx:literal: $($kernel:expr => $name:literal,)*) => {{
        static PTX: &str = concat!(include_str!($ptx), "\0");
        const NAMES: &[&str] = &[$($name),*];
        File([Library::new(PTX, NAMES), Library::new(PTX, NAMES).waiting()], &[$($kernel),*])
    }};
}

static FILES: [File; 2] = {
    use BatchKernel::*;
    [
        file!("../../../kernels/batch.ptx":
            Many(Lines) => "graphfuse_lines",
            Many(Tiles) => "graphfuse_tiles",
            Many(Ragged) => "graphfuse_ragged",
            Few(Lines) => "graphfuse_few_lines",
            Few(Tiles) => "graphfuse_few_tiles",
            Few(Ragged) => "graphfuse_few_ragged",
            FewBytes => "graphfuse_few_bytes",
            Serial => "graphfuse_serial",
            Steps => "graphfuse_steps",
            Packed(1) => "graphfuse_packed_1",
            Packed(2) => "graphfuse_packed_2",
            Packed(4) => "graphfuse_packed_4",
        ),
        file!("../../../kernels/wide.ptx":
            Wide(Lines) => "graphfuse_wide_lines",
            Wide(Tiles) => "graphfuse_wide_tiles",
            Wide(Ragged) => "graphfuse_wide_ragged",
        ),
    ]
};

impl BatchKernel {
    pub fn function(self, gpu: &Gpu) -> Result<&'static Function> {
        let ([library, _], index) = self.place();
        library.function(gpu, index)
    }

    /// Its form for a dependent launch, which needs compute capability 9.0.
    pub fn waiting(self, gpu: &Gpu) -> Result<&'static Function> {
        let ([_, library], index) = self.place();
        library.function(gpu, index)
    }

    fn place(self) -> (&'static [Library; 2], usize) {
        let place = |File(libraries, kernels): &'static File| {
            Some((libraries, kernels.iter().position(|&it| it == self)?))
        };
        FILES
            .iter()
            .find_map(place)
            .expect("every kernel is listed")
    }

    /// Those that have been needed so far, in either form.
    pub fn loaded(gpu: &Gpu) -> impl Iterator<Item = (Self, &'static Function)> {
        FILES.iter().flat_map(move |File(libraries, kernels)| {
            (libraries.iter()).flat_map(move |it| kernels.iter().copied().zip(it.loaded(gpu)))
        })
    }
}
