//! Whole graphs on a GPU.

mod backend;
mod chains;
mod links;
mod lower;
mod lowered;

pub(super) use backend::{Edit, GpuBackend, launched_in_capture};
