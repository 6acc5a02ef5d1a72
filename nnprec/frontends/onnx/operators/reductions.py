"""Reductions, running totals and normalisations."""

import math
from collections.abc import Callable
from fractions import Fraction

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import BOOL, INT64, integer_range
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops import norms
from nnprec.ops.activations import logsumexp
from nnprec.ops.elementwise import is_infinite, truncated_divide
from nnprec.ops.indexing import pad, per_channel
from nnprec.ops.reductions import (
    argmax,
    joined_last,
    nonempty,
    product,
    running_products,
    smallest,
    top_k,
    total,
    vector_norm,
)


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
    return total(x)


@_reduction
def ReduceMean(x: Tensor, call: Call) -> Tensor:
    return truncated_divide(x.sum(), call.indices(x.shape[-1])) if x.integer else x.mean()


@_reduction
def ReduceMax(x: Tensor, call: Call) -> Tensor:
    return nonempty(x, _extremes(x, call)[0]).max()


@_reduction
def ReduceMin(x: Tensor, call: Call) -> Tensor:
    return smallest(nonempty(x, _extremes(x, call)[1]))


@_reduction
def ReduceProd(x: Tensor, call: Call) -> Tensor:
    return product(x)


@_reduction
def ReduceSumSquare(x: Tensor, call: Call) -> Tensor:
    return total(x * x)


@_reduction
def ReduceL1(x: Tensor, call: Call) -> Tensor:
    return vector_norm(nonempty(x, 0), 1)


@_reduction
def ReduceL2(x: Tensor, call: Call) -> Tensor:
    return vector_norm(nonempty(x, 0), 2)


@_reduction
def ReduceLogSum(x: Tensor, call: Call) -> Tensor:
    return total(x).apply("log")


@_reduction
def ReduceLogSumExp(x: Tensor, call: Call) -> Tensor:
    x = nonempty(x, -math.inf)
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
def TopK(x: Tensor, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    (count,) = k
    return top_k(x, count, axis, bool(largest))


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


# Normalisations. The `compute` key, and not `stash_type`, sets their inner precision.


@operator()
def BatchNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    call: Call,
) -> Tensor:
    if training_mode or call.outputs > 1:
        raise ValueError("it is in training mode; export the model for inference")
    if not spatial:
        raise ValueError("spatial=0 is not supported")
    return norms.batch_norm(x, epsilon, *(per_channel(x, t) for t in (mean, variance, scale, bias)))


@operator()
def LayerNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    call: Call,
) -> list[Tensor]:
    axes = _trailing(x, axis)
    y = norms.affine(norms.layer_norm(x, epsilon, axes), scale, bias)
    if call.outputs == 1:
        return [y]
    mean, _, variance = norms.moments(x, axes)
    return [y, mean, norms.inverse_deviation(variance, epsilon)]


@operator(returns=1)
def RMSNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return norms.affine(norms.rms_norm(x, epsilon, _trailing(x, axis)), scale)


@operator()
def InstanceNormalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    y = norms.layer_norm(x, epsilon, range(2, x.ndim))
    return norms.affine(y, per_channel(x, scale), per_channel(x, bias))


@operator()
def GroupNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    batch, channels = x.shape[:2]
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{channels} channels do not split into {num_groups} groups")
    groups = x.reshape(batch, num_groups, channels // num_groups, -1)
    # Before opset 21 there is one scale for each group, and from then on one for each channel.
    scale, bias = (factor.reshape(num_groups, -1, 1) for factor in (scale, bias))
    # ONNX defines the variance as E[x^2] - E[x]^2, and ONNX Runtime computes it so.
    y = norms.layer_norm(groups, epsilon, (2, 3), one_pass=True)
    return norms.affine(y, scale, bias).reshape(*x.shape)


@operator()
def MeanVarianceNormalization(
    x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    _, centred, variance = norms.moments(x, axes or range(x.ndim))
    return centred / (variance.apply("sqrt") + epsilon)


@operator()
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    return scaled_down(x, vector_norm(x, p, axis))


@operator()
def LRN(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """CPU kernels keep one running sum: at each channel a square enters it, and another leaves."""
    if size < 1 or x.ndim < 2:
        raise ValueError(f"a window of {size} channels does not fit the shape {list(x.shape)}")
    channels = x.shape[1]
    squares = (x * x * (Fraction(alpha) / size)).moveaxis(1, 0).reshape(channels, 1, -1)
    squares = pad(squares, [((size - 1) // 2, size // 2)])
    places = squares.shape[-1]
    start = x.builder.scalar(bias).broadcast_to((1, places))
    changes = concat([squares[size:], -squares[: channels - 1]], 1).reshape(-1, places)
    terms = concat([start, squares[:size].reshape(size, places), changes], 0)
    totals = terms.mT.cumsum().mT[size::2].reshape(channels, x.shape[0], *x.shape[2:])
    return x / totals.moveaxis(0, 1).apply("pow", beta)


def scaled_down(x: Tensor, norm: Tensor) -> Tensor:
    """x / norm, with a zero norm leaving x as it is."""
    return x / norm.apply("equal", 0.0).select(1.0, norm)


def _trailing(x: Tensor, axis: int) -> range:
    return range(normalize_axis_index(axis, x.ndim), x.ndim)
