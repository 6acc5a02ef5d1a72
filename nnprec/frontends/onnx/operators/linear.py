"""Matrix products, convolution and pooling."""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.registry import Ints, choose
from nnprec.graph.tensor import Tensor
from nnprec.ops.indexing import Pads
from nnprec.ops.linear import einsum, matmul, scaled_matmul
from nnprec.ops.windows import (
    average_pool,
    conv,
    conv_transpose,
    halves,
    max_pool,
    same_padding,
    span_of,
)


@operator()
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@operator()
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim < 1 or b.ndim != 2:
        raise ValueError(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    return scaled_matmul(a, b, c, alpha, beta)


@operator()
def Einsum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@operator()
def Conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    strides, dilations = _or_ones(x, strides), _or_ones(x, dilations)
    pairs = _padding(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    return conv(x, weight, bias, strides=strides, pads=pairs, dilations=dilations, groups=group)


@operator()
def ConvTranspose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    strides, dilations, space = _or_ones(x, strides), _or_ones(x, dilations), x.shape[2:]
    kernel, extras = _kernel(weight, kernel_shape), output_padding or [0] * len(space)
    if _same(auto_pad) and not output_shape:
        output_shape = [length * stride for length, stride in zip(space, strides, strict=True)]
    pairs = _pairs(x, pads)
    if output_shape:
        axes = zip(
            space, strides, kernel, dilations, extras, output_shape[-len(space) :], strict=True
        )
        surplus = [(n - 1) * s + span_of(k, d) + extra - out for n, s, k, d, extra, out in axes]
        pairs = [_halves(total, auto_pad) if total > 0 else (0, total) for total in surplus]
    pairs = [(before, after - extra) for (before, after), extra in zip(pairs, extras, strict=True)]
    return conv_transpose(
        x, weight, bias, strides=strides, pads=pairs, dilations=dilations, groups=group
    )


@operator()
def MaxPool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor:
    strides, dilations = _or_ones(x, strides), _or_ones(x, dilations)
    pairs = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    return max_pool(x, kernel_shape, strides, pairs, dilations=dilations, ceil_mode=bool(ceil_mode))


@operator()
def AveragePool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    strides, dilations = _or_ones(x, strides), _or_ones(x, dilations)
    if ceil_mode and count_include_pad and max(dilations) > 1:
        raise ValueError("runtimes disagree on dilations with ceil_mode and count_include_pad")
    return average_pool(
        x,
        kernel_shape,
        strides,
        _padding(x, kernel_shape, strides, dilations, pads, auto_pad),
        dilations=dilations,
        ceil_mode=bool(ceil_mode),
        count_include_pad=bool(count_include_pad),
    )


@operator()
def GlobalAveragePool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim))


@operator()
def GlobalMaxPool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim))


def _or_ones(x: Tensor, steps: Ints) -> Ints:
    if steps and (len(steps) != x.ndim - 2 or min(steps) < 1):
        raise ValueError(f"the steps {list(steps)} do not fit an input of shape {list(x.shape)}")
    return steps or [1] * (x.ndim - 2)


def _kernel(weight: Tensor, kernel_shape: Ints) -> Ints:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError(
            f"kernel_shape {kernel_shape} is not that of a {list(weight.shape)} weight"
        )
    return weight.shape[2:]


def _same(auto_pad: str) -> bool:
    choose("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return auto_pad.startswith("SAME")


def _pairs(x: Tensor, pads: Ints) -> Pads:
    count = x.ndim - 2
    if pads and (len(pads) != 2 * count or min(pads) < 0):
        raise ValueError(f"the pads {list(pads)} do not fit an input of shape {list(x.shape)}")
    return list(zip(pads[:count], pads[count:], strict=True)) or [(0, 0)] * count


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = halves(total)
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _padding(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> Pads:
    if not _same(auto_pad):
        return _pairs(x, () if auto_pad == "VALID" else pads)
    totals = same_padding(x.shape[2:], kernel, strides, dilations)
    return [_halves(total, auto_pad) for total in totals]
