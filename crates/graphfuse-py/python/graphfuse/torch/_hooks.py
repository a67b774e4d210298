"""The places where PyTorch tells a tracer of its calls. All of them are private to it.

Operators arrive through a dispatch key that PyTorch reserves and does not use. A `TorchDispatchMode` would see the same
calls, but PyTorch picks other kernels while one is active, and some of those round differently.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _observer
from .._errors import type_name, wrong_type
from ._schemas import Schema, may_launch, schema_of
from ._tensors import as_transfer, is_ordinary, tensors_in, whole
from ._tracer import OUTSIDE, Start, Tracer

_C = torch._C
_KEY_NAME = "Fake"
_NUMBERS = frozenset([bool, int, float, complex])
_CONVOLUTION_BACKWARD = "aten::convolution_backward"

_tracer: Tracer | None = None
_turn = threading.Lock()
_thread = threading.local()


class _Key:
    def __init__(self) -> None:
        self.key = _C._parse_dispatch_key(_KEY_NAME)
        self.set, self.is_in_use = _C.DispatchKeySet(self.key), _C._dispatch_tls_is_dispatch_key_included
        self.use, self.Without = _C._dispatch_tls_set_dispatch_key_included, _C._ExcludeDispatchKeyGuard
        self.Plainly, self.modes = _C.DisableTorchFunction, _C._len_torch_dispatch_stack
        if _C._dispatch_has_backend_fallback(self.key):
            raise RuntimeError(f"the dispatch key {_KEY_NAME} is in use")
        self._library = torch.library.Library("_", "IMPL")
        self._library.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        self._libraries = functools.cache(lambda namespace: _C._dispatch_library("IMPL", namespace, ""))
        self._seen: set[str] = set()

    def cover_new_operators(self) -> None:
        """Each needs a kernel of its own, since PyTorch cannot call a fallback in Python under a dispatch mode."""
        for name in set(_C._dispatch_get_all_op_names()) - self._seen:
            if may_launch(name):
                library = self._libraries(name.partition("::")[0])
                library.impl(name, self.key, functools.partial(_dispatch, name), True)
            self._seen.add(name)


_key = functools.cache(_Key)


def prepare() -> None:
    """Does the slow part of a first `tracing`, so that no capture waits for it."""
    if not _key.cache_info().currsize:
        _key().cover_new_operators()


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    """Tells `tracer` of the calls on this thread, and of the backward passes that it starts."""
    global _tracer
    key = _key()
    if not _turn.acquire(blocking=False):
        raise RuntimeError("another capture is being traced\nhelp: capture one graph at a time")
    with contextlib.ExitStack() as undo:
        undo.callback(_turn.release)
        key.cover_new_operators()
        for module, owner, name, hook in _PATCHES:
            if (loaded := sys.modules.get(module)) is not None:
                target = getattr(loaded, owner) if owner else loaded
                original = getattr(target, name)
                undo.callback(setattr, target, name, original)
                setattr(
                    target,
                    name,
                    functools.partialmethod(hook, original) if owner else functools.partial(hook, original),
                )
        _thread.is_paused = bool(_C._dynamo.eval_frame.get_eval_frame_callback())
        key.use(key.key, not _thread.is_paused)
        _tracer, _observer.observe = tracer, _observe
        try:
            yield
        finally:
            _tracer, _observer.observe, _thread.is_paused = None, None, False
            key.use(key.key, False)


def _active() -> Tracer | None:
    return _tracer if _tracer and _key().is_in_use(_key().key) else None


def _dispatch(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    key, tracer, schema = _key(), _tracer, schema_of(name)
    keys, operator = keys.remove(key.key), schema.operator
    # A number that stands for a tensor is taken back only at the dispatcher's front door.
    has_number = not _NUMBERS.isdisjoint([type(args[at]) for at in schema.plain if at < len(args)])
    with key.Plainly():
        if tracer and schema.name == _CONVOLUTION_BACKWARD and tracer.guarded(_splits, tracer, args, kwargs):
            # Only the input's gradient is urgent, so each gets a call of its own.
            masks = ([at == wanted for at in range(3)] if args[-1][wanted] else None for wanted in range(3))
            return tuple(mask and operator(*args[:-1], mask)[at] for at, mask in enumerate(masks))
        start = tracer and tracer.start()
        if is_opened := schema.is_wrapper and not has_number:
            result = operator.redispatch(keys, *args, **kwargs)
        with key.Without(key.set):
            if not is_opened:
                result = operator(*args, **kwargs) if has_number else operator.redispatch(keys, *args, **kwargs)
            if tracer and start:
                tracer.guarded(_note_operator, tracer, start, schema, args, kwargs, result)
        return result


def _splits(tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a convolution has several gradients, for which separate calls launch the same kernels."""
    tensors, formats = args[:3], (torch.contiguous_format, torch.channels_last)
    return (
        not kwargs
        and sum(args[-1]) > 1
        and all(is_ordinary(it, tracer.device) and it.dim() == 4 for it in tensors)
        and any(all(it.is_contiguous(memory_format=format) for it in tensors) for format in formats)
    )


def _note_operator(
    tracer: Tracer, start: Start, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> None:
    nodes = tracer.added(start)
    if not nodes or schema.is_wrapper and tracer.is_covered(start, nodes):
        return
    results = tensors_in(result)
    tensors: tuple[list[Any], list[Any]] = [], results.copy()
    for at, name, is_written in schema.tensors:
        tensors[is_written].extend(tensors_in(args[at] if at < len(args) else kwargs.get(name)))
    doubt = schema.doubt or ("a dispatch mode is active, which may run anything" if _key().modes() else None)
    operator = tracer.note(
        start, nodes, schema.name, tensors, doubt, results=() if schema.returns_argument else results
    )
    if not operator.writes and not operator.reads:
        operator.doubt = operator.doubt or OUTSIDE
    elif not operator.doubt:
        operator.transfer = as_transfer(schema.name, args)


def _set_eval_frame(original: Callable[[Any], Any], callback: Any) -> Any:
    """Dynamo's guards would see the key, and compile again. The code that it has compiled runs with no callback."""
    key = _key()
    if callback is not None and key.is_in_use(key.key):
        key.use(key.key, False)
        _thread.is_paused = True
    elif callback is None and getattr(_thread, "is_paused", False):
        key.use(key.key, _tracer is not None)
        _thread.is_paused = False
    return original(callback)


@contextlib.contextmanager
def _noted(note: Callable[..., object], *args: Any) -> Iterator[None]:
    """If the block adds nodes to a traced capture, `note` gets the tracer, the block's start, those nodes and `args`."""
    tracer = _active()
    start = tracer and tracer.start()
    yield
    if tracer and start and (nodes := tracer.guarded(tracer.added, start)):
        with _key().Plainly(), _key().Without(_key().set):
            tracer.guarded(note, tracer, start, nodes, *args)


def _launching(describe: Callable[..., None]) -> Callable[..., Any]:
    def run(kernel: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _noted(describe, kernel, (*args, *tensors_in([*kwargs.values()]))):
            return original(kernel, *args, **kwargs)

    return run


def _observe(launch: _observer.Launch, run: Callable[[], None]) -> None:
    with _noted(Tracer.note_launch, launch):
        run()


def _note_triton(tracer: Tracer, start: Start, nodes: tuple[int, int], kernel: Any, args: tuple[Any, ...]) -> None:
    tracer.note(start, nodes, kernel.fn.__name__, (tensors_in(args), ()), OUTSIDE)


def _note_inductor(tracer: Tracer, start: Start, nodes: tuple[int, int], kernel: Any, args: tuple[Any, ...]) -> None:
    is_users = kernel.custom_kernel or kernel.heuristic_type.name == "USER_AUTOTUNE"
    if is_users or not all(isinstance(it, torch.Tensor | numbers.Number) for it in args):
        return _note_triton(tracer, start, nodes, kernel, args)
    names = dict(enumerate(kernel.fn.arg_names))
    tensors: tuple[list[Any], list[Any]] = [], []
    for at, value in enumerate(args):
        name = names.get(at, "")
        tensors[not name.startswith("in_ptr") or name in kernel.mutated_arg_names].extend(tensors_in(value))
    # A kernel indexes from the pointer as it likes, whatever the shape of the view that it is given.
    tracer.note(start, nodes, kernel.fn.__name__, tensors, measure=whole, results=tensors[True])


_PATCHES: list[tuple[str, str | None, str, Callable[..., Any]]] = [
    ("torch._dynamo.eval_frame", None, "_maybe_set_eval_frame", _set_eval_frame),
    ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run", _launching(_note_inductor)),
    ("triton.runtime.jit", "JITFunction", "run", _launching(_note_triton)),
]


@contextlib.contextmanager
def accesses(*, reads: Any = (), writes: Any = (), name: str = "a declared block") -> Iterator[None]:
    """Vouches for the kernels that the block launches outside PyTorch's dispatcher, so that they are no barrier.

    They only read the tensors in `reads`, read or write those in `writes`, and wait for no other kernel or process.
    `CUDAGraph.verify` tests that. Outside a capture it does nothing.
    """
    with _noted(Tracer.note, str(name), (_tensors("reads", reads), _tensors("writes", writes))):
        yield


def _tensors(name: str, given: Any) -> list[Any]:
    tensors = [given] if isinstance(given, torch.Tensor) or not isinstance(given, Iterable) else list(given)
    for it in tensors:
        if not isinstance(it, torch.Tensor):
            raise wrong_type(f"a value in {name} is {type_name(it)}", "pass a tensor, or a list of them")
    return tensors
