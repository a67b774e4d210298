"""Seeded programs of views, in-place operators, random numbers and streams."""

import random

import torch
from torch.nn import functional

SIDE = 32


def _view(rng):
    """Gives a square view of a tensor that has twice its side."""
    row, column = rng.choice([0, 5, SIDE]), rng.choice([0, 3, SIDE])
    return rng.choice(
        [
            lambda t: t[row : row + SIDE, column : column + SIDE],
            lambda t: t[row : row + SIDE, column : column + SIDE].t(),
            lambda t: t[row % 2 :: 2, column % 2 :: 2],
            lambda t: t.view(4, SIDE, SIDE)[row % 4],
        ]
    )


def _statement(rng):
    """Gives a function of a view to write, two that share no memory with it, and a list of temporaries."""
    value = rng.choice([0.0, -1.5, 3.0])
    return rng.choice(
        [
            lambda a, b, c, kept: a.zero_(),
            lambda a, b, c, kept: a.fill_(value),
            lambda a, b, c, kept: a.copy_(b),
            lambda a, b, c, kept: a.copy_(kept[-1]),
            lambda a, b, c, kept: a.copy_(b[0]),
            lambda a, b, c, kept: a.add_(b, alpha=value).tanh_(),
            lambda a, b, c, kept: a.mul_(0.5).add_(kept[0]).sin_(),
            lambda a, b, c, kept: a.uniform_(),
            lambda a, b, c, kept: a.copy_(functional.dropout(b)),
            lambda a, b, c, kept: a.masked_fill_(b > c, value),
            lambda a, b, c, kept: torch.maximum(b, c, out=a),
            lambda a, b, c, kept: torch._foreach_mul_([a, kept[1]], [b[0].cos(), c[0, 0].cos()]),
            lambda a, b, c, kept: kept.append(torch.full_like(b, value)),
            lambda a, b, c, kept: kept.append(b.clone()),
            lambda a, b, c, kept: kept.append((b @ kept[-1]).cos()),
            lambda a, b, c, kept: kept.append(b.sort(0).values + c.sum(1)),
            lambda a, b, c, kept: kept.append(b.half().softmax(1).float()),
            lambda a, b, c, kept: kept.append(functional.batch_norm(b, a[0], a[1].abs_(), training=True)),
            lambda a, b, c, kept: kept.append(torch.cat([b[::2], torch.randn_like(c[::2])])),
        ]
    )


class Program:
    def __init__(self, seed, device, length=60):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.tensors = [torch.randn(2 * SIDE, 2 * SIDE, generator=generator).to(device) for _ in range(12)]
        # The second stream has the upper tensors to itself, from a fork to the next join.
        self.statements, is_forked = [], False
        for _ in range(length):
            is_forked ^= rng.random() < 0.08
            stream = rng.randrange(2) if is_forked else 0
            places = rng.sample(range(6 * stream, 6 * stream + 6) if is_forked else range(12), 3)
            self.statements.append((is_forked, stream, _statement(rng), [(at, _view(rng)) for at in places]))

    def calls(self):
        """Gives the temporaries, and each statement's place among the streams with a function that runs it."""
        kept = [[self.tensors[0].new_ones(SIDE, SIDE) for _ in range(2)] for _ in range(2)]

        def bound(stream, statement, views):
            def run():
                statement(*(view(self.tensors[at]) for at, view in views), kept[stream])
                del kept[stream][:-3]

            return run

        return kept, [(is_forked, stream, bound(stream, *rest)) for is_forked, stream, *rest in self.statements]

    def step(self, side):
        (kept, calls), main, was_forked = self.calls(), torch.cuda.current_stream(), False
        # The side stream's first temporaries come from the main one, which must not reuse their memory.
        borrowed = list(kept[1])
        for is_forked, stream, run in [*calls, (False, 0, lambda: None)]:
            if is_forked != was_forked:
                side.wait_stream(main) if is_forked else main.wait_stream(side)
            with torch.cuda.stream(side if stream else main):
                run()
            was_forked = is_forked
        return [*kept[0], *kept[1], *borrowed]
