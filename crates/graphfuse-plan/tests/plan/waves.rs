use graphfuse_plan::{Op, Region, Waves};

fn fill(start: u64, row: u64, rows: u64, pitch: u64) -> Op {
    Op::fill(Region::new(start, row, rows, pitch).unwrap(), 0, 1).unwrap()
}

fn levels(ops: &[Op]) -> Vec<usize> {
    let mut levels = vec![usize::MAX; ops.len()];
    for (level, wave) in Waves::new(ops).iter().enumerate() {
        for &entry in wave {
            levels[entry as usize] = level;
        }
    }
    levels
}

#[test]
fn each_entry_lands_just_after_its_last_conflict() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let room = 1 << rng.u32(8..16);
        let ops: Vec<Op> = (0..rng.usize(..150))
            .map(|_| {
                let (row, rows) = (rng.u64(1..24), if rng.bool() { 1 } else { rng.u64(2..9) });
                let [dst, src] = [(); 2].map(|()| {
                    let pitch = rng.choice([64, 64, 64, 128, 37, row]).unwrap();
                    Region::new(rng.u64(..room), row, rows, pitch).unwrap()
                });
                if rng.bool() {
                    Op::fill(dst, 0, 1)
                } else {
                    Op::copy(dst, src)
                }
                .unwrap()
            })
            .collect();
        assert_eq!(levels(&ops), by_every_pair(&ops), "seed {seed}");
    }
}

fn by_every_pair(ops: &[Op]) -> Vec<usize> {
    let mut levels: Vec<usize> = Vec::new();
    for op in ops {
        let earlier = ops
            .iter()
            .zip(&levels)
            .filter(|(other, _)| op.conflicts(other));
        levels.push(earlier.map(|(_, level)| level + 1).max().unwrap_or(0));
    }
    levels
}

#[test]
fn one_stray_byte_among_shuffled_slots_is_found() {
    let mut conflicts = 0;
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = rng.choice([1, 3, 8, 64, 100, 4096, 1 << 40]).unwrap();
        let base = rng.choice([0, 1, 1 << 20, u64::MAX - 200 * size]).unwrap();
        let mut slots = Vec::from_iter((1..rng.u64(5..150)).map(|slot| base + slot * size));
        rng.shuffle(&mut slots);
        let linear = |start| Region::linear(start, size).unwrap();
        let mut ops = Vec::from_iter(slots.chunks_exact(2).map(|pair| match rng.bool() {
            true => fill(pair[0], size, 1, 0),
            false => Op::copy(linear(pair[0]), linear(pair[1])).unwrap(),
        }));
        let (at, stray) = (rng.usize(..ops.len()), slots[2 * rng.usize(..ops.len())]);
        let dst = ops[at].dst();
        ops[at] = match rng.u8(..4) {
            0 => fill(dst.start(), size + 1, 1, 0),
            1 => fill(dst.start() - 1, size + 1, 1, 0),
            2 if !dst.overlaps(&linear(stray + size - 1)) => {
                Op::copy(dst, linear(stray + size - 1)).unwrap()
            }
            _ => ops[at],
        };
        let expected = by_every_pair(&ops);
        conflicts += usize::from(expected.contains(&1));
        assert_eq!(levels(&ops), expected, "seed {seed}");
    }
    assert!((1000..2500).contains(&conflicts), "{conflicts}");
}

#[test]
fn interleaved_columns_and_tiles_are_one_wave() {
    let columns: Vec<Op> = (0..30_000).map(|x| fill(x * 4, 4, 1000, 120_000)).collect();
    assert_eq!(Waves::new(&columns).len(), 1);
    let mut tiles: Vec<Op> = (0..30_000)
        .map(|i| fill(i / 200 * 8 * 3200 + i % 200 * 16, 16, 8, 3200))
        .collect();
    fastrand::Rng::with_seed(2).shuffle(&mut tiles);
    assert_eq!(Waves::new(&tiles).len(), 1);
}

#[test]
fn one_address_written_again_and_again_keeps_its_order() {
    let ops = vec![fill(0, 8, 1, 0); 30_000];
    assert_eq!(levels(&ops), Vec::from_iter(0..30_000));
}

#[test]
fn a_search_that_gives_up_still_orders_every_conflict() {
    // Columns under two pitches that share no useful second coordinate, then a fill of one of them.
    let mut ops: Vec<Op> = (0..12_000)
        .map(|x| fill(x, 1, 4, if x % 3 == 0 { 36_000 } else { 24_000 }))
        .collect();
    ops.push(ops[3]);
    let levels = levels(&ops);
    assert!(levels[12_000] > levels[3]);
    for later in (0..12_000).step_by(97) {
        for earlier in (0..later).filter(|&earlier| ops[earlier].conflicts(&ops[later])) {
            assert!(levels[earlier] < levels[later]);
        }
    }
}

#[test]
fn columns_that_step_over_rows_take_one_wave() {
    let (columns, rows) = (10_000, 60);
    for steps in [&[1, 2][..], &[2, 3], &[1, 2, 3, 4, 5, 6, 7], &[6, 10, 15]] {
        let column = |at: u64| {
            let step = steps[at as usize % steps.len()];
            Op::fill(
                Region::new(8 * at, 8, rows / step, 8 * columns * step)?,
                0,
                8,
            )
        };
        let ops = Vec::from_iter((0..columns).filter_map(column));
        assert_eq!(
            (ops.len(), Waves::new(&ops).len()),
            (10_000, 1),
            "{steps:?}"
        );
    }
}

#[test]
fn a_fence_ends_a_wave() {
    let ops = [0, 1, 2, 2, 3].map(|at| Op::fill(Region::linear(at, 1).unwrap(), 0, 1).unwrap());
    let waves = Waves::fenced(&ops, &[0, 2, 2, 5]).unwrap();
    assert_eq!(Vec::from_iter(waves.iter()), [&[0, 1][..], &[2, 4], &[3]]);
}
