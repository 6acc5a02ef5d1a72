"""ONNX's element types, as NumPy dtypes, and the formats that they declare."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from nnprec.numerics.arrays import Array
from nnprec.numerics.extremes import extreme_in

DType = np.dtype[Any]

BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
FLOAT: DType = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant of the file, in float32 if that holds its type and otherwise in float64."""

    values: Array
    dtype: DType

    @classmethod
    def of(cls, array: Array) -> "Constant":
        dtype = _real(array.dtype)
        narrow = dtype == FLOAT or dtype.itemsize < FLOAT.itemsize
        return cls(np.asarray(array, np.float32 if narrow else np.float64), dtype)

    @cached_property
    def extreme(self) -> float:
        return extreme_in(self.values, self.dtype)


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
