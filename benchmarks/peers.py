"""Times graphfuse beside CUB and PyTorch's `_foreach` functions, each replayed from a graph.

    python benchmarks/peers.py target/release/graphfuse

It needs a GPU, PyTorch and nvcc. docs/performance.md has the method.
"""

import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
WORKLOADS = HERE.parent / "crates/graphfuse-cli/workloads"
EVEN = {"16x4KiB": (16, 4096), "65536x64B": (65536, 64), "1024x32KiB": (1024, 32768), "512x1MiB": (512, 1 << 20)}

Plan = dict[str, Any]


def even_plan(count: int, size: int, copies: bool) -> Plan:
    offsets = range(0, count * (size + 128), size + 128)
    buffers = {name: {"bytes": offsets.stop} for name in ("a", "b")}
    fills = [{"memset": {"dst": "a", "offset": at, "element_size": 4, "width": size // 4}} for at in offsets]
    moves = [{"memcpy": {"dst": "a", "dst_offset": at, "src": "b", "src_offset": at, "width": size}} for at in offsets]
    return {"buffers": buffers, "nodes": moves if copies else fills}


def tensors(plan: Plan) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Each node's destination and, for copies, source, as rows of 4-byte words."""
    memory = {
        name: torch.randint(1, 1 << 30, (buffer["bytes"] // 4,), dtype=torch.int32, device="cuda")
        for name, buffer in plan["buffers"].items()
    }

    def side(name: str, offset: int, row: int, height: int, pitch: int) -> torch.Tensor:
        return memory[name].as_strided((height, row // 4), (pitch // 4, 1), offset // 4).squeeze(0)

    dsts, srcs = [], []
    for node in plan["nodes"]:
        if fill := node.get("memset"):
            row = fill["width"] * fill.get("element_size", 1)
            dsts.append(side(fill["dst"], fill.get("offset", 0), row, fill.get("height", 1), fill.get("pitch", row)))
        else:
            copy = node["memcpy"]
            dsts.append(side(copy["dst"], copy.get("dst_offset", 0), copy["width"], 1, 0))
            srcs.append(side(copy["src"], copy.get("src_offset", 0), copy["width"], 1, 0))
    return dsts, srcs


def with_cub(cub: ctypes.CDLL, dsts: list[torch.Tensor], srcs: list[torch.Tensor]) -> Callable[[], None]:
    def rows(tensor: torch.Tensor) -> list[int]:
        count, pitch = (1, 0) if tensor.dim() == 1 else (len(tensor), 4 * tensor.stride(0))
        return [tensor.data_ptr() + pitch * row for row in range(count)]

    to = [row for dst in dsts for row in rows(dst)]
    sizes = [(4 if srcs else 1) * dst.shape[-1] for dst in dsts for _ in rows(dst)]
    source = torch.tensor([src.data_ptr() for src in srcs]) if srcs else torch.zeros(len(to), dtype=torch.int32)
    arrays = [source.cuda(), torch.tensor(to).cuda(), torch.tensor(sizes, dtype=torch.int32).cuda()]
    needed = ctypes.c_size_t()

    def call(scratch: int) -> None:
        pointers = [ctypes.c_void_p(array.data_ptr()) for array in arrays]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        function = cub.copy if srcs else cub.fill
        if status := function(ctypes.c_void_p(scratch), ctypes.byref(needed), *pointers, len(to), stream):
            sys.exit(f"CUB failed with status {status}")

    call(0)
    scratch = torch.empty(needed.value, dtype=torch.uint8, device="cuda")
    return lambda: call(scratch.data_ptr())


def replay_time(work: Callable[[], object], dsts: list[torch.Tensor], srcs: list[torch.Tensor]) -> float:
    """Median microseconds a replay, by the method of `graphfuse bench`."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    dsts[-1].fill_(-1)
    samples, repeats = [], 1
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(repeats):
            graph.replay()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / repeats)
        repeats = int(0.004 / samples[-1]) + 1
    if not (dsts[-1] == (srcs[-1] if srcs else 0)).all():
        sys.exit("a peer did not do the work")
    return statistics.median(samples[3:]) * 1e6


def compare(command: str, cub: ctypes.CDLL, path: Path) -> None:
    report = subprocess.check_output([command, "bench", str(path), "--device", "cuda", "--json"])
    result = json.loads(report)["results"][0]
    ours, nodes = result["fused_us"], min(filter(None, (result["chain_us"], result["parallel_us"])))
    dsts, srcs = tensors(json.loads(path.read_text()))
    foreach = (lambda: torch._foreach_copy_(dsts, srcs)) if srcs else (lambda: torch._foreach_zero_(dsts))
    peers = [replay_time(work, dsts, srcs) for work in (with_cub(cub, dsts, srcs), foreach)]
    times = "".join(f"{time:13.2f}" for time in (ours, nodes, *peers))
    print(f"{path.stem:18}{times}{min(nodes, *peers) / ours:13.2f}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/cub.so"
        flags = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, str(HERE / "cub.cu"), "-o", library], check=True)
        for kind in ("fill", "copy"):
            for name, (count, size) in EVEN.items():
                Path(folder, f"{kind}-{name}.json").write_text(json.dumps(even_plan(count, size, kind == "copy")))
        print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
        columns = ("graphfuse_us", "nodes_us", "cub_us", "foreach_us", "speedup")
        print(f"{'name':18}" + "".join(f"{column:>13}" for column in columns))
        for path in sorted(WORKLOADS.glob("*.json")) + sorted(Path(folder).glob("*.json")):
            compare(sys.argv[1], ctypes.CDLL(library), path)


if __name__ == "__main__":
    main()
