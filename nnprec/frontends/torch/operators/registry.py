"""The ATen operators that have a lowering of their own. PyTorch decomposes the others into these.

A function is registered under an operator's name, as `max`, or under one overload's, as `max.dim`.
It takes the schema's positional arguments in order, and those of its keyword arguments that it
names. It may also name `call`, and `shape`, which is that of its first result. A `Scalar` may
arrive as a `Tensor`. Results that it cannot give are None, or left off the end.
"""

from nnprec.frontends.shared.registry import Operator, Registry

OPERATORS = Registry()
operator = OPERATORS.operator


def lowering_of(overload: str) -> Operator | None:
    return OPERATORS.get(overload) or OPERATORS.get(overload.partition(".")[0])
