"""Backward kernels of convolution, pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import (
    NARROW_SUMS,
    OPERATORS,
    TF32_PRODUCTS,
    cpu_without_onednn,
    in_registers,
    kernel_has,
    operator,
)
from nnprec.frontends.torch.operators.windows import Sizes, for_each_axis, grid_sample, in_cudnn
from nnprec.graph.backward import adjoint, pull_back
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.indexing import added_rows, indices, positions
from nnprec.ops.windows import adaptive_average_pool, conv
from nnprec.precision.modes import CPU, CUDA, WITH_TF32, on


@operator()
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, _: Sizes | None, *geometry: Any
) -> list[Tensor]:
    """Of x, the weight and the bias.

    Without oneDNN, a CPU adds each patch to the stored gradient of x, and each sample's part to
    that of the weight.
    """
    stride, padding, dilation, transposed, extra, groups = geometry[:-1]
    strides, amounts, dilations, extras = (
        for_each_axis(each, weight.ndim - 2)
        for each in (stride, padding, dilation, extra if transposed else 0)
    )
    pads = [(n, n - extra) for n, extra in zip(amounts, extras, strict=True)]
    convolve = partial(conv, strides=strides, pads=pads, dilations=dilations, groups=groups)
    # A transposed convolution is the adjoint of a plain one, in which the two sides trade places.
    image, feature = (gradient, x) if transposed else (x, gradient)
    with in_registers(x):
        if transposed:
            of_x = convolve(gradient, weight)
        else:
            of_x = adjoint(lambda x: convolve(x, weight), x.shape, gradient)
        of_bias = gradient.sum((0, *range(2, gradient.ndim)))
    (of_weight,) = pull_back(partial(convolve, image), [weight], feature)
    by_sample = replace(NARROW_SUMS, stored_every=math.prod(feature.shape[2:]))
    kernel_has(x, by_sample, *cpu_without_onednn())
    if in_cudnn(x, transposed, groups):
        kernel_has(x, TF32_PRODUCTS, *on(WITH_TF32, "float32"))
    return [of_x, of_weight, of_bias]


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    """The last argument has the winners' positions."""
    kernel_has(x, NARROW_SUMS, CPU)
    winners, area = arguments[-1], math.prod(x.shape[-rank:])
    starts = indices(x, positions(*x.shape[:-rank], *(1,) * rank) * area)
    return added_rows(gradient.reshape(-1, 1), starts + winners, x.node.size).reshape(*x.shape)


def _average_pool_backward(name: str, gradient: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    pool: Any = OPERATORS[name].function
    of_x = adjoint(lambda x: pool(x, *geometry), x.shape, gradient)
    kernel_has(x, NARROW_SUMS, CPU)
    return of_x


def _adaptive_average_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    kernel_has(x, NARROW_SUMS, CPU)
    return adjoint(lambda x: adaptive_average_pool(x, gradient.shape[-rank:]), x.shape, gradient)


def _nearest_backward(
    name: str, gradient: Tensor, size: Sequence[int], shape: Shape, *scales: Any, call: Call
) -> Tensor:
    resize: Any = partial(OPERATORS[name].function, shape=gradient.shape, call=call)
    return adjoint(lambda x: resize(x, size, *scales), shape, gradient)


def _blended_backward(
    name: str, gradient: Tensor, size: Sequence[int], shape: Shape, *rest: Any, call: Call
) -> Tensor:
    """No table holds its weights. CUDA adds to each pixel atomically, in its own type."""
    kernel_has(gradient, NARROW_SUMS, CUDA)
    resize: Any = partial(OPERATORS[name].function, shape=gradient.shape, layout=None, call=call)
    return adjoint(lambda x: resize(x, size, *rest), shape, gradient)


@operator("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(gradient: Tensor, x: Tensor, grid: Tensor, *options: Any) -> list[Tensor]:
    """Of x and of the grid. Each point's part is added to the stored gradient of x."""
    mode, padding, corners, _ = options
    with in_registers(x):
        found = pull_back(
            lambda x, grid: grid_sample(x, grid, mode, padding, corners), [x, grid], gradient
        )
    kernel_has(x, NARROW_SUMS, CUDA)
    kernel_has(x, replace(NARROW_SUMS, numbers="storage", steps="storage"), CPU)
    return found


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_max_pool_backward, _rank)
    )
    operator(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, f"avg_pool{_rank}d"))
    operator(f"_adaptive_avg_pool{_rank}d_backward")(
        partial(_adaptive_average_pool_backward, _rank)
    )
for _name in [name for name in OPERATORS if "upsample" in name]:
    operator(f"{_name}_backward")(
        partial(_nearest_backward if "nearest" in _name else _blended_backward, _name)
    )
