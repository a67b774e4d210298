"""Memory that is handed on behind a graph's back: to the graphs that share its pool, and by clearing workspaces."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ._allocator import Allocator
from ._borrowed import StaleMemoryError, Use

_replays = itertools.count(1)
_pools: dict[tuple[int, ...], list[weakref.ref[Member]]] = {}
_workspaces: weakref.WeakValueDictionary[int, Workspace] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Handover:
    """A block that one graph writes and a later one reads, and that `others` use for something else."""

    storage: Any
    span: tuple[int, int]
    use: Use
    producer: weakref.ref[Member]
    others: list[weakref.ref[Member]]


class Member:
    """One of the graphs of a pool. `inputs` are as `Borrowed.shared`."""

    def __init__(self, pool: tuple[int, ...], line: str, allocator: Allocator, inputs: dict[int, tuple[Any, int, Use]]):
        self.line, self.replayed = line, 0
        self._handovers: list[_Handover] = []
        self._results: set[int] = set()
        for _, (start, _), allocates in allocator.changes:
            (self._results.add if allocates else self._results.discard)(start)
        blocks = sorted((start, start + size) for _, (start, size), allocates in allocator.changes if allocates)
        self._starts, self._reach = [it[0] for it in blocks], list(itertools.accumulate((it[1] for it in blocks), max))

        members = [it for ref in _pools.get(pool, []) if (it := ref())]
        for start, (storage, size, use) in inputs.items():
            span = start, start + size
            users = [it for it in members if it._allocates(span)]
            if users and start in users[-1]._results:
                earlier = [weakref.ref(it) for it in users[:-1]]
                self._handovers.append(_Handover(storage, span, use, weakref.ref(users[-1]), earlier))
        for member in members:
            for handover in member._handovers:
                handover.others += [weakref.ref(self)] * self._allocates(handover.span)
        for stale in [key for key, refs in _pools.items() if not any(ref() for ref in refs)]:
            del _pools[stale]
        _pools[pool] = [weakref.ref(it) for it in (*members, self)]
        for member in (*members, self):
            member._gather()

    def _allocates(self, span: tuple[int, int]) -> bool:
        at = bisect.bisect_left(self._starts, span[1])
        return at > 0 and self._reach[at - 1] > span[0]

    def _gather(self) -> None:
        """Thousands of blocks pass between the same few graphs, so each such pair is looked at once."""
        pairs: dict[tuple[weakref.ref[Member], weakref.ref[Member]], list[_Handover]] = {}
        for it in self._handovers:
            for other in it.others:
                pairs.setdefault((it.producer, other), []).append(it)
        self._pairs = list(pairs.items())

    def check(self) -> None:
        for (producer, other), handovers in self._pairs:
            if (first := producer()) and (second := other()) and second.replayed > first.replayed > 0:
                # The program may have filled a tensor that it still has.
                for it in (it for it in handovers if it.storage.expired()):
                    raise StaleMemoryError(
                        f"{it.use} comes from the graph captured at {first.line}, and the one captured at {second.line} "
                        "has used its memory since\n"
                        "help: replay the graphs of one pool in the order of their captures, or give each its own pool"
                    )

    def note_replay(self) -> None:
        self.replayed = next(_replays)


class Workspace:
    """A library's block, which no tensor holds. Once that lets go of it, this takes the same block."""

    def __init__(self, device: int, stream: int, start: int, size: int) -> None:
        self._device, self._stream, self._start, self._size = device, stream, start, size
        self._taken: Any = None
        self.is_lost = False

    def take(self, live: set[int]) -> None:
        if self._start in live or self._taken is not None or self.is_lost:
            return
        with torch.cuda.stream(
            torch.cuda.ExternalStream(self._stream, self._device)
            if self._stream
            else torch.cuda.default_stream(self._device)
        ):
            # Each miss stays allocated meanwhile, so that the next try gets another block.
            misses: list[Any] = []
            while self._taken is None and len(misses) < 16:
                misses.append(torch.empty(self._size, dtype=torch.uint8, device=self._device))
                self._taken = misses[-1] if misses[-1].data_ptr() == self._start else None
        self.is_lost = self._taken is None


def workspaces(segments: list[dict[str, Any]], starts: list[int]) -> list[Workspace]:
    """Those of the blocks at `starts` that lie in no graph's pool."""
    found, wanted = [], set(starts)
    for segment in (it for it in segments if wanted and not any(it["segment_pool_id"])):
        for start, size in ((it["address"], it["size"]) for it in segment["blocks"] if it["address"] in wanted):
            if (known := _workspaces.get(start)) is None or known.is_lost:
                known = _workspaces[start] = Workspace(segment["device"], segment["stream"], start, size)
            found.append(known)
            _watch_clearing()
    return found


@functools.cache
def _watch_clearing() -> None:
    """`torch.compile` clears cuBLAS's workspaces around each of its captures, whoever else has captured them."""
    clear: Callable[[], None] = torch._C._cuda_clearCublasWorkspaces

    def live_blocks() -> set[int]:
        blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
        return {it["address"] for it in blocks if it["state"] == "active_allocated"}

    def clear_and_take() -> None:
        exposed = [it for it in _workspaces.values() if it._taken is None and not it.is_lost]
        before = live_blocks() if exposed else set()
        clear()
        live = live_blocks() if exposed else set()
        for workspace in exposed:
            if workspace._start in before:
                workspace.take(live)

    torch._C._cuda_clearCublasWorkspaces = clear_and_take
