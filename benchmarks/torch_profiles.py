"""Compares `CUDAGraph.profile` with PyTorch's profiler, kernel by kernel, and times replays before and after it.

python benchmarks/torch_profiles.py PROGRAM ...
"""

import statistics
import sys

import graphfuse.torch
import torch
from torch_graphs import Captured, microseconds
from torch_programs import PROGRAMS, warm_up

REPLAYS = 5
SHORTEST_US = 5


def profilers_times(it: Captured) -> list[float]:
    """Those of a graph that is one chain."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPLAYS):
            it.graph.replay()
        torch.cuda.synchronize()
    events = [it.time_range for it in profiler.events() if it.device_type == torch.autograd.DeviceType.CUDA]
    times = [event.elapsed_us() for event in sorted(events, key=lambda event: event.start)]
    each = len(times) // REPLAYS
    return [statistics.median(times[at::each]) for at in range(each)]


def compare(name: str, theirs: Captured, ours: Captured) -> list[tuple[float, float]]:
    before = min(microseconds(ours, 5) for _ in range(5))
    profile = ours.graph.profile().to_dict()
    after = min(microseconds(ours, 5) for _ in range(5))
    found = [node["time_us"] for node in (profile["before"] or profile)["nodes"]]
    # A replay that draws random numbers begins with two kernels that are not the graph's.
    pairs = list(zip(found, profilers_times(theirs)[-len(found) :], strict=True))
    errors = sorted(abs(found / expected - 1) for found, expected in pairs if expected > SHORTEST_US)
    within, typical = sum(it <= 0.1 for it in errors) / len(errors), statistics.median(errors)
    print(f"| `{name}` | {len(errors)} | {within:.0%} | {typical:.1%} | {errors[-1]:.0%} | {after / before:.3f}× |")
    return pairs


if __name__ == "__main__":
    print(
        "| program | kernels over 5 µs | within 10% | median error | largest | replays afterwards |\n"
        + "|---" * 6
        + "|"
    )
    for name in sys.argv[1:]:
        with torch.device("cuda"):
            step = PROGRAMS[name]()
        stream = warm_up(step)
        theirs, ours = (Captured(kind(), step, stream) for kind in (torch.cuda.CUDAGraph, graphfuse.torch.CUDAGraph))
        ours.graph.tune()
        compare(name, theirs, ours)
