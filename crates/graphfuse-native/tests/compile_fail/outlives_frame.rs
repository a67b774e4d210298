use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let _one = MemoryStack::with_thread(|frame| frame.calloc::<Fill>().unwrap());

    MemoryStack::default().push(|outer| {
        let mut _many = None;
        outer.push(|inner| _many = inner.calloc_buffer::<Fill>(2).ok());
    });

    let _one = Fill::calloc_stack(|one| one);
}
