//! Elementwise operators, `glu` and `cat`.

use graphfuse_codegen::{Binding, DType, Formula, Node, parse};

use super::call::{base_name, is_destination, results, scalar, unlisted};
use super::table::{self, Promotion};
use crate::fuse::statement::axis;
use crate::ir::statement::{Statement, Tensor};
use crate::trace::{Arg, Call};

/// The place of `n` among a formula's arguments.
const NUMEL: usize = (b'n' - b'a') as usize;

pub(super) fn row_of(call: &Call) -> Option<(Promotion, Vec<String>)> {
    match call.arg("rounding_mode") {
        Some(Arg::Text(mode)) => table::row(&format!("div_{mode}")),
        _ => table::row(base_name(&call.overload)?),
    }
}

/// PyTorch's rule: a tensor with no dimensions, and then a number, counts only if it is of a higher category.
fn promoted(args: &[&Arg]) -> Option<DType> {
    let mut ranks = [None::<DType>; 3];
    for arg in args {
        let (rank, dtype) = match arg {
            Arg::Tensor(view, dtype) => (usize::from(view.shape.is_empty()), DType::named(dtype)?),
            Arg::HostScalar(_, dtype) => (1, DType::named(dtype)?),
            Arg::Number(it) => (2, scalar(*it).dtype.min(DType::F32)),
            _ => continue,
        };
        ranks[rank] = Some(ranks[rank].map_or(dtype, |it| it.promoted(dtype)));
    }
    let category = |it: DType| u8::from(it != DType::Bool) + u8::from(it.is_float());
    ranks.into_iter().flatten().reduce(|higher, lower| {
        if category(lower) > category(higher) {
            lower
        } else {
            higher
        }
    })
}

fn operand(at: usize, tensor: &Tensor) -> Formula {
    Formula::new(tensor.dtype, Node::Operand(at))
}

pub(super) fn elementwise(call: &Call, promotion: Promotion, text: &str) -> Option<Vec<Statement>> {
    let inputs = call.args.iter().filter(|it| !is_destination(&it.0));
    let inputs = Vec::from_iter(inputs.map(|it| unlisted(&it.1)));
    let first = Tensor::of(results(call).first()?)?;
    let common = match promotion {
        Promotion::Result => first.dtype,
        Promotion::Common => promoted(&inputs)?,
        Promotion::Float => promoted(&inputs)
            .filter(|it| it.is_float())
            .unwrap_or(DType::F32),
    };
    let (mut arguments, mut operands) = (vec![None; NUMEL + 1], vec![None; inputs.len()]);
    for (at, arg) in inputs.into_iter().enumerate().take(NUMEL) {
        arguments[at] = match arg {
            Arg::Number(it) | Arg::HostScalar(it, _) => Some(Formula::constant(scalar(*it))),
            Arg::Text(it) => Some(Formula::constant(i64::from(it != "none").into())),
            Arg::Tensor(..) => {
                let tensor = Tensor::of(arg)?;
                operands[at] = tensor.broadcast(&first.view.shape);
                // An empty one is a buffer that the GPU's kernel has no use for.
                (operands[at].is_some() || tensor.view.numel() == 0).then_some(())?;
                operands[at].as_ref().map(|it| operand(at, it))
            }
            Arg::None | Arg::List(_) => None,
        };
    }
    arguments[NUMEL] = Some(Formula::constant((first.view.numel() as i64).into()));
    let binding = Binding { arguments, common };
    let statement = |(text, result): (&str, &Arg)| {
        let formula = parse(text, &binding)?;
        let rounded = if formula.dtype == DType::Bool {
            formula
        } else {
            formula.cast(common)
        };
        Statement::new(Tensor::of(result)?, operands.clone(), &rounded)
    };
    text.split('#').zip(results(call)).map(statement).collect()
}

/// A call of `glu` or of its backward, with the input and its gradient each given as two halves.
pub(super) fn in_halves(call: &Call) -> Option<Call> {
    let halves = |arg: &Arg| {
        let whole = Tensor::of(arg)?;
        let axis = axis(call.arg("dim"), whole.view.shape.len())?;
        let half = whole.view.shape[axis] / 2;
        Some([0, half].map(|first| Arg::from(&whole.narrowed(axis, first, half))))
    };
    let gradient = call.arg("grad_output").cloned();
    let result = if gradient.is_some() {
        Arg::List(halves(&call.result)?.into())
    } else {
        call.result.clone()
    };
    let args = gradient
        .into_iter()
        .chain(halves(call.arg("self")?)?)
        .map(|it| (String::new(), it));
    Some(Call {
        overload: call.overload.clone(),
        args: args.collect(),
        result,
    })
}

pub(super) fn cat(call: &Call, text: &str) -> Option<Vec<Statement>> {
    let (Arg::List(parts), whole) = (call.arg("tensors")?, Tensor::of(&call.result)?) else {
        return None;
    };
    let (axis, mut start) = (
        axis(call.arg("dim"), whole.view.shape.len())?,
        whole.view.start,
    );
    let mut statements = Vec::new();
    for part in parts {
        let part = Tensor::of(part)?;
        if part.view.numel() > 0 {
            let out = whole.with(start, part.view.shape.clone(), whole.view.strides.clone());
            start +=
                part.view.shape[axis] * whole.view.strides[axis] * u64::from(whole.view.item_size);
            let binding = Binding {
                arguments: vec![Some(operand(0, &part))],
                common: whole.dtype,
            };
            (!part.view.overlaps(&whole.view)).then_some(())?;
            statements.push(Statement::new(
                out,
                vec![Some(part)],
                &parse(text, &binding)?,
            )?);
        }
    }
    statements.first_mut()?.begins = Some(whole.view);
    Some(statements)
}
