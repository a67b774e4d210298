"""The bytes behind tensors."""

from __future__ import annotations

import sys
from typing import Any

import torch

Span = tuple[int, int]
Side = tuple[int, tuple[int, ...]]
Transfer = tuple[tuple[int, ...], int, Side, Side | None, int]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [it for item in value for it in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def is_ordinary(tensor: Any, device: Any) -> bool:
    """Whether it is on `device`, and its span tells what an operator does with it."""
    kind = type(tensor)
    return (
        (kind in _PLAIN or kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.device == device
    )


def doubt_about(tensor: Any, device: Any) -> str | None:
    """Why a tensor that is not ordinary makes a barrier. One in pageable memory is read as the capture is made."""
    if not is_ordinary(tensor, tensor.device):
        return "it takes a sparse, nested or quantised tensor, or a subclass that may run anything"
    return None if tensor.is_cpu and not tensor.is_pinned() else f"it touches memory outside {device}"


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
