"""Each YAML layer type as steps of the graph. A ValueError says why a layer does not fit."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import assert_never

import numpy as np

from nnprec.config import layers
from nnprec.config.input import Features
from nnprec.data.draws import Fill
from nnprec.data.weights import Weights, filled, initialisers
from nnprec.graph.builder import Builder
from nnprec.graph.tensor import Tensor, concat
from nnprec.limits import MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import FLOAT32, FLOAT64
from nnprec.ops import activations, norms
from nnprec.ops.attention import attention, merge_heads, split_heads
from nnprec.ops.indexing import per_channel
from nnprec.ops.linear import dense
from nnprec.ops.windows import average_pool, conv, halves, max_pool, same_padding

_NO_BIAS = "a layer that has none takes `bias: false`"
_NO_AFFINE = "a norm that has none takes `affine: false`"

# finfo(dtype).max as programs print it: from PyTorch's 3.4028e+38 to all 17 digits.
_TYPED_EXTREMES = sorted(
    {float(f"{x.largest:.{digits}g}") for x in (FLOAT32, FLOAT64) for digits in range(5, 18)}
    - {math.inf},
    reverse=True,
)


@dataclass(frozen=True)
class Parameters:
    """One layer's parameters, named as in a PyTorch state dict."""

    builder: Builder
    weights: Weights
    layer: str
    default_init: str
    features: tuple[str, ...] = ()  # the names along the first axis of what the layer reads

    def given(self, name: str, value: Array) -> Tensor:
        """Typed in the YAML file, which has no type of its own."""
        extreme = next((x for x in _TYPED_EXTREMES if (abs(value) == x).any()), 0.0)
        return self.builder.parameter(f"{self.layer}.{name}", value, extreme)

    def in_file(self, name: str) -> bool:
        return f"{self.layer}.{name}" in self.weights.stored

    def take(self, name: str, shape: Shape, fill: Fill, absent: str | None = None) -> Tensor:
        name = f"{self.layer}.{name}"
        return self.builder.parameter(name, *self.weights.take(name, shape, fill, absent=absent))

    def fills(self, layer: layers.Weighted, fan_in: int, fan_out: int) -> tuple[Fill, Fill]:
        init = layer.init or layers.Init.model_validate(self.default_init)
        return initialisers(init, fan_in, fan_out)

    def projection(
        self, layer: layers.Conv | layers.Attention, shape: Shape, prefix: str = ""
    ) -> tuple[Tensor, Tensor | None]:
        """A weight of the shape [out, in, *kernel], and its bias."""
        weight, bias = self.fills(layer, math.prod(shape[1:]), shape[0] * math.prod(shape[2:]))
        return (
            self.take(f"{prefix}weight", shape, weight),
            self.take(f"{prefix}bias", shape[:1], bias, _NO_BIAS) if layer.bias else None,
        )

    def affine(self, shape: Shape, *, shift: bool) -> list[Tensor]:
        scale = self.take("weight", shape, filled(1.0), _NO_AFFINE)
        return [scale, self.take("bias", shape, filled(0.0))] if shift else [scale]


def lower(layer: layers.AnyLayer, inputs: Sequence[Tensor], parameters: Parameters) -> Tensor:
    x = inputs[0]
    layer.check_axes(x.shape[1:])
    if isinstance(layer, layers.Tabulable):
        x.builder.layers[x.builder.current].lookup = layer.lookup
    match layer:
        case layers.Plain() | layers.Smooth() | layers.Collapse():
            return _PLAIN[layer.type](x)
        case layers.LeakyRelu():
            return activations.leaky_relu(x, layer.slope)
        case layers.Elu():
            return activations.elu(x, layer.alpha)
        case layers.Gelu():
            return (activations.gelu_tanh if layer.approximate == "tanh" else activations.gelu)(x)
        case layers.Softplus():
            return activations.softplus(x, naive=layer.variant == "naive")
        case layers.Softmax():
            axis = _axis(x, layer.axis)
            y = _SOFTMAX[layer.type](x, axis, naive=layer.variant == "naive")
            return _without(y, [axis]) if layer.type == "logsumexp" else y
        case layers.Dense():
            return _dense(layer, x, parameters)
        case layers.Conv():
            return _conv(layer, x, parameters)
        case layers.Attention():
            return _attention(layer, inputs, parameters)
        case layers.Embedding():
            fill, _ = parameters.fills(layer, 1, layer.width)
            return parameters.take("weight", (layer.vocabulary, layer.width), fill).take(x)
        case layers.Pool():
            return _pool(layer, x)
        case layers.BatchNorm():
            return _batch_norm(layer, x, parameters)
        case layers.LayerNorm() | layers.RmsNorm():
            return _norm(layer, x, parameters)
        case layers.Standardize():
            return _standardize(layer, x, parameters)
        case layers.L2Normalize():
            return norms.l2_normalize(x, layer.eps, _axis(x, layer.axis))
        case layers.AddOrMul():
            return _arithmetic(layer, inputs, parameters)
        case layers.Concat():
            return _concat(inputs, _axis(x, layer.axis))
        case layers.Mean():
            axes = [_axis(x, axis) for axis in layer.axis]
            return x.mean(axes) if layer.keepdims else _without(x.mean(axes), axes)
        case layers.Reshape():
            return _reshape(x, layer.shape)
        case layers.Transpose():
            first, second = (_axis(x, axis) for axis in layer.axis)
            swapped = {first: second, second: first}
            return x.transpose(*(swapped.get(axis, axis) for axis in range(x.ndim)))
        case layers.Dropout():
            return x
        case layers.Repeat():
            raise AssertionError("repeats are written out before they are lowered")
        case _:
            assert_never(layer)


def check_size(values: int) -> None:
    if values > MAX_VALUES_PER_SAMPLE:
        raise ValueError(
            f"{values:,} values a sample are past the limit of {MAX_VALUES_PER_SAMPLE:,}"
        )


_SOFTMAX = {
    "softmax": activations.softmax,
    "log_softmax": activations.log_softmax,
    "logsumexp": activations.logsumexp,
}
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "gelu_tanh": activations.gelu_tanh,
    "silu": activations.silu,
    "identity": lambda x: x,
    "flatten": lambda x: x.reshape(x.shape[0], -1),
    "global_avg_pool": lambda x: x.mean(_space(x), keepdims=False),
    "global_max_pool": lambda x: x.max(_space(x), keepdims=False),
}


def _axis(x: Tensor, axis: int) -> int:
    if not 0 < abs(axis) < x.ndim:
        raise ValueError(
            f"axis {axis} is not an axis of a sample of shape {_sample(x)}: "
            f"0 is the batch, so use 1 to {x.ndim - 1}, or -1 for the last"
        )
    return axis % x.ndim


def _sample(x: Tensor) -> list[int]:
    return list(x.shape[1:])


def _without(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drops reduced axes, but leaves a sample at least one."""
    kept = [length for axis, length in enumerate(x.shape) if axis and axis not in axes]
    return x.reshape(x.shape[0], *kept or [1])


def _space(x: Tensor) -> range:
    if x.ndim < 3:
        raise ValueError(f"it takes samples of shape [channels, *space], not {_sample(x)}")
    return range(2, x.ndim)


def _features(layer: layers.Linear | layers.BatchNorm, x: Tensor, axis: int) -> int:
    if layer.in_features not in (None, x.shape[axis]):
        raise ValueError(f"it says it has {layer.in_features} inputs, but gets {x.shape[axis]}")
    return x.shape[axis]


def _reshape(x: Tensor, shape: Shape) -> Tensor:
    try:
        return x.reshape(x.shape[0], *shape)
    except ValueError:
        raise ValueError(f"a sample of shape {_sample(x)} cannot become {list(shape)}") from None


def _concat(inputs: Sequence[Tensor], axis: int) -> Tensor:
    try:
        return concat(inputs, axis)
    except ValueError:
        shapes = " and ".join(str(_sample(x)) for x in inputs)
        raise ValueError(f"the shapes {shapes} differ outside the axis to join on") from None


def _dense(layer: layers.Dense, x: Tensor, parameters: Parameters) -> Tensor:
    shape = (layer.units, _features(layer, x, -1))
    weight, bias = parameters.fills(layer, shape[1], shape[0])

    def tensor(name: str, value: Array | bool | None, shape: Shape, fill: Fill) -> Tensor:
        if parameters.in_file(name) or not isinstance(value, np.ndarray):
            return parameters.take(name, shape, fill, _NO_BIAS if name == "bias" else None)
        if value.shape != shape or not np.isfinite(value).all():
            raise ValueError(f"its {name} must be finite numbers in the shape {list(shape)}")
        return parameters.given(name, value)

    weights = tensor("weight", layer.weight, shape, weight)
    if layer.bias is False:
        return dense(x, weights)
    return dense(x, weights, tensor("bias", layer.bias, shape[:1], bias))


def _per_axis(values: Shape, x: Tensor, key: str) -> Shape:
    rank = len(_space(x))
    if len(values) not in (1, rank):
        raise ValueError(f"`{key}` needs one number, or one for each of {rank} axes")
    return values * (rank // len(values))


def _pads(
    layer: layers.Conv | layers.Pool, x: Tensor, kernel: Shape, strides: Shape, dilations: Shape
) -> list[tuple[int, int]]:
    if isinstance(layer.padding, tuple):
        totals = [2 * pad for pad in _per_axis(layer.padding, x, "padding")]
    else:
        totals = same_padding(x.shape[2:], kernel, strides, dilations)
    check_size(x.shape[1] * math.prod(map(operator.add, x.shape[2:], totals)))
    return [*map(halves, totals)]


def _conv(layer: layers.Conv, x: Tensor, parameters: Parameters) -> Tensor:
    axes = ["channels", "length"] if layer.type == "conv1d" else ["channels", "height", "width"]
    if x.ndim != len(axes) + 1:
        raise ValueError(f"it takes samples of shape [{', '.join(axes)}], not {_sample(x)}")
    channels, groups = _features(layer, x, 1), layer.groups
    if channels % groups or layer.channels % groups:
        raise ValueError(f"{groups} groups must divide {channels} and {layer.channels} channels")
    kernel = _per_axis(layer.kernel, x, "kernel")
    strides = _per_axis(layer.stride, x, "stride")
    dilations = _per_axis(layer.dilation, x, "dilation")
    pads = _pads(layer, x, kernel, strides, dilations)
    weight, bias = parameters.projection(layer, (layer.channels, channels // groups, *kernel))
    return conv(x, weight, bias, strides=strides, pads=pads, dilations=dilations, groups=groups)


def _pool(layer: layers.Pool, x: Tensor) -> Tensor:
    kernel = _per_axis(layer.kernel, x, "kernel")
    strides = _per_axis(layer.stride or kernel, x, "stride")
    pads = _pads(layer, x, kernel, strides, (1,) * len(kernel))
    for length, size, stride, pad in zip(x.shape[2:], kernel, strides, pads, strict=True):
        if 2 * max(pad) > size:
            raise ValueError("the padding may be at most half the kernel")
        check_size((length // stride + 1) * size)
    return (max_pool if layer.type == "max_pool" else average_pool)(x, kernel, strides, pads)


def _attention(layer: layers.Attention, inputs: Sequence[Tensor], parameters: Parameters) -> Tensor:
    sources = [*inputs, inputs[-1], inputs[-1]][:3]
    width = _features(layer, sources[0], -1)
    if any(x.ndim != 3 or x.shape[2] != width for x in sources) or (
        sources[1].shape != sources[2].shape
    ):
        shapes = " and ".join(str(_sample(x)) for x in inputs)
        raise ValueError(f"it takes samples of shape [length, width] that match, not {shapes}")
    check_size(layer.heads * sources[0].shape[1] * sources[1].shape[1])
    weight, bias = parameters.projection(layer, (3 * width, width), "in_proj_")
    parts = [slice(part * width, (part + 1) * width) for part in range(3)]
    q, k, v = (
        split_heads(dense(x, weight[part], None if bias is None else bias[part]), layer.heads)
        for x, part in zip(sources, parts, strict=True)
    )
    mixed = merge_heads(attention(q, k, v, causal=layer.causal))
    return dense(mixed, *parameters.projection(layer, (width, width), "out_proj."))


def _batch_norm(layer: layers.BatchNorm, x: Tensor, parameters: Parameters) -> Tensor:
    shape = (_features(layer, x, 1),)
    tensors = [
        parameters.take("running_mean", shape, filled(0.0)),
        parameters.take("running_var", shape, filled(1.0)),
        *(parameters.affine(shape, shift=True) if layer.affine else []),
    ]
    return norms.batch_norm(x, layer.eps, *(per_channel(x, each) for each in tensors))


def _standardize(layer: layers.Standardize, x: Tensor, parameters: Parameters) -> Tensor:
    features = Features(x.shape[1:], parameters.features, f"the input of '{parameters.layer}'")

    def statistic(name: str) -> Tensor:
        if parameters.in_file(name) or getattr(layer, name) is None:
            return parameters.take(name, x.shape[1:2], filled(1.0), f"or give the layer `{name}`")
        return parameters.given(name, np.full(x.shape[1], np.ravel(features.numbers(layer, name))))

    return norms.standardize(x, *(per_channel(x, statistic(name)) for name in ("mean", "std")))


def _norm(layer: layers.LayerNorm | layers.RmsNorm, x: Tensor, parameters: Parameters) -> Tensor:
    shape = layer.normalized_shape or x.shape[-1:]
    if x.shape[1:][-len(shape) :] != shape:
        raise ValueError(f"a sample of shape {_sample(x)} does not end in {list(shape)}")
    axes = range(-len(shape), 0)
    if isinstance(layer, layers.RmsNorm):
        y, shift = norms.rms_norm(x, layer.eps, axes), False
    else:
        one_pass = layer.variant == "one_pass"
        y, shift = norms.layer_norm(x, layer.eps, axes, one_pass=one_pass), layer.bias
    return norms.affine(y, *parameters.affine(shape, shift=shift)) if layer.affine else y


def _arithmetic(layer: layers.AddOrMul, inputs: Sequence[Tensor], parameters: Parameters) -> Tensor:
    """Samples broadcast against each other from their last axes; the batch axis stays first."""
    shapes = [x.shape[1:] for x in inputs]
    if layer.constant is not None:
        shapes.append(layer.constant.shape)
    if len(shapes) < 2:
        raise ValueError("it needs two `inputs`, or a `constant`")
    try:
        rank = len(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"the shapes {listed} do not match") from None
    operands = [x.reshape(x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:]) for x in inputs]
    if layer.constant is not None:
        operands.append(parameters.given("constant", layer.constant))
    return reduce(operator.add if layer.type == "add" else operator.mul, operands)
