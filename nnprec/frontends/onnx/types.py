"""ONNX's element types, as NumPy dtypes, and the formats that they declare."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from nnprec.data.parameters import StoredParameter, plain_if_small
from nnprec.data.stored import Stored
from nnprec.graph.nodes import LazyArray
from nnprec.numerics.arrays import Array
from nnprec.numerics.extremes import extreme_in

DType = np.dtype[Any]

BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
FLOAT: DType = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant of the file. It reads as float32 if that holds its type, or else as float64."""

    values: Array | LazyArray
    dtype: DType

    @classmethod
    def of(cls, stored: Stored) -> "Constant":
        dtype = _real(stored.dtype)
        narrow = dtype == FLOAT or dtype.itemsize < FLOAT.itemsize
        wide = FLOAT if narrow else np.dtype(np.float64)
        return cls(plain_if_small(StoredParameter(stored, wide)), dtype)

    def read(self) -> Array:
        return self.values.read() if isinstance(self.values, LazyArray) else self.values

    @cached_property
    def extreme(self) -> float:
        return extreme_in(self.read(), self.dtype)


def element_type(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ValueError(f"{code} is not an ONNX element type")
    return _real(helper.tensor_dtype_to_np_dtype(code))


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def _real(dtype: DType) -> DType:
    if dtype.kind in "OSUc":
        raise ValueError("strings and complex numbers are not supported")
    return dtype
