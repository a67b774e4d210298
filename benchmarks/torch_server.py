"""Times what a server meets: Triton kernels that nobody has declared, and `verify` and `tune` beside a large cache.

    python benchmarks/torch_server.py

It needs a GPU to itself, the graphfuse module, PyTorch and Triton, and 8 GiB of the host's memory.
"""

import time
from collections.abc import Callable
from typing import Any

import graphfuse.torch
import torch
import triton
import triton.language as tl
from torch_graphs import Captured, microseconds
from torch_programs import warm_up


@triton.jit
def wave(x, y):  # type: ignore[no-untyped-def]
    at = tl.arange(0, 1024)
    tl.store(y + at, tl.sin(tl.load(x + at)))


def triton_chains() -> str:
    inputs = [torch.rand(1024, device="cuda") for _ in range(8)]

    def step() -> None:
        for x in inputs:
            for _ in range(32):
                wave[(1,)](x, y := torch.empty_like(x))
                x = y

    stream = warm_up(step)
    theirs, ours = (Captured(kind(), step, stream) for kind in (torch.cuda.CUDAGraph, graphfuse.torch.CUDAGraph))
    ours.graph.tune()
    return (
        f"eight chains of 32 Triton kernels: {microseconds(theirs, 200) / microseconds(ours, 200):.2f}× PyTorch's graph"
    )


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    began, result = time.perf_counter(), work()
    return time.perf_counter() - began, result


def beside_a_cache(is_full: bool) -> str:
    cache, place = torch.rand(1 << 20, 1024, device="cuda"), torch.tensor([70_001], device="cuda")

    def step() -> None:
        cache.index_copy_(0, place, (cache[place] * 2 + 1).sin())

    graph = Captured(graphfuse.torch.CUDAGraph(), step, warm_up(step)).graph
    graph.report()
    before = cache[69_000:71_000].clone()
    torch.cuda.empty_cache()
    rest = torch.empty(is_full * (torch.cuda.mem_get_info()[0] - (1 << 30)), dtype=torch.uint8, device="cuda")
    (verifying, verification), (tuning, _) = seconds(graph.verify), seconds(graph.tune)
    assert verification and torch.equal(cache[69_000:71_000], before), verification
    room = "no room" if len(rest) else "room"
    return f"a cache of 4 GiB, with {room} for a copy: verify takes {verifying:.2f} s, and tune {tuning:.2f} s"


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")
    print(triton_chains(), beside_a_cache(is_full=False), beside_a_cache(is_full=True), sep="\n")
