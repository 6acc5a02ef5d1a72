"""Stored tensors, each read and converted only when it is written."""

import math
from dataclasses import dataclass

from onnx import TensorProto, numpy_helper

from nnprec.frontends.onnx.tensors import TensorReader, element_type
from nnprec.numerics.arrays import Array, extreme_in, with_extremes_of
from nnprec.numerics.formats import FORMATS
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding

TYPES: dict[str, int] = {
    "float64": TensorProto.DOUBLE,
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
}
FORMAT_OF = {code: FORMATS[name] for name, code in TYPES.items()}

_SMALL = 1024  # values; shapes and axes are never larger


@dataclass(frozen=True, eq=False)
class Weight:
    source: TensorProto
    reader: TensorReader
    type: int
    clamp: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.source.dims)

    @property
    def large(self) -> bool:
        return self.size > _SMALL and self.type != TensorProto.STRING

    def tensor(self, name: str) -> TensorProto:
        if self.type == TensorProto.STRING:
            tensor = TensorProto(name=name, data_type=self.type, dims=self.source.dims)
            tensor.string_data.extend(self.source.string_data)
            return tensor
        values = self.reader.array(self.source)
        if self.clamp or self.type != self.source.data_type:
            values = converted(values, self.type, self.clamp)
        return numpy_helper.from_array(values, name)


def converted(values: Array, type: int, clamp: bool) -> Array:
    """Rounded once: NumPy's own conversions may go through float32."""
    format, extreme = FORMAT_OF[type], extreme_in(values, values.dtype)
    fitting = with_extremes_of(format, values.astype(float), extreme)
    rounded = round_array(fitting, Rounding(format, saturate=clamp))
    return rounded.astype(element_type(type))
