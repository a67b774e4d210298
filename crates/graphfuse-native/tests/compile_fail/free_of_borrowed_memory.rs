use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let mut many = Fill::calloc_buffer(2).unwrap();
    many.slice_mut().free();

    MemoryStack::with_thread(|frame| frame.calloc::<Fill>().unwrap().free());
}
