use std::collections::BTreeSet;

use graphfuse_plan::Region;

fn bytes(region: &Region) -> BTreeSet<u64> {
    let rows = (0..region.rows()).map(|row| region.start() + row * region.pitch());
    rows.flat_map(|start| start..start + region.row()).collect()
}

#[test]
fn overlap_agrees_with_sets_of_bytes() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut interleaved = 0;
    for round in 0..30_000 {
        let base = if round % 2 == 0 { 0 } else { u64::MAX - 1000 };
        let [a, b] = [(); 2].map(|()| {
            let row = rng.u64(1..6);
            Region::new(
                base + rng.u64(..120),
                row,
                rng.u64(1..12),
                row + rng.u64(..40),
            )
            .unwrap()
        });
        let expected = !bytes(&a).is_disjoint(&bytes(&b));
        assert_eq!(a.overlaps(&b), expected, "{a:?} {b:?}");
        interleaved += usize::from(!expected && a.start() < b.end() && b.start() < a.end());
    }
    assert!(interleaved > 1000);
}

#[test]
fn overlap_of_a_trillion_rows_needs_no_walk() {
    let rows = 1 << 40;
    let even = Region::new(0, 1, rows, 6).unwrap();
    assert!(!even.overlaps(&Region::new(1, 1, rows, 10).unwrap()));
    assert!(even.overlaps(&Region::new(2, 1, rows, 10).unwrap()));
}
