"""The steps that `unrolling` puts before and after the iterations of a loop."""

from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.indexing import entry

DOMAIN = "unrolled"


@operator(namespace=DOMAIN)
def Split(x: Tensor, *, axis: int) -> list[Tensor]:
    """Into single entries, which lose the axis."""
    x = x.moveaxis(axis, 0)
    return [entry(x, i) for i in range(x.shape[0])]


@operator(namespace=DOMAIN)
def Concat(*parts: Tensor, axis: int) -> Tensor:
    """Along a new axis."""
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return concat([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)
