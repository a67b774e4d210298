//! The types that spell a kernel's parameters.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance_mut;

use bytemuck::Pod;

use super::given::{Given, Lent, Reader, Span};
use super::rows::{Rows, RowsMut};
use crate::Buffer;

/// A `const T*` parameter: a buffer without gaps that is only read. The CPU sees a `&[T]`.
pub struct In<T>(PhantomData<T>);

/// A `T*` parameter: a buffer without gaps that may be read and written. The CPU sees a `&mut [T]`.
pub struct InOut<T>(PhantomData<T>);

/// Like [`In`], for a buffer that may have gaps between its rows. The CPU sees [`Rows`].
pub struct In2d<T>(PhantomData<T>);

/// Like [`InOut`], for a buffer that may have gaps between its rows. The CPU sees [`RowsMut`].
pub struct InOut2d<T>(PhantomData<T>);

mod sealed {
    pub trait Sealed {}
}

/// One parameter: any [`Pod`] by value, or [`In`], [`InOut`], [`In2d`] or [`InOut2d`].
pub trait Param: sealed::Sealed + 'static {
    /// What the caller passes: the value, or a `&Buffer<T>`.
    type Arg<'a>: Copy;
    /// What a CPU twin or a host closure receives.
    type View<'a>;

    #[doc(hidden)]
    const SIZE: usize;

    #[doc(hidden)]
    const IS_BUFFER: bool;

    #[doc(hidden)]
    fn give<'a>(arg: &'a Self::Arg<'_>) -> Given<'a>;

    /// # Safety
    /// The reader's next argument must have come from this type's `give`. If it is memory, it must be
    /// lent for `'a`.
    #[doc(hidden)]
    unsafe fn view<'a>(reader: &mut Reader<'_>) -> Self::View<'a>;
}

impl<T: Pod> sealed::Sealed for T {}

impl<T: Pod> Param for T {
    type Arg<'a> = T;
    type View<'a> = T;

    const SIZE: usize = size_of::<T>();
    const IS_BUFFER: bool = false;

    #[inline]
    fn give<'a>(arg: &'a T) -> Given<'a> {
        Given::Value(bytemuck::bytes_of(arg))
    }

    unsafe fn view<'a>(reader: &mut Reader<'_>) -> Self::View<'a> {
        bytemuck::pod_read_unaligned(reader.value(Self::SIZE))
    }
}

macro_rules! buffers {
    ($($name:ident($writes:literal, $gaps:literal): |$span:ident| -> $view:ty $make:block)*) => {$(
        impl<T: Pod> sealed::Sealed for $name<T> {}

        impl<T: Pod> Param for $name<T> {
            type Arg<'a> = &'a Buffer<T>;
            type View<'a> = $view;

            const SIZE: usize = size_of::<u64>();
            const IS_BUFFER: bool = true;

            #[inline]
            fn give<'a>(arg: &'a &Buffer<T>) -> Given<'a> {
                Given::Memory(Lent { window: &arg.window, writes: $writes, gaps: $gaps })
            }

            unsafe fn view<'a>(reader: &mut Reader<'_>) -> Self::View<'a> {
                let $span = reader.span();
                // SAFETY: it was a `Buffer<T>`, with gaps only if this type takes them, and is lent.
                unsafe { $make }
            }
        }
    )*};
}

buffers! {
    In(false, false): |span| -> &'a [T] {
        let start = with_exposed_provenance_mut(span.start as usize);
        std::slice::from_raw_parts(start, span.bytes() / size_of::<T>())
    }
    InOut(true, false): |span| -> &'a mut [T] {
        let start = with_exposed_provenance_mut(span.start as usize);
        std::slice::from_raw_parts_mut(start, span.bytes() / size_of::<T>())
    }
    In2d(false, true): |span| -> Rows<'a, T> { Rows::new(span) }
    InOut2d(true, true): |span| -> RowsMut<'a, T> { RowsMut::new(span) }
}

/// A tuple of up to 16 [`Param`]s, one for each parameter of the C function.
pub trait Signature: sealed_tuple::Sealed + 'static {
    /// The tuple that the caller passes.
    type Args<'a>: Copy;
    /// The tuple that a CPU twin or a host closure receives.
    type Views<'a>;

    #[doc(hidden)]
    const SIZES: &'static [usize];

    #[doc(hidden)]
    const BYTES: usize;

    #[doc(hidden)]
    const BUFFERS: usize;

    #[doc(hidden)]
    fn each(args: &Self::Args<'_>, visit: impl FnMut(Given<'_>));

    /// # Safety
    /// The reader's arguments must have come from this type's `each`, and be lent for `'a`.
    #[doc(hidden)]
    unsafe fn views<'a>(reader: Reader<'_>) -> Self::Views<'a>;
}

/// Visits each buffer among `args`, with its index among the buffers and its span.
#[inline(always)]
pub(super) fn each_buffer<S: Signature>(
    args: &S::Args<'_>,
    mut visit: impl FnMut(usize, &Lent<'_>, Span),
) {
    let (mut index, mut offset) = (0, 0);
    S::each(
        args,
        #[inline(always)]
        |given| {
            if let Given::Memory(lent) = &given {
                visit(index, lent, Span::new(lent, offset));
                index += 1;
            }
            offset += given.bytes().len() as u32;
        },
    );
}

mod sealed_tuple {
    pub trait Sealed {}
}

macro_rules! tuples {
    (@one $($name:ident)*) => {
        impl<$($name: Param),*> sealed_tuple::Sealed for ($($name,)*) {}

        #[allow(non_snake_case, unused_mut, unused_variables, clippy::unused_unit)]
        impl<$($name: Param),*> Signature for ($($name,)*) {
            type Args<'a> = ($($name::Arg<'a>,)*);
            type Views<'a> = ($($name::View<'a>,)*);

            const SIZES: &'static [usize] = &[$($name::SIZE),*];
            const BYTES: usize = 0 $(+ $name::SIZE)*;
            const BUFFERS: usize = 0 $(+ $name::IS_BUFFER as usize)*;

            #[inline(always)]
            fn each(($($name,)*): &Self::Args<'_>, mut visit: impl FnMut(Given<'_>)) {
                $(visit($name::give($name));)*
            }

            unsafe fn views<'a>(mut reader: Reader<'_>) -> Self::Views<'a> {
                ($(
                    // SAFETY: `each` gave the arguments in this order, and the caller lends them.
                    unsafe { $name::view(&mut reader) },
                )*)
            }
        }
    };
    () => { tuples!(@one); };
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
