use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let bytes = ByteBuffer::allocate(8).unwrap();
    let view = Fill::view(&bytes).unwrap();
    bytes.free();
    println!("{}", view.width);

    let mut bytes = vec![0; 8];
    let many = Fill::view_buffer(&bytes).unwrap();
    bytes.push(0);
    println!("{}", many.len());
}
