"""Comparisons and selection. Booleans are the integers 0 and 1."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nnprec.frontends.shared.dtypes import BOOL
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import as_tensor, operator
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Operand, Tensor
from nnprec.ops.arithmetic import at_least, at_most, is_infinite, is_nan, is_nonzero
from nnprec.ops.integers import floor_divide

Binary = Callable[[Tensor, Tensor], Tensor]

_BITS = 53  # float64 holds no more of an integer
_COMPARISONS: dict[str, Binary] = {
    "eq": lambda a, b: a.apply("equal", b),
    "ne": lambda a, b: 1 - a.apply("equal", b),
    "lt": Tensor.__lt__,
    "gt": Tensor.__gt__,
    "le": at_most,
    "ge": at_least,
}
_GATES: dict[str, Binary] = {
    "and": Tensor.__mul__,
    "or": lambda a, b: a.apply("maximum", b),
    "xor": _COMPARISONS["ne"],
}


def _compare(compare: Binary, a: Tensor, b: Operand, *, call: Call) -> Tensor:
    """A number is first rounded to the tensor's type, so that x == 0.1 can hold."""
    if not isinstance(b, Tensor) and not a.integer:
        b = call.builder.cast(call.builder.literal(float(b)), Role.READ)
    return compare(a, as_tensor(b, call))


def _logical(gate: Binary, a: Tensor, b: Tensor) -> Tensor:
    return gate(is_nonzero(a), is_nonzero(b))


def _bitwise(gate: Binary, a: Operand, b: Operand, *, call: Call) -> Tensor:
    a, b = as_tensor(a, call), as_tensor(b, call)
    if call.dtype == BOOL:
        return gate(a, b)
    units = 2.0 ** np.arange(min(8 * call.dtype.itemsize + 1, _BITS))
    shifted = (floor_divide(x.reshape(*x.shape, 1), call.indices(units)) for x in (a, b))
    bits = gate(*(x - floor_divide(x, call.indices(2)) * 2 for x in shifted))
    return (bits * call.indices(np.append(units[:-1], -units[-1]))).sum()  # two's complement


for _name, _function in _COMPARISONS.items():
    operator(_name)(partial(_compare, _function))
for _name, _function in _GATES.items():
    operator(f"logical_{_name}")(partial(_logical, _function))
    operator(f"bitwise_{_name}", f"__{_name}__")(partial(_bitwise, _function))
operator("isnan")(is_nan)
operator("isinf")(is_infinite)


@operator("isfinite", "prims::isfinite")
def isfinite(x: Tensor) -> Tensor:
    return 1 - is_nan(x) - is_infinite(x)


@operator("signbit", "prims::signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0).apply("maximum", 1.0 / x < 0)  # 1 / -0 is negative


@operator()
def logical_not(x: Tensor) -> Tensor:
    return x.apply("equal", 0)


@operator()
def bitwise_not(x: Tensor, *, call: Call) -> Tensor:
    return (1 if call.dtype == BOOL else -1) - x


@operator("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return condition.select(a, b)


@operator()
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return mask.select(value, x)
