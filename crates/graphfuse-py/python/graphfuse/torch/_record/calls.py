"""An operator's arguments and results as plain data, which is all that the compiler learns of a call."""

from __future__ import annotations

from typing import Any

import torch

from .schemas import Schema
from .tensors import is_strided, view

Call = tuple[str, list[tuple[str, Any]], Any]
"""The overload's name, each argument with its name, and the result."""

_PLAIN = frozenset([type(None), bool, float, str])


class _NotPlainError(Exception):
    pass


def describe_call(
    schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, device: Any
) -> Call | None:
    """`None` if it takes something that no formula does."""
    try:
        given = [
            (name, describe(args[at] if at < len(args) else kwargs.get(name, default), device))
            for at, (name, default) in enumerate(schema.arguments)
        ]
        return schema.overload, given, describe(result, device)
    except _NotPlainError:
        return None


def describe(value: Any, device: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or kind is int and -(1 << 63) <= value < 1 << 63:
        return value
    if kind in (list, tuple):
        return [describe(it, device) for it in value]
    if kind is torch.Generator:
        # The kernel's arguments tell where its state is.
        return None
    if kind is torch.dtype:
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.Tensor) and is_strided(value) and not (value.is_conj() or value.is_neg()):
        if value.device == device:
            return view(value), describe(value.dtype, device)
        if value.is_cpu and value.dim() == 0 and not value.is_pinned():
            return describe(value.item(), device), describe(value.dtype, device)
    raise _NotPlainError
