"""Times the Python module beside PyTorch's own calls, on the same tensors.

    python benchmarks/python_module.py

It needs a GPU, PyTorch and the module. docs/performance.md has the method.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import graphfuse
import torch
from peers import WORKLOADS, tensors

Work = Callable[[], object]
ROUNDS = 15


def captured(work: Work) -> Work:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def sample(work: Work, calls: int, wait: bool) -> float:
    """Microseconds a call, with or without waiting for the GPU after the last."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def race(*works: Work, wait: bool) -> list[float]:
    """Each one's median. They take turns. Without waiting, the calls are too few to fill the driver's queue."""
    calls = [int(4000 / min(sample(work, 3, True) for _ in range(3))) + 1 for work in works]
    calls = calls if wait else [min(count, 20) for count in calls]
    rounds = [[sample(work, count, wait) for work, count in zip(works, calls)] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def require_same(ours: Work, theirs: Work, outputs: list[torch.Tensor]) -> None:
    results = []
    for work in (ours, theirs):
        torch.manual_seed(0)
        for output in outputs:
            output.random_(1, 1000)
        work()
        results.append([output.clone() for output in outputs])
    if not all(map(torch.equal, *results)):
        sys.exit("graphfuse and PyTorch disagree")


def row(name: str, *cells: float) -> None:
    print(
        f"| {name} | " + " | ".join(f"{cell:.1f}" if cell >= 10 else f"{cell:.2f}" for cell in cells) + " |", flush=True
    )


def workload(name: str, dsts: list[torch.Tensor], srcs: list[torch.Tensor]) -> None:
    def prepare() -> graphfuse.Batch:
        batch = graphfuse.Batch().copy(dsts, srcs) if srcs else graphfuse.Batch().zero(dsts)
        batch.run()
        return batch

    batch = prepare()
    foreach = (lambda: torch._foreach_copy_(dsts, srcs)) if srcs else (lambda: torch._foreach_zero_(dsts))
    graphs = captured(batch.run), captured(foreach)
    require_same(*graphs, dsts)
    ours, theirs = race(*graphs, wait=True)
    our_host, replay_host, their_host = race(batch.run, batch.replay, foreach, wait=False)
    preparing = statistics.median(sample(prepare, 1, False) for _ in range(5)) / 1000
    cells = ours, theirs, theirs / ours, our_host, their_host, their_host / our_host, replay_host, preparing
    checking = statistics.median(sample(batch._entries._storages.check, 100, False) for _ in range(ROUNDS))
    row(f"{name} | {len(dsts)}", *cells, checking)


def block_copy(name: str, layers: int, shape: tuple[int, ...], pairs: list[tuple[int, int]]) -> None:
    cache = [torch.zeros(shape, dtype=torch.float16, device="cuda") for _ in range(layers)]
    blocks, on_gpu = graphfuse.BlockCopy(cache, axis=1), torch.tensor(pairs, device="cuda")
    src, dst = on_gpu.T.contiguous()

    def indexed() -> None:
        for layer in cache:
            layer[:, dst] = layer[:, src]

    works = [lambda: blocks.run(on_gpu), lambda: blocks.run(pairs), indexed]
    graphs = [captured(work) for work in works]
    require_same(graphs[0], graphs[2], cache)
    require_same(graphs[1], graphs[2], cache)
    ours, _, theirs = race(*graphs, wait=True)
    moved = 2 * len(pairs) * layers * cache[0][:, 0].nbytes
    row(name, ours, moved / ours / 1000, theirs, theirs / ours, *race(*works, wait=False))


def main() -> None:
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, "and Python", sys.version.split()[0])
    print(
        "\n| workload | tensors | replayed | foreach | ratio | host | foreach | ratio | replay | prepare | storages |"
    )
    for path in sorted(WORKLOADS.glob("*.json")):
        workload(f"`{path.stem}`", *tensors(json.loads(path.read_text())))
    workload("4 KiB fills, each in a storage of its own", [torch.empty(1024, device="cuda") for _ in range(1024)], [])

    print("\n| block copy | replayed | GB/s | indexing | ratio | host, GPU pairs | host, a list | host, indexing |")
    llama, apart = (2, 512, 16, 8, 128), [(2 * block, 2 * block + 1) for block in range(4096)]
    block_copy("32 layers, 4 pairs", 32, llama, apart[:4])
    block_copy("32 layers, 256 pairs", 32, llama, apart[:256])
    # Each block is read before it is written, so indexing gives the same result.
    block_copy("32 layers, a chain of 256", 32, llama, [(block + 1, block) for block in range(256)])
    block_copy("1 layer, 4096 pairs", 1, (2, 8192, 16, 8, 128), apart)
    block_copy("1 layer, a chain of 256", 1, llama, [(block + 1, block) for block in range(256)])
    for blocks, count in [(65_000, 32_000), (80_000, 32_000), (4_000_000, 32_000), (65_000, 1000), (4_000_000, 1000)]:
        pairs = torch.randperm(blocks)[: 2 * count].view(count, 2).tolist()
        block_copy(f"{count:,} pairs among {blocks:,} small blocks", 1, (2, blocks, 128), pairs)


if __name__ == "__main__":
    main()
