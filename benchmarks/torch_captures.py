"""Times PyTorch's captured graphs before and after `graphfuse.optimize`, and compares every byte that they leave.

    python benchmarks/torch_captures.py [PROGRAM ...]

It needs a GPU, the graphfuse module, PyTorch, torchvision, transformers and torch_geometric. Each program is built in
a process of its own, and then they are timed one at a time. docs/performance.md has the method.
"""

import ctypes
import gc
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import graphfuse
import torch
from torch_programs import PROGRAMS, Step, capture

ROUNDS = 15
ROUND_US = 4000
MOST_LAUNCHES = 200
SLEEP_CYCLES = 3_000_000
# What PyTorch instantiates with: free on launch, and use the nodes' priorities.
FLAGS = 1 | 8

cuda = ctypes.CDLL("libcuda.so.1")


@cache
def aside() -> torch.cuda.Stream:
    """The stream for copies of memory. The allocator keeps streams apart, so those lie outside what they copy."""
    return torch.cuda.Stream(priority=-1)


def segments() -> list[dict[str, Any]]:
    """All the memory that PyTorch's allocator holds for the program."""
    gc.collect()
    torch.cuda.synchronize()
    return [it for it in torch.cuda.memory_snapshot() if it["stream"] != aside().cuda_stream]


def tensors_alive() -> set[tuple[int, int]]:
    blocks = (block for segment in segments() for block in segment["blocks"])
    return {(it["address"], it["size"]) for it in blocks if it["state"] == "active_allocated"}


def view(address: int, size: int) -> torch.Tensor:
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def instantiate(graph: torch.cuda.CUDAGraph) -> ctypes.c_void_p:
    """An instance of the graph as it is now, which optimising does not replace."""
    instance, raw = ctypes.c_void_p(), ctypes.c_void_p(graph.raw_cuda_graph())
    if status := cuda.cuGraphInstantiateWithFlags(ctypes.byref(instance), raw, ctypes.c_uint64(FLAGS)):
        raise RuntimeError(f"cuGraphInstantiateWithFlags failed with {status}")
    return instance


class Pair:
    """A step's capture, instantiated as it was and as graphfuse left it."""

    def __init__(self, step: Step) -> None:
        with torch.cuda.stream(aside()):
            fresh = {block: view(*block).clone() for block in tensors_alive()}
        self.graph = capture(step)
        self.before = instantiate(self.graph)
        with torch.cuda.stream(aside()):
            # The warm-up has left the results in place, where a graph that did nothing would pass.
            for block in tensors_alive() & fresh.keys():
                view(*block).copy_(fresh[block])
            self.compare()
        self.after = ctypes.c_void_p(self.graph.raw_cuda_graph_exec())

    def compare(self) -> None:
        memory = [view(it["address"], it["total_size"]) for it in segments()]
        start, random = [segment.clone() for segment in memory], torch.cuda.get_rng_state()

        def states() -> Iterator[torch.Tensor]:
            """Each segment after the first replay from the start, and then after the second and the third."""
            torch._foreach_copy_(memory, start)
            torch.cuda.set_rng_state(random)
            for _ in range(3):
                self.graph.replay()
                yield from memory

        expected = [segment.clone() for segment in states()]
        if all(map(torch.equal, expected, start)):
            raise RuntimeError("the replay wrote nothing to compare")
        self.repeatable = all(map(torch.equal, expected, states()))
        self.facts = graphfuse.optimize(self.graph).to_dict()
        gc.collect()
        self.identical = all(map(torch.equal, expected, states()))


def outcome(step: Step, pair: Pair) -> str:
    if pair.repeatable:
        return "identical" if pair.identical else "DIFFERENT"
    # Some kernels sum in no fixed order, so the original differs from itself.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    strict = Pair(step)
    return "NOT REPEATABLE" if not strict.repeatable else f"{outcome(step, strict)}*"


def microseconds(instance: ctypes.c_void_p, launches: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch, stream = cuda.cuGraphLaunch, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    # The launches queue up behind a wait, so that Python's time to make them does not count.
    torch.cuda._sleep(SLEEP_CYCLES)
    status = launch(instance, stream)
    start.record()
    for _ in range(launches):
        status |= launch(instance, stream)
    end.record()
    end.synchronize()
    if status:
        raise RuntimeError("cuGraphLaunch failed")
    return float(start.elapsed_time(end)) * 1000 / launches


def race(*instances: ctypes.c_void_p) -> list[float]:
    """Each instance's median time for a launch. They take turns, so that a drifting clock slows all alike."""
    with torch.cuda.stream(torch.cuda.Stream()):
        launches = [min(MOST_LAUNCHES, 2 + int(ROUND_US / microseconds(it, 5))) for it in instances]
        rounds = [list(map(microseconds, instances, launches)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def work(name: str) -> None:
    """Prepares one program, says so, and times it when told to."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        step = PROGRAMS[name]()
    pair = Pair(step)
    result = outcome(step, pair)
    torch.cuda.synchronize()
    print("ready", flush=True)
    input()
    before, after = race(pair.before, pair.after)
    print(json.dumps({**pair.facts, "before": before, "after": after, "bytes": result}), flush=True)
    # Leaving now would disturb the next program's timing.
    sys.stdin.read()


def row(name: str, it: dict[str, Any]) -> str:
    kinds = " / ".join(str(it["kinds"][kind]) for kind in ("kernel", "memset", "memcpy"))
    before, after = it["before"], it["after"]
    times = f"{before:.1f} | {after:.1f} | {before / after:.3f}× | {before - after:.1f}"
    return f"| `{name}` | {kinds} | {it['nodes_after']} | {times} | {it['estimated_saving_us']:.1f} | {it['bytes']} |"


def ask(worker: Any) -> Any:
    """Has a worker time its program. `None` if it fails."""
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or "null")


def main(names: list[str]) -> bool:
    if unknown := set(names) - set(PROGRAMS):
        sys.exit(f"no such program: {', '.join(unknown)}\nhelp: choose from {', '.join(PROGRAMS)}")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {name: subprocess.Popen([sys.executable, __file__, "--work", name], **pipes) for name in names}
    ready = {name: worker.stdout is not None and "ready\n" in worker.stdout for name, worker in workers.items()}
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Times are in µs.\n")
    print("| program | kernels / fills / copies | nodes after | before | after | gain | saved | estimate | bytes |")
    print("|---" * 9 + "|")
    good = True
    for name, worker in workers.items():
        result = ask(worker) if ready[name] else None
        print(row(name, result) if result else f"| `{name}` | failed |", flush=True)
        good &= result is not None and result["bytes"].startswith("identical")
    for worker in workers.values():
        worker.terminate()
    print("\n* Compared on a second capture, under torch.use_deterministic_algorithms.")
    return good


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2])
    else:
        sys.exit(0 if main(sys.argv[1:] or list(PROGRAMS)) else 1)
