use graphfuse_native::*;

native_struct! { struct Fill { width: usize } }

fn main() {
    let one = Fill::calloc().unwrap();
    one.free();
    println!("{}", one.width);

    let many = Fill::calloc_buffer(2).unwrap();
    let first = &many[0];
    many.free();
    println!("{}", first.width);
}
