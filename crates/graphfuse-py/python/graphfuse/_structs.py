"""The C structs that describe a fill and a copy."""

from __future__ import annotations

import ctypes
import operator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from ._errors import invalid, type_name, wrong_type

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._buffer import StructBuffer

S = TypeVar("S", bound="Struct")


class Struct(ctypes.Structure):
    """A `ctypes.Structure` that refuses what ctypes would silently truncate or ignore."""

    SIZEOF: ClassVar[int]
    ALIGNOF: ClassVar[int]
    dtype: ClassVar[np.dtype[np.void]]
    """The same layout as a NumPy structured dtype."""
    _bits: ClassVar[dict[str, int]]

    def __init__(self, *values: int, **named: int) -> None:
        """A struct with these fields, and zero in the rest."""
        self.set(*values, **named)

    @classmethod
    def buffer(cls, capacity: int) -> StructBuffer[Self]:
        """`capacity` zeroed structs."""
        from ._buffer import StructBuffer

        if operator.index(capacity) < 0:
            raise invalid(f"the capacity is {capacity}", "use 0 or more")
        return StructBuffer(cls, np.zeros(capacity, cls.dtype))

    @property
    def address(self) -> int:
        """Where the struct is, for C."""
        return ctypes.addressof(self)

    def set(self, *values: int, **named: int) -> Self:
        """Sets fields, in their order or by name. If one is refused, none changes."""
        if len(values) > len(self._bits) or named.keys() & [*self._bits][: len(values)]:
            raise wrong_type("there is more than one value for a field", f"the fields are {', '.join(self._bits)}")
        checked = {name: self._check(name, value) for name, value in (dict(zip(self._bits, values)) | named).items()}
        for name, value in checked.items():
            super().__setattr__(name, value)
        return self

    def clear(self) -> None:
        """Sets every field to zero."""
        ctypes.memset(self.address, 0, self.SIZEOF)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._check(name, value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bytes(self) == bytes(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in self._bits)})"

    def _check(self, name: str, value: Any) -> int:
        if name not in self._bits:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}\nhelp: it has {', '.join(self._bits)}")
        bits = self._bits[name]
        if not hasattr(value, "__index__"):
            raise wrong_type(f"{name} is {type_name(value)}", "pass an int; for a float's value, that is its bits")
        if not 0 <= operator.index(value) < 1 << bits:
            raise invalid(f"{name} is {value}, but the field has {bits} unsigned bits", f"use 0 to {(1 << bits) - 1}")
        return operator.index(value)


def _laid_out(cls: type[S]) -> type[S]:
    cls.SIZEOF, cls.ALIGNOF, cls.dtype = ctypes.sizeof(cls), ctypes.alignment(cls), np.dtype(cls)
    cls._bits = {field[0]: 8 * ctypes.sizeof(field[1]) for field in cls._fields_}
    for name in cls._bits:
        setattr(cls, name.upper(), getattr(cls, name).offset)
    return cls


@_laid_out
class CUDA_MEMSET_NODE_PARAMS(Struct):
    """A fill: `height` rows of `width` elements, each set to `value`. It is the driver's 40-byte struct.

    The constants `DST` to `HEIGHT` are the fields' offsets.
    """

    dst: int
    """The address of the first element: a multiple of `element_size`."""
    pitch: int
    """The bytes from one row's start to the next. Ignored when `height` is 1."""
    value: int
    """The bits that each element gets."""
    element_size: int
    """1, 2 or 4 bytes."""
    width: int
    """The elements in a row: at least 1."""
    height: int
    """The number of rows: at least 1."""

    DST: ClassVar[int]
    PITCH: ClassVar[int]
    VALUE: ClassVar[int]
    ELEMENT_SIZE: ClassVar[int]
    WIDTH: ClassVar[int]
    HEIGHT: ClassVar[int]

    _fields_ = (
        ("dst", ctypes.c_uint64),
        ("pitch", ctypes.c_uint64),
        ("value", ctypes.c_uint32),
        ("element_size", ctypes.c_uint32),
        ("width", ctypes.c_uint64),
        ("height", ctypes.c_uint64),
    )


@_laid_out
class CopyParams(Struct):
    """A copy: `height` rows of `width` bytes, at any alignment. The two sides may not share a byte.

    Pitches count bytes, and are ignored when `height` is 1. The constants `DST` to `HEIGHT` are the fields' offsets.
    """

    dst: int
    dst_pitch: int
    src: int
    src_pitch: int
    width: int
    height: int

    DST: ClassVar[int]
    DST_PITCH: ClassVar[int]
    SRC: ClassVar[int]
    SRC_PITCH: ClassVar[int]
    WIDTH: ClassVar[int]
    HEIGHT: ClassVar[int]

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("dst", "dst_pitch", "src", "src_pitch", "width", "height"))
