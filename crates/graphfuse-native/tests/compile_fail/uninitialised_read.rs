use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let _ = Fill::malloc().unwrap().width;
    let _ = Fill::malloc_buffer(2).unwrap()[0];
    let _ = MemoryStack::with_thread(|frame| frame.malloc::<Fill>().unwrap().width);
}
