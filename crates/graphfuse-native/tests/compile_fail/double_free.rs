use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let one = Fill::calloc().unwrap();
    one.free();
    one.free();

    let many = Fill::calloc_buffer(2).unwrap();
    let _given_to_c = many.into_raw();
    many.free();
}
