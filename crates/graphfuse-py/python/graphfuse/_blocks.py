"""Copying the blocks of a paged cache by pairs of indices."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _native
from ._arrays import Array, common_device, is_array, read, read_all
from ._errors import device_name, invalid, wrong_type
from ._layout import Rows, describe, rows_of
from ._storages import Storages
from ._streams import Streams

_MOST_PIECES = 4096


@dataclasses.dataclass(frozen=True)
class Skipped:
    """The pairs on the GPU that were out of range. It is false if there were none."""

    count: int
    reasons: list[str]
    """Why, for up to 64 of them."""

    def __bool__(self) -> bool:
        return self.count > 0


class BlockCopy:
    """Copies blocks within every layer of a cache, such as a paged KV cache, in one launch.

    `layers` is one array or an iterable of them, and `axis` is the one that counts their blocks: 1 for arrays of shape
    `(2, blocks, ...)`. They have as many blocks each, and may otherwise differ in shape and dtype. Their memory stays
    alive with this object, and with a graph that has captured it.
    """

    def __init__(self, layers: Any, axis: int = 0) -> None:
        arrays = read_all(layers, "layers")
        if not arrays:
            raise invalid("layers is empty", "allocate the cache first")
        pieces = [(array, piece) for array in arrays for piece in _pieces(array, operator.index(axis))]
        self._blocks = pieces[0][1].rows
        for array, piece in pieces:
            if piece.rows != self._blocks:
                raise invalid(
                    f"{array.name} has {piece.rows} blocks along axis {axis}, but {arrays[0].name} has {self._blocks}",
                    "check axis, or make a BlockCopy for each size",
                )
        self._streams = Streams(common_device(arrays), arrays)
        self._storages = Storages()
        self._storages.add((array, None) for array in arrays)
        try:
            self._native = _native.BlockCopy(self._streams.device, [piece for _, piece in pieces])
        except ValueError as error:
            if found := re.match(r"layers (\d+) and (\d+) overlap", str(error)):
                first, second = (pieces[int(index)][0].name for index in found.groups())
                raise invalid(f"{first} overlaps {second}", "give each byte to one layer") from None
            raise

    def run(self, pairs: Any, stream: Any = None) -> None:
        """Copies block `source` to block `destination` in every layer, for each `(source, destination)` in order.

        A pair of two equal indices does nothing, so `(-1, -1)` pads a list. `stream` is as for `Batch.run`.

        Pairs on the host are a list or an array of shape `(n, 2)`. If one is out of range, none runs. A capture
        records their values.

        Pairs on the GPU are a contiguous `int32` or `int64` array of that shape. They are read when the launch runs,
        on every replay of a capture too. One that is out of range is left out, and `skipped` reports it. If they
        are of another library than the layers, and no `stream` is given, the launch keeps its order with that
        library's current stream too.
        """
        self._storages.check()
        on = self._streams.choose(stream)
        if isinstance(pairs, list | tuple):
            # NumPy is slow to read a list, so it only gets to say what is wrong with one.
            with contextlib.suppress(OverflowError, TypeError, ValueError):
                return self._native.run(pairs, on)
        found = read(pairs, "pairs") if is_array(pairs) else None
        if found is None or found.device is None:
            self._native.run_bytes(_host_pairs(pairs), on)
        elif not found.is_empty:
            rows, theirs = self._gpu_pairs(found), None
            if stream is None and found.library and found.library not in self._streams.libraries:
                theirs = Streams(found.device, [found]).choose(None)
            if on and theirs and theirs is not on:
                theirs.precede(on)
            self._native.run_indirect(rows, found.itemsize == 8, found.owner._cdata if found.storage else 0, on)
            if on and theirs and theirs is not on:
                on.precede(theirs)

    def skipped(self, stream: Any = None) -> Skipped:
        """Waits for `stream` and for graphfuse's own launches, and tells what was left out since the last call."""
        if on := self._streams.choose(stream):
            on.synchronize()
        return Skipped(*self._native.skipped())

    def __repr__(self) -> str:
        return f"<graphfuse.BlockCopy of {self._blocks} blocks on {device_name(self._streams.device)}>"

    def _gpu_pairs(self, pairs: Array) -> Rows:
        if pairs.device != self._streams.device:
            raise invalid(
                f"pairs is on {device_name(pairs.device)}, but the layers are on {device_name(self._streams.device)}",
                "move it there, or to the host",
            )
        _check_shape(pairs.shape)
        if pairs.dtype_name not in ("int32", "int64"):
            raise wrong_type(f"pairs is of dtype {pairs.dtype_name}", "on the GPU, use int32 or int64")
        (count, _), (outer, inner), size = pairs.shape, pairs.strides, pairs.itemsize
        if inner != size or (count > 1 and outer != 2 * size):
            raise invalid(f"{describe(pairs)} is not contiguous", "use .contiguous() or ascontiguousarray")
        return Rows(pairs.address, 2 * size * count, 1, 0, False, pairs.owner)


def _pieces(layer: Array, axis: int) -> list[Rows]:
    """A layer as runs of bytes, each with a row for every block."""
    layer.require_writable()
    layer.require_whole_elements()
    shape, strides = list(layer.shape), list(layer.strides)
    if layer.is_empty or not -len(shape) <= axis < len(shape):
        raise invalid(f"{layer.name} has shape {layer.shape}, with no blocks along axis {axis}", "check axis")
    blocks, pitch = shape.pop(axis), strides.pop(axis)
    name = f"a block of {layer.name}"
    block = rows_of(dataclasses.replace(layer, name=name, shape=tuple(shape), strides=strides))[0]
    if block.rows > _MOST_PIECES:
        raise invalid(
            f"{name} lies in {block.rows} separate pieces, but the limit is {_MOST_PIECES}",
            f"check that axis {axis} is the one that counts blocks",
        )
    if blocks > 1 and pitch < block.row:
        raise invalid(f"{describe(layer)} has blocks that overlap or run backwards", "pass the array that it views")
    starts = (block.address + piece * block.pitch for piece in range(block.rows))
    return [block._replace(address=start, rows=blocks, pitch=max(pitch, block.row)) for start in starts]


def _host_pairs(pairs: Any) -> bytes:
    if hasattr(pairs, "__dlpack__") and not hasattr(pairs, "__array__"):
        pairs = np.from_dlpack(pairs)
    try:
        indices = np.asarray(list(pairs) if isinstance(pairs, Iterable) and not hasattr(pairs, "shape") else pairs)
    except ValueError:
        raise invalid("pairs has items of different lengths", "give each a source and a destination") from None
    if indices.size:
        _check_shape(indices.shape)
        if indices.dtype.kind not in "iu":
            raise wrong_type(f"pairs is of dtype {indices.dtype}", "use integers of up to 64 bits")
    return indices.astype(np.int64, copy=False).tobytes()


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[1] != 2:
        raise invalid(
            f"pairs has shape {shape}", "give it the shape (n, 2), with a source and a destination in each row"
        )
