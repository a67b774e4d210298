use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let mut many = Fill::calloc_buffer(2).unwrap();
    let mut duplicate = many.duplicate_mut();
    many[0].width = 1;
    duplicate[0].width = 2;
}
