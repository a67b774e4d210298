use graphfuse_native::*;

// The declared field is harmless, but the struct that has the name holds a reference.
native_struct! { #[cfg(any())] struct Fill { width: usize } }

#[derive(Clone, Copy)]
struct Fill {
    width: usize,
    name: &'static str,
}

fn main() {}
