"""Backward kernels of convolution, pooling and resizing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import OPERATORS, operator
from nnprec.frontends.torch.operators.windows import Sizes, convolution
from nnprec.graph.backward import adjoint, pull_back
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.indexing import added_rows, indices, positions
from nnprec.ops.windows import adaptive_average_pool


@operator()
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, _: Sizes | None, *geometry: Any
) -> list[Tensor | None]:
    """Of x, the weight and the bias."""
    of_operands = pull_back(
        lambda x, weight: [convolution(x, weight, None, *geometry)], [x, weight], [gradient]
    )
    return [*of_operands, gradient.sum((0, *range(2, gradient.ndim)))]


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    """The last argument has the winners' positions."""
    winners, area = arguments[-1], math.prod(x.shape[-rank:])
    starts = indices(x, positions(*x.shape[:-rank], *(1,) * rank) * area)
    return added_rows(gradient.reshape(-1, 1), starts + winners, x.node.size).reshape(*x.shape)


def _average_pool_backward(name: str, gradient: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    pool: Any = OPERATORS[name].function
    return adjoint(lambda x: pool(x, *geometry), x.shape, gradient)


def _adaptive_average_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return adjoint(lambda x: adaptive_average_pool(x, gradient.shape[-rank:]), x.shape, gradient)


def _resize_backward(
    name: str,
    gradient: Tensor,
    size: Sequence[int],
    shape: Shape,
    *rest: Any,
    layout: str,
    call: Call,
) -> Tensor:
    forward = OPERATORS[name]
    resize: Any = partial(forward.function, shape=gradient.shape, call=call)
    if "layout" in forward.parameters:
        resize = partial(resize, layout=layout)
    return adjoint(lambda x: resize(x, size, *rest), shape, gradient)


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_max_pool_backward, _rank)
    )
    operator(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, f"avg_pool{_rank}d"))
    operator(f"_adaptive_avg_pool{_rank}d_backward")(
        partial(_adaptive_average_pool_backward, _rank)
    )
for _name in [name for name in OPERATORS if "upsample" in name]:
    operator(f"{_name}_backward")(partial(_resize_backward, _name))
