"""Normalisations. The `compute` key, and not `stash_type`, sets their inner precision."""

from fractions import Fraction

from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops import norms
from nnprec.ops.windows import pad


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
    return norms.batch_norm(x, epsilon, *(_by_channel(x, t) for t in (mean, variance, scale, bias)))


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
    mean = x.mean(axes)
    centred = x - mean
    return [y, mean, 1.0 / ((centred * centred).mean(axes) + epsilon).apply("sqrt")]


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
    return norms.affine(y, _by_channel(x, scale), _by_channel(x, bias))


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
    axes = axes or range(x.ndim)
    centred = x - x.mean(axes)
    return centred / ((centred * centred).mean(axes).apply("sqrt") + epsilon)


@operator()
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    return scaled_down(x, abs(x).sum(axis) if p == 1 else (x * x).sum(axis).apply("sqrt"))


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


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(x.shape[1] if x.ndim > 1 else 1, *(1,) * (x.ndim - 2))
