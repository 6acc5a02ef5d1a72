"""An array that stays where it is, in its own type, and is widened anew for each use."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.graph.nodes import LazyArray
from nnprec.numerics.arrays import Array, Shape

Order = Literal["C", "F"]

_WRITABLE_BYTES = 2**31  # the system refuses a copy-on-write mapping that exceeds its memory
_LOOKED_UP_AT_ONCE = 2**15  # so that the indices stay in the cache

_SMALL = 2**12  # values; opening a file again would cost more than keeping these


@dataclass(frozen=True)
class Stored:
    """It pickles as its values in their own type, so the other side needs no file."""

    place: str
    shape: Shape
    open: Callable[[], Array]

    @classmethod
    def holding(cls, array: Array, place: str) -> "Stored":
        return cls(place, array.shape, lambda: array)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.open().dtype

    def reshaped(self, shape: Shape) -> "Stored":
        return Stored(self.place, shape, lambda: self.open().reshape(shape))

    def read(self, rows: slice | None = None) -> Array:
        """A copy with the exact values, as float32, float64 or integers."""
        array = self.open()
        return np.array(array[rows or ...], exact_type(array.dtype, self.place), order="C")

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.open()
        # A pickler keeps all that it has seen, and each mapping holds a file descriptor.
        values = np.array(array) if isinstance(array, np.memmap) else array
        return Stored.holding, (values, self.place)


class ArrayFile:
    """A file that is read again and again, and so must not change meanwhile."""

    def __init__(self, path: Path) -> None:
        self.place, self.path = str(path), path.absolute()
        with reading(path) as file:
            if not file.seekable():
                raise UserError("arrays cannot be read from a pipe", place=self.place)
            self._version = _version(file)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with reading(self.path) as file:
            if _version(file) != self._version:
                hint = "if a program is still writing to it, use a copy"
                raise UserError("the file changed while it was in use", place=self.place, hint=hint)
            yield file

    def mapped(self, dtype: np.dtype[Any], offset: int, shape: Shape, order: Order = "C") -> Array:
        """Mapped anew for each call, so that its pages go when the array does."""
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return np.empty(shape, dtype)
        with self.opened() as file:
            # Kernels copy a read-only array. Writing to this one would not reach the file.
            return np.memmap(
                file, dtype, "c" if size <= _WRITABLE_BYTES else "r", offset, shape, order
            )


def _version(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def exact_type(dtype: np.dtype[Any], place: str) -> np.dtype[Any]:
    if dtype.kind in "iub":
        return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
    for wide in (np.float32, np.float64):
        if dtype.type is not np.void and np.can_cast(dtype, wide):
            return np.dtype(wide)
    hint = None
    if dtype.hasobject:
        hint = "it is a pickle, which can run code; rows of unequal length are saved that way"
    elif dtype.kind == "V" and not dtype.names:
        hint = "NumPy forgets bfloat16 and fp8 when it saves them: use float32 or .safetensors"
    cause = f"the values must be real numbers of up to 64 bits, not {dtype}"
    raise UserError(cause, place=place, hint=hint)


def widened(array: Array, dtype: np.dtype[Any]) -> Array:
    """In C order and aligned. It is copied only if that or the type takes a copy."""
    if array.dtype.name == "bfloat16" and dtype == np.float32 and array.ndim:  # its upper half
        halves = array.view(np.uint16).astype(np.uint32, order="C", subok=False)
        return np.left_shift(halves, 16, out=halves).view(dtype)
    if not array.dtype.name.startswith(("float16", "float8")) or array.size < _LOOKED_UP_AT_ONCE:
        return np.require(array, dtype, ["C", "A", "E"])
    # A table is twice as quick as NumPy's conversion of float16, and ten times that of fp8.
    table, wide = _all_values(array.dtype, dtype), np.empty(array.size, dtype)
    codes = np.ravel(array).view(f"u{array.itemsize}")
    for start in range(0, array.size, _LOOKED_UP_AT_ONCE):
        part = slice(start, start + _LOOKED_UP_AT_ONCE)
        table.take(codes[part], out=wide[part], mode="wrap")  # the default mode buffers `out`
    return wide.reshape(array.shape)


@cache
def _all_values(narrow: np.dtype[Any], wide: np.dtype[Any]) -> Array:
    codes = np.arange(256**narrow.itemsize, dtype=f"u{narrow.itemsize}")
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return codes.view(narrow).astype(wide)


def first_index(mask: Array) -> list[int]:
    return [int(i) for i in np.unravel_index(mask.argmax(), mask.shape)]


class StoredParameter(LazyArray):
    def __init__(self, stored: Stored, dtype: np.dtype[Any]) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape, dtype

    def read(self) -> Array:
        return widened(self.stored.open(), self.dtype)


class ScaledCodes(StoredParameter):
    """(code - zero) x scale, in float64."""

    def __init__(self, codes: Stored, scale: Array, zero: Array | float) -> None:
        super().__init__(codes, np.dtype(np.float64))
        self.scale, self.zero = scale, zero

    def read(self) -> Array:
        values = super().read()  # a new array, since codes are never float64
        values -= self.zero
        values *= self.scale
        return values


def plain_if_small(values: LazyArray) -> Array | LazyArray:
    return np.array(values.read()) if math.prod(values.shape) <= _SMALL else values
