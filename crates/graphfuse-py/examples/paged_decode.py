"""Beam search over a paged KV cache, for requests that take turns on the GPU and wait in pinned host memory.

It decodes once with plain PyTorch and once with graphfuse, compares the results, and prints both times. Without a GPU
both run on the CPU.
"""

import functools
import time

import graphfuse
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LAYERS, WIDTH, VOCABULARY = (12, 512, 1000) if ON_GPU else (2, 32, 50)
REQUESTS, BEAMS, PAGES, PAGE, TURN = 3, 4, 4, 8, 4
BLOCKS = BEAMS * PAGES

Tensors = list[torch.Tensor]
Pairs = list[tuple[int, int]]


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def step_values(device: str) -> Tensors:
    """Each beam's token, score and pages, and their position."""
    shapes = [([BEAMS], torch.int64), ([BEAMS], torch.float32), ([BEAMS, PAGES], torch.int64), ([1], torch.int64)]
    pins = ON_GPU and device == "cpu"
    return [torch.zeros(shape, dtype=dtype, device=device, pin_memory=pins) for shape, dtype in shapes]


class Plain:
    """All that moves memory, as PyTorch does it."""

    def __init__(self) -> None:
        self.cache = [torch.zeros(2, 2 * BLOCKS, PAGE, WIDTH, device=DEVICE) for _ in range(LAYERS)]
        self.swapped = [torch.zeros(2, REQUESTS * BLOCKS, PAGE, WIDTH, pin_memory=ON_GPU) for _ in range(LAYERS)]
        self.host, self.static = step_values("cpu"), step_values(DEVICE)

    def send(self) -> None:
        torch._foreach_copy_(self.static, self.host, non_blocking=True)

    def fetch(self) -> None:
        torch._foreach_copy_(self.host[:2], self.static[:2], non_blocking=True)

    def swap_in(self, pairs: Pairs) -> None:
        self._swap(self.cache, self.swapped, pairs)

    def swap_out(self, pairs: Pairs) -> None:
        self._swap(self.swapped, self.cache, pairs)

    def reorder(self, table: torch.Tensor, parents: torch.Tensor) -> None:
        sources = table[parents]
        for layer in self.cache:
            layer[:, table] = layer[:, sources]

    def _swap(self, layers: Tensors, sources: Tensors, pairs: Pairs) -> None:
        dst = [half[to] for layer in layers for half in layer for _, to in pairs]
        src = [half[of] for layer in sources for half in layer for of, _ in pairs]
        torch._foreach_copy_(dst, src, non_blocking=True)


class Fused(Plain):
    """The same, with one launch for each."""

    def __init__(self) -> None:
        super().__init__()
        self._send = graphfuse.Batch().copy(self.static, self.host)
        self._fetch = graphfuse.Batch().copy(self.host[:2], self.static[:2])
        self._in = graphfuse.BlockCopy(self.cache, axis=1, source=self.swapped)
        self._out = graphfuse.BlockCopy(self.swapped, axis=1, source=self.cache)
        self._beams = graphfuse.BlockCopy(self.cache, axis=1)

    def send(self) -> None:
        self._send.run()

    def fetch(self) -> None:
        self._fetch.run()

    def swap_in(self, pairs: Pairs) -> None:
        self._in.run(pairs)

    def swap_out(self, pairs: Pairs) -> None:
        self._out.run(pairs)

    def reorder(self, table: torch.Tensor, parents: torch.Tensor) -> None:
        indices = torch.full([2 * BLOCKS], -1, device=DEVICE)
        indices[table] = table[parents]
        self._beams.gather(indices)


def decode_step(memory: Plain, embedding: torch.Tensor, weights: torch.Tensor) -> None:
    memory.send()
    tokens, scores, table, position = memory.static
    x, page, slot = embedding[tokens], table[:, position // PAGE][:, 0], (position % PAGE).expand(BEAMS)
    is_future = torch.arange(PAGES * PAGE, device=DEVICE) > position
    for layer, weight in zip(memory.cache, weights):
        projected = x @ weight
        layer[:, page, slot] = projected[1:]
        keys, values = layer[:, table].flatten(2, 3)
        attention = (keys * projected[0, :, None]).sum(2).masked_fill(is_future, -torch.inf).softmax(1)
        x = torch.tanh(x + (attention[..., None] * values).sum(1))
    best = (scores[:, None] + (x @ embedding.T).log_softmax(1)).flatten().topk(BEAMS)
    scores.copy_(best.values)
    tokens.copy_(best.indices % VOCABULARY)
    memory.reorder(table, best.indices // VOCABULARY)
    memory.fetch()


def serve(memory: Plain) -> tuple[list[list[int]], float]:
    """Every step's tokens, and the microseconds that a step takes with its share of swapping."""
    torch.manual_seed(0)
    model = [
        torch.randn(shape, device=DEVICE) / WIDTH**0.5 for shape in [(VOCABULARY, WIDTH), (LAYERS, 3, WIDTH, WIDTH)]
    ]
    step = functools.partial(decode_step, memory, *model)
    memory.host[2].copy_(torch.arange(BLOCKS).view(BEAMS, PAGES))
    step()
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    wait()

    waiting = [(torch.randint(VOCABULARY, [BEAMS]), torch.zeros(BEAMS)) for _ in range(REQUESTS)]
    (tokens, scores, table, position), history, start = memory.host, [], time.perf_counter()
    for first in range(0, PAGES * PAGE, TURN):
        for request, saved in enumerate(waiting):
            blocks = torch.randperm(2 * BLOCKS)[:BLOCKS]
            pairs = list(enumerate(blocks.tolist(), request * BLOCKS))
            memory.swap_in(pairs)
            tokens[:], scores[:], table[:] = *saved, blocks.view(BEAMS, PAGES)
            for at in range(first, first + TURN):
                position[0] = at
                step()
                wait()
                history.append(tokens.tolist())
            waiting[request] = tokens.clone(), scores.clone()
            memory.swap_out([(to, of) for of, to in pairs])
    wait()
    return history, (time.perf_counter() - start) / len(history) * 1e6


def main() -> None:
    plain, fused = Plain(), Fused()
    (expected, theirs), (found, ours) = serve(plain), serve(fused)
    assert found == expected and all(map(torch.equal, plain.swapped, fused.swapped))
    print(f"{len(found)} steps on {DEVICE} give the same tokens and caches")
    print(f"a step takes {theirs:.0f} µs with PyTorch, and {ours:.0f} µs with graphfuse")


if __name__ == "__main__":
    main()
