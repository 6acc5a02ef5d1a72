"""The ATen operators that have a lowering of their own. PyTorch decomposes the others into these.

A function is registered under an operator's name, as `max`, or under one overload's, as `max.dim`.
Outside ATen the namespace comes first, as in `prims::iota`. It takes the schema's positional
arguments in order, and those of its keyword arguments that it names. It may also name `call`, and
`shape`, which is that of its first result. A `Scalar` may arrive as a `Tensor`.

Its results need not have the axes of length 1, so `keepdim` can be ignored. Those that it cannot
give are None, or left off the end. It is not called if they are all empty.
"""

from collections.abc import Sequence

from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.registry import Call, Operator, Registry
from nnprec.graph.tensor import Operand, Tensor

OPERATORS = Registry()
operator = OPERATORS.operator


def lowering_of(overload: str) -> Operator | None:
    return OPERATORS.get(overload) or OPERATORS.get(overload.partition(".")[0])


def as_tensor(x: Operand, call: Call) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, int) and not is_float(call.dtype):
        return call.indices(x)
    return call.builder.scalar(x if not isinstance(x, int) else float(x))


def for_each_axis(values: Sequence[int] | int, count: int) -> tuple[int, ...]:
    """One size may stand for those of all the spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values
