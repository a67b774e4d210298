use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let address = std::ptr::null_mut();
    let _ = Fill::from_address(address);
    let _ = Fill::buffer_from_address(address, 1);
    let _ = Heap::from_raw(address);
    let _ = Fill::read_width(address);
}
