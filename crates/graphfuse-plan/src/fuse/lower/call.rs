//! Reading a call's name, arguments and results.

use graphfuse_codegen::Scalar;

use crate::fuse::statement::axis;
use crate::ir::statement::Tensor;
use crate::trace::{Arg, Call, Number};

/// `add` for `aten::_foreach_add_.List`.
pub(in crate::fuse) fn base_name(overload: &str) -> Option<&str> {
    let name = overload.strip_prefix("aten::")?.split('.').next()?;
    Some(name.trim_start_matches("_foreach_").trim_matches('_'))
}

pub(in crate::fuse) fn is_foreach(call: &Call) -> bool {
    call.overload.starts_with("aten::_foreach_")
}

/// A `_foreach_` call as one for each place in its lists, with its result always given. Any other is itself.
pub(in crate::fuse) fn by_place(call: &Call) -> Option<Vec<Call>> {
    if !is_foreach(call) {
        return Some(vec![call.clone()]);
    }
    let result = if call.result == Arg::None {
        &call.args[0].1
    } else {
        &call.result
    };
    let Arg::List(results) = result else {
        return None;
    };
    let one = |at: usize| {
        let pick = |arg: &Arg| match arg {
            Arg::List(all) => all.get(at).map(|it| Arg::List(vec![it.clone()])),
            other => Some(other.clone()),
        };
        let args = call
            .args
            .iter()
            .map(|(name, it)| Some((name.clone(), pick(it)?)));
        Some(Call {
            overload: call.overload.clone(),
            args: args.collect::<Option<_>>()?,
            result: pick(result)?,
        })
    };
    let is_empty = |it: &Arg| matches!(it, Arg::Tensor(view, _) if view.numel() == 0);
    (0..results.len())
        .filter(|&at| !is_empty(&results[at]))
        .map(one)
        .collect()
}

pub(in crate::fuse) fn is_destination(name: &str) -> bool {
    ["out", "grad_input"].contains(&name)
}

pub(in crate::fuse) fn results(call: &Call) -> &[Arg] {
    match &call.result {
        Arg::List(all) => all,
        only => std::slice::from_ref(only),
    }
}

pub(super) fn scalar(number: Number) -> Scalar {
    match number {
        Number::Bool(it) => it.into(),
        Number::Int(it) => it.into(),
        Number::Float(bits) => f64::from_bits(bits).into(),
    }
}

/// The only item of a list, or anything else as it is.
pub(super) fn unlisted(arg: &Arg) -> &Arg {
    match arg {
        Arg::List(only) if only.len() == 1 => &only[0],
        other => other,
    }
}

impl Call {
    pub(in crate::fuse) fn tensor(&self, name: &str) -> Option<Tensor> {
        Tensor::of(unlisted(self.arg(name)?))
    }

    pub(in crate::fuse) fn number(&self, name: &str) -> Option<Scalar> {
        match self.arg(name)? {
            Arg::Number(it) => Some(scalar(*it)),
            _ => None,
        }
    }

    /// The result that has this place, unless the call has left it out.
    pub(in crate::fuse) fn out(&self, at: usize) -> Option<Tensor> {
        Tensor::of(results(self).get(at)?).filter(|it| it.view.numel() > 0)
    }

    pub(in crate::fuse) fn set(&mut self, name: &str, value: Arg) {
        match self.args.iter_mut().find(|it| it.0 == name) {
            Some(it) => it.1 = value,
            None => self.args.push((name.into(), value)),
        }
    }
}

impl From<&Tensor> for Arg {
    fn from(it: &Tensor) -> Self {
        Self::Tensor(it.view.clone(), it.dtype.name().into())
    }
}

/// The axes that a call reduces, from the outermost on, and whether a kept one is contiguous where those are not.
pub(in crate::fuse) fn reduced_axes(call: &Call, input: &Tensor) -> Option<(Vec<usize>, bool)> {
    let (view, count) = (&input.view, input.view.shape.len());
    let mut axes = match call.arg("dim") {
        Some(Arg::List(all)) if !all.is_empty() => all
            .iter()
            .map(|it| axis(Some(it), count))
            .collect::<Option<_>>()?,
        one @ Some(Arg::Number(_)) => vec![axis(one, count)?],
        _ => Vec::from_iter(0..count),
    };
    axes.sort_by_key(|&it| std::cmp::Reverse(view.strides[it]));
    let least = |is_reduced: bool| {
        let own = (0..count).filter(|it| view.shape[*it] > 1 && axes.contains(it) == is_reduced);
        own.map(|it| view.strides[it]).min()
    };
    let (reduced, kept) = (
        least(true).filter(|&it| it > 0)?,
        least(false).unwrap_or(u64::MAX),
    );
    (kept > 0 && kept != reduced).then_some((axes, kept < reduced))
}
