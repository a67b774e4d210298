"""Steps around one operator that is not elementwise, in the shapes for which PyTorch has different kernels.

Each kind gives its steps for a device and a dtype. A step changes none of its inputs, or does so idempotently.
"""

import torch
from torch.nn import functional

KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def with_gradients(function, *inputs):
    """Elementwise work comes before and after it, in both directions."""

    def step():
        leaves = [it.detach().requires_grad_() for it in inputs]
        result = function(leaves[0] * 3, *leaves[1:]).tanh()
        return [result.detach(), *torch.autograd.grad(result, leaves, result.detach() - 0.3)]

    return step


@kind
def layer_norm(noise):
    for *rows, length in [(1, 576), (3, 5, 96), (40, 256), (130, 768), (1024, 256), (300, 4100)]:
        x, weight, bias = noise(*rows, length), noise(length), noise(length)
        yield with_gradients(lambda x, *more: functional.layer_norm(x, x.shape[-1:], *more), x, weight, bias)
    yield with_gradients(lambda x: functional.layer_norm(x, (6, 8)), noise(9, 6, 8))
    yield with_gradients(lambda x, it: functional.layer_norm(x.transpose(0, 1), (64,), it), noise(9, 6, 64), noise(64))


@kind
def rms_norm(noise):
    for rows, length in [(1, 576), (70, 96), (300, 2048)]:
        yield with_gradients(lambda x, it: functional.rms_norm(x, it.shape, it), noise(rows, length), noise(length))
    yield with_gradients(lambda x: functional.rms_norm(x, (128,), eps=0.01), noise(5, 128))


@kind
def group_norm(noise):
    for groups, *shape in [(4, 2, 8, 5, 5), (32, 3, 64, 32, 32), (16, 1, 16, 3199), (1, 5, 6, 20)]:
        inputs = noise(*shape), noise(shape[1]), noise(shape[1])
        yield with_gradients(lambda x, *more, groups=groups: functional.group_norm(x, groups, *more), *inputs)
    yield with_gradients(lambda x: functional.group_norm(x, 2), noise(3, 6, 100))


@kind
def batch_norm(noise):
    def trained(x, weight=None, bias=None):
        running = [torch.full_like(x[0, :, 0], it, dtype=torch.float32) for it in (0.3, 1.7)]
        with torch.backends.cudnn.flags(enabled=False):
            return functional.batch_norm(x, *running, weight, bias, True) + (running[0] * running[1])[:, None]

    for shape in [(8, 16, 12544), (8, 300, 196), (3, 200, 49), (4, 144, 100), (5, 7, 3), (2, 150, 784)]:
        yield with_gradients(trained, noise(*shape), noise(shape[1]).float(), noise(shape[1]).float())
    yield with_gradients(trained, noise(6, 5, 70))


@kind
def softmax(noise):
    for shape in [(300, 7), (4, 49, 49), (128, 128), (8, 1000), (3, 1)]:
        for function in (torch.softmax, torch.log_softmax):
            yield with_gradients(lambda x, function=function: function(x, -1), noise(*shape))
    for shape in [(5, 4096), (2, 128_256)]:
        yield with_gradients(lambda x: x.softmax(-1, dtype=torch.float32), noise(*shape))
        yield with_gradients(lambda x: x.float().log_softmax(-1), noise(*shape))


@kind
def cross_entropy(noise):
    for rows, classes, reduction in [(8, 1000, "mean"), (2708, 7, "mean"), (100, 10, "sum")]:
        labels = (noise(rows).float() * 1000).long() % classes
        labels[::5] = -100
        options = {"target": labels, "reduction": reduction}
        yield with_gradients(lambda x, it=options: functional.cross_entropy(x.float(), **it), noise(rows, classes))


@kind
def sums(noise):
    for shape, axes in [((1024, 768), 0), ((2708, 64), 0), ((8, 24, 196), (0, 2)), ((8, 128, 256), None), ((5,), 0)]:
        x = noise(*shape)
        yield lambda x=x, axes=axes: [(x * 3).sum(axes) + 1, x.mean(axes)]
    x = noise(2, 300_001)
    yield lambda: [(x * 3).sum(1)]


@kind
def extremes(noise):
    for shape, axis in [((40, 7), 1), ((4, 32_000), 1), ((300, 130), 0)]:
        x = noise(*shape).round()
        yield lambda x=x, axis=axis: [
            (x * 3).amax(axis),
            x.amin(axis) + 1,
            (x + 1).argmax(axis),
            x.argmin(axis),
            (x > -2).all(axis),
            (x > 2).any(axis),
            x.max(),
            x.min(),
        ]


@kind
def vector_norms(noise):
    tensors = [noise(it) for it in (3, 768, 1001, 65_536, 200_000)]
    for order in (2, 1):
        yield lambda order=order: [
            torch.linalg.vector_norm(torch.stack(torch._foreach_norm([it * 3 for it in tensors], order)), order)
        ]
    x = noise(33, 200)
    yield lambda: [functional.normalize(x * 3), torch.linalg.vector_norm(x, 1, 0)]


@kind
def random_numbers(noise):
    for shape in [(5,), (8, 1001), (1024, 256), (1024, 1100)]:
        yield with_gradients(lambda x: functional.dropout(x, 0.3), noise(*shape))
    for length in (100, 300_000):
        x = noise(length)
        yield lambda x=x: [
            x + torch.rand_like(x),
            x * torch.randn_like(x),
            torch.empty_like(x).uniform_(-3, 0.7) + torch.empty_like(x).normal_(1.5, 0.3),
            x * torch.empty_like(x).bernoulli_(0.3),
            torch.bernoulli(x.float().sigmoid()) + 1,
        ]


@kind
def indexing(noise):
    for rows, length, count in [(1000, 576, 1), (50, 7, 300), (2708, 64, 5000)]:
        table, picks = noise(rows, length), (noise(count).float() * 1000).long() % rows
        yield lambda table=table, picks=picks: [
            functional.embedding(picks[None], table) * 3,
            table.t().index_select(1, picks.int()) + 1,
            table.gather(0, picks[:, None].expand(-1, table.shape[1])) * 3,
            table[picks - 20] + 1,
        ]
    for count in (1, 5):
        cache, new = noise(2, 3, 100, 64), noise(2, 3, count, 64)
        places = torch.arange(count, device=new.device) * 7
        yield lambda cache=cache, new=new, places=places: [cache.index_copy_(2, places + 2, new * 3) + 1]


@kind
def convolutions(noise):
    for batch, channels, side, size in [(1, 64, 56, 3), (8, 128, 14, 3), (4, 256, 7, 3)]:
        weights = [noise(channels, channels, size, size) / channels for _ in range(2)]
        yield with_gradients(
            lambda x, a, b: functional.conv2d(functional.conv2d(x, a, padding=1).relu(), b, padding=1),
            noise(batch, channels, side, side),
            *weights,
        )


@kind
def products(noise):
    for rows, width, hidden in [(1, 576, 1536), (1, 896, 128), (4, 896, 1024), (16, 256, 256), (200, 64, 256)]:
        x, scale, bias = noise(rows, width), noise(width), noise(hidden)
        up, down = noise(hidden, width) / 16, noise(width, hidden) / 16

        def step(x=x, scale=scale, bias=bias, up=up, down=down):
            wide = x.float()
            normed = scale * (wide * wide.square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype)
            return [x + functional.linear(functional.silu(functional.linear(normed, up, bias)), down)]

        yield step


def steps(name, device, dtype):
    torch.manual_seed(0)
    return list(KINDS[name](lambda *shape: torch.randn(shape, device=device, dtype=dtype)))
