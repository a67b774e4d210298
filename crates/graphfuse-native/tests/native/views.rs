//! Structs in containers and at addresses.

use std::cell::Cell;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use graphfuse_native::{Buffer, ByteBuffer, Error, NativeStruct, native_struct};

use crate::{Padded, Params, numbered, params, refusal};

fn bytes_at(position: usize, capacity: usize) -> ByteBuffer {
    let mut bytes = ByteBuffer::allocate(capacity).unwrap();
    bytes.set_position(position).unwrap();
    bytes
}

#[test]
fn view_is_live_at_the_containers_position() {
    let mut bytes = ByteBuffer::allocate(56).unwrap();
    bytes.set_position(8).unwrap();
    let mut view = Params::view(&mut bytes).unwrap();
    view.set_value(0x0101_0101);
    assert_eq!(view.container()[15..21], [0, 1, 1, 1, 1, 0]);
    view.container_bytes_mut()[24..32].copy_from_slice(&77_usize.to_ne_bytes());
    assert_eq!(view.width, 77);

    assert_eq!(bytes.position(), 8);
    assert_eq!(bytes.storage()[24..28], [1; 4]);
}

#[test]
fn view_keeps_its_container_alive() {
    let mut view = Params::view(bytes_at(0, 40)).unwrap();
    *view = params(1);
    assert_eq!(view.into_container()[..], *bytemuck::bytes_of(&params(1)));

    let shared = Arc::new(bytes_at(0, 80));
    let weak = Arc::downgrade(&shared);
    let (one, many) = (
        Params::view(shared.clone()).unwrap(),
        Params::view_buffer(shared).unwrap(),
    );
    drop(one);
    assert!(Arc::ptr_eq(many.container(), &weak.upgrade().unwrap()));
    drop(many);
    assert!(weak.upgrade().is_none());
}

#[test]
fn short_or_misaligned_containers_are_refused() {
    assert_eq!(
        refusal(Params::view(bytes_at(8, 47))),
        "the container has 39 bytes left, but the struct needs 40"
    );

    let bytes = bytes_at(3, 100);
    let address = bytes.as_ptr();
    let expected = format!(
        "address {address:p} is 3 bytes past a multiple of 8, the struct's alignment\nhelp: start 5 bytes later"
    );
    assert_eq!(Params::view(&bytes).unwrap_err().to_string(), expected);
    assert_eq!(
        Params::view_buffer(&bytes).unwrap_err().to_string(),
        expected
    );
}

#[test]
fn buffer_over_a_container() {
    let mut bytes = bytes_at(16, 200);
    bytes.mark().set_limit(16 + 3 * 40 + 39).unwrap();
    let mut buffer = Params::view_buffer(bytes).unwrap();
    assert_eq!(
        (buffer.position(), buffer.limit(), buffer.capacity()),
        (0, 3, 3)
    );
    assert!(buffer.reset().is_err());

    buffer.put(params(0)).unwrap().put(params(1)).unwrap();
    buffer.container_bytes_mut()[80..120].copy_from_slice(bytemuck::bytes_of(&params(2)));
    assert_eq!(buffer[..], [params(2)]);

    let mut bytes = buffer.into_container();
    assert_eq!((bytes.position(), bytes.limit()), (16, 175));
    assert_eq!(
        bytes.reset().unwrap()[..120],
        *bytemuck::cast_slice::<_, u8>(&numbered(3))
    );
}

#[test]
fn a_container_with_no_room_gives_an_empty_buffer() {
    assert!(Params::view_buffer(Vec::new()).unwrap().is_empty());
    assert_eq!(Params::view_buffer(bytes_at(0, 39)).unwrap().capacity(), 0);

    native_struct! { struct Empty { bytes: [u8; 0] } }
    assert_eq!(Empty::view_buffer(bytes_at(0, 8)).unwrap().capacity(), 0);
}

#[test]
fn editing_leaves_padding_zeroed() {
    native_struct! { struct Nested { first: u8, inner: [Padded; 2] } }
    let padded = Padded {
        tag: 0xff,
        word: u64::MAX,
        last: 0xffff,
    };
    let one = [&[0xff][..], &[0; 7], &[0xff; 10], &[0; 6]].concat();

    let mut bytes = bytes_at(0, 57);
    bytes.fill(0xaa);
    Nested::view(&mut bytes).unwrap().edit(|nested| {
        *nested = Nested {
            first: 0xff,
            inner: [padded; 2],
        }
    });
    assert_eq!(bytes[..], [&one[..8], &one, &one, &[0xaa]].concat());

    bytes.fill(0xaa);
    let mut buffer = Padded::view_buffer(&mut bytes).unwrap();
    buffer.edit(|buffer| buffer.put(padded).map(drop)).unwrap();
    assert_eq!((buffer.position(), buffer.get_at(0)), (1, Ok(&padded)));
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        buffer.edit(|buffer| {
            buffer[0] = padded;
            panic!("in the middle of an edit");
        })
    }));
    assert!(unwound.is_err());
    assert_eq!(bytes[..48], one.repeat(2));
}

#[test]
#[should_panic(expected = "moved or shrank")]
fn a_container_that_shrinks_is_never_read() {
    struct Shrinking(ByteBuffer, Cell<usize>);

    impl Deref for Shrinking {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            &self.0[..self.1.get()]
        }
    }

    let view = Params::view(Shrinking(bytes_at(0, 40), Cell::new(40))).unwrap();
    view.container().1.set(39);
    let _ = view.height;
}

#[test]
fn struct_at_an_address() {
    let mut owner = params(0);
    let address = owner.address_mut();
    // SAFETY: the first address is `owner`'s, and the others are refused.
    unsafe {
        Params::from_address(address).unwrap().set_width(99);
        assert_eq!(
            Params::from_address(ptr::null_mut()),
            Err(Error::NullAddress)
        );
        let misaligned = Error::Misaligned {
            address: address.addr() + 4,
            align: 8,
        };
        assert_eq!(Params::from_address(address.byte_add(4)), Err(misaligned));
    }
    assert_eq!(owner.width, 99);
}

#[test]
fn buffer_at_an_address() {
    let mut owner = numbered(3);
    let address = owner.as_mut_ptr();
    // SAFETY: the first call is within `owner`, and the others are refused.
    unsafe {
        let mut buffer = Params::buffer_from_address(address, 2).unwrap();
        assert_eq!(buffer.put(params(9)).unwrap()[..], [params(1)]);

        let error = |address, capacity| Params::buffer_from_address(address, capacity).unwrap_err();
        assert_eq!(error(ptr::null_mut(), 0), Error::NullAddress);
        assert!(matches!(
            error(address.byte_add(1), 1),
            Error::Misaligned { .. }
        ));
        assert!(matches!(
            error(address, usize::MAX),
            Error::CapacityOverflow { .. }
        ));
    }
    assert_eq!(owner[0], params(9));
}

#[test]
fn null_gives_none() {
    let mut owner = numbered(2);
    let address = owner.as_mut_ptr();
    // SAFETY: each address is `owner`'s, null, or refused.
    unsafe {
        assert_eq!(Params::from_nullable_address(ptr::null_mut()), Ok(None));
        assert_eq!(
            Params::from_nullable_address(address),
            Ok(Some(&mut params(0)))
        );
        assert!(Params::from_nullable_address(address.byte_add(1)).is_err());

        assert!(
            Params::buffer_from_nullable_address(ptr::null_mut(), 2)
                .unwrap()
                .is_none()
        );
        let buffer = Params::buffer_from_nullable_address(address, 2)
            .unwrap()
            .unwrap();
        assert_eq!(buffer[..], [params(0), params(1)]);
    }
}

#[test]
fn buffer_over_any_slice() {
    let mut buffer = Buffer::new(vec![params(0), params(1), params(2)]);
    buffer.set_limit(2).unwrap().set_position(1).unwrap().mark();
    assert_eq!(buffer[..], [params(1)]);
    assert_eq!(buffer.into_storage(), numbered(3)[..]);
}
