"""Comparisons and selection. Booleans are the integers 0 and 1."""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import BOOL
from nnprec.graph.tensor import Tensor
from nnprec.ops.arithmetic import at_most, is_infinite, is_nan


@operator(returns=BOOL)
def Equal(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("equal", b)


@operator(returns=BOOL)
def Less(a: Tensor, b: Tensor) -> Tensor:
    return a < b


@operator(returns=BOOL)
def Greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator(returns=BOOL)
def LessOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return at_most(a, b)


@operator(returns=BOOL)
def GreaterOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return LessOrEqual(b, a)


@operator(returns=BOOL)
def IsNaN(x: Tensor) -> Tensor:
    return is_nan(x)


@operator(returns=BOOL)
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = (x > 0).select(int(bool(detect_positive)), int(bool(detect_negative)))
    return And(wanted, is_infinite(x))


@operator()
def Not(x: Tensor) -> Tensor:
    return 1 - x


@operator()
def And(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@operator()
def Or(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("maximum", b)


@operator()
def Xor(a: Tensor, b: Tensor) -> Tensor:
    return Not(Equal(a, b))


@operator(returns=1)
def Where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return condition.select(a, b)
