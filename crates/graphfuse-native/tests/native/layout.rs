//! The layout calculator's members. `c_compiler` covers their combinations.

use graphfuse_native::layout::{self, DEFAULT_ALIGN_AS, DEFAULT_PACK_ALIGNMENT, Layout, Member};

use crate::refusal;

const BYTE: Member = Member::new(1);
const WORD: Member = Member::new(4);
const LONG: Member = Member::new(8);

/// The size, the alignment and every offset.
pub fn measure(member: Member) -> (usize, usize, Vec<usize>) {
    let layout = member.layout().unwrap();
    let offsets = (0..layout.member_count()).map(|index| layout.offset_of(index).unwrap());
    (layout.size(), layout.align(), offsets.collect())
}

#[test]
fn struct_layout() {
    const LAYOUT: Layout =
        layout::unwrap(Member::struct_of(&[LONG, LONG, WORD, WORD, LONG, LONG]).layout());
    const ELEMENT_SIZE: usize = layout::unwrap(LAYOUT.offset_of(3));
    assert_eq!((LAYOUT.size(), LAYOUT.align(), ELEMENT_SIZE), (40, 8, 20));

    assert_eq!(
        measure(Member::struct_with(2, 0, &[BYTE, LONG, BYTE])),
        (12, 2, vec![0, 2, 10])
    );
    assert_eq!(
        measure(Member::struct_with(1, 16, &[BYTE, LONG])),
        (16, 16, vec![0, 1])
    );
    assert_eq!(measure(Member::struct_of(&[])), (0, 1, vec![]));
}

#[test]
fn union_layout() {
    let members = [BYTE.array(5), WORD];
    assert_eq!(measure(Member::union_of(&members)), (8, 4, vec![0, 0]));
    assert_eq!(
        measure(Member::union_with(2, 0, &members)),
        (6, 2, vec![0, 0])
    );
    assert_eq!(
        measure(Member::union_with(1, 32, &members)),
        (32, 32, vec![0, 0])
    );
}

#[test]
fn member_layout() {
    let packed_after_a_byte = |member| measure(Member::struct_with(2, 0, &[BYTE, member]));
    assert_eq!(measure(Member::of::<[u32; 3]>()), (12, 4, vec![]));
    assert_eq!(
        packed_after_a_byte(Member::new(12).aligned(4)),
        (14, 2, vec![0, 2])
    );
    assert_eq!(
        packed_after_a_byte(Member::new(12).force_aligned(4)),
        (16, 4, vec![0, 4])
    );
}

#[test]
fn array_layout() {
    assert_eq!(measure(WORD.array(3)), (12, 4, vec![]));
    assert_eq!(
        measure(Member::struct_of(&[LONG, BYTE]).array(2)),
        (32, 8, vec![])
    );
    let forced = [BYTE, WORD.force_aligned(8).array(3)];
    assert_eq!(
        measure(Member::struct_with(1, 0, &forced)),
        (24, 8, vec![0, 8])
    );
}

#[test]
fn padding_layout() {
    let last_offset = |padding| measure(Member::struct_of(&[BYTE, padding, BYTE])).2[2];
    assert_eq!(last_offset(Member::padding(3, 1, true)), 4);
    assert_eq!(last_offset(Member::padding(3, 1, false)), 1);
    assert_eq!(last_offset(Member::padding(3, 4, true)), 16);
    assert_eq!(last_offset(Member::padding(3, 4, false)), 4);
}

#[test]
fn default_packing_and_alignment() {
    let members = [BYTE, LONG];
    let spelt_out = Member::struct_with(DEFAULT_PACK_ALIGNMENT, DEFAULT_ALIGN_AS, &members);
    assert_eq!(measure(spelt_out), (16, 8, vec![0, 8]));
}

#[test]
fn nested_members() {
    const INNER: Member = Member::struct_of(&[BYTE, WORD]);
    const OUTER: Member = Member::struct_of(&[BYTE, Member::union_of(&[LONG, INNER]), BYTE]);
    assert_eq!(measure(OUTER), (24, 8, vec![0, 8, 8, 8, 8, 12, 16]));
    assert_eq!(
        refusal(OUTER.layout().unwrap().offset_of(7)),
        "there is no member 7 in a layout of 7"
    );
}

#[test]
fn mistakes_are_reported_from_any_depth() {
    let nested =
        |member| refusal(Member::struct_of(&[Member::union_of(&[member]).array(2)]).layout());
    assert_eq!(
        nested(Member::new(12)),
        "a member of 12 bytes has alignment 12, which is not a power of two"
    );
    assert_eq!(
        nested(Member::new(0)),
        "a member of 0 bytes has alignment 0, which is not a power of two"
    );
    assert_eq!(
        nested(Member::struct_with(0, 8, &[])),
        "packing 0 and `align_as` 8 must be powers of two"
    );
    assert_eq!(
        nested(Member::struct_with(4, 3, &[])),
        "packing 4 and `align_as` 3 must be powers of two"
    );
}

#[test]
fn sizes_never_wrap() {
    let largest = BYTE.array(isize::MAX as usize);
    let too_large = [
        (LONG.array(1 << 61), 1_u128 << 64),
        (Member::new(usize::MAX).aligned(1), (1 << 64) - 1),
        (
            Member::struct_of(const { &[BYTE.array(isize::MAX as usize), WORD] }),
            (1 << 63) + 4,
        ),
        (
            Member::struct_with(1, 2, std::slice::from_ref(&largest)),
            1 << 63,
        ),
    ];
    for (member, size) in too_large {
        assert_eq!(
            member.layout().unwrap_err(),
            layout::LayoutError::TooLarge { size }
        );
    }
}
