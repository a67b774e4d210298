//! Reading PTX, so that a wrong declaration shows without a GPU, and making a kernel in it wait.

mod read;
#[cfg(test)]
mod tests;
mod wait;

pub(crate) use read::{Class, Parameter, Ptx};
pub(crate) use wait::FIRST_TO_WAIT;
