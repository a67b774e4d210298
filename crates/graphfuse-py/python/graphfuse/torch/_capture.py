"""Tracing one capture, from its beginning to a tuner and a guard."""

from __future__ import annotations

import contextlib
import gc
import threading

import torch

from .. import _native
from .._pools import Segments
from .._streams import Streams
from ._allocator import History, large_pool
from ._borrowed import Borrowed
from ._guard import Guard
from ._holding import Holder
from ._hooks import tracing
from ._lines import current_line
from ._neighbours import Member, workspaces
from ._tracer import Tracer, explained


def current_stream(device: int) -> _native.Stream:
    stream = Streams(device).choose(torch.cuda.current_stream(device))
    assert stream is not None
    return stream


class Capture:
    """It is made before the stream's capture begins, and must be closed."""

    def __init__(self, extra_memory: int | None, check_memory: bool, pool: tuple[int, ...] | None) -> None:
        self.device = device = torch.cuda.current_device()
        self._stream, self._nodes = current_stream(device), 0
        self._collected = False
        self._holder = Holder(extra_memory, lambda: large_pool(device))
        self._hooks = contextlib.ExitStack()
        self._line = current_line(threading.get_ident())
        borrowed = Borrowed(Segments(torch.cuda.memory_snapshot()), pool) if check_memory else None
        self._history = History(device)
        self._tracer = Tracer(
            torch.device("cuda", device), self._stream.captured_nodes, self._history.tick, self._holder
        )
        self._tracer.borrowed = borrowed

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

    def finish(self, handle: int, pool: tuple[int, ...]) -> tuple[_native.Tuner | str, Guard | None]:
        """Gives the reason in place of a tuner, if the graph cannot be rewired. It can still be guarded then."""
        if self._tracer.failure:
            return self._tracer.failure, None
        snapshot = torch.cuda.memory._snapshot()
        allocator = self._history.read(snapshot)
        tuner: _native.Tuner | str
        try:
            tuner = _native.Tuner(handle, self.device, self._tracer.finish(self._nodes), allocator)
        except Exception as error:
            tuner = explained(error)
        if not (borrowed := self._tracer.borrowed):
            return tuner, None
        used = workspaces(snapshot["segments"], [] if isinstance(tuner, str) else tuner.workspaces())
        return tuner, Guard(borrowed, Member(pool, self._line, allocator, borrowed.shared), used)

    def close(self) -> None:
        self._hooks.close()
        self._holder.release()
        self._history.close()
        if self._collected:
            gc.enable()
