"""Noting which nodes each operator adds to a capture, and which tensors it touches."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch

from ..._arrays.array import Array
from ..._transfers.observer import Launch
from .._pytorch import Span, explained, exported_storages, storage_id
from .calls import Call
from .holding import Holder
from .lines import current_line
from .tensors import View, barrier_reason, is_strided, view

OUTSIDE = "PyTorch does not know what it touches"
_EXPORTED = "it touches memory that another process has, and may be watching"


@dataclasses.dataclass(slots=True)
class Operator:
    """Rust's `trace::Operator` says what the fields mean."""

    name: str
    line: str
    nodes: tuple[int, int]
    times: tuple[int, int] = (0, 0)
    reads: list[View] = dataclasses.field(default_factory=list)
    writes: list[View] = dataclasses.field(default_factory=list)
    barrier_reason: str | None = None
    is_builtin: bool = False
    is_random: bool = False
    has_spare_workspace: bool = False
    is_copy: bool = False
    """Whether it only copies the bytes of its first read to its first write."""
    fill: int | None = None
    """The element that it fills its first write with, if it does no more."""
    call: Call | None = None


class Listener(Protocol):
    """Hears of all the memory that operators name."""

    def note(self, tensor: Any, operator: Operator, is_written: bool) -> None: ...

    def note_array(self, array: Array, operator: Operator, is_written: bool) -> None: ...


class Start(NamedTuple):
    nodes: int
    time: int
    operators: int


class Tracer:
    """No error of its own reaches the program. The first is kept in `failure`, and nothing is noted after it."""

    def __init__(self, device: Any, count_nodes: Callable[[], int], tick: Callable[[], int], holder: Holder) -> None:
        self.failure: str | None = None
        self.listener: Listener | None = None
        self.has_formula: Callable[[str], bool] = lambda _: False
        """Which overloads to record the arguments of."""
        self.dropped: list[tuple[int, int]] = []
        self.escaped: list[Span] = []
        self.device, self._count_nodes, self._tick, self._holder = device, count_nodes, tick, holder
        self._thread, self._exported = threading.get_ident(), exported_storages()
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
        dead, time = self._holder.make_room(), self._tick()
        self.dropped += [(time - 1, it) for it in dead]
        return Start(self._count_nodes(), time, len(self._operators))

    def added(self, start: Start) -> tuple[int, int] | None:
        """The nodes that have been added since, if any."""
        end = self._count_nodes()
        return (start.nodes, end) if end > start.nodes else None

    def inner(self, start: Start) -> list[Operator]:
        """The operators that have been noted since."""
        return self._operators[start.operators :]

    def note(
        self,
        start: Start,
        nodes: tuple[int, int],
        name: str,
        tensors: tuple[Iterable[Any], Iterable[Any]],
        reason: str | None = None,
        measure: Callable[[Any], View] = view,
        results: Iterable[Any] = (),
    ) -> Operator:
        """Comes after a call that read and wrote these tensors. It takes the place of the operators inside it."""
        operator = Operator(name, f"at {current_line(self._thread)}", nodes, (start.time, self._tick()))
        used, device = [], self.device
        for given, views in zip(tensors, (operator.reads, operator.writes)):
            for tensor in given:
                if self.listener:
                    self.listener.note(tensor, operator, views is operator.writes)
                if not is_strided(tensor) or tensor.device != device:
                    reason = reason or barrier_reason(tensor, device)
                    continue
                views.append(measure(tensor))
                used.append(tensor)
                if self._exported and storage_id(tensor) in self._exported:
                    reason = _EXPORTED
        for inner in self.inner(start):
            operator.reads += inner.reads
            operator.writes += inner.writes
        operator.barrier_reason, self._operators[start.operators :] = reason, [operator]
        self._holder.note(used, () if reason else results)
        return operator

    def hold_freed(self, size: int) -> None:
        """The last operator has allocated a block of this size, and freed it. The allocator hands that out first."""
        if self._holder.may_hold(size):
            self._holder.watch([torch.empty(size, dtype=torch.uint8, device=self.device).untyped_storage()])

    def note_launch(self, start: Start, nodes: tuple[int, int], launch: Launch) -> None:
        """Comes after a batch or a block copy."""
        reason = "it has a fence, so something may be watching" if launch.is_fenced else None
        operator, storages = self.note(start, nodes, launch.name, ((), ())), []
        for arrays, views in ((launch.reads, operator.reads), (launch.writes, operator.writes)):
            for array in (it for it in arrays if not it.is_empty):
                if array.storage and self.listener:
                    self.listener.note_array(array, operator, views is operator.writes)
                if array.device != self.device.index:
                    reason = reason or f"it touches memory outside {self.device}"
                    continue
                views.append((array.span[0], (*array.shape, array.itemsize), (*map(abs, array.strides), 1), 1))
                if array.storage:
                    storages.append(array.storage.held)
        is_exported = any(it._cdata in self._exported for it in storages)
        operator.barrier_reason, operator.is_builtin = _EXPORTED if is_exported else reason, True
        self._holder.watch(storages)

    def finish(self, nodes: int) -> list[Operator]:
        """The operators, with one more for each run of nodes that none has made."""
        complete, earlier, end = [], Operator("", "the capture's start", (0, 0)), self._tick()
        for operator in [*self._operators, Operator("", "at its end", (nodes, nodes), (end, end))]:
            if operator.nodes[0] > earlier.nodes[1]:
                where = f"between {earlier.line.removeprefix('at ')} and {operator.line.removeprefix('at ')}"
                gap, times = (earlier.nodes[1], operator.nodes[0]), (earlier.times[1], operator.times[0])
                complete.append(Operator("a launch outside the dispatcher", where, gap, times, barrier_reason=OUTSIDE))
            complete.append(earlier := operator)
        return complete[:-1]
