//! The checker and `verify`, on launches that are wrong.

use std::convert::Infallible;

use graphfuse_codegen::{Body, DType, Formula, Node, Op, Step, Value};
use graphfuse_plan::check::{self, Claim, Fault};
use graphfuse_plan::fuse::{Form, Statement, Tensor, Touch, Unit, body_alone};
use graphfuse_plan::optimise::Origin;
use graphfuse_plan::trace::Trace;
use graphfuse_plan::tune::{self, Runner, Schedule, Verdict};
use graphfuse_plan::{Region, View};

use super::program::Program;

fn tensor(value: usize) -> Tensor {
    Tensor {
        view: View {
            start: 4096 * (1 + value as u64),
            shape: vec![40],
            strides: vec![1],
            item_size: 4,
        },
        dtype: DType::F32,
    }
}

/// The value `to` becomes twice the value `from`.
fn doubling(to: usize, from: usize) -> Unit {
    let (operand, touch) = (Formula::new(DType::F32, Node::Operand(0)), |it| {
        vec![Touch {
            view: tensor(it).view,
            value: Some(it),
        }]
    });
    let formula = Formula::apply(Op::ADD, &[operand.clone(), operand]).unwrap();
    let statement = Statement {
        out: tensor(to),
        operands: vec![Some(tensor(from))],
        formula,
        form: Form::Elementwise,
        begins: None,
    };
    Unit {
        statement: Some(statement),
        reads: touch(from),
        writes: touch(to),
    }
}

/// Each of the `stored` units has a launch, and the last one's body is changed.
fn fault(
    units: &[Unit],
    stored: &[usize],
    is_private: bool,
    change: fn(&mut Body),
) -> Option<Fault> {
    let mut bodies = Vec::from_iter(
        stored
            .iter()
            .map(|&it| units[it].statement.as_ref().and_then(body_alone)),
    );
    bodies
        .iter_mut()
        .flatten()
        .last()
        .into_iter()
        .for_each(change);
    let claims = Vec::from_iter(stored.iter().zip(&bodies).map(|(unit, body)| Claim {
        stored: std::slice::from_ref(unit),
        reads: vec![(*unit, &units[*unit].reads[0].view)],
        bodies: body.iter().collect(),
    }));
    check::fusion(units, &[is_private; 4], &claims)
        .err()
        .map(|it| it.fault)
}

#[test]
fn the_checker_refuses_a_wrong_order_and_a_result_that_is_missed() {
    let captured = |to, from| Unit {
        statement: None,
        ..doubling(to, from)
    };
    for (units, stored, is_private, expected) in [
        ([doubling(1, 0), doubling(2, 1)], &[0, 1][..], false, None),
        (
            [doubling(1, 0), doubling(2, 1)],
            &[1, 0],
            false,
            Some(Fault::Race),
        ),
        (
            [doubling(1, 0), doubling(0, 2)],
            &[1, 0],
            false,
            Some(Fault::Race),
        ),
        (
            [doubling(1, 0), captured(1, 2)],
            &[1, 0],
            false,
            Some(Fault::Race),
        ),
        ([doubling(1, 0), doubling(3, 2)], &[1, 0], false, None),
        (
            [doubling(1, 0), doubling(3, 2)],
            &[1],
            false,
            Some(Fault::LiveWrite),
        ),
        ([doubling(1, 0), doubling(3, 2)], &[1], true, None),
        ([doubling(1, 0), doubling(1, 2)], &[1], false, None),
        (
            [doubling(1, 0), captured(2, 1)],
            &[1],
            true,
            Some(Fault::LiveWrite),
        ),
        (
            [doubling(1, 0), doubling(2, 1)],
            &[1],
            true,
            Some(Fault::Kernel),
        ),
        (
            [captured(1, 0), doubling(3, 2)],
            &[1],
            true,
            Some(Fault::Changed),
        ),
    ] {
        assert_eq!(
            fault(&units, stored, is_private, |_| {}),
            expected,
            "{stored:?} of {units:?}"
        );
    }
}

#[test]
fn the_checker_refuses_a_body_that_does_something_else() {
    fn each(body: &mut Body, change: fn(&mut Step)) {
        body.steps.iter_mut().for_each(change);
    }
    let changes: [fn(&mut Body); 5] = [
        |it| it.rows -= 1,
        |it| {
            each(it, |it| {
                if let Step::Let(_, Value::Load(it)) = it {
                    it.element.offset += 1
                }
            })
        },
        |it| {
            each(it, |it| {
                if let Step::Store(it, ..) = it {
                    it.element.offset -= 1
                }
            })
        },
        |it| {
            each(it, |it| {
                if let Step::Let(_, Value::Load(it)) = it {
                    it.element = it.element.offset.into()
                }
            })
        },
        |it| {
            each(it, |it| {
                if let Step::Let(_, Value::Apply(op, _)) = it {
                    *op = Op::named("mul").unwrap()
                }
            })
        },
    ];
    for change in changes {
        assert_eq!(
            fault(&[doubling(1, 0)], &[0], false, change),
            Some(Fault::Kernel)
        );
    }
}

/// A GPU on which generated kernels get one operator wrong.
struct Faulty<'a> {
    trace: &'a Trace,
    wrong: usize,
}

impl Runner for Faulty<'_> {
    type Error = Infallible;

    fn expect(&mut self, schedule: &Schedule, filled: &[Region]) -> Result<(), Infallible> {
        let fills = schedule
            .origins
            .iter()
            .filter(|&&it| it == Origin::Batch)
            .count();
        let reused = self
            .trace
            .values
            .iter()
            .filter(|it| it.allocated.is_some() && it.freed.is_none());
        assert_eq!(
            (fills, filled),
            (1, &Vec::from_iter(reused.map(|it| it.block))[..])
        );
        Ok(())
    }

    fn differs(&mut self, schedule: &Schedule, _: usize, _: bool) -> Result<bool, Infallible> {
        Ok(schedule
            .kernels
            .iter()
            .any(|it| it.operators.contains(&self.wrong)))
    }
}

#[test]
fn verify_names_the_operator_whose_generated_kernel_differs() {
    let mut program = Program::new(0);
    let mut x = program.input(&[8], DType::F32);
    for _ in 0..7 {
        let next = program.scale(&x, 0.5);
        program.free(&std::mem::replace(&mut x, next));
    }
    let (trace, variant) = super::fused(&program);
    let candidate = &trace.candidates(variant.as_ref()).all[0];
    for wrong in 0..8 {
        let found = tune::verify(
            &trace,
            Some(candidate),
            &mut Faulty {
                trace: &trace,
                wrong,
            },
        )
        .unwrap();
        let expected = if wrong < 7 {
            (
                Verdict::WrongKernel,
                vec![format!("aten::mul at model.py:{}", wrong + 1)],
            )
        } else {
            (Verdict::Identical, Vec::new())
        };
        assert_eq!((found.verdict, found.operators), expected);
    }
}
