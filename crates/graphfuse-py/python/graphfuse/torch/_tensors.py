"""The bytes behind tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

Span = tuple[int, int]
Side = tuple[int, tuple[int, ...]]
Transfer = tuple[tuple[int, ...], int, Side, Side | None, int]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def doubt_about(tensor: Any, device: Any) -> str | None:
    """Why its span would not tell what an operator on `device` does with it."""
    if type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it takes a {type(tensor).__name__}, which may run anything"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it takes a sparse, nested or quantised tensor"
    if tensor.device != device and (not tensor.is_cpu or tensor.is_pinned()):
        return "it touches memory that is not its GPU's own"
    return None


def span(tensor: Any) -> Span:
    """From its first byte to its last."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


def whole(tensor: Any) -> Span:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def exported() -> set[int]:
    """The storages that have been sent to other processes, by the addresses of PyTorch's objects."""
    cache = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {})
    return {it.cdata for it in list(cache.values())}


def as_transfer(name: str, args: tuple[Any, ...]) -> Transfer | None:
    """The call as a fill or a copy of bytes, if it is no more than that."""
    if name not in ("aten::fill_", "aten::copy_"):
        return None
    dst, source = args[:2]
    if dst.itemsize > 8 or dst.is_conj() or dst.is_neg():
        return None
    layout = tuple(dst.shape), dst.itemsize, (dst.data_ptr(), dst.stride())
    if not isinstance(source, torch.Tensor):
        if name == "aten::copy_":
            return None
        element = torch.full([1], source, dtype=dst.dtype, device="cpu")
        return *layout, None, int.from_bytes(element.view(torch.uint8).tolist(), "little")
    # PyTorch's kernel turns each bool into 0 or 1.
    is_alike = (source.dtype, source.shape, source.device) == (dst.dtype, dst.shape, dst.device)
    if not is_alike or source.is_conj() or source.is_neg() or dst.dtype == torch.bool:
        return None
    return *layout, (source.data_ptr(), source.stride()), 0
