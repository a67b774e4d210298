"""Times work that changes on every step, or reaches the host, beside each way that PyTorch has to do it.

    python benchmarks/changing_steps.py [inputs] [swaps] [new_tensors] [gradients] [beams] [resets]

It needs a GPU, PyTorch and the module. docs/performance.md has the method.
"""

import itertools
import json
import sys

import graphfuse
import torch
from peers import WORKLOADS, tensors
from python_module import Work, captured, race, require_same

DTYPES = [torch.int32, torch.int64, torch.float32, torch.float16]


def report(name: str, ours: Work, peers: dict[str, Work], *, wait: bool, unit: str = "") -> float:
    mine, *theirs = race(ours, *peers.values(), wait=wait)
    others = ", ".join(f"{peer} {time:.1f}" for peer, time in zip(peers, theirs))
    print(f"| {name}{unit} | {mine:.1f} | {min(theirs):.1f} | {min(theirs) / mine:.2f}× | {others} |", flush=True)
    return mine


def called_and_replayed(name: str, ours: Work, peers: dict[str, Work], outputs: list[torch.Tensor]) -> float:
    for peer in peers.values() if outputs else ():
        require_same(ours, peer, outputs)
    report(name, ours, peers, wait=True, unit=", called")
    return report(name, captured(ours), {k: captured(it) for k, it in peers.items()}, wait=True, unit=", replayed")


def small_inputs(dtypes: list[torch.dtype], device: str) -> list[torch.Tensor]:
    made = [torch.randint(99, [64 << at % 5], device=device).to(dtypes[at % len(dtypes)]) for at in range(24)]
    return [it.pin_memory() for it in made] if device == "cpu" else made


def copies(dst: list[torch.Tensor], src: list[torch.Tensor]) -> dict[str, Work]:
    return {
        "`copy_`": lambda: [a.copy_(b, non_blocking=True) for a, b in zip(dst, src)],
        "`_foreach_copy_`": lambda: torch._foreach_copy_(dst, src, non_blocking=True),
    }


def waited(work: Work) -> Work:
    return lambda: (work(), torch.cuda.synchronize())


def inputs() -> None:
    host, gpu = small_inputs(DTYPES, "cpu"), small_inputs(DTYPES, "cuda")
    for name, dst, src in [("24 inputs from pinned memory", gpu, host), ("24 results to it", host, gpu)]:
        batch, peers = graphfuse.Batch().copy(dst, src), copies(dst, src)
        require_same(waited(batch.run), waited(peers["`copy_`"]), dst)
        called_and_replayed(name, batch.run, peers, [])


def swaps() -> None:
    shape, pairs = (2, 32, 16, 8, 128), torch.stack([torch.randperm(32)[:16] for _ in range(2)], 1)
    gpu, other = ([torch.rand(shape, device="cuda").half() for _ in range(32)] for _ in range(2))
    host = [it.cpu().pin_memory() for it in other]
    for name, dst, src in [("to pinned memory", host, gpu), ("from it", gpu, host), ("on the GPU", other, gpu)]:
        swap(f"16 blocks of 32 layers {name}", dst, src, pairs)


def swap(name: str, dst: list[torch.Tensor], src: list[torch.Tensor], pairs: torch.Tensor) -> None:
    blocks, listed, (of, to) = graphfuse.BlockCopy(dst, 1, source=src), pairs.tolist(), pairs.cuda().T
    # PyTorch's views are made beforehand, though a server's pairs change on every step.
    views = [
        [half[pair[side]] for layer in cache for half in layer for pair in listed]
        for side, cache in [(1, dst), (0, src)]
    ]
    peers, ours = {"`_foreach_copy_`": copies(*views)["`_foreach_copy_`"]}, lambda: blocks.run(listed)
    if dst[0].is_cuda and src[0].is_cuda:
        peers["indexing"] = lambda: [a.index_copy_(1, to, b.index_select(1, of)) for a, b in zip(dst, src)]
    require_same(waited(ours), waited(peers["`_foreach_copy_`"]), dst[:2])
    time = called_and_replayed(name, ours, peers, [])
    size = sum(it.nbytes for it in views[0])
    whole = [torch.empty(size, dtype=torch.uint8, device=it.device, pin_memory=it.is_cpu) for it in (dst[0], src[0])]
    (link,) = race(lambda: whole[0].copy_(whole[1], non_blocking=True), wait=True)
    print(f"| the same, against one contiguous copy | {time:.1f} | {link:.1f} | {link / time:.2f}× | |")


def new_tensors() -> None:
    for name, dtypes in [("four dtypes", DTYPES), ("one dtype", DTYPES[:1])]:
        static = small_inputs(dtypes, "cuda")
        for sets, where in [(2, "addresses that come back"), (16, "ever new addresses")]:
            fresh(f"24 new tensors of {name}, at {where}", static, [small_inputs(dtypes, "cuda") for _ in range(sets)])


def fresh(name: str, static: list[torch.Tensor], sets: list[list[torch.Tensor]]) -> None:
    new = itertools.cycle(sets).__next__
    peers: dict[str, Work] = {"`_foreach_copy_`": lambda: torch._foreach_copy_(static, new())}
    report(name, graphfuse.Batch(follow=True).copy(static, new).run, peers, wait=False, unit=", following")
    report(name, lambda: graphfuse.Batch().copy(static, new()).run(), peers, wait=False, unit=", used once")


def gradients() -> None:
    like = tensors(json.loads((WORKLOADS / "resnet50-zero.json").read_text()))[0]
    for sets, where in [(2, "addresses that come back"), (8, "ever new addresses")]:
        new = itertools.cycle([[torch.ones(it.shape, device="cuda") for it in like] for _ in range(sets)]).__next__
        peers: dict[str, Work] = {"`_foreach_zero_`": lambda new=new: torch._foreach_zero_(new())}
        report(f"ResNet-50's gradients, at {where}", graphfuse.Batch(follow=True).zero(new).run, peers, wait=False)


def beams() -> None:
    for length in (32, 256, 2048):
        layers = [torch.rand(8, 8, length, 128, device="cuda").half() for _ in range(32)]
        reorder(
            f"8 beams of {length} tokens in 32 layers", layers, torch.tensor([1, 0, 0, 2, 2, 2, 7, 4], device="cuda")
        )


def reorder(name: str, layers: list[torch.Tensor], parents: torch.Tensor) -> None:
    blocks = graphfuse.BlockCopy(layers)
    in_place: Work = lambda: [it.copy_(it.index_select(0, parents)) for it in layers]
    require_same(lambda: blocks.gather(parents), in_place, layers)
    peers = {"in place": in_place, "to new tensors": lambda: [it.index_select(0, parents) for it in layers]}
    called_and_replayed(name, lambda: blocks.gather(parents), peers, [])


def resets() -> None:
    for count, share in [(4096, 0.05), (65536, 0.05), (4096, 1), (65536, 1)]:
        reset(count, share)


def reset(count: int, share: float) -> None:
    state = [torch.rand(count, width, device="cuda") for width in (1, 1, 1, 3, 4, 7, 12, 13, 24, 48) * 2]
    sources = [0.0] * 10 + [torch.rand_like(it[0]) for it in state[10:]]
    blocks, mask = graphfuse.BlockCopy(state, source=sources), torch.rand(count, device="cuda") < share

    def plain() -> None:
        for it, source in zip(state, sources):
            it.copy_(torch.where(mask[:, None], source, it))

    peers = {"`where`": plain, "`torch.compile`": torch.compile(plain, fullgraph=True, dynamic=False)}
    called_and_replayed(f"{share:.0%} of {count:,} environments", lambda: blocks.where(mask), peers, state)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    print("| job | graphfuse | PyTorch's best | ratio | its forms |\n|---|--:|--:|--:|---|")
    for job in (inputs, swaps, new_tensors, gradients, beams, resets):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            job()
