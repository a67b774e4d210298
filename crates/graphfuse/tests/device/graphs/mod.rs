//! Whole graphs.

pub mod arguments;
pub mod captures;
pub mod control;
pub mod hopper;
pub mod hosts;
pub mod kernels;
pub mod kit;
pub mod lifetimes;
pub mod nodes;
pub mod observers;
pub mod order;
pub mod profiles;
pub mod random;
pub mod relaunches;
pub mod updates;
pub mod values;
