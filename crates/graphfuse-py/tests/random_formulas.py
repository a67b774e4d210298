"""Seeded programs of the operators that have formulas, on views, aliases, mixed dtypes and awkward values.

python random_formulas.py FIRST_SEED END_SEED
"""

import random
import re
import sys

import graphfuse.torch
import torch
from torch.nn import functional

FLOATS = [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
AWKWARD = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 0.5, 1e-42, 6e-8, 65504.0, 3e38, float("inf"), float("-inf"), float("nan")]
UNARY = [
    getattr(functional, name, None) or getattr(torch, name)
    for name in re.findall(
        r"\w+",
        """neg abs exp sqrt rsqrt sigmoid tanh relu floor silu gelu hardswish softplus log1p sin square neg abs relu cos
        log erf sign round reciprocal elu mish hardsigmoid leaky_relu logsigmoid softshrink nan_to_num isnan signbit
        logical_not bitwise_not frac expm1 zeros_like ones_like""",
    )
]
BINARY = [
    getattr(torch.ops.aten, name)
    for name in re.findall(
        r"\w+",
        """add sub mul div add sub mul div maximum minimum lt eq remainder logical_and pow fmod floor_divide copysign atan2
        fmax bitwise_xor silu_backward gelu_backward tanh_backward sigmoid_backward""",
    )
]
IN_PLACE = [torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.copy_]


def tensor(rng, shape):
    generator, dtype = torch.Generator().manual_seed(rng.getrandbits(32)), rng.choice(DTYPES)
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * 3
    if dtype.is_floating_point and rng.random() < 0.5:
        picks = torch.randint(8 * len(AWKWARD), shape, generator=generator)
        values = torch.where(
            picks < len(AWKWARD), torch.tensor(AWKWARD, dtype=torch.float64)[picks % len(AWKWARD)], values
        )
    return (values > 0 if dtype == torch.bool else values.long() if not dtype.is_floating_point else values).to(dtype)


def view(rng, live):
    it = live[-1 - min(rng.randrange(len(live)), rng.randrange(len(live)))]
    while rng.random() < 0.35:
        axis = rng.randrange(it.dim())
        first = rng.randrange(it.shape[axis])
        it = rng.choice(
            [
                it.transpose(axis, -1),
                it.narrow(axis, first, rng.randint(1, it.shape[axis] - first)),
                it[(slice(None),) * axis + (slice(first, None, 2),)],
            ]
        )
    return it


def partner(rng, live, like):
    it = view(rng, live)
    for axis, length in enumerate(like.shape):
        it = it.narrow(axis, 0, length if it.shape[axis] >= length else 1)
    return it


def beyond_elementwise(rng, a, b, axis, is_apart):
    aten, length, count = torch.ops.aten, a.shape[axis], rng.randint(1, a.shape[axis])
    row, last = b[(0,) * (a.dim() - 1)].to(a.dtype), a.shape[-1:]

    def places():
        return torch.arange(length - count, length, device=a.device)

    def layer_norm():
        out, mean, scale = aten.native_layer_norm(a, last, row, row, 1e-5)
        gradients = aten.native_layer_norm_backward(b.to(a.dtype), a, last, mean, scale, row, row, [True] * 3)
        return rng.choice([out, *gradients]).expand_as(a) * 2

    def batch_norm():
        x = a.contiguous()
        out, mean, scale = aten.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
        gradient = b.to(a.dtype).contiguous()
        return rng.choice(
            [
                out,
                aten.native_batch_norm_backward(
                    gradient, x, None, None, None, mean, scale, True, 1e-5, [True, False, False]
                )[0],
            ]
        )

    def linear():
        x = a[..., : a.shape[-1] // 16 * 16].to(rng.choice(FLOATS[2:4]))
        weights = torch.arange(24 * x.shape[-1], device=a.device).view(24, x.shape[-1]).sin().to(x.dtype)
        return x.numel() and functional.linear(x, weights, rng.choice([None, weights[:, 0].contiguous()]))

    return rng.choice(
        [
            layer_norm,
            linear,
            lambda: a.dim() > 1 and batch_norm(),
            lambda: functional.rms_norm(a, last, row),
            lambda: a.dim() == 3 and functional.group_norm(a, rng.choice([1, a.shape[1]])),
            lambda: rng.choice([torch.softmax, torch.log_softmax])(a, -1),
            lambda: rng.choice([torch.amax, torch.amin, torch.argmax, torch.all, torch.any])(a, axis, keepdim=True),
            lambda: a + rng.choice([torch.sum, torch.max, torch.linalg.vector_norm])(a),
            lambda: functional.dropout(a, 0.3),
            lambda: a + rng.choice([torch.rand_like, torch.randn_like])(a),
            lambda: a.index_select(axis, places() * 7 % length),
            lambda: a[(slice(None),) * axis + (places() - length,)],
            lambda: is_apart and a.index_copy_(axis, places(), b.narrow(axis, 0, count).to(a.dtype)),
        ]
    )()


def statement(rng, live):
    a = view(rng, live)
    b, number, axis = partner(rng, live, a), rng.choice([2, 0.5, -1.7]), rng.randrange(a.dim())
    is_apart, is_small = not torch._C._is_alias_of(a, b), a.numel() < 20_000
    return rng.choice(
        [
            *[lambda: rng.choice(UNARY)(a)] * 3,
            *[lambda: rng.choice(BINARY)(a, b)] * 4,
            *[lambda: is_apart and rng.choice(IN_PLACE)(a, b)] * 2,
            lambda: rng.choice(BINARY[:4])(a, number),
            lambda: a.to(rng.choice(DTYPES)),
            lambda: a.contiguous(),
            lambda: a.fill_(1),
            lambda: torch.where(b > 0, a, b),
            lambda: a.masked_fill(b > 0, 1),
            lambda: a.clamp(-1, 2),
            lambda: torch.addcmul(a, b, a, value=number),
            lambda: is_small and torch.cat([a, b.expand_as(a), a][: rng.randint(2, 3)], axis),
            lambda: is_small and functional.pad(a, (1, 2)),
            lambda: rng.choice([torch.sum, torch.mean])(a, rng.choice([-1, axis]), keepdim=True),
            lambda: a * a.float().square().mean(-1, keepdim=True).rsqrt().to(a.dtype),
            lambda: torch.lerp(a, b, 0.3),
            lambda: is_apart and torch.add(b.expand_as(a), 1, alpha=2, out=a),
            lambda: a + torch.arange(a.shape[-1], device=a.device),
            lambda: a.float().softmax(axis),
            lambda: is_apart and torch._foreach_mul_([a], [b.expand_as(a)]),
            *[lambda: beyond_elementwise(rng, a, b.expand_as(a), axis, is_apart)] * 7,
        ]
    )()


def inputs(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 8, 17]) for _ in range(seed % 3)] + [rng.choice([2, 5, 8, 33, 64, 131, 576, 1100])]
    # Large tensors are read in longer vectors and in tiles.
    if seed % 16 == 15:
        shape = rng.choice([[725, 727], [520, 1024], [3, 64, 2816], [130, 4096]])
    return [tensor(rng, shape).cuda() for _ in range(3)]


def run(seed, given):
    """Gives the tensors that are left. An operator that refuses its dtypes is skipped."""
    rng, live = random.Random(seed), list(given)
    for _ in range(30):
        try:
            live += [it for it in [statement(rng, live)] if torch.is_tensor(it)]
        except (RuntimeError, TypeError, ValueError):
            continue
        while len(live) > rng.randint(3, 8):
            del live[rng.randrange(len(live) - 1)]
    return [*given, *live]


def bits(it):
    return it.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def wrong_seeds(seeds):
    """They share a graph. Also gives its report."""
    torch.cuda.manual_seed(0)
    expected, given = [run(seed, inputs(seed)) for seed in seeds], [inputs(seed) for seed in seeds]
    with torch.cuda.graph(graph := graphfuse.torch.CUDAGraph()):
        results = [run(*it) for it in zip(seeds, given)]
    report = graph.report()
    # The fourth replay is the first with generated kernels.
    for _ in range(3):
        graph.replay()
    for seed, own in zip(seeds, given):
        list(map(torch.Tensor.copy_, own, inputs(seed)))
    torch.cuda.manual_seed(0)
    graph.replay()
    return [
        seed
        for seed, *pair in zip(seeds, expected, results)
        if not all(torch.equal(bits(a), bits(b)) for a, b in zip(*pair))
    ], report


if __name__ == "__main__":
    first, end = map(int, sys.argv[1:])
    for start in range(first, end, 25):
        wrong, report = wrong_seeds(range(start, min(start + 25, end)))
        print(
            f"from {start}: {report.nodes} nodes became {report.nodes_after}; wrong: {wrong}",
            *report.warnings,
            flush=True,
        )
