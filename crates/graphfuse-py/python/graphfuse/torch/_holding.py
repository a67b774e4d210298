"""Keeping dead temporaries a little longer.

The allocator gives a freed block to the very next operator, which must then wait for the block's last reader.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch

MIB = 1 << 20
# A storage that is still alive this many operators after its last use has no reader left to wait for.
_WATCHED_OPERATORS = 24
LIMITS = [8 * MIB, 12 * MIB]


class Holder:
    """Holds the storages that have died most recently, up to a limit for small blocks and one for large ones."""

    def __init__(self, extra_memory: int | None, reserved: Callable[[], int]) -> None:
        self._users = torch._C._storage_Use_Count
        self._limits = [0, 0] if extra_memory == 0 else list(LIMITS)
        self._now = 0
        self._alive: dict[int, tuple[Any, int]] = {}
        self._dead: list[collections.deque[tuple[Any, int]]] = [collections.deque(), collections.deque()]
        self._bytes = [0, 0]

    def note(self, tensors: Iterable[Any]) -> None:
        """An operator has used them."""
        self._now += 1
        for tensor in tensors:
            storage = tensor.untyped_storage()
            size = storage.nbytes()
            if size <= self._limits[size > MIB]:
                self._alive[storage._cdata] = storage, self._now

    def make_room(self) -> None:
        """Comes before whatever may allocate."""
        users, oldest = self._users, self._now - _WATCHED_OPERATORS
        for key in [key for key, (_, used) in self._alive.items() if used < oldest or users(key) == 1]:
            storage, _ = self._alive.pop(key)
            if users(key) == 1:
                size = max(storage.nbytes(), 512)
                self._dead[size > MIB].append((storage, size))
                self._bytes[size > MIB] += size
        for kind, dead in enumerate(self._dead):
            while self._bytes[kind] > self._limits[kind]:
                self._bytes[kind] -= dead.popleft()[1]

    def release(self) -> None:
        self._alive.clear()
        for dead in self._dead:
            dead.clear()
