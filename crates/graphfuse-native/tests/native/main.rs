//! The crate's tests.

mod declare;
