//! Reading PTX, so that a wrong declaration shows without a GPU, and making a kernel in it wait.

mod outline;
mod read;
#[cfg(test)]
mod tests;
mod wait;

pub(crate) use outline::{Class, Outline, Parameter};
pub(crate) use read::Ptx;
pub(crate) use wait::FIRST_TO_WAIT;
