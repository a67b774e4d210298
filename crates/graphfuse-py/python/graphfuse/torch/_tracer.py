"""Noting which nodes each operator adds to a capture, and which bytes it touches."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .._observer import Launch
from ._borrowed import Borrowed, Use
from ._holding import Holder
from ._lines import current_line
from ._tensors import Side, Span, Transfer, doubt_about, exported, is_ordinary, span

OUTSIDE = "PyTorch does not know what it touches"
_EXPORTED = "it touches memory that another process has, and may be watching"


@dataclasses.dataclass(slots=True)
class Operator:
    name: str
    line: str
    nodes: tuple[int, int]
    times: tuple[int, int] = (0, 0)
    reads: list[Span] = dataclasses.field(default_factory=list)
    writes: list[Span] = dataclasses.field(default_factory=list)
    gapped: list[tuple[tuple[int, ...], int, Side]] = dataclasses.field(default_factory=list)
    """The shape, the element's size and the layout of each tensor that has gaps."""
    doubt: str | None = None
    """Why it is a barrier."""
    transfer: Transfer | None = None


def explained(error: Exception) -> str:
    """Only text is kept of an error, since its traceback would hold the program's tensors."""
    if isinstance(error, AttributeError | KeyError | TypeError):
        return f"PyTorch {torch.__version__} lacks a hook that tracing needs: {error}\nhelp: 2.11 has them all"
    return str(error) or type(error).__name__


class Start(NamedTuple):
    nodes: int
    time: int
    operators: int


class Tracer:
    """No error of its own reaches the program. The first is kept in `failure`, and nothing is noted after it."""

    def __init__(self, device: Any, count_nodes: Callable[[], int], tick: Callable[[], int], holder: Holder) -> None:
        self.failure: str | None = None
        self.borrowed: Borrowed | None = None
        self.device, self._count_nodes, self._tick, self._holder = device, count_nodes, tick, holder
        self._thread, self._exported = threading.get_ident(), exported()
        self._operators: list[Operator] = []

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self.failure else work(*args)
        except Exception as error:
            self.failure = explained(error)
            self._holder.release()
            return None

    def start(self) -> Start | None:
        """Comes before a call."""
        start: Start | None = self.guarded(self._start)
        return start

    def _start(self) -> Start:
        self._holder.make_room()
        return Start(self._count_nodes(), self._tick(), len(self._operators))

    def added(self, start: Start) -> tuple[int, int] | None:
        """The nodes that have been added since, if any."""
        end = self._count_nodes()
        return (start.nodes, end) if end > start.nodes else None

    def is_covered(self, start: Start, nodes: tuple[int, int]) -> bool:
        """Whether the operators that a call has made vouch for all its nodes."""
        inner = self._operators[start.operators :]
        return sum(it.nodes[1] - it.nodes[0] for it in inner if not it.doubt) == nodes[1] - nodes[0]

    def note(
        self,
        start: Start,
        nodes: tuple[int, int],
        name: str,
        tensors: tuple[Iterable[Any], Iterable[Any]],
        doubt: str | None = None,
        measure: Callable[[Any], Span] = span,
        results: Iterable[Any] = (),
    ) -> Operator:
        """Comes after a call that read and wrote these tensors. It takes the place of the operators inside it."""
        operator = Operator(name, f"at {current_line(self._thread)}", nodes, (start.time, self._tick()), doubt=doubt)
        used, device = [], self.device
        for given, spans in zip(tensors, (operator.reads, operator.writes)):
            for tensor in given:
                if self.borrowed:
                    self.borrowed.note(tensor, name, operator.line)
                if not is_ordinary(tensor, device):
                    operator.doubt = operator.doubt or doubt_about(tensor, device)
                    continue
                spans.append(measure(tensor))
                used.append(tensor)
                if measure is span and spans[-1][1] > tensor.nbytes:
                    operator.gapped.append((tuple(tensor.shape), tensor.itemsize, (spans[-1][0], tensor.stride())))
                if self._exported and tensor.untyped_storage()._cdata in self._exported:
                    operator.doubt = _EXPORTED
        for inner in self._operators[start.operators :]:
            operator.reads += inner.reads
            operator.writes += inner.writes
            operator.gapped += inner.gapped
        self._operators[start.operators :] = [operator]
        self._holder.note(used, () if operator.doubt else results)
        return operator

    def note_launch(self, start: Start, nodes: tuple[int, int], launch: Launch) -> None:
        """Comes after a batch or a block copy."""
        doubt = "it has a fence, so something may be watching" if launch.is_fenced else None
        operator, storages = self.note(start, nodes, launch.name, ((), ()), doubt), []
        for arrays, spans in ((launch.reads, operator.reads), (launch.writes, operator.writes)):
            for array in (it for it in arrays if not it.is_empty):
                if array.storage and self.borrowed:
                    self.borrowed.note_storage(
                        array.storage.held, Use(array.shape, array.dtype, launch.name, operator.line)
                    )
                if array.device != self.device.index:
                    operator.doubt = operator.doubt or f"it touches memory outside {self.device}"
                    continue
                spans.append(array.span)
                if spans[-1][1] > math.prod(array.shape) * array.itemsize:
                    side = spans[-1][0], (*map(abs, array.strides), 1)
                    operator.gapped.append(((*array.shape, array.itemsize), 1, side))
                if array.storage:
                    storages.append(array.storage.held)
        if any(it._cdata in self._exported for it in storages):
            operator.doubt = _EXPORTED
        self._holder.watch(storages)

    def finish(self, nodes: int) -> list[Operator]:
        """The operators, with one more for each run of nodes that none has made."""
        complete, done, earlier = [], 0, "the capture's start"
        for operator in [*self._operators, Operator("", "at its end", (nodes, nodes))]:
            line = operator.line.removeprefix("at ")
            if operator.nodes[0] > done:
                where, time = f"between {earlier} and {line}", operator.times[0] or self._tick()
                gap = done, operator.nodes[0]
                complete.append(Operator("a launch outside the dispatcher", where, gap, (time, time), doubt=OUTSIDE))
            complete.append(operator)
            done, earlier = operator.nodes[1], line
        return complete[:-1]
