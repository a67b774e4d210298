//! Works out where a C compiler puts the members of structs and unions, at compile time or run time.
//!
//! ```
//! # mod graphfuse { pub use graphfuse_native as native; }
//! use graphfuse::native::layout::{self, Layout, Member};
//!
//! // struct { char tag; union { int word; char text[5]; }; double scale; }
//! const LAYOUT: Layout = layout::unwrap(
//!     Member::struct_of(&[
//!         Member::new(1),
//!         Member::union_of(&[Member::new(4), Member::new(1).array(5)]),
//!         Member::of::<f64>(),
//!     ])
//!     .layout(),
//! );
//! const SCALE: usize = layout::unwrap(LAYOUT.offset_of(4));
//! assert_eq!((LAYOUT.size(), LAYOUT.align(), SCALE), (24, 8, 16));
//! ```

mod error;

pub use error::{LayoutError, unwrap};

/// The packing that applies when none is asked for: 8 on Windows, and in effect none elsewhere.
pub const DEFAULT_PACK_ALIGNMENT: usize = if cfg!(windows) { 8 } else { 1 << 30 };

/// The `align_as` that leaves a struct's or union's alignment to its members.
pub const DEFAULT_ALIGN_AS: usize = 0;

/// `?` for a `const fn`.
macro_rules! attempt {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err(error),
        }
    };
}

/// The description of a C type. A mistake in it is kept until [`layout`](Self::layout) reports it.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a>(Result<Layout<'a>, LayoutError>);

impl<'a> Member<'a> {
    /// A scalar of `size` bytes, aligned to its size.
    #[doc(alias = "__member")]
    pub const fn new(size: usize) -> Self {
        Self(Ok(Layout::scalar(size, size)))
    }

    /// A member with the size and alignment of `T`.
    pub const fn of<T>() -> Self {
        Self::new(size_of::<T>()).aligned(align_of::<T>())
    }

    /// `count` unused elements of `size` bytes if `condition` holds, and none otherwise. As in
    /// LWJGL, it is aligned to `size` either way.
    #[doc(alias = "__padding")]
    pub const fn padding(count: usize, size: usize, condition: bool) -> Self {
        Self::new(size).array(if condition { count } else { 0 })
    }

    /// A struct of `members`.
    #[doc(alias = "__struct")]
    pub const fn struct_of(members: &'a [Self]) -> Self {
        Self::struct_with(DEFAULT_PACK_ALIGNMENT, DEFAULT_ALIGN_AS, members)
    }

    /// A struct under `#pragma pack(pack)`, itself aligned to at least `align_as`.
    #[doc(alias = "__struct")]
    pub const fn struct_with(pack: usize, align_as: usize, members: &'a [Self]) -> Self {
        Self(Layout::aggregate(
            Aggregate {
                members,
                pack,
                is_union: false,
            },
            align_as,
        ))
    }

    /// A union of `members`.
    #[doc(alias = "__union")]
    pub const fn union_of(members: &'a [Self]) -> Self {
        Self::union_with(DEFAULT_PACK_ALIGNMENT, DEFAULT_ALIGN_AS, members)
    }

    /// A union under `#pragma pack(pack)`, itself aligned to at least `align_as`.
    #[doc(alias = "__union")]
    pub const fn union_with(pack: usize, align_as: usize, members: &'a [Self]) -> Self {
        Self(Layout::aggregate(
            Aggregate {
                members,
                pack,
                is_union: true,
            },
            align_as,
        ))
    }

    /// This member with another alignment, which packing can lower.
    pub const fn aligned(self, align: usize) -> Self {
        self.with_align(align, false)
    }

    /// This member with an alignment that packing cannot lower.
    #[doc(alias = "forceAlignment")]
    pub const fn force_aligned(self, align: usize) -> Self {
        self.with_align(align, true)
    }

    const fn with_align(mut self, align: usize, forced: bool) -> Self {
        if let Ok(layout) = &mut self.0 {
            (layout.align, layout.forced) = (align, forced);
        }
        self
    }

    /// An array of `len` of this member. It counts as one member, even if its elements are structs.
    #[doc(alias = "__array")]
    pub const fn array(self, len: usize) -> Self {
        match self.0 {
            Ok(element) => Self(element.array(len)),
            Err(_) => self,
        }
    }

    /// The size, alignment and offsets.
    ///
    /// # Errors
    /// The first mistake in the description, at any depth.
    pub const fn layout(self) -> Result<Layout<'a>, LayoutError> {
        let layout = attempt!(self.0);
        let Layout { size, align, .. } = layout;
        attempt!(checked_size(size as u128));
        if !align.is_power_of_two() {
            return Err(LayoutError::MemberAlignment { size, align });
        }
        Ok(layout)
    }
}

/// The size, alignment and member offsets of a C type.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    size: usize,
    align: usize,
    forced: bool,
    /// Members at every depth.
    count: usize,
    aggregate: Aggregate<'a>,
}

#[derive(Clone, Copy, Debug)]
struct Aggregate<'a> {
    members: &'a [Member<'a>],
    pack: usize,
    is_union: bool,
}

impl Aggregate<'_> {
    const fn align_of(&self, member: &Layout) -> usize {
        if member.forced || member.align < self.pack {
            member.align
        } else {
            self.pack
        }
    }

    /// Where `member` goes when those before it end at `end`.
    const fn place(&self, member: &Layout, end: usize) -> usize {
        if self.is_union {
            0
        } else {
            end.next_multiple_of(self.align_of(member))
        }
    }
}

impl<'a> Layout<'a> {
    const fn scalar(size: usize, align: usize) -> Self {
        let aggregate = Aggregate {
            members: &[],
            pack: DEFAULT_PACK_ALIGNMENT,
            is_union: false,
        };
        Self {
            size,
            align,
            forced: false,
            count: 0,
            aggregate,
        }
    }

    const fn array(self, len: usize) -> Result<Self, LayoutError> {
        let size = attempt!(checked_size(self.size as u128 * len as u128));
        Ok(Self {
            forced: self.forced,
            ..Self::scalar(size, self.align)
        })
    }

    const fn aggregate(aggregate: Aggregate<'a>, align_as: usize) -> Result<Self, LayoutError> {
        let Aggregate {
            mut members, pack, ..
        } = aggregate;
        let mut align = max(align_as, 1);
        if !pack.is_power_of_two() || !align.is_power_of_two() {
            return Err(LayoutError::Packing { pack, align_as });
        }
        let (mut end, mut count) = (0, 0_usize);
        while let [member, rest @ ..] = members {
            let member = attempt!(member.layout());
            let offset = aggregate.place(&member, end);
            end = max(
                end,
                attempt!(checked_size(offset as u128 + member.size as u128)),
            );
            align = max(align, aggregate.align_of(&member));
            count = count.saturating_add(member.count).saturating_add(1);
            members = rest;
        }
        let size = attempt!(checked_size(end.next_multiple_of(align) as u128));
        // MSVC keeps a type's `alignas` inside a packed struct. GCC and Clang lower it.
        let forced = cfg!(target_env = "msvc") && align_as != DEFAULT_ALIGN_AS;
        Ok(Self {
            size,
            align,
            forced,
            count,
            aggregate,
        })
    }

    /// The size in bytes, with the padding at the end.
    #[doc(alias = "getSize")]
    pub const fn size(&self) -> usize {
        self.size
    }

    /// The alignment in bytes.
    #[doc(alias = "getAlignment")]
    pub const fn align(&self) -> usize {
        self.align
    }

    /// How many members there are, those of nested structs and unions included.
    pub const fn member_count(&self) -> usize {
        self.count
    }

    /// The offset in bytes of member `index`. Members are numbered in the order written, so a
    /// nested struct or union is followed by its own members.
    ///
    /// # Errors
    /// If `index` is not below [`member_count`](Self::member_count).
    #[doc(alias = "offsetof")]
    pub const fn offset_of(&self, index: usize) -> Result<usize, LayoutError> {
        let (mut members, mut end, mut to_skip) = (self.aggregate.members, 0, index);
        while let [member, rest @ ..] = members {
            let member = attempt!(member.0);
            let offset = self.aggregate.place(&member, end);
            if to_skip == 0 {
                return Ok(offset);
            }
            if to_skip <= member.count {
                return Ok(offset + attempt!(member.offset_of(to_skip - 1)));
            }
            (members, end, to_skip) = (rest, offset + member.size, to_skip - member.count - 1);
        }
        Err(LayoutError::NoMember {
            index,
            count: self.count,
        })
    }
}

const fn checked_size(size: u128) -> Result<usize, LayoutError> {
    if size > isize::MAX as u128 {
        return Err(LayoutError::TooLarge { size });
    }
    Ok(size as usize)
}

const fn max(a: usize, b: usize) -> usize {
    if a > b { a } else { b }
}
