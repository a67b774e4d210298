"""What PyTorch's caching allocator holds, and what it did during a capture."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch

from ._tensors import Span

_STAMP = "graphfuse "
# It runs on from capture to capture, since a thread keeps its last stamp.
_clock = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Allocator:
    segments: list[Span]
    blocks: list[Span]
    changes: list[tuple[int, Span, bool]]
    """When each block was allocated or freed, and whether it was allocated."""


def read_allocator(device: int, snapshot: dict[str, Any] | None = None) -> Allocator:
    segments = [it for it in (snapshot or torch.cuda.memory._snapshot())["segments"] if it["device"] == device]
    blocks = (it for segment in segments for it in segment["blocks"] if it["state"] == "active_allocated")
    return Allocator(
        [(it["address"], it["total_size"]) for it in segments], [(it["address"], it["size"]) for it in blocks], []
    )


def large_pool(device: int) -> tuple[int, int, int]:
    stats = torch._C._cuda_memoryStats(device)
    reserved, allocated, segments = (
        stats[it]["large_pool"]["current"] for it in ("reserved_bytes", "allocated_bytes", "segment")
    )
    return reserved, allocated, segments


class History:
    """Has the allocator note each block with the time on a clock of ours. A history of the user's goes on."""

    def __init__(self, device: int) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise RuntimeError(f"PyTorch's allocator is {backend}, which keeps no history\nhelp: use the default one")
        self._device, self._start = device, next(_clock)
        self._stamp, self._metadata = torch._C._cuda_setMemoryMetadata, torch._C._cuda_getMemoryMetadata()
        self._is_ours = not torch._C._cuda_isHistoryEnabled()
        if self._is_ours:
            torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)
        else:
            # If this entry is still there at the end, so are all after it.
            self.tick()
            torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(1, device))

    def tick(self) -> int:
        now = next(_clock)
        self._stamp(f"{_STAMP}{now}")
        return now - self._start

    def read(self, snapshot: dict[str, Any]) -> Allocator:
        allocator, now, is_whole = read_allocator(self._device, snapshot), 0, self._is_ours
        for entry in snapshot["device_traces"][self._device]:
            if (stamp := entry["user_metadata"]).startswith(_STAMP):
                now = max(now, int(stamp[len(_STAMP) :]) - self._start)
            if now and entry["action"] in ("alloc", "free_requested"):
                is_whole |= now == 1 and entry["action"] == "alloc"
                allocator.changes.append((now, (entry["addr"], entry["size"]), entry["action"] == "alloc"))
        if not is_whole or not torch._C._cuda_isHistoryEnabled():
            raise RuntimeError(
                "the allocator's history, which the program records too, does not reach over the whole capture\n"
                "help: give _record_memory_history more entries, and all actions"
            )
        return allocator

    def close(self) -> None:
        self._stamp(self._metadata)
        if self._is_ours:
            torch.cuda.memory._record_memory_history(None)
