"""Noticing that PyTorch has moved or freed a storage's bytes, which holding the storage does not prevent."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterable

from . import _native
from ._arrays import Array
from ._errors import invalid


class Storages:
    """The storages under some tensors, as they were when those were read."""

    def __init__(self) -> None:
        self._arrays: list[tuple[Array, int | None]] = []
        self._watched: set[tuple[int, int, int]] = set()
        self._watch: _native.Watch | None = _native.Watch()

    def add(self, arrays: Iterable[tuple[Array, int | None]]) -> None:
        """Each array comes with the number of its entry, if it has one."""
        new = [(array, entry) for array, entry in arrays if array.storage and not array.is_empty]
        states = {(array.owner._cdata, *array.storage[:2]) for array, _ in new if array.storage} - self._watched
        self._arrays += new
        self._watched |= states
        if states and self._watch and (offsets := field_offsets()):
            self._watch.add([(own + at, value) for own, *fields in states for at, value in zip(offsets, fields)])
        elif states:
            self._watch = None

    def check(self) -> None:
        if self._watch and self._watch.is_unchanged():
            return
        for array, entry in self._arrays:
            if array.storage and (
                array.owner.data_ptr() != array.storage.start or array.owner.nbytes() < array.storage.used
            ):
                place = array.name if entry is None else f"entry {entry}: {array.name}"
                raise invalid(
                    f"{place}, of shape {array.shape} and dtype {array.dtype_name}, has lost the memory that it had: "
                    "its storage was moved or freed, as by resize_, share_memory_ or being sent to another process",
                    "do that first, or make a new one from the tensors as they are now",
                )


@functools.cache
def field_offsets() -> tuple[int, int] | None:
    """Where PyTorch's C++ object for a storage keeps its address and its size, if a sample shows that."""
    sample = sys.modules["torch"].UntypedStorage(12345, device="cpu")
    words = list((ctypes.c_uint64 * 8).from_address(sample._cdata))
    if sample.data_ptr() in words and sample.nbytes() in words:
        return 8 * words.index(sample.data_ptr()), 8 * words.index(sample.nbytes())
    return None
