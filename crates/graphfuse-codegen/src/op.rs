//! The operations that formulas are made of: one row each, with its CUDA C and its meaning.

use crate::scalar::{DType, Scalar};

/// An operation on 32- or 64-bit values of one type. It rounds once, and is never merged with another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Op {
    row: u8,
    /// Whether its factors or operands have changed places in the [order of NaNs](Self::nan_order).
    is_swapped: bool,
}

type OnFloats = fn(f64, f64, f64) -> f64;
type OnIntegers = fn(i64, i64) -> i64;

struct Row {
    name: &'static str,
    arity: usize,
    kind: Kind,
    on_floats: Option<OnFloats>,
    on_integers: Option<OnIntegers>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// IEEE 754 fixes its result. The prelude defines it, as `op_` and its name.
    Exact,
    /// The same, and it gives a bool.
    Test,
    /// CUDA's function of that name, which may differ from the host's in the last bits.
    Library,
    /// The first or the second 64 bits of Philox 4x32-10, given its key and the upper and lower halves of its counter.
    Philox(usize),
}

const fn exact(
    name: &'static str,
    arity: usize,
    on_floats: Option<OnFloats>,
    on_integers: Option<OnIntegers>,
) -> Row {
    Row {
        name,
        arity,
        kind: Kind::Exact,
        on_floats,
        on_integers,
    }
}

const fn test(
    name: &'static str,
    arity: usize,
    on_floats: OnFloats,
    on_integers: OnIntegers,
) -> Row {
    Row {
        kind: Kind::Test,
        ..exact(name, arity, Some(on_floats), Some(on_integers))
    }
}

const fn library(name: &'static str, arity: usize, on_floats: OnFloats) -> Row {
    Row {
        kind: Kind::Library,
        ..exact(name, arity, Some(on_floats), None)
    }
}

const fn philox_half(name: &'static str, half: usize) -> Row {
    Row {
        kind: Kind::Philox(half),
        ..exact(name, 3, None, None)
    }
}

#[rustfmt::skip]
static ROWS: &[Row] = &[
    exact("add", 2, Some(|a, b, _| a + b), Some(i64::wrapping_add)),
    exact("sub", 2, Some(|a, b, _| a - b), Some(i64::wrapping_sub)),
    exact("mul", 2, Some(|a, b, _| a * b), Some(i64::wrapping_mul)),
    exact("div", 2, Some(|a, b, _| a / b), Some(|a, b| if b == 0 { -1 } else { a.wrapping_div(b) })),
    exact("rem", 2, Some(|a, b, _| a % b), Some(|a, b| if b == 0 { -1 } else { a.wrapping_rem(b) })),
    exact("fma", 3, Some(f64::mul_add), None),
    exact("neg", 1, Some(|a, _, _| -a), Some(|a, _| a.wrapping_neg())),
    exact("abs", 1, Some(|a, _, _| a.abs()), Some(|a, _| a.wrapping_abs())),
    exact("min", 2, Some(|a, b, _| if a == b && b.is_sign_negative() { b } else if a == b { a } else { a.min(b) }), Some(i64::min)),
    exact("max", 2, Some(|a, b, _| if a == b && b.is_sign_positive() { b } else if a == b { a } else { a.max(b) }), Some(i64::max)),
    exact("and", 2, None, Some(|a, b| a & b)),
    exact("or", 2, None, Some(|a, b| a | b)),
    exact("xor", 2, None, Some(|a, b| a ^ b)),
    exact("shl", 2, None, Some(|a, b| a.wrapping_shl(b as u32))),
    exact("shr", 2, None, Some(|a, b| a.wrapping_shr(b as u32))),
    exact("power", 2, None, Some(power)),
    // The first, which must lie below the second. Where the GPU fails an assertion, the host wraps.
    exact("checked", 2, None, Some(i64::rem_euclid)),
    exact("tf32", 1, Some(|a, _, _| tf32(a as f32).into()), None),
    philox_half("philox_low", 0),
    philox_half("philox_high", 1),
    test("eq", 2, |a, b, _| f64::from(a == b), |a, b| (a == b).into()),
    test("ne", 2, |a, b, _| f64::from(a != b), |a, b| (a != b).into()),
    test("lt", 2, |a, b, _| f64::from(a < b), |a, b| (a < b).into()),
    test("le", 2, |a, b, _| f64::from(a <= b), |a, b| (a <= b).into()),
    test("signbit", 1, |a, _, _| f64::from(a.is_sign_negative()), |a, _| (a < 0).into()),
    library("sqrt", 1, |a, _, _| a.sqrt()),
    library("rsqrt", 1, |a, _, _| a.sqrt().recip()),
    library("floor", 1, |a, _, _| a.floor()),
    library("ceil", 1, |a, _, _| a.ceil()),
    library("trunc", 1, |a, _, _| a.trunc()),
    library("nearbyint", 1, |a, _, _| a.round_ties_even()),
    library("copysign", 2, |a, b, _| a.copysign(b)),
    library("exp", 1, |a, _, _| a.exp()),
    library("exp2", 1, |a, _, _| a.exp2()),
    library("expm1", 1, |a, _, _| a.exp_m1()),
    library("log", 1, |a, _, _| a.ln()),
    library("log2", 1, |a, _, _| a.log2()),
    library("log10", 1, |a, _, _| a.log10()),
    library("log1p", 1, |a, _, _| a.ln_1p()),
    library("pow", 2, |a, b, _| a.powf(b)),
    library("hypot", 2, |a, b, _| a.hypot(b)),
    library("sin", 1, |a, _, _| a.sin()),
    library("cos", 1, |a, _, _| a.cos()),
    library("__sin", 1, |a, _, _| a.sin()),
    library("__cos", 1, |a, _, _| a.cos()),
    library("tan", 1, |a, _, _| a.tan()),
    library("asin", 1, |a, _, _| a.asin()),
    library("acos", 1, |a, _, _| a.acos()),
    library("atan", 1, |a, _, _| a.atan()),
    library("atan2", 2, |a, b, _| a.atan2(b)),
    library("sinh", 1, |a, _, _| a.sinh()),
    library("cosh", 1, |a, _, _| a.cosh()),
    library("tanh", 1, |a, _, _| a.tanh()),
    library("asinh", 1, |a, _, _| libm::asinh(a)),
    library("acosh", 1, |a, _, _| libm::acosh(a)),
    library("atanh", 1, |a, _, _| libm::atanh(a)),
    library("erf", 1, |a, _, _| libm::erf(a)),
    library("erfc", 1, |a, _, _| libm::erfc(a)),
    library("erfinv", 1, |a, _, _| erfinv(a)),
    library("lgamma", 1, |a, _, _| libm::lgamma(a)),
];

fn power(base: i64, exponent: i64) -> i64 {
    match (base, exponent) {
        (1 | -1, ..0) => base.pow((exponent & 1) as u32),
        (_, ..0) => 0,
        _ => (0..63).rev().fold(1i64, |sofar, bit| {
            let square = sofar.wrapping_mul(sofar);
            square.wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
        }),
    }
}

/// Tensor cores drop the last 13 bits. With half of their range added, that rounds to the nearest.
fn tf32(it: f32) -> f32 {
    f32::from_bits(it.to_bits() + if it.is_finite() { 0x1000 } else { 0 })
}

fn philox([key, upper, lower]: [u64; 3]) -> [u64; 2] {
    let halves = |it: u64| [it as u32, (it >> 32) as u32];
    let ([mut a, mut b], [mut c, mut d], mut key) = (halves(lower), halves(upper), halves(key));
    for _ in 0..10 {
        let [first, second] = [(a, 0xd251_1f53), (c, 0xcd9e_8d57)]
            .map(|(word, factor)| halves(u64::from(word) * factor));
        (a, b, c, d) = (
            second[1] ^ b ^ key[0],
            second[0],
            first[1] ^ d ^ key[1],
            first[0],
        );
        key = [
            key[0].wrapping_add(0x9e37_79b9),
            key[1].wrapping_add(0xbb67_ae85),
        ];
    }
    [(a, b), (c, d)].map(|(low, high)| u64::from(high) << 32 | u64::from(low))
}

fn erfinv(y: f64) -> f64 {
    if y.is_nan() || y.abs() >= 1.0 || y == 0.0 {
        return if y.abs() > 1.0 {
            f64::NAN
        } else {
            y / (1.0 - y.abs())
        };
    }
    let step = |x: f64| (libm::erf(x) - y) * (x * x).exp() / std::f64::consts::FRAC_2_SQRT_PI;
    (0..60).fold(0.0, |x, _| x - step(x))
}

impl std::fmt::Debug for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}{}",
            self.row().name,
            ["", "'"][usize::from(self.is_swapped)]
        )
    }
}

impl Op {
    /// Addition.
    pub const ADD: Self = Self {
        row: 0,
        is_swapped: false,
    };

    /// The one that formulas call so.
    pub fn named(name: &str) -> Option<Self> {
        ROWS.iter().position(|it| it.name == name).map(|at| Self {
            row: at as u8,
            ..Self::ADD
        })
    }

    fn row(self) -> &'static Row {
        &ROWS[usize::from(self.row)]
    }

    /// The type of its result on this many arguments of this type, if it takes those.
    pub(crate) fn result(self, arguments: usize, dtype: DType) -> Option<DType> {
        let row = self.row();
        let is_defined = if dtype.is_float() {
            row.on_floats.is_some()
        } else {
            row.on_integers.is_some() || matches!(row.kind, Kind::Philox(_))
        };
        (is_defined && arguments == row.arity).then_some(if row.kind == Kind::Test {
            DType::Bool
        } else {
            dtype
        })
    }

    /// Whether the host and every GPU give the same number.
    pub fn is_exact(self) -> bool {
        self.row().kind != Kind::Library
    }

    /// Whether it may fail an assertion, which ends the GPU's context.
    pub fn may_fail(self) -> bool {
        self.row().name == "checked"
    }

    /// About how many instructions it takes.
    pub fn weight(self) -> u64 {
        match self.row().name {
            "pow" | "power" | "rem" | "lgamma" => 80,
            "div" => 10,
            "philox_low" | "philox_high" => 30,
            _ if self.is_exact() => 1,
            _ => 20,
        }
    }

    /// Of several NaNs, a double keeps the payload of the one whose argument is first here. Left to itself, the
    /// compiler would pick anew in each kernel.
    pub(crate) fn nan_order(self, dtype: DType) -> &'static [usize] {
        let row = self.row();
        match (row.arity, self.is_swapped) {
            _ if dtype != DType::F64 || row.kind == Kind::Test || row.name == "copysign" => &[],
            (2, false) => &[0, 1],
            (2, true) => &[1, 0],
            // The GPU's multiply-add has its addend between its factors.
            (3, false) => &[1, 2, 0],
            (3, true) => &[0, 2, 1],
            _ => &[],
        }
    }

    pub(crate) fn swapped(self, is_swapped: bool) -> Self {
        Self { is_swapped, ..self }
    }

    /// A call of it in CUDA C.
    pub(crate) fn c_call(self, dtype: DType, given: &[String]) -> String {
        let (name, order, mut arguments) = (self.row().name, self.nan_order(dtype), given.to_vec());
        for (place, &loser) in order.iter().enumerate() {
            for winner in order[..place].iter().map(|&it| &given[it]) {
                // These two prefer a number to a NaN.
                let instead = if ["min", "max"].contains(&name) {
                    winner
                } else {
                    "2"
                };
                arguments[loser] =
                    format!("unless_both_nan({}, {winner}, {instead})", arguments[loser]);
            }
        }
        let arguments = arguments.join(", ");
        match dtype {
            _ if self.is_exact() => format!("op_{name}({arguments})"),
            DType::F32 => format!("{name}f({arguments})"),
            _ => format!("called<{name}>({arguments})"),
        }
    }

    /// Its result, but for the payload of a NaN.
    pub fn apply(self, arguments: &[Scalar]) -> Scalar {
        let (row, dtype) = (self.row(), arguments[0].dtype);
        let result = self
            .result(arguments.len(), dtype)
            .expect("formulas are typed");
        let at = |at: usize| arguments[at.min(arguments.len() - 1)];
        if let Kind::Philox(half) = row.kind {
            return Scalar::new(result, philox([0, 1, 2].map(|it| at(it).bits))[half]);
        }
        let [a, b, c] = [0, 1, 2].map(|it| at(it).to_f64());
        let wide: Scalar = match (row.on_floats, row.on_integers) {
            // Rounding twice could change a sum of three, but no result of two floats.
            _ if row.arity == 3 && dtype == DType::F32 => {
                (a as f32).mul_add(b as f32, c as f32).into()
            }
            (Some(on_floats), _) if dtype.is_float() => on_floats(a, b, c).into(),
            (_, on_integers) => {
                on_integers.expect("formulas are typed")(at(0).to_i64(), at(1).to_i64()).into()
            }
        };
        wide.cast(result)
    }
}

#[cfg(test)]
mod tests {
    /// The vectors that Random123 publishes.
    #[test]
    fn philox_gives_the_known_answers() {
        assert_eq!(
            super::philox([0; 3]),
            [0xe169c58d_6627e8d5, 0x9b00dbd8_bc57ac4c]
        );
        let digits_of_pi = [
            0x299f31d0_a4093822,
            0x03707344_13198a2e,
            0x85a308d3_243f6a88,
        ];
        assert_eq!(
            super::philox(digits_of_pi),
            [0x94fdcceb_d16cfe09, 0x24126ea1_5001e420]
        );
    }
}
