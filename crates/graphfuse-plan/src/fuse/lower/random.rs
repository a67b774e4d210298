//! Dropout and the uniform, normal and Bernoulli distributions, with the numbers that PyTorch's threads draw.
//!
//! A captured kernel reads the generator's seed and offset from memory, which PyTorch sets before each replay. It adds
//! what the kernels before it in the graph have drawn. Each thread has a sequence of its own, four numbers to a draw.

use graphfuse_codegen::{DType, Formula, Op, Scalar};

use super::call::base_name;
use super::family::Nodes;
use super::recipe::Recipe;
use crate::ir::statement::Tensor;
use crate::trace::{Arg, Call, Number};

/// Where one thread's four numbers go to elements that are far apart, each of our threads draws four for one. That
/// costs less than a launch only up to this many.
const MOST_SCATTERED: u64 = 1 << 20;
/// Of the seed `b`, the offset `c`, what has been drawn `d`, the thread `e`, its draw `f`, and the place `g` in that.
/// `h` has the bits that are left of an unsigned offset.
const DRAW: &str = "k = and(shr(raw(c) + raw(d), 2), raw(h)) + raw(f); \
    two = raw(g) < 2 ? philox_low(raw(b), raw(e), k) : philox_high(raw(b), raw(e), k); \
    first = float32(and(two, 4294967295)); second = float32(and(shr(two, 32), 4294967295)); \
    is_first = and(raw(g), 1) == 0; step = 0.00000000023283064365386963; \
    uniform = fma(is_first ? first : second, step, step / 2);";

/// The place of the argument that says where the generator's state is.
pub(in crate::fuse) fn state_among(arguments: &[Vec<u8>]) -> Option<usize> {
    arguments
        .iter()
        .position(|it| it.len() == 32 && it[24] == 1)
}

/// The call with the seed, the offset and what has been drawn as three more arguments.
pub(in crate::fuse) fn with_state(call: &Call, arguments: &[Vec<u8>]) -> Option<Call> {
    let [seed, offset, drawn, _]: [u64; 4] =
        bytemuck::pod_read_unaligned(&arguments[state_among(arguments)?]);
    let mut call = call.clone();
    for (name, address) in [("seed", seed), ("offset", offset)] {
        call.set(name, (&Tensor::contiguous(address, &[], DType::I64)).into());
    }
    call.set("drawn", Arg::Number(Number::Int(drawn as i64)));
    drawn.is_multiple_of(4).then_some(call)
}

/// The share of a call's results that would show other numbers to have been drawn, or a little less.
pub(in crate::fuse) fn telling_share(call: &Call) -> f64 {
    let chance = call.number("p").map_or(0.5, Scalar::to_f64);
    chance.min(1.0 - chance)
}

/// The last number in the name of dropout's kernel is the length of its vectors.
fn vector_length(nodes: &Nodes) -> Option<u64> {
    let (_, after) = nodes.names.first()?.rsplit_once("ELi")?;
    after.split_once('E')?.0.parse().ok()
}

pub(super) fn random(recipe: &mut Recipe, call: &Call, nodes: &Nodes) -> Option<()> {
    let kernel = nodes.deciding?;
    let (out, threads) = (call.out(0)?, u64::from(kernel.block[0] * kernel.grid[0]));
    let at = Formula::position;
    let is_contiguous = out.reshaped(&[out.view.numel()]).is_some();
    let [thread, draw, place] = match kernel.name {
        "dropout_kernel_vec" => {
            let run = vector_length(nodes).filter(|it| it.is_multiple_of(4))?;
            let round = Formula::apply(
                Op::named("mul")?,
                &[at(run * threads, None), Formula::literal(run as i64 / 4)],
            )?;
            [
                at(run, Some(threads)),
                Formula::apply(Op::ADD, &[round, at(4, Some(run / 4))])?,
                at(1, Some(4)),
            ]
        }
        // These number the elements by their axes, and the others by their places in memory.
        "dropout_kernel" | "bernoulli_tensor" if !is_contiguous => return None,
        "bernoulli_tensor" => [at(4, Some(threads)), Formula::literal(0i64), at(1, Some(4))],
        _ if out.view.numel() > MOST_SCATTERED => return None,
        _ => [
            at(1, Some(threads)),
            at(4 * threads, None),
            at(threads, Some(4)),
        ],
    };
    let (seed, offset, drawn) = (
        call.tensor("seed")?,
        call.tensor("offset")?,
        call.number("drawn")?,
    );
    let draw_into = |recipe: &mut Recipe,
                     to: &Tensor,
                     text: &str,
                     given: Option<Tensor>,
                     [i, j]: [Scalar; 2]| {
        let unsigned = Formula::literal(i64::MAX >> 1);
        recipe.map(
            to,
            &format!("{DRAW} {text}"),
            &[
                &given, &seed, &offset, &drawn, &thread, &draw, &place, &unsigned, &i, &j,
            ],
        )
    };
    let numbers = |names: [&str; 2]| Some([call.number(names[0])?, call.number(names[1])?]);
    match (base_name(&call.overload)?, call.tensor("p")) {
        ("native_dropout", _) => {
            let (kept, mask) = (Scalar::from(1.0 - call.number("p")?.to_f64()), call.out(1)?);
            draw_into(recipe, &mask, "uniform < i", None, [kept; 2])?;
            recipe.map(
                &out,
                "a * b * (1 / c)",
                &[&call.tensor("input")?, &mask, &kept],
            )
        }
        ("uniform", _) => {
            recipe.common = out.dtype;
            let text = "x = r(fma(uniform, r(r(j) - r(i)), r(i))); x == r(j) ? r(i) : x";
            draw_into(
                recipe,
                &out,
                text,
                None,
                numbers(["from", "to"]).filter(|_| out.dtype.is_float())?,
            )
        }
        ("normal", _) => {
            let text = "turn = float32(step) * float32(6.2831855); angle = fma(second, turn, turn / 2); \
                        x = (is_first ? __sin(angle) : __cos(angle)) * sqrt(-2 * log(fma(first, step, step / 2))); fma(x, j, i)";
            draw_into(recipe, &out, text, None, numbers(["mean", "std"])?)
        }
        (_, None) => draw_into(recipe, &out, "uniform < i", None, numbers(["p", "p"])?),
        (_, chances) => {
            let text = "checked(!(0 <= a && a <= 1), 1) == 0 && uniform <= a";
            draw_into(
                recipe,
                &out,
                text,
                chances.filter(|it| it.dtype == DType::F32),
                [drawn; 2],
            )
        }
    }
}
