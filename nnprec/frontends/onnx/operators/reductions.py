"""Reductions and running totals."""

import math
from collections.abc import Callable

from numpy.lib.array_utils import normalize_axis_tuple

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import BOOL, INT64, integer_range
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor
from nnprec.ops.arithmetic import is_infinite
from nnprec.ops.integers import argmax, truncated_divide
from nnprec.ops.reductions import joined_last, padded, product, running_products
from nnprec.ops.softmax import logsumexp
from nnprec.ops.windows import pad


def _reduction(reduce: Callable[[Tensor, Call], Tensor]) -> None:
    """Makes an operator, with ONNX's attributes, from a reduction of the last axis."""

    def function(
        x: Tensor,
        axes: Ints | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
        call: Call,
    ) -> Tensor:
        axes = axes or (() if noop_with_empty_axes else range(x.ndim))
        axes = normalize_axis_tuple(axes, x.ndim)
        terms = joined_last(x, axes)
        ones = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
        return reduce(terms, call).reshape(*(ones if keepdims else terms.shape[:-1]))

    function.__name__ = reduce.__name__
    operator()(function)


@_reduction
def ReduceSum(x: Tensor, call: Call) -> Tensor:
    return padded(x, 0).sum()


@_reduction
def ReduceMean(x: Tensor, call: Call) -> Tensor:
    return truncated_divide(x.sum(), call.indices(x.shape[-1])) if x.integer else x.mean()


@_reduction
def ReduceMax(x: Tensor, call: Call) -> Tensor:
    return padded(x, _extremes(x, call)[0]).max()


@_reduction
def ReduceMin(x: Tensor, call: Call) -> Tensor:
    return -(-padded(x, _extremes(x, call)[1])).max()


@_reduction
def ReduceProd(x: Tensor, call: Call) -> Tensor:
    return product(x)


@_reduction
def ReduceSumSquare(x: Tensor, call: Call) -> Tensor:
    return padded(x * x, 0).sum()


@_reduction
def ReduceL1(x: Tensor, call: Call) -> Tensor:
    return padded(abs(x), 0).sum()


@_reduction
def ReduceL2(x: Tensor, call: Call) -> Tensor:
    return padded(x * x, 0).sum().apply("sqrt")


@_reduction
def ReduceLogSum(x: Tensor, call: Call) -> Tensor:
    return padded(x, 0).sum().apply("log")


@_reduction
def ReduceLogSumExp(x: Tensor, call: Call) -> Tensor:
    x = padded(x, -math.inf)
    # Shifting by an infinite maximum would give NaN, where the answer is that maximum.
    largest = x.max()
    infinite = is_infinite(largest)
    return infinite.select(largest, logsumexp(infinite.select(0.0, x)))


@operator(returns=INT64)
def ArgMax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    index = argmax(x, axis, last=bool(select_last_index))
    return index if keepdims else index.max(axis, keepdims=False)


@operator(returns=INT64)
def ArgMin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return ArgMax(-x, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator()
def CumSum(x: Tensor, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _scan(Tensor.cumsum, 0, x, axis, exclusive, reverse)


@operator()
def CumProd(x: Tensor, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _scan(running_products, 1, x, axis, exclusive, reverse)


def _extremes(x: Tensor, call: Call) -> tuple[float, float]:
    if not x.integer:
        return -math.inf, math.inf
    return (0, 1) if call.dtype == BOOL else integer_range(call.dtype)


def _scan(
    running: Callable[[Tensor], Tensor],
    identity: int,
    x: Tensor,
    axes: Ints,
    exclusive: int,
    reverse: int,
) -> Tensor:
    """`running` works along the last axis."""
    (axis,) = axes
    x = x.moveaxis(axis, -1)
    x = x.flip() if reverse else x
    y = running(pad(x, [(1, -1)], identity, first_axis=x.ndim - 1) if exclusive else x)
    return (y.flip() if reverse else y).moveaxis(-1, axis)
