"""Checks the cost model on runs of fills and copies between kernels, and times optimising large captures.

    python benchmarks/torch_patterns.py

It needs a GPU, the graphfuse module and PyTorch. docs/performance.md has the method.
"""

import ctypes
import time
from itertools import pairwise, product

import graphfuse
import torch
from torch_captures import cuda, instantiate, race
from torch_programs import capture


def runs(kind: str, length: int, size: int, repeats: int) -> tuple[torch.cuda.CUDAGraph, object]:
    """A capture of `repeats` × (a kernel, then `length` fills or copies of `size` bytes), and its memory."""
    counter, memory = torch.zeros(1, device="cuda"), torch.ones(length, 2, size, dtype=torch.uint8, device="cuda")
    pairs = [[ctypes.c_uint64(side.data_ptr()) for side in pair] for pair in memory]

    def step() -> None:
        rest = ctypes.c_size_t(size), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        for _ in range(repeats):
            counter.add_(1)
            for dst, src in pairs:
                if cuda.cuMemsetD8Async(dst, 7, *rest) if kind == "fills" else cuda.cuMemcpyAsync(dst, src, *rest):
                    raise RuntimeError("the driver refused a fill or a copy")

    return capture(step), (counter, memory)


def main() -> None:
    print("| 50 × (a kernel, then) | before, µs | after | gain | saved | estimate |\n" + "|---" * 6 + "|")
    for kind, size, length in product(("fills", "copies"), (4, 256, 4 << 10, 256 << 10, 4 << 20, 16 << 20), (1, 2, 8)):
        graph, _memory = runs(kind, length, size, 50)
        original = instantiate(graph)
        estimate = graphfuse.optimize(graph).estimated_saving_us
        before, after = race(original, instantiate(graph))
        times = f"{before:.1f} | {after:.1f} | {before / after:.2f}× | {before - after:.1f} | {estimate:.1f}"
        print(f"| {kind}: {length} × {size:,} B | {times} |", flush=True)

    print("\n| nodes | instantiating as given, ms | optimising | instantiating then |\n" + "|---" * 4 + "|")
    for nodes in (1000, 10_000, 30_000, 100_000):
        graph, _memory = runs("copies", 9, 4096, nodes // 10)
        stamps = [time.perf_counter()]
        for action in (instantiate, lambda graph: graphfuse.optimize(graph.raw_cuda_graph()), instantiate):
            action(graph)
            stamps.append(time.perf_counter())
        print(f"| {nodes:,} |", *(f"{1000 * (b - a):.1f} |" for a, b in pairwise(stamps)), flush=True)


if __name__ == "__main__":
    main()
