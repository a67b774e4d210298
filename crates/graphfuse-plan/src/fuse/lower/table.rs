//! What PyTorch's elementwise kernels compute, rounding by rounding.
//!
//! `a`, `b` and so on are an operator's arguments in order, and `n` is its number of elements. A string is 0,
//! or 1 for `tanh` and `trunc`, or 2 for `floor`. [`parse`](graphfuse_codegen::parse) has the rest of the
//! language. `#` parts the formulas of several results.
//!
//! A row also serves the operator's in-place, `out=` and `_foreach_` forms. Where those differ, or PyTorch's
//! versions do, or its compiler had a choice, the row has several formulas, and the first that matches is used.

/// Which dtype an operator computes in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Promotion {
    /// The one that its arguments promote to.
    Common,
    /// The same, or `float32` if that is no float.
    Float,
    /// Its result's.
    Result,
}

use Promotion::*;

/// The names, without underscores at their ends, the promotion, and the formulas.
type Row = (&'static [&'static str], Promotion, &'static [&'static str]);

/// Each of these is CUDA's function of that name.
const FUNCTIONS: &[&str] = &[
    "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan",
    "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc",
    "erfinv", "lgamma",
];

#[rustfmt::skip]
static ROWS: &[Row] = &[
    // Copies and factories.
    (&["copy"], Result, &["r(raw(b))", "b", "r(wide(b))"]),
    (&["fill"], Result, &["r(raw(b))", "b"]),
    (&["zero"], Result, &["0"]),
    (&["arange"], Result, &["float ? fma(c, wide(position), a) : a + c * position"]),
    (&["linspace"], Result, &[
        "s = r(r(r(b) - r(a)) / r(c - 1)); h = div(raw(c), 2); \
         c == 1 ? a : position < h ? fma(s, wide(position), r(a)) : fma(-s, wide(raw(c) - position - 1), r(b))",
    ]),
    (&["where"], Common, &["raw(a) ? b : c"]),
    (&["masked_fill"], Result, &["raw(b) ? r(raw(c)) : a"]),

    // Arithmetic.
    (&["add"], Common, &["!given(c) || c == 1 ? a + b : float ? fma(c, b, a) : a + c * b", "fma(given(c) ? c : 1, b, a)"]),
    (&["sub"], Common, &["!given(c) || c == 1 ? a - b : float ? fma(-c, b, a) : a - c * b", "fma(given(c) ? -c : -1, b, a)"]),
    (&["rsub"], Common, &["float ? fma(-c, a, b) : b - c * a"]),
    (&["mul"], Common, &["a * b"]),
    (&["div", "true_divide"], Float, &["number(b) ? a * wide(1 / double(raw(b))) : a / b", "number(b) ? a * (1 / b) : a / b", "a / b"]),
    (&["div_trunc"], Common, &["!float ? a / b : number(b) ? trunc(a * (1 / b)) : trunc(r(a / b))"]),
    (&["div_floor", "floor_divide"], Common, &[
        "m = a % b; q = number(b) ? (a - m) * (1 / b) : (a - m) / b; p = m != 0 && (b < 0) != (m < 0) ? q - 1 : q; f = r(floor(p)); \
         !float ? ((a < 0) != (b < 0) && m != 0 ? a / b - 1 : a / b) \
         : b == 0 ? a / b : p == 0 ? copysign(0, number(b) ? a * (1 / b) : a / b) : p - f > 0.5 ? f + 1 : f",
    ]),
    (&["remainder"], Common, &["m = r(r(a) % r(b)); m != 0 && (r(b) < 0) != (m < 0) ? r(m + r(b)) : m"]),
    (&["fmod"], Common, &["r(a) % r(b)"]),
    (&["pow"], Common, &[
        "!float ? power(a, b) : !number(b) ? pow(r(a), b) : b == 0 ? 1 : b == 1 ? a : b == 0.5 ? sqrt(a) : b == -0.5 ? rsqrt(a) \
         : b == -1 ? 1 / a : b == 2 ? a * a : b == 3 ? r(a * a) * a : b == -2 ? 1 / r(a * a) : pow(a, r(b))",
        "pow(a, b)",
    ]),
    (&["lerp"], Common, &["d = b - a; abs(c) < 0.5 ? fma(c, d, a) : fma(-d, 1 - c, b)"]),
    (&["addcmul"], Common, &["!float ? a + d * b * c : d == 1 ? fma(b, c, a) : fma(d, b * c, a)", "fma(d * b, c, a)", "fma(d, b * c, a)"]),
    (&["addcdiv"], Common, &["fma(d, b / c, a)"]),
    (&["neg"], Common, &["-a"]),
    (&["abs"], Common, &["abs(a)"]),
    (&["sign", "sgn"], Common, &["(0 < a) - (a < 0)"]),
    (&["reciprocal"], Float, &["1 / a"]),
    (&["floor"], Common, &["float ? floor(a) : a"]),
    (&["ceil"], Common, &["float ? ceil(a) : a"]),
    (&["trunc"], Common, &["float ? trunc(a) : a"]),
    (&["round"], Common, &[
        "t = r(power(10, abs(raw(b)))); !float ? a : !given(b) ? nearbyint(a) : b < 0 ? nearbyint(r(a / t)) * t : nearbyint(r(a * t)) / t",
    ]),
    (&["angle"], Float, &["a != a ? a : r(a < 0 ? 3.141592653589793 : 0)"]),
    (&["frac"], Common, &["a - trunc(a)"]),
    (&["atan2"], Float, &["atan2(a, b)"]),
    (&["hypot"], Float, &["hypot(a, b)"]),
    (&["copysign"], Float, &["copysign(r(a), r(b))"]),
    (&["sinc"], Float, &["p = 3.141592653589793 * a; a == 0 ? 1 : sin(p) / p"]),
    (&["xlogy"], Float, &["b != b ? nan : a == 0 ? 0 : r(a) * log(r(b))", "b != b ? nan : a == 0 ? 0 : r(a) * r(log(r(b)))"]),
    (&["special_xlog1py"], Float, &["b != b ? nan : a == 0 ? 0 : r(a) * log1p(r(b))", "b != b ? nan : a == 0 ? 0 : r(a) * r(log1p(r(b)))"]),
    (&["special_entr"], Float, &["a != a ? wide(a) : a > 0 ? -a * log(a) : wide(a == 0 ? 0 : -inf)"]),
    (&["logaddexp"], Float, &["abs(a) == inf && a == b ? wide(a) : max(a, b) + log1p(exp(-abs(a - b)))"]),
    (&["logaddexp2"], Float, &["abs(a) == inf && a == b ? wide(a) : fma(log1p(exp2(-abs(a - b))), 1.4426950408889634, max(a, b))"]),
    (&["logit"], Float, &["x = !given(b) || b < 0 ? wide(a) : a < b ? b : a > 1 - b ? 1 - b : wide(a); log(x / (1 - x))"]),
    (&["logit_backward"], Common, &["g = a / (b * (1 - b)); !given(c) || c < 0 ? (b < 0 || b > 1 ? nan : g) : b < c || b > 1 - c ? 0 : g"]),
    (&["nan_to_num"], Common, &["!float ? raw(a) : a != a ? r(given(b) ? b : 0) : a == inf ? r(given(c) ? c : highest) : a == -inf ? r(given(d) ? d : lowest) : a"]),
    (&["heaviside"], Common, &["a == 0 ? r(b) : r(a > 0)"]),

    // Bounds.
    (&["maximum", "clamp_min"], Common, &[
        "a != a ? a : b != b ? r(b) : r(max(a, b))", "a != a || a > b ? wide(a) : wide(b)", "a != a ? wide(a) : max(a, b)",
        "a != a || a > b ? wide(a) : b != b ? b + b : wide(b)",
    ]),
    (&["minimum", "clamp_max"], Common, &[
        "a != a ? a : b != b ? r(b) : r(min(a, b))", "a != a || a < b ? wide(a) : wide(b)", "a != a ? wide(a) : min(a, b)",
        "a != a || a < b ? wide(a) : b != b ? b + b : wide(b)",
    ]),
    (&["fmax"], Common, &["max(a, b)"]),
    (&["fmin"], Common, &["min(a, b)"]),
    (&["clamp", "hardtanh"], Common, &[
        "l = given(b) ? max(a, b) : a; a != a ? a : given(b) && b != b ? r(b) : given(c) && c != c ? r(c) : r(given(c) ? min(l, c) : l)",
        "l = given(b) ? max(a, b) : a; a != a ? wide(a) : given(c) ? min(l, c) : l",
    ]),

    // Comparisons and logic.
    (&["eq"], Common, &["r(a) == r(b)"]),
    (&["ne"], Common, &["r(a) != r(b)"]),
    (&["lt"], Common, &["r(a) < r(b)"]),
    (&["le"], Common, &["r(a) <= r(b)"]),
    (&["gt"], Common, &["r(a) > r(b)"]),
    (&["ge"], Common, &["r(a) >= r(b)"]),
    (&["isnan"], Common, &["a != a"]),
    (&["isposinf"], Common, &["float && a == inf"]),
    (&["isneginf"], Common, &["float && a == -inf"]),
    (&["signbit"], Common, &["signbit(a)"]),
    (&["logical_and"], Common, &["a != 0 && b != 0"]),
    (&["logical_or"], Common, &["a != 0 || b != 0"]),
    (&["logical_xor"], Common, &["(a != 0) != (b != 0)"]),
    (&["logical_not"], Common, &["a == 0"]),
    (&["bitwise_and"], Common, &["and(a, b)"]),
    (&["bitwise_or"], Common, &["or(a, b)"]),
    (&["bitwise_xor"], Common, &["xor(a, b)"]),
    (&["bitwise_not"], Common, &["bool ? a == 0 : xor(a, -1)"]),
    (&["bitwise_left_shift", "lshift", "ilshift"], Common, &["b < 0 || b >= bits ? 0 : shl(a, b)"]),
    (&["bitwise_right_shift", "rshift", "irshift"], Common, &["shr(a, b < 0 || b >= bits ? 63 : b)"]),

    // Activations, each with its backward.
    (&["relu"], Common, &["a != a ? a : r(max(a, 0))", "a != a ? wide(a) : max(a, 0)"]),
    (&["threshold"], Common, &["a <= r(b) ? r(c) : a"]),
    (&["threshold_backward"], Common, &["b <= r(c) ? 0 : a"]),
    (&["hardtanh_backward"], Common, &["b <= c || b >= d ? 0 : wide(a)", "b <= c || b >= d ? 0 : a"]),
    (&["leaky_relu"], Common, &["a > 0 ? wide(a) : a * b"]),
    (&["leaky_relu_backward"], Common, &["b > 0 ? wide(a) : a * c"]),
    (&["prelu_kernel"], Common, &["a > 0 ? a : r(b * a)"]),
    (&["prelu_kernel_backward"], Common, &["b > 0 ? a : r(c * a) # b > 0 ? 0 : r(b * a)"]),
    (&["elu"], Common, &["a > 0 ? a * c : expm1(a * d) * (b * c)"]),
    (&["elu_backward"], Common, &["f <= 0 ? (e ? a * d * (f + b * c) : a * d * (b * c) * exp(f * d)) : a * c"]),
    (&["sigmoid"], Float, &["1 / (1 + exp(-a))"]),
    (&["sigmoid_backward"], Common, &["r(a * r(1 - b)) * b", "a * (1 - b) * b"]),
    (&["tanh_backward"], Common, &["a * (bits == 16 ? r(1 - r(b * b)) : fma(-b, b, 1))", "a * fma(-b, b, 1)"]),
    (&["silu"], Common, &["a / (1 + exp(-a))"]),
    (&["silu_backward"], Common, &["s = 1 / (1 + exp(-b)); a * s * fma(b, 1 - s, 1)"]),
    (&["mish"], Common, &["a * tanh(log1p(exp(a)))"]),
    (&["mish_backward"], Common, &["s = 1 / (1 + exp(-b)); t = tanh(log1p(exp(b))); a * fma(b * s, fma(-t, t, 1), t)"]),
    (&["softplus"], Common, &["a * b > c ? wide(a) : log1p(exp(a * b)) / b"]),
    (&["softplus_backward"], Common, &["x = exp(b * c); b * c > d ? wide(a) : a * x / (x + 1)"]),
    (&["gelu"], Common, &["a * 0.5 * (1 + (b == 0 ? erf(a * 0.7071067811865476) : tanh(0.7978845608028654 * fma(0.044715, a * a * a, a))))"]),
    (&["gelu_backward"], Common, &[
        "t = tanh(0.7978845608028654 * fma(0.044715, b * b * b, b)); i = 0.7978845608028654 * fma(wide(3) * wide(0.044715), b * b, 1); \
         a * (c == 0 ? fma(0.5, 1 + erf(b * 0.7071067811865476), b * (exp(-0.5 * b * b) * 0.3989422804014327)) \
         : fma(0.5, 1 + t, 0.5 * b * fma(-t, t, 1) * i))",
        "t = tanh(0.7978845608028654 * fma(0.044715, b * b * b, b)); i = 0.7978845608028654 * fma(wide(3) * wide(0.044715), b * b, 1); \
         a * (c == 0 ? fma(b, exp(-0.5 * b * b) * 0.3989422804014327, 0.5 * (1 + erf(b * 0.7071067811865476))) \
         : fma(0.5 * b * fma(-t, t, 1), i, 0.5 * (1 + t)))",
    ]),
    (&["hardsigmoid"], Common, &["x = a + 3; (x < 0 ? 0 : x > 6 ? 6 : x) * wide(0.1666666716337204)"]),
    (&["hardsigmoid_backward"], Common, &["b > -3 && b < 3 ? a * wide(0.1666666716337204) : 0"]),
    (&["hardswish"], Common, &["x = a + 3; a * (x < 0 ? 0 : x > 6 ? 6 : x) * wide(0.1666666716337204)"]),
    (&["hardswish_backward"], Common, &["b <= -3 ? 0 : b < 3 ? a * (b / 3 + 0.5) : wide(a)", "b < -3 ? 0 : b <= 3 ? a * (b / 3 + 0.5) : wide(a)"]),
    (&["hardshrink"], Common, &["a >= -r(b) && a <= r(b) ? 0 : a"]),
    (&["softshrink"], Common, &["a != a ? a : a > r(b) ? r(a - r(b)) : a < -r(b) ? r(a + r(b)) : 0", "a != a ? wide(a) : a > b ? a - b : a < -b ? a + b : 0"]),
    (&["hardshrink_backward", "softshrink_backward"], Common, &["b >= -r(c) && b <= r(c) ? 0 : a"]),
    (&["log_sigmoid_forward"], Common, &["(a < 0 ? wide(a) : 0) - log1p(exp(-abs(a)))"]),
    (&["log_sigmoid_backward"], Common, &["x = exp(-abs(b)); q = x / (1 + x); a * (b < 0 ? 1 - q : q)"]),
    // Of these, the last two arguments are the halves of the input.
    (&["glu"], Common, &["a * (1 / (1 + exp(-b)))"]),
    (&["glu_backward"], Common, &["s = 1 / (1 + exp(-c)); s * a # s = 1 / (1 + exp(-c)); (1 - s) * s * a * b"]),
    (&["native_dropout_backward"], Common, &["wide(b) * a * c"]),

    // Losses. There is no argument `z`, so one that is reduced has no formula.
    (&["mse_loss"], Common, &["x = r(a - b); c ? z : x * x"]),
    (&["mse_loss_backward"], Common, &["r(r(2 / double(d == 1 ? raw(n) : 1)) * r(b - c)) * a"]),
    (&["smooth_l1_loss"], Common, &["x = abs(r(a - b)); c ? z : x < r(d) ? r(r(0.5 * x) * x) / r(d) : x - r(0.5 * r(d))", "x = abs(r(a - b)); c ? z : x < r(d) ? 0.5 * x * x / r(d) : x - 0.5 * r(d)"]),
    (&["smooth_l1_loss_backward"], Common, &["k = r(1 / double(d == 1 ? raw(n) : 1)); x = r(b - c); x < -r(e) ? -k * a : x > r(e) ? k * a : r(r(k * x) * a) / r(e)"]),
    (&["huber_loss"], Common, &["x = abs(r(a - b)); c ? z : x < r(d) ? r(0.5 * x) * x : r(d) * r(x - r(0.5 * r(d)))", "x = abs(r(a - b)); c ? z : x < r(d) ? 0.5 * x * x : r(d) * (x - 0.5 * r(d))"]),
    (&["huber_loss_backward"], Common, &["k = r(1 / double(d == 1 ? raw(n) : 1)); x = r(b - c); x < -r(e) ? r(-k * a) * r(e) : x > r(e) ? r(k * a) * r(e) : r(k * x) * a"]),
    (&["binary_cross_entropy_backward"], Common, &[
        "v = r(r(1 - b) * b); l = r(0.0000000000009999999960041972); g = r(r(a * r(b - c)) / max(v, l)); \
         w = given(d) ? r(g * d) : g; e == 1 ? w * (1 / n) : w",
    ]),
];

/// The promotion and the formulas of the operator with this name.
pub(super) fn row(name: &str) -> Option<(Promotion, Vec<String>)> {
    if FUNCTIONS.contains(&name) {
        return Some((Float, vec![format!("{name}(a)")]));
    }
    let (_, promotion, formulas) = ROWS.iter().find(|it| it.0.contains(&name))?;
    Some((*promotion, formulas.iter().map(|&it| it.into()).collect()))
}

#[cfg(test)]
mod tests {
    use graphfuse_codegen::{Binding, DType, Formula, Node, parse};

    use super::*;

    #[test]
    fn every_formula_applies_to_some_call() {
        for text in ROWS.iter().flat_map(|it| it.2).flat_map(|it| it.split('#')) {
            let applies = |(common, tensors): (DType, usize)| {
                let argument = |at: usize| match at < tensors {
                    true => Formula::new(common, Node::Operand(at)),
                    false => Formula::constant(0i64.into()),
                };
                parse(
                    text,
                    &Binding {
                        arguments: (0..14).map(|at| Some(argument(at))).collect(),
                        common,
                    },
                )
                .is_some()
            };
            assert!(
                [(DType::F32, 1), (DType::F32, 2), (DType::I32, 2)]
                    .into_iter()
                    .any(applies),
                "{text}"
            );
        }
    }
}
