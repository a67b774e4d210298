//! The graphfuse command.
fn main() {}
