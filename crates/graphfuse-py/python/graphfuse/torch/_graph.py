"""The class that stands in for PyTorch's."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from .. import _native
from .._errors import invalid, type_name, wrong_type
from .._graphs import Report
from ._allocator import read_allocator
from ._capture import Capture, current_stream
from ._guard import Guard
from ._hooks import prepare
from ._profile import Profile
from ._tracer import explained

_Theirs: Any = torch.cuda.CUDAGraph
_CAN_KEEP = hasattr(_Theirs, "raw_cuda_graph")
_replay = _Theirs.replay


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `CUDAGraph.verify` found. It is true if every run left the same bytes."""

    verdict: str
    """`"identical"`, `"wrong_edge"`, or `"unrepeatable"` for a program that differs from itself."""
    operators: tuple[str, ...]
    """The first that differs, with its line, and the one that must wait for it if an edge is missing."""
    message: str

    def __bool__(self) -> bool:
        return self.verdict == "identical"

    def __str__(self) -> str:
        return self.message


def checked_bytes(extra_memory: int | None) -> int | None:
    if extra_memory is not None and (isinstance(extra_memory, bool) or not hasattr(extra_memory, "__index__")):
        raise wrong_type(f"extra_memory is {type_name(extra_memory)}", "give a whole number of bytes, or None")
    if extra_memory is not None and extra_memory < 0:
        raise invalid(f"extra_memory is {extra_memory}", "use 0 or more bytes")
    return None if extra_memory is None else operator.index(extra_memory)


class CUDAGraph(_Theirs):  # type: ignore[misc]
    """`torch.cuda.CUDAGraph`, with independent kernels side by side, and fills and copies fused.

    Its first replays, at most 50, each try one of a few layouts. It keeps the fastest, which may be the original.

    `extra_memory` is the bytes by which the graph's pool may grow, so that temporaries stay apart. The default is
    32 MiB.

    It holds the tensors that it uses, and `replay` raises `StaleMemoryError` once the program has dropped, replaced or
    moved one. `check_memory=False` turns both off.
    """

    _replaced: ClassVar[type] = _Theirs
    _default_extra_memory: ClassVar[int | None] = None
    _default_check_memory: ClassVar[bool] = True

    def __new__(
        cls, keep_graph: bool = False, *, extra_memory: int | None = None, check_memory: bool | None = None
    ) -> Any:
        return super().__new__(cls, *[True] * _CAN_KEEP)

    def __init__(
        self, keep_graph: bool = False, *, extra_memory: int | None = None, check_memory: bool | None = None
    ) -> None:
        self._extra_memory = self._default_extra_memory if extra_memory is None else checked_bytes(extra_memory)
        super().__init__(*[True] * _CAN_KEEP)
        self._keeps_graph = bool(keep_graph)
        if check_memory is None:
            # torch.compile checks its inputs' addresses itself, and counts on getting freed ones again.
            is_compilers = (
                sys._getframe(1).f_globals.get("__name__", "").startswith(("torch._inductor", "torch._dynamo"))
            )
            check_memory = self._default_check_memory and not is_compilers
        self._checks_memory = bool(check_memory)
        self._guard: Guard | None = None
        self._capture: Capture | None = None
        self._failure: str | None = None
        self._tuner: _native.Tuner | None = None
        self._device, self._is_tuning, self._has_ended, self._has_warned = 0, False, False, False
        # The capture will meet the same error, and warn of it.
        with contextlib.suppress(Exception):
            prepare()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        """As in PyTorch."""
        capture, failure = None, None
        try:
            if not _CAN_KEEP:
                raise AttributeError("raw_cuda_graph")
            capture = Capture(self._extra_memory, self._checks_memory, args[0] if args else kwargs.get("pool"))
        except Exception as error:
            failure = explained(error)
        try:
            super().capture_begin(*args, **kwargs)
        except BaseException:
            if capture:
                capture.close()
            raise
        self._tuner, self._is_tuning, self._has_ended, self._has_warned = None, False, False, False
        self._capture, self._failure, self._guard = capture, failure, None
        try:
            if capture:
                capture.begin()
        except Exception as error:
            self._failure = explained(error)

    def capture_end(self) -> None:
        """As in PyTorch."""
        capture, self._capture = self._capture, None
        try:
            if capture:
                capture.end()
            super().capture_end()
            self._has_ended = True
            failure, self._failure = self._failure, None
            try:
                if capture and not failure:
                    tuner, self._guard = capture.finish(super().raw_cuda_graph(), tuple(self.pool()))
                    if isinstance(tuner, str):
                        failure = tuner
                    else:
                        self._device, self._tuner, self._is_tuning = capture.device, tuner, tuner.is_tuning()
            except Exception as error:
                failure = explained(error)
        finally:
            if capture:
                capture.close()
        if _CAN_KEEP and not self._keeps_graph:
            super().instantiate()
        if failure:
            self._warn(failure)
        if self._tuner and (races := self._tuner.races()):
            more = f"\ngraph.report() lists {len(races) - 1} more" * (len(races) > 1)
            _warn(f"graphfuse found a race in the captured step. {races[0]}{more}")

    def replay(self) -> None:
        """As in PyTorch, but it raises `StaleMemoryError` in place of a launch on memory that has been left behind."""
        if guard := self._guard:
            guard.check()
            guard.member.note_replay()
        if self._is_tuning:
            self._timed_replay()
        else:
            _replay(self)

    def _timed_replay(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            _replay(self)
            return
        self._tell(_native.Tuner.prepare)
        self._tell(lambda tuner: tuner.start(current_stream(self._device)), may_rewire=False)
        _replay(self)
        self._tell(lambda tuner: tuner.stop(current_stream(self._device)), may_rewire=False)

    def instantiate(self) -> None:
        """As in PyTorch. If you have changed a node's parameters, the graph gets its captured order back."""
        self._require_kept("instantiate")
        self._tell(_native.Tuner.refuse_if_edited)
        super().instantiate()

    def reset(self) -> None:
        """As in PyTorch."""
        self._tuner, self._guard, self._is_tuning, self._has_ended = None, None, False, False
        if self._capture:
            self._capture.close()
            self._capture = None
        super().reset()

    def raw_cuda_graph(self) -> int:
        """As in PyTorch. The graph is as it was captured, until tuning has ended."""
        self._require_kept("raw_cuda_graph")
        self._tell(_native.Tuner.lend)
        return int(super().raw_cuda_graph())

    def raw_cuda_graph_exec(self) -> int:
        """As in PyTorch. Trying a layout would replace the instance, so call `tune` first, or get the original's."""
        super().raw_cuda_graph_exec()
        if self._is_tuning:
            self._tell(_native.Tuner.give_up)
        return int(super().raw_cuda_graph_exec())

    def accept_dropped(self) -> None:
        """Takes the tensors that have been dropped or replaced so far as constants, which the graph goes on holding."""
        if self._guard:
            self._guard.borrowed.accept_dropped()

    def profile(self) -> Profile:
        """Times each node, as captured and as rewired. **It runs the graph** 24 times, with the same care as `tune`.

        `report` then ranks what to change. Replays afterwards are as fast as before.
        """
        if not (tuner := self._require_tuner("profile", runs=True)):
            raise invalid("graphfuse has left this graph as PyTorch captured it", "mend what its warning said")
        try:
            return Profile(*tuner.profile(read_allocator(self._device)))
        finally:
            self._tell(lambda _: None)

    def tune(self) -> Report:
        """Chooses the layout now, so that no replay has to. **It runs the graph**, about 50 times.

        PyTorch's memory on the GPU and its random state are as they were afterwards. Whatever else a barrier does is
        done each time, and every rank must call this if the graph holds collectives.
        """
        if self._require_tuner("tune", runs=True):
            self._tell(lambda tuner: tuner.tune(read_allocator(self._device)))
        return self.report()

    def verify(self) -> Verification:
        """Tests what is known of the operators. **It runs the graph**, with the same care as `tune`.

        From one state it runs the graph as captured, as rewired, and one operator at a time in other legal orders, and
        compares every byte of every live tensor. After a wrong edge it warns, and the graph runs as it was captured.
        """
        if not (tuner := self._require_tuner("verify", runs=True)):
            return Verification("identical", (), "the graph runs as it was captured")
        try:
            verdict, operators, message = tuner.verify(read_allocator(self._device))
        finally:
            self._tell(lambda _: None)
        if verdict == "wrong_edge":
            self._warn(message)
        return Verification(verdict, tuple(operators), message)

    def report(self) -> Report:
        """What the graph holds, what was made of it, and what each barrier costs. It runs nothing."""
        tuner = self._require_tuner("report")
        return Report(tuner.report() if tuner else _native.report_graph(super().raw_cuda_graph(), False))

    def _require_tuner(self, method: str, runs: bool = False) -> _native.Tuner | None:
        if not self._has_ended:
            raise invalid("the graph holds no finished capture", f"call {method} after the capture's block")
        if runs and self._guard:
            self._guard.check()
        return self._tuner

    def _require_kept(self, method: str) -> None:
        if not self._keeps_graph:
            raise RuntimeError(f"{method} needs the graph to be kept\nhelp: create it with keep_graph=True")

    def _tell(self, work: Callable[[_native.Tuner], object], may_rewire: bool = True) -> None:
        """Whatever goes wrong, PyTorch is left with an instance that gives the captured graph's results."""
        if not (tuner := self._tuner):
            return
        try:
            work(tuner)
            if may_rewire:
                self._follow(tuner)
        except (RuntimeError, ValueError, MemoryError) as error:
            try:
                tuner.give_up()
            finally:
                self._tuner, self._is_tuning = None, False
            self._follow(tuner)
            self._warn(explained(error))

    def _follow(self, tuner: _native.Tuner) -> None:
        self._is_tuning = tuner.is_tuning()
        if tuner.take_stale():
            super().instantiate()

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(f"graphfuse leaves this graph as PyTorch captured it: {why}")


def _warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("graphfuse", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
