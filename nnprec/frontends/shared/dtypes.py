"""Element types as NumPy dtypes: their formats, constants that have one, and conversions."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np

from nnprec.data.stored import Stored, StoredParameter, plain_if_small
from nnprec.graph.nodes import LazyArray
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array, extreme_in
from nnprec.numerics.formats import BFLOAT16, FORMATS, Format
from nnprec.ops.elementwise import is_nonzero, truncate, wrap

DType = np.dtype[Any]

BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
FLOAT: DType = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Constant:
    """A model's stored tensor. It reads as float32 if that holds its type, or else as float64."""

    values: Array | LazyArray
    dtype: DType

    @classmethod
    def of(cls, stored: Stored) -> "Constant":
        dtype = real_type(stored.dtype)
        narrow = dtype == FLOAT or dtype.itemsize < FLOAT.itemsize
        wide = FLOAT if narrow else np.dtype(np.float64)
        return cls(plain_if_small(StoredParameter(stored, wide)), dtype)

    def read(self) -> Array:
        return self.values.read() if isinstance(self.values, LazyArray) else self.values

    @cached_property
    def extreme(self) -> float:
        if isinstance(self.values, StoredParameter) and _is_moderate(self.values.stored.open()):
            return 0.0
        return extreme_in(self.read(), self.dtype)

    @cached_property
    def format(self) -> Format | None:
        """One narrower than float32 that holds it. Many float32 files were trained in bfloat16."""
        if self.dtype != FLOAT:
            return FORMATS.get(self.dtype.name) if self.dtype.itemsize == 2 else None
        words = np.asarray(self.read(), FLOAT).reshape(-1).view(np.uint32)
        tails = (np.bitwise_or.reduce(part) & 0xFFFF for part in (words[:64], words))
        return None if any(tails) else BFLOAT16


def _is_moderate(values: Array) -> bool:
    """Whether these are 16-bit floats, all below the largest. Their codes show it unwidened."""
    if values.dtype not in (np.float16, ml_dtypes.bfloat16):
        return False
    limit = np.array(FORMATS[values.dtype.name].largest, values.dtype).view(np.int16).item()
    positive, negative = (values.view(x).max(initial=0).item() for x in (np.int16, np.uint16))
    return bool(positive < limit and negative < limit + 2**15)


@cache  # NumPy works out a type's name anew each time
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def code_bits(constant: Constant) -> int:
    """Of each value, if this is a matrix of a quantised file's codes, and otherwise 0."""
    if constant.dtype == BOOL or constant.dtype.itemsize > 1 or len(constant.values.shape) < 2:
        return 0
    low, high = integer_range(constant.dtype)
    return (high - low).bit_length()


def real_type(dtype: DType) -> DType:
    if dtype.kind in "OSUc":
        raise ValueError("strings and complex numbers are not supported")
    return dtype


@cache
def declared_format(*dtypes: DType) -> Format:
    """The format of the first floating-point type."""
    name = next(filter(is_float, dtypes), FLOAT).name
    if name not in FORMATS:
        raise ValueError(f"the type {name} is not supported")
    return FORMATS[name]


def is_narrow(dtype: DType) -> bool:
    """Pixels and audio have up to 16 bits. Wider types hold indices, which do not overflow."""
    return dtype.itemsize <= 2


def converted(x: Tensor, dtype: DType) -> Tensor:
    """x as a boolean, a whole number or a floating-point one."""
    if is_float(dtype):
        return x.to_float()
    return is_nonzero(x) if dtype == BOOL else truncate(x)


def wrapped(y: Tensor, dtype: DType) -> Tensor:
    """y after overflow: in uint8, 200 + 100 is 44."""
    overflows = y.integer and dtype != BOOL and is_narrow(dtype)
    return wrap(y, *integer_range(dtype)) if overflows else y
