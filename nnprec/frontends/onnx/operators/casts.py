"""Conversions between types.

Rounding to a floating-point type is what nnprec measures, so it is not in the graph: the layer
only declares the type. Rounding to an integer type is part of the function, and so is saturation.
"""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.integers import converted
from nnprec.frontends.shared.registry import Call
from nnprec.graph.tensor import Tensor
from nnprec.numerics.formats import FORMATS
from nnprec.ops.arithmetic import clip


@operator()
def Cast(
    x: Tensor, *, to: int = 0, saturate: int = 1, round_mode: str = "up", call: Call
) -> Tensor:
    if not is_float(call.dtype):
        return converted(x, call.dtype)
    return saturated(uncast(x), call) if saturate and call.dtype.itemsize == 1 else x


@operator(returns=1)
def CastLike(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", call: Call
) -> Tensor:
    return Cast(x, saturate=saturate, call=call)


def uncast(x: Tensor) -> Tensor:
    """x with no cast on entry, which `--dtype declared` would round to this layer's 8 bits."""
    return x.builder.emit("reshape", (x,), x.shape, integer=x.integer, rank=x.ndim)


def saturated(x: Tensor, call: Call) -> Tensor:
    largest = call.builder.literal(FORMATS[call.dtype.name].largest)
    return clip(x, -largest, largest)
