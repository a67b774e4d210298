"""The memory that a graph uses and does not own: holding it, and noticing when the program has left it behind."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _native
from .._pools import Segments
from .._storages import field_offsets, find_word, word


class StaleMemoryError(RuntimeError):
    """A replay would use memory that no longer holds what the program thinks it does. Nothing was launched."""


@dataclasses.dataclass(frozen=True)
class Use:
    """A tensor, and the first operator that used it."""

    shape: tuple[int, ...]
    dtype: object
    operator: str
    line: str

    def __str__(self) -> str:
        return f"a tensor of shape {self.shape} and dtype {self.dtype}, which {self.operator} uses {self.line},"


@dataclasses.dataclass(slots=True)
class _Storage:
    held: Any
    start: int
    size: int
    use: Use
    needs_owner: bool
    """Whether the program must still have a tensor on it."""


class Borrowed:
    """`segments` are as when the capture began. `pool` is the graph's own, if it shares one."""

    def __init__(self, segments: Segments, pool: tuple[int, ...] | None) -> None:
        self._segments, self._pool = segments, pool if pool and any(pool) else None
        self._storages: dict[int, _Storage] = {}
        # Each is a weak reference, the tensor's place, and its use.
        self._tensors: dict[int, tuple[Any, tuple[int, ...], Use]] = {}
        self._watch: _native.Watch | None = None
        self.shared: dict[int, tuple[Any, int, Use]] = {}
        """By address, a weak reference to each storage in the graph's own pool, its size and its use."""

    def note(self, tensor: Any, operator: str, line: str) -> None:
        for part in _parts(tensor):
            root = part if part._base is None else part._base
            if not part.numel() or root._cdata in self._tensors:
                continue
            use = Use(tuple(root.shape), root.dtype, operator, line)
            if self._borrow(part.untyped_storage(), use, part.is_cpu and part.is_pinned()):
                self._tensors[root._cdata] = torch._C._WeakTensorRef(root), _place(root._cdata), use

    def note_storage(self, storage: Any, use: Use) -> None:
        """For a batch, which may have been the storage's only owner all along."""
        is_new = storage._cdata not in self._storages
        if self._borrow(storage, use, not storage.is_cuda) and is_new:
            self._storages[storage._cdata].needs_owner &= torch._C._storage_Use_Count(storage._cdata) > 1

    def _borrow(self, storage: Any, use: Use, is_pinned: bool) -> bool:
        start = storage.data_ptr()
        pool = self._segments.pool_of(start)
        # Otherwise the capture has allocated it, or has read its value.
        if pool is None and (storage.resizable() if storage.is_cuda else not is_pinned):
            return False
        if pool and pool == self._pool:
            self.shared.setdefault(start, (StorageWeakRef(storage), storage.nbytes(), use))
            return False
        # Another graph goes on writing its outputs, and another library's array outlives a tensor over it.
        needs_owner = storage.resizable() and not (pool and any(pool))
        self._storages.setdefault(storage._cdata, _Storage(storage, start, storage.nbytes(), use, needs_owner))
        return True

    def seal(self) -> None:
        """Comes once the capture has ended."""
        for it in self._storages.values():
            # Pinned memory that the step made for itself is a constant.
            it.needs_owner &= it.held.is_cuda or torch._C._storage_Use_Count(it.held._cdata) > 1

    def accept_dropped(self) -> None:
        for it in self._storages.values():
            it.needs_owner &= torch._C._storage_Use_Count(it.held._cdata) > 1
        self._tensors = {key: it for key, it in self._tensors.items() if _place(key) == it[1]}
        self._watch = None

    def check(self) -> None:
        if self._watch and self._watch.is_unchanged():
            return
        accept = "If the graph should go on with the old contents, call graph.accept_dropped()"
        for it in self._storages.values():
            if it.held.data_ptr() != it.start or it.held.nbytes() < it.size:
                raise StaleMemoryError(
                    f"{it.use} has lost the memory that it had: its storage was resized or moved\n"
                    "help: give it its largest size before the capture, or capture again"
                )
        self._tensors = {key: it for key, it in self._tensors.items() if not it[0].expired()}
        for key, (_, place, use) in self._tensors.items():
            if _place(key) != place:
                raise StaleMemoryError(
                    f"{use} has been given other memory, as by `.data =`, `set_` or a module's `to`\n"
                    f"help: write into it with copy_, or capture again. {accept}"
                )
        for it in self._storages.values():
            if it.needs_owner and torch._C._storage_Use_Count(it.held._cdata) == 1:
                raise StaleMemoryError(
                    f"{it.use} has been dropped or replaced\n"
                    f"help: keep it, and write into it with copy_ in place of `=`. {accept}"
                )
        if (in_storage := field_offsets()) and (count := _count_offset()):
            words = [(key + at, word(key + at)) for key in self._storages for at in in_storage]
            words += [(key + at, was) for key, it in self._tensors.items() for at, was in zip(_place_offsets(), it[1])]
            watch = _native.Watch()
            watch.add(words)
            watch.add_counts([key + count for key, it in self._storages.items() if it.needs_owner])
            self._watch = watch


def _parts(tensor: Any) -> Iterator[Any]:
    """The plain tensors that hold its bytes."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout is torch.sparse_coo:
        inner = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        inner = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        inner = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        if not tensor.is_nested and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            yield tensor
        return
    for it in inner:
        if isinstance(it, torch.Tensor):
            yield from _parts(it.detach())


# Asking PyTorch about each tensor would take longer than many replays, so fields of its C++ objects are read. Samples
# show where those are. They stay readable: a storage is held, and a weak reference keeps a tensor's object.


def _place(tensor: int) -> tuple[int, ...]:
    """Its storage and its offset there."""
    return tuple(word(tensor + at) for at in _place_offsets())


@functools.cache
def _place_offsets() -> tuple[int, ...]:
    sample = torch.empty(20_000, device="cpu")[12_345:]
    found = (find_word(sample._cdata, it, 20) for it in (sample.untyped_storage()._cdata, 12_345))
    return tuple(it for it in found if it is not None)


@functools.cache
def _count_offset() -> int | None:
    views = list(torch.empty(76, device="cpu"))
    storage = views[0].untyped_storage()._cdata
    return 8 if word(storage + 8) % (1 << 32) == torch._C._storage_Use_Count(storage) else None
