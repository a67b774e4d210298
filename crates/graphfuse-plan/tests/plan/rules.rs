use graphfuse_plan::rules::{Copy, Fill, Rule};

#[test]
fn every_refusal_has_a_reason() {
    let edges = [
        0,
        1,
        2,
        3,
        4,
        8,
        255,
        256,
        1 << 32,
        1 << 62,
        1 << 63,
        u64::MAX - 3,
        u64::MAX,
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    let mut refused = 0;
    for _ in 0..50_000 {
        let [a, b, c, d, width, height] = [(); 6].map(|()| rng.choice(edges).unwrap());
        let fill = Fill {
            dst: a,
            pitch: b,
            value: c,
            element_size: d,
            width,
            height,
        };
        let copy = Copy {
            dst: a,
            dst_pitch: b,
            src: c,
            src_pitch: d,
            width,
            height,
        };
        for broken in [fill.check("dst"), copy.check(["dst", "src"])]
            .into_iter()
            .filter_map(Result::err)
        {
            assert!(!broken.is_empty(), "{fill:?} {copy:?}");
            refused += 1;
        }
    }
    assert!(refused > 10_000);
}

#[test]
fn a_pitch_in_elements_gets_the_pitch_in_bytes() {
    let fill = Fill {
        dst: 0,
        pitch: 100,
        value: 0,
        element_size: 4,
        width: 32,
        height: 2,
    };
    assert_eq!(
        fill.check("dst").unwrap_err()[0].to_string(),
        "pitch is 100 bytes, but a row is 128 (width 32 × element size 4)\n\
         help: pitch counts bytes, not elements; did you mean 400?"
    );
}

#[test]
fn all_broken_rules_are_reported() {
    let fill = Fill {
        dst: 1,
        pitch: 33,
        value: 1 << 16,
        element_size: 2,
        width: 8,
        height: 2,
    };
    let broken: Vec<_> = fill
        .check("dst")
        .unwrap_err()
        .iter()
        .map(|v| (v.field, v.rule))
        .collect();
    assert_eq!(
        broken,
        [
            ("value", Rule::Value),
            ("dst", Rule::Alignment),
            ("pitch", Rule::Alignment)
        ]
    );
}
