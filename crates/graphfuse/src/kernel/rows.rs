//! Pitched memory, as a CPU twin or a host closure sees it.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::ptr::with_exposed_provenance_mut;

use super::given::Span;

/// Rows to read, indexed as `rows[y][x]`.
pub struct Rows<'a, T>(Span, PhantomData<&'a [T]>);

/// Rows to read and write, indexed as `rows[y][x]`.
pub struct RowsMut<'a, T>(Span, PhantomData<&'a mut [T]>);

impl Span {
    #[track_caller]
    fn row_at<T>(&self, y: usize) -> *mut [T] {
        assert!(
            y < self.rows,
            "row {y} is out of range: there are {}",
            self.rows
        );
        // Rows of nothing may have any pitch.
        let offset = if self.row == 0 { 0 } else { y * self.pitch };
        let start = with_exposed_provenance_mut(self.start as usize + offset);
        std::ptr::slice_from_raw_parts_mut(start, self.row / size_of::<T>())
    }
}

macro_rules! rows {
    ($($name:ident),*) => {$(
        impl<T> $name<'_, T> {
            /// # Safety
            /// The span must be live, aligned `T`s, lent to this for its lifetime as a slice would be.
            pub(super) unsafe fn new(span: Span) -> Self {
                Self(span, PhantomData)
            }

            /// The elements in one row.
            pub fn width(&self) -> usize {
                self.0.row / size_of::<T>()
            }

            /// The number of rows.
            pub fn height(&self) -> usize {
                self.0.rows
            }
        }

        impl<T> Index<usize> for $name<'_, T> {
            type Output = [T];

            #[track_caller]
            fn index(&self, y: usize) -> &[T] {
                // SAFETY: the row lies in the span, which is lent to us.
                unsafe { &*self.0.row_at(y) }
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} × {})", stringify!($name), self.width(), self.height())
            }
        }
    )*};
}

rows!(Rows, RowsMut);

impl<T> IndexMut<usize> for RowsMut<'_, T> {
    #[track_caller]
    fn index_mut(&mut self, y: usize) -> &mut [T] {
        // SAFETY: the row lies in the span, which is ours alone.
        unsafe { &mut *self.0.row_at(y) }
    }
}
