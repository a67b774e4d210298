"""Keeping dead temporaries a little longer.

The allocator gives a freed block to the very next operator, which must then wait for the block's last reader.

Blocks of up to 1 MiB have segments of 2 MiB, so holding some costs little more than their bytes. Holding a larger one
changes where later ones fall, which can cost a whole segment. So those are held only while the pool has room and has no
segment that the limit could not pay for, and never again once it has grown meanwhile.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

from .._pytorch import span_of_storage, storage_span, storage_users

MIB = 1 << 20
# Holding more loses as much in the GPU's cache as it wins.
_DEFAULT = 32 * MIB
_SMALL_SEGMENT, _LEAST_LARGE_SEGMENT = 2 * MIB, 20 * MIB
# A storage that is still alive this many operators after its last use has no reader left to wait for.
_WATCHED_OPERATORS = 24


class _Dead:
    def __init__(self, limit: int) -> None:
        self.limit, self.bytes = limit, 0
        self.storages: collections.deque[tuple[Any, int]] = collections.deque()

    def trim(self, limit: int) -> None:
        while self.bytes > limit:
            self.bytes -= self.storages.popleft()[1]


class Holder:
    """`large_pool` gives the allocator's reserved bytes, allocated bytes and segments for large blocks."""

    def __init__(self, extra_memory: int | None, large_pool: Callable[[], tuple[int, int, int]]) -> None:
        extra = _DEFAULT if extra_memory is None else extra_memory
        self._largest = extra - extra // 4 - 2 * _SMALL_SEGMENT
        self._small = _Dead(extra // 4 if extra >= 4 * _SMALL_SEGMENT else 0)
        self._large = _Dead(self._largest * 3 // 5 if self._largest >= _LEAST_LARGE_SEGMENT else 0)
        self._large_pool = large_pool
        self._first = self._last = large_pool()
        self._now = 0
        self._alive: dict[int, tuple[Any, int, int]] = {}

    def note(self, tensors: Iterable[Any], results: Iterable[Any]) -> None:
        """An operator has used the tensors, and returned the results."""
        self._now += 1
        if self._now == 1:
            # The figures count every pool, and a step often begins by freeing the gradients of another.
            self._first = self._first[0], min(self._first[1], self._large_pool()[1]), 0
        if self._large.limit and any(it.nbytes > self._largest for it in results):
            self._large.limit = 0
        self.watch(it.untyped_storage() for it in tensors if self.may_hold(storage_span(it)[1]))

    def may_hold(self, size: int) -> bool:
        return 0 < size <= (self._large if size > MIB else self._small).limit

    def watch(self, storages: Iterable[Any]) -> None:
        for storage in storages:
            if self.may_hold(size := storage.nbytes()):
                self._alive[storage._cdata] = storage, size, self._now

    def make_room(self) -> list[int]:
        """Comes before whatever may allocate. Gives the addresses of the storages that it has just found dead."""
        found = []
        users, oldest, had_large = storage_users, self._now - _WATCHED_OPERATORS, bool(self._large.bytes)
        for key in [key for key, it in self._alive.items() if it[2] < oldest or users(key) == 1]:
            storage, size, _ = self._alive.pop(key)
            if users(key) == 1:
                dead, size = self._large if size > MIB else self._small, size + -size % 512
                dead.storages.append((storage, size))
                dead.bytes += size
                found.append(span_of_storage(storage)[0])
            del storage
        self._small.trim(self._small.limit)
        if self._large.bytes:
            reserved, allocated, segments = now = self._large_pool()
            grown, more, self._last = reserved - self._last[0], segments - self._last[2], now
            if grown > (0 if had_large else self._largest * max(more, 1)):
                self._large.limit = 0
            free = reserved - self._first[0] - (allocated - self._first[1])
            self._large.trim(self._large.limit if free >= _LEAST_LARGE_SEGMENT else 0)
        return found

    def release(self) -> None:
        self._alive.clear()
        self._small.trim(0)
        self._large.trim(0)
