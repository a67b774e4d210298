"""A fill's value as the bytes of one element. The array's own library converts it, so the rounding is its own."""

import sys
from typing import Any

import numpy as np

from ._arrays import Array
from ._errors import invalid


def encode(value: Any, array: Array) -> bytes:
    if isinstance(value, bytes) and len(value) == array.itemsize:
        return value
    try:
        if value is None or (isinstance(value, bytes | str) and getattr(array.dtype, "kind", "") not in [*"SUMm"]):
            raise TypeError("it is not a number")
        return _convert(value, array.dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise invalid(
            f"{array.name} is of dtype {array.dtype_name}, which cannot take the value {value!r}: {error}",
            f"pass a value of that dtype, or one element's bytes as a bytes object of length {array.itemsize}",
        ) from None


def _convert(value: Any, dtype: Any) -> bytes:
    torch = sys.modules.get("torch")
    if isinstance(dtype, str):
        # Only DLPack has named it, and NumPy lacks some that it names.
        dtype = getattr(torch, dtype) if not hasattr(np, dtype) and hasattr(torch, dtype) else np.dtype(dtype)
    if torch and isinstance(dtype, torch.dtype):
        return bytes(torch.empty(1, dtype=dtype, device="cpu").fill_(value).view(torch.uint8).tolist())
    element = np.zeros((), dtype)
    element[()] = value
    return element.tobytes()
