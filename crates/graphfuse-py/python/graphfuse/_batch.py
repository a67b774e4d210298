"""Lists of fills and copies that run as one launch."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from . import _native
from ._arrays import Array, common_device, read_all
from ._errors import device_name, invalid, wrong_type
from ._layout import fills, parts, rows_of, whole
from ._storages import Storages
from ._streams import Streams
from ._structs import descriptor_bytes
from ._values import elements


class Batch:
    """Fills and copies that are prepared once, and then run as often as needed.

    `zero`, `fill`, `copy`, `add` and `fence` only append work, and return the batch so that calls chain. If one raises, the
    batch stays as it was. `run` gives the result of doing all of it in order, in one launch unless some of it depends
    on the rest.

    Wherever it takes arrays, it takes one or an iterable of them. They are on one device. The batch keeps their memory
    alive, and so does a graph that has captured it.
    """

    def __init__(self) -> None:
        self._native: _native.Batch | None = None
        self._streams = Streams(None)
        self._storages = Storages()
        self._count = 0
        # By process, since a fork may find one held.
        self._locks: dict[int, threading.RLock] = {}

    def zero(self, arrays: Any) -> Batch:
        """Sets every byte of `arrays` to zero."""
        found = read_all(arrays, "arrays")
        return self._fill(found, [bytes(array.itemsize) for array in found])

    def fill(self, arrays: Any, value: Any) -> Batch:
        """Sets every element of `arrays` to `value`: a scalar, one element's bytes, or a sequence with one for each."""
        found = read_all(arrays, "arrays")
        return self._fill(found, elements(value, found))

    def copy(self, dst: Any, src: Any) -> Batch:
        """Copies each of `src` to its partner in `dst`, which has the same shape and dtype."""
        to, of, copies = read_all(dst, "dst"), read_all(src, "src"), []
        if len(to) != len(of):
            raise invalid(f"dst has {len(to)} arrays, but src has {len(of)}", "give each source one destination")
        for a, b in zip(to, of):
            _check_partners(a, b)
            if a.is_empty:
                continue
            common_device([a, b])
            written, read = rows_of(a, b)
            if written[:4] == read[:4]:
                continue
            if _native.overlap(written, read):
                raise invalid(f"{a.name} overlaps {b.name}", "copy through a third array, in two steps")
            if a.runs is None:
                copies.append((written, read))
            for run in a.runs or ():
                copies += zip(parts(written, a.itemsize, *run), parts(read, a.itemsize, *run))
        return self._append(to + of, len(to), lambda native: native.copy(copies))

    def add(self, descriptors: Any, memory: Any) -> Batch:
        """Appends raw fills or copies, as they are now.

        `descriptors` is a `CUDA_MEMSET_NODE_PARAMS` or `CopyParams`, a list or `StructBuffer` of either, or a NumPy
        array of either's `dtype`. `memory` is the arrays that they point into. Each must lie inside one of those.
        """
        data, count, are_copies = descriptor_bytes(descriptors)
        found = read_all(memory, "memory")
        areas = [whole(array) for array in found if not array.is_empty]
        if count and not areas:
            raise invalid("memory is empty", "list the arrays that the descriptors point into")
        return self._append(found, count, lambda native: native.add(data, are_copies, areas), numbered=False)

    def fence(self) -> Batch:
        """Makes all that was appended so far land before anything that is appended later.

        Only an observer that runs meanwhile can tell: a kernel on another stream, another GPU or another process. Put
        it between data and the flag that announces them. It costs a launch.
        """
        if self._native is not None:
            self._native.fence()
        return self

    def run(self, stream: Any = None) -> None:
        """Does the work. On a GPU it only launches it, or records it if the stream is being captured.

        The default `stream` is the current one of the arrays' library, PyTorch or CuPy, or else CUDA's default stream.
        """
        if self._native is not None:
            self._storages.check()
            self._native.run(self._streams.choose(stream))

    def replay(self, stream: Any = None) -> None:
        """Like `run`, but as a CUDA graph of its own, which is cheaper to launch from the second call on."""
        if self._native is not None:
            self._storages.check()
            self._native.replay(self._streams.choose(stream))

    @property
    def launches(self) -> int:
        """The launches that one `run` takes. Asking prepares the batch, which the first `run` would otherwise do."""
        return self._native.launches() if self._native else 0

    @property
    def device(self) -> str | None:
        """`"cpu"` or `"cuda:N"`, or `None` while there is nothing to do."""
        return device_name(self._streams.device) if self._native else None

    def __len__(self) -> int:
        """The number of destinations and descriptors."""
        return self._count

    def __repr__(self) -> str:
        return f"<graphfuse.Batch of {self._count} entries on {self.device or 'no device'}>"

    def __reduce__(self) -> Any:
        raise wrong_type("a batch holds addresses, so it cannot be copied or pickled", "make one for the new arrays")

    def _fill(self, arrays: list[Array], elements: list[bytes]) -> Batch:
        entries = []
        for array, element in zip(arrays, elements):
            array.require_writable()
            if array.is_empty:
                continue
            rows = rows_of(array)[0]
            if array.runs is None:
                entries += [*fills(rows, element)]
            for start, end in array.runs or ():
                for part in parts(rows, array.itemsize, start, end):
                    entries += fills(part, element[start:end])
        return self._append(arrays, len(arrays), lambda native: native.fill(entries))

    def _append(
        self, arrays: list[Array], count: int, append: Callable[[_native.Batch], None], numbered: bool = True
    ) -> Batch:
        """With `numbered`, the arrays belong to the `count` new entries in turn."""
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if used := [array for array in arrays if not array.is_empty]:
                device = common_device(used)
                if self._native and device != self._streams.device:
                    raise invalid(
                        f"{used[0].name} is on {device_name(device)}, but the batch is on {self.device}",
                        "move it there, or make a batch for each device",
                    )
                streams, native = Streams(device, used, self._streams), self._native or _native.Batch(device)
                append(native)
                self._storages.add((it, self._count + at % count if numbered else None) for at, it in enumerate(arrays))
                self._streams, self._native = streams, native
            self._count += count
        return self


def _check_partners(dst: Array, src: Array) -> None:
    dst.require_writable()
    if dst.shape != src.shape:
        raise invalid(
            f"{dst.name} has shape {dst.shape}, but {src.name} has {src.shape}",
            "a copy does not broadcast: slice or reshape one of them",
        )
    if dst.dtype is not src.dtype and dst.dtype_name != src.dtype_name:
        raise wrong_type(
            f"{dst.name} is of dtype {dst.dtype_name}, but {src.name} is of {src.dtype_name}",
            "a copy does not convert: give them one dtype, or view one as the other's",
        )
