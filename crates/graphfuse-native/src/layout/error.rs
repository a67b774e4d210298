//! Mistakes in a description.

/// Why a description has no layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum LayoutError {
    /// A member's alignment is not a power of two.
    #[error(
        "a member of {size} bytes has alignment {align}, which is not a power of two\n\
         help: `Member::new` aligns a member to its size; give its real alignment with `aligned`"
    )]
    MemberAlignment { size: usize, align: usize },

    /// A packing or an `align_as` is not a power of two.
    #[error(
        "packing {pack} and `align_as` {align_as} must be powers of two\n\
         help: pass `DEFAULT_PACK_ALIGNMENT` or `DEFAULT_ALIGN_AS` for the one that does not apply"
    )]
    Packing { pack: usize, align_as: usize },

    /// A size does not fit an `isize`.
    #[error(
        "a size of {size} bytes is more than the {} that a type can have\n\
         help: check the array lengths for a negative number cast to `usize`",
        isize::MAX
    )]
    TooLarge { size: u128 },

    /// There is no member with that index.
    #[error(
        "there is no member {index} in a layout of {count}\n\
         help: members count from 0, and a nested struct or union is followed by its own members"
    )]
    NoMember { index: usize, count: usize },
}

/// `Result::unwrap` for a `const`, where an error stops the build.
///
/// # Panics
/// If `result` is an error.
#[track_caller]
pub const fn unwrap<T: Copy>(result: Result<T, LayoutError>) -> T {
    match result {
        Ok(value) => value,
        Err(LayoutError::MemberAlignment { .. }) => {
            panic!("a member's alignment is not a power of two")
        }
        Err(LayoutError::Packing { .. }) => panic!("a packing or `align_as` is not a power of two"),
        Err(LayoutError::TooLarge { .. }) => panic!("the size does not fit an `isize`"),
        Err(LayoutError::NoMember { .. }) => panic!("there is no member with that index"),
    }
}
