//! The members of one struct.

use std::ffi::c_void;
use std::ptr;

use graphfuse_native::{NativeStruct, native_struct};

use crate::{Padded, Params, params, refusal};

native_struct! {
    struct Host {
        callback: Option<unsafe extern "C" fn()> where non_null,
        user_data: *mut c_void,
    }

    struct Job { flag: u8, dst: u64 where non_null, hosts: [Host; 2] }
}

extern "C" fn callback() {}

fn valid_job() -> Job {
    let host = Host {
        callback: Some(callback),
        user_data: ptr::null_mut(),
    };
    Job {
        flag: 0,
        dst: 1,
        hosts: [host; 2],
    }
}

#[test]
fn size_and_alignment() {
    assert_eq!((Params::SIZEOF, Params::ALIGNOF), (40, 8));
    assert_eq!(params(0).sizeof(), 40);
}

#[test]
fn offsets() {
    let constants = [
        Params::DST,
        Params::PITCH,
        Params::VALUE,
        Params::ELEMENT_SIZE,
        Params::WIDTH,
        Params::HEIGHT,
    ];
    assert_eq!(constants, [0, 8, 16, 20, 24, 32]);

    let table: Vec<_> = Padded::FIELDS
        .iter()
        .map(|f| (f.name, f.offset, f.size, f.align))
        .collect();
    assert_eq!(
        table,
        [("tag", 0, 1, 1), ("word", 8, 8, 8), ("last", 16, 2, 2)]
    );
}

#[test]
fn getters() {
    let p: Params = bytemuck::cast([1_u32, 0, 2, 0, 3, 4, 5, 0, 6, 0]);
    assert_eq!(
        (p.dst, p.pitch, p.value, p.element_size, p.width, p.height),
        (1, 2, 3, 4, 5, 6)
    );
}

#[test]
fn chained_setters() {
    let mut p = Params::default();
    p.set_dst(1).set_pitch(2).set_value(3);
    p.set_element_size(4).set_width(5).set_height(6);
    assert_eq!(p, params(0));
}

#[test]
fn set_all() {
    assert_eq!(*Params::default().set(1, 2, 3, 4, 5, 6), params(0));
}

#[test]
fn set_from_another() {
    assert_eq!(*params(1).set_from(&params(2)), params(2));
}

#[test]
fn unchecked_getters() {
    let mut bytes = [0_u64; 6];
    let misaligned = bytes.as_mut_ptr().wrapping_byte_add(1).cast::<Params>();
    // SAFETY: 47 bytes follow the address, and the accessors need no alignment.
    unsafe {
        misaligned.write_unaligned(params(0));
        assert_eq!(Params::read_dst(misaligned), 1);
        assert_eq!(Params::read_pitch(misaligned), 2);
        assert_eq!(Params::read_value(misaligned), 3);
        assert_eq!(Params::read_element_size(misaligned), 4);
        assert_eq!(Params::read_width(misaligned), 5);
        assert_eq!(Params::read_height(misaligned), 6);
    }
}

#[test]
fn unchecked_setters() {
    let mut uninit = Params::malloc().unwrap();
    let address = uninit.as_mut_ptr();
    // SAFETY: the address is the struct's, and all six fields are written.
    let written = unsafe {
        Params::write_height(address, 6);
        Params::write_width(address, 5);
        Params::write_element_size(address, 4);
        Params::write_value(address, 3);
        Params::write_pitch(address, 2);
        Params::write_dst(address, 1);
        uninit.assume_init()
    };
    assert_eq!(*written, params(0));
}

#[test]
fn address_is_the_c_pointer() {
    let mut from = Params::calloc().unwrap();
    let mut to = Params::default();
    from.set_from(&params(3));
    // SAFETY: both addresses are of whole structs.
    unsafe {
        libc::memcpy(
            to.address_mut().cast(),
            from.address().cast(),
            Params::SIZEOF,
        )
    };
    assert_eq!(to, params(3));
}

#[test]
fn clear_struct() {
    assert_eq!(bytemuck::bytes_of(params(1).clear()), [0; 40]);
}

#[test]
fn is_null() {
    let mut p = params(0);
    assert_eq!(p.is_null(Params::DST), Ok(false));
    assert_eq!(p.set_dst(0).is_null(Params::DST), Ok(true));
    assert_eq!(p.set_height(0).is_null(Params::HEIGHT), Ok(true));
    assert_eq!(
        refusal(p.is_null(33)),
        "`Params` (40 bytes) has no pointer-sized member at offset 33"
    );
    assert!(p.is_null(usize::MAX).is_err());
}

#[test]
fn is_null_never_reads_padding() {
    let job = valid_job();
    assert_eq!(job.is_null(Job::HOSTS + Host::CALLBACK), Ok(false));
    assert_eq!(job.is_null(Job::HOSTS + Host::USER_DATA), Ok(true));
    for offset in 0..Job::DST {
        assert!(job.is_null(offset).is_err(), "{offset}");
    }
}

#[test]
fn validate_one() {
    let mut job = valid_job();
    assert_eq!(job.validate(), Ok(()));
    job.hosts[1].callback = None;
    assert_eq!(
        refusal(job.validate()),
        "`Job.hosts[1].callback` is null, but is declared `non_null`"
    );
    assert_eq!(
        refusal(job.set_dst(0).validate()),
        "`Job.dst` is null, but is declared `non_null`"
    );
}

#[test]
fn validate_array() {
    let mut jobs = Job::malloc_buffer(3).unwrap().fill_with(|_| valid_job());
    jobs[2].dst = 0;
    assert_eq!(
        refusal(Job::validate_all(&jobs)),
        "`Job[2].dst` is null, but is declared `non_null`"
    );
    assert_eq!(Job::validate_all(jobs.set_limit(2).unwrap()), Ok(()));
}
