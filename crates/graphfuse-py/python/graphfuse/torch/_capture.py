"""Tracing one capture, from its beginning to a tuner."""

from __future__ import annotations

import contextlib
import gc

import torch

from .. import _native
from .._streams import Streams
from ._allocator import History, large_pool
from ._holding import Holder
from ._hooks import tracing
from ._tracer import Tracer


def current_stream(device: int) -> _native.Stream:
    stream = Streams(device).choose(torch.cuda.current_stream(device))
    assert stream is not None
    return stream


class Capture:
    """It is made before the stream's capture begins, and must be closed."""

    def __init__(self, extra_memory: int | None) -> None:
        self.device = device = torch.cuda.current_device()
        self._stream, self._nodes = current_stream(device), 0
        self._collected = False
        self._holder = Holder(extra_memory, lambda: large_pool(device))
        self._hooks = contextlib.ExitStack()
        self._history = History(device)
        self._tracer = Tracer(
            torch.device("cuda", device), self._stream.captured_nodes, self._history.tick, self._holder
        )

    def begin(self) -> None:
        # Tracing makes many objects. A collection that they set off could destroy a graph, which ends the capture.
        self._collected = gc.isenabled()
        gc.disable()
        self._hooks.enter_context(tracing(self._tracer))

    def end(self) -> None:
        """Comes before the stream's capture ends. Whoever made the graph may then count the pool's live blocks."""
        self._hooks.close()
        self._history.tick()
        self._holder.release()
        self._nodes = self._tracer.guarded(self._stream.captured_nodes)

    def tuner(self, handle: int) -> _native.Tuner:
        if self._tracer.failure:
            raise RuntimeError(self._tracer.failure)
        return _native.Tuner(handle, self.device, self._tracer.finish(self._nodes), self._history.read())

    def close(self) -> None:
        self._hooks.close()
        self._holder.release()
        self._history.close()
        if self._collected:
            gc.enable()
