"""The ATen operators that have a lowering of their own. PyTorch decomposes the others into these.

A function is registered under an operator's name, as `max`, or under one overload's, as `max.dim`.
Outside ATen the namespace comes first, as in `prims::iota`. It takes the schema's positional
arguments in order, and those of its keyword arguments that it names. A `Scalar` may arrive as a
`Tensor`. It may also name `call`; `shape` and `is_complex`, of its first result; `layout`, of its
first operand; its operands' `types`; and `wide`, the modes in which a recurrent state is float32.

Its results need not have the axes of length 1, so `keepdim` can be ignored. Those that it cannot
give are None, or left off the end. It is not called if they are all empty.
"""

from collections.abc import Sequence

from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.registry import Call, Operator, Registry
from nnprec.graph.tensor import Operand, Tensor

OPERATORS = Registry()
operator = OPERATORS.operator
# For calls with a complex operand or result, and for operators that only such code calls.
COMPLEX_OPERATORS = Registry()
complex_operator = COMPLEX_OPERATORS.operator


def lowering_of(overload: str, *registries: Registry) -> Operator | None:
    names = overload, overload.partition(".")[0]
    every = registries or (OPERATORS, COMPLEX_OPERATORS)
    return next((each[name] for each in every for name in names if name in each), None)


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
