//! Seeded programs of views, aliases, mixed dtypes and reused memory.

use graphfuse_codegen::DType;
use graphfuse_plan::fuse::Tensor;

use super::program::{Program, sliced, transposed, viewed};
use super::{assert_same_results, interpreted};

const DTYPES: [DType; 9] = {
    use DType::*;
    [F32, F32, F32, F16, BF16, F64, I32, I64, U8]
};
const LENGTHS: [u64; 12] = [1, 2, 2, 3, 4, 4, 5, 8, 8, 12, 17, 33];

struct Maker {
    program: Program,
    live: Vec<Tensor>,
}

impl Maker {
    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.program.rng.usize(..all.len())]
    }

    /// Mostly of a recent tensor.
    fn view(&mut self) -> Tensor {
        let rng = &mut self.program.rng;
        let back = rng
            .usize(..self.live.len())
            .min(rng.usize(..self.live.len()));
        let mut it = self.live[self.live.len() - 1 - back].clone();
        while rng.u8(..5) < 2 {
            let (axes, view) = (it.view.shape.len(), it.view.clone());
            let axis = rng.usize(..axes);
            let (length, first) = (view.shape[axis], rng.u64(..view.shape[axis]));
            it = match rng.u8(..6) {
                0 => transposed(&it, axis, rng.usize(..axes)),
                1 => sliced(&it, axis, first, 1, 1),
                2 => sliced(&it, axis, first, (length - first).div_ceil(2), 2),
                3 if view.is_dense() => {
                    let columns = (1..=rng.u64(1..20))
                        .rfind(|&it| view.numel().is_multiple_of(it))
                        .unwrap();
                    viewed(&it, 0, &[view.numel() / columns, columns], &[columns, 1])
                }
                _ => sliced(&it, axis, first, rng.u64(1..=length - first), 1),
            };
        }
        it
    }

    /// One that can be broadcast to `shape`, and mostly an old one.
    fn partner(&mut self, shape: &[u64], dtype: Option<DType>) -> Tensor {
        for _ in 0..12 {
            let mut it = self.view();
            let Some(added) = shape
                .len()
                .checked_sub(it.view.shape.len())
                .filter(|_| dtype.is_none_or(|own| own == it.dtype))
            else {
                continue;
            };
            for (axis, &wanted) in shape[added..].iter().enumerate() {
                let (own, length) = (
                    it.view.shape[axis],
                    if it.view.shape[axis] < wanted {
                        1
                    } else {
                        wanted
                    },
                );
                it = sliced(&it, axis, self.program.rng.u64(..=own - length), length, 1);
            }
            return it;
        }
        self.program.input(shape, dtype.unwrap_or(DType::F32))
    }

    fn step(&mut self) -> Option<Tensor> {
        let (a, name, dtype) = (
            self.view(),
            self.pick(&["add", "sub", "mul"]),
            self.pick(&DTYPES),
        );
        let (shape, b) = (
            a.view.shape.clone(),
            self.partner(&a.view.shape, Some(a.dtype)),
        );
        let (is_number, last) = (a.dtype != DType::Bool, shape.len() - 1);
        let is_apart = |it: &Tensor| !it.view.span().unwrap().overlaps(&a.view.span().unwrap());
        let is_single = a.dtype.is_float() && a.dtype != DType::F64;
        match self.program.rng.u8(..34) {
            0..5 if is_number => return Some(self.program.binary(name, &a, &b)),
            5..8 if is_number && (is_apart(&b) || a == b) => {
                self.program.binary_into(name, &a, &b, &a)
            }
            8..10 if a.dtype.is_float() => return Some(self.program.scale(&a, 0.3)),
            10 if is_number => {
                let mask = self.program.binary("lt", &a, &b);
                self.live.push(mask.clone());
                return Some(self.program.select(&mask, &a, &b));
            }
            11..13 => Some(self.partner(&shape, None))
                .into_iter()
                .filter(is_apart)
                .for_each(|it| self.program.copy(&a, &it)),
            13 => self.program.fill(&a, 1.0),
            14..16 => {
                let axis = self.program.rng.usize(..=last);
                let mut turned = shape.clone();
                turned.swap(axis, last);
                let out = transposed(&self.program.empty(&turned, dtype), axis, last);
                self.program.copy(&out, &a);
                return Some(out);
            }
            16..18 if a.view.numel() < 400 => {
                let parts = [
                    a.clone(),
                    if b.view.shape == shape { b } else { a.clone() },
                    a,
                ];
                let (count, axis) = (
                    self.program.rng.usize(2..4),
                    self.program.rng.usize(..=last),
                );
                return Some(self.program.cat(&parts[..count], axis));
            }
            18 if a.view.numel() < 400 => {
                let mut padded = shape.clone();
                padded[last] += 3;
                let out = self.program.empty(&padded, a.dtype);
                self.program.fill(&out, 0.0);
                self.program
                    .copy(&sliced(&out, last, 1, shape[last], 1), &a);
                return Some(out);
            }
            19..22 if is_single && a.view.strides[last] == 1 && shape[last] > 1 => {
                let block = if shape[last] < 128 {
                    [1 << shape[last].ilog2().min(5), 1]
                } else {
                    self.pick(&[[32, 1], [64, 1], [32, 4]])
                };
                return Some(self.program.sum(&a, block));
            }
            22 => return Some(self.program.opaque(&[&a, &b], &shape)),
            23 if a.dtype == DType::F32 && is_apart(&b) => {
                let is_barrier = self.program.rng.u8(..3) == 0;
                self.program.opaque_into(&[&b], &a).barrier_reason =
                    is_barrier.then(|| "it is unknown".into());
            }
            24 => {
                let (axis, count) = (self.program.rng.usize(..=last), self.pick(&LENGTHS[..7]));
                let index = self.program.indices(count, shape[axis]);
                return Some(self.program.index_select(&a, axis, &index));
            }
            25 | 26 if b.view.shape == shape && is_apart(&b) => {
                let axis = self.program.rng.usize(..=last);
                let count = self.program.rng.u64(1..=shape[axis]);
                let index = self.program.indices(count, shape[axis]);
                self.program
                    .index_copy(&a, axis, &index, &sliced(&b, axis, 0, count, 1));
            }
            27 if is_single => return Some(self.program.softmax(&a)),
            28 if is_single && shape[last].is_multiple_of(4) => {
                return self.one_of(|it| it.layer_norm(&a));
            }
            29 if is_single && last == 2 && b.view.shape == shape => {
                return self.one_of(|it| it.batch_norm_backward(&b, &a));
            }
            30.. if is_single && a.dtype != DType::F32 && last == 1 && shape[1] >= 16 => {
                let columns = self.pick(&[8, 16, 32, 48]);
                return Some(
                    self.program
                        .linear(&sliced(&a, 1, 0, shape[1] / 16 * 16, 1), columns),
                );
            }
            _ => {}
        }
        None
    }

    /// Gives the first result. The others live or are dropped at once.
    fn one_of(&mut self, call: impl FnOnce(&mut Program) -> [Tensor; 3]) -> Option<Tensor> {
        let [first, others @ ..] = call(&mut self.program);
        for it in others {
            match self.program.rng.bool() {
                true => self.live.push(it),
                false => self.program.free(&it),
            }
        }
        Some(first)
    }
}

pub fn seeds() -> u64 {
    std::env::var("GRAPHFUSE_SEEDS").map_or(300, |it| it.parse().unwrap())
}

pub fn program(seed: u64) -> Program {
    let mut maker = Maker {
        program: Program::new(seed),
        live: Vec::new(),
    };
    let mut shape = Vec::from_iter((0..=seed % 3).map(|_| maker.pick(&LENGTHS)));
    if seed.is_multiple_of(7) {
        shape = vec![maker.pick(&[1, 3, 4]), maker.pick(&[128, 131, 256, 1100])];
    }
    if seed % 7 == 3 {
        shape = vec![maker.pick(&[1, 1, 4, 20]), maker.pick(&[16, 32, 48])];
    }
    for _ in 0..2 {
        let dtype = maker.pick(&DTYPES[..6]);
        maker.live.push(maker.program.input(&shape, dtype));
    }
    for _ in 0..maker.program.rng.usize(3..50) {
        let new = maker.step();
        maker.live.extend(new);
        while maker.live.len() > 2 && maker.program.rng.u8(..10) < maker.live.len().min(7) as u8 - 1
        {
            let gone = maker
                .live
                .remove(maker.program.rng.usize(..maker.live.len() - 1));
            if maker.program.rng.u8(..30) == 0 {
                maker.program.escape(&gone);
            }
            maker.program.free(&gone);
        }
    }
    maker.program
}

#[test]
fn random_programs_leave_what_they_leave_one_operator_at_a_time() {
    let (mut operators, mut nodes) = (0, 0);
    for seed in 0..seeds() {
        let program = program(seed);
        let (trace, variant) = super::fused(&program);
        let Some(variant) = variant else { continue };
        let candidates = trace.candidates(Some(&variant));
        assert_eq!(candidates.objection, None, "seed {seed}");
        let schedule = &candidates.all[seed as usize % candidates.all.len()].schedule;
        assert_same_results(
            &program,
            &trace,
            &interpreted(&program, &trace, schedule, seed),
            &format!("seed {seed}"),
        );
        (operators, nodes) = (
            operators + trace.operators.len(),
            nodes + schedule.plan.nodes.len(),
        );
    }
    assert!(2 * nodes < operators, "{nodes} for {operators}");
}
