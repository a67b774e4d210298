//! Native structs against a plain `#[repr(C)]` slice, `bumpalo` and `malloc`.
//!
//! Run it with `cargo bench -p graphfuse-native`. It prints Markdown tables.
#![allow(unsafe_code)]

mod access;
mod allocation;
mod race;

graphfuse_native::native_struct! {
    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct Params { dst: u64, pitch: usize, value: u32, element_size: u32, width: usize, height: usize }
}

fn main() {
    access::report();
    println!();
    allocation::report();
}
