"""Normalisations. Those below autograd also give the statistics that their backward kernels read.

CUDA saves those in float32. A CPU saves them in the input's type, unless the weights are wider.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import CONTIGUOUS, STRIDED
from nnprec.frontends.torch.operators.registry import BOTH, operator, stored_on, total_stored_on
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops import norms, reductions
from nnprec.ops.indexing import per_channel
from nnprec.ops.recurrent import unchanged
from nnprec.precision.modes import CPU, CPU_AUTOCAST, on

_Maybe = Tensor | None
_Modes = frozenset[str]


@operator()
def layer_norm(x: Tensor, last: Shape, weight: _Maybe, bias: _Maybe, eps: float, *_: Any) -> Tensor:
    return norms.affine(norms.layer_norm(x, eps, range(-len(last), 0)), weight, bias)


@operator()
def native_layer_norm(
    x: Tensor, last: Shape, weight: _Maybe, bias: _Maybe, eps: float, *, mixed: _Modes
) -> list[Tensor]:
    mean, centred, variance = norms.moments(x, range(-len(last), 0))
    inverse, save = norms.inverse_deviation(variance, eps), stored_on(CPU, skip=mixed)
    return [norms.affine(centred * inverse, weight, bias), save(mean), save(inverse)]


@operator()
def rms_norm(x: Tensor, last: Shape, weight: _Maybe, eps: float | None, *, call: Call) -> Tensor:
    """The default eps is that of the type which the kernel computes in."""
    usual = float(np.finfo(np.float64 if call.dtype == np.float64 else np.float32).eps)
    return norms.affine(
        norms.rms_norm(x, usual if eps is None else eps, range(-len(last), 0)), weight
    )


@operator()
def batch_norm(
    x: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    mean: _Maybe,
    variance: _Maybe,
    from_input: bool,
    _: float,
    eps: float,
    *__: Any,
    layout: str = CONTIGUOUS,
    mixed: _Modes,
) -> Tensor:
    if from_input or mean is None or variance is None:
        return _by_own_statistics(x, (0, *range(2, x.ndim)), weight, bias, eps, layout, mixed)[0]
    mean, variance = per_channel(x, mean), per_channel(x, variance)
    weight, bias = _by_channel(x, weight, bias)
    if layout != STRIDED:
        return norms.batch_norm(x, eps, mean, variance, weight, bias)
    store = stored_on(CPU, skip=CPU_AUTOCAST)  # a CPU has no one kernel for such a tensor
    deviation = store(store(variance + x.builder.scalar(eps, "eps")).apply("sqrt"))
    return norms.affine((x - mean) * store(1.0 / deviation), weight, bias)


@operator("native_batch_norm", "_native_batch_norm_legit_functional")
def native_batch_norm(
    x: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    running_mean: _Maybe,
    running_variance: _Maybe,
    training: bool,
    momentum: float,
    eps: float,
    *,
    layout: str,
    mixed: _Modes,
) -> list[_Maybe]:
    """After the statistics that it saves come the new running ones."""
    running = [running_mean, running_variance]
    if not training:
        y = batch_norm(
            x,
            weight,
            bias,
            running_mean,
            running_variance,
            False,
            momentum,
            eps,
            layout=layout,
            mixed=mixed,
        )
        nothing = x.builder.literal(np.empty(0))
        return [y, nothing, nothing, *running]
    axes, count = (0, *range(2, x.ndim)), x.node.size // x.shape[1]
    y, *saved, mean, variance = _by_own_statistics(x, axes, weight, bias, eps, layout, mixed)
    latest = mean, variance * (count / max(count - 1, 1))
    updated = [
        old and stored_on(*BOTH, skip=mixed)(old * (1 - momentum) + new.reshape(-1) * momentum)
        for old, new in zip(running, latest, strict=True)
    ]
    return [y, *saved, *updated]


@operator("_native_batch_norm_legit_no_training")
def stored_batch_norm(x: Tensor, *arguments: Any, layout: str, mixed: _Modes) -> list[_Maybe]:
    weight, bias, mean, variance, momentum, eps = arguments
    return native_batch_norm(
        x, weight, bias, mean, variance, False, momentum, eps, layout=layout, mixed=mixed
    )


@operator("_native_batch_norm_legit.no_stats")
def own_batch_norm(x: Tensor, *arguments: Any, layout: str, mixed: _Modes) -> list[_Maybe]:
    weight, bias, training, momentum, eps = arguments
    return native_batch_norm(
        x, weight, bias, None, None, training, momentum, eps, layout=layout, mixed=mixed
    )


@operator()
def instance_norm(x: Tensor, *arguments: Any, mixed: _Modes) -> Tensor:
    weight, bias, _, _, from_input, _, eps, _ = arguments
    if not from_input:
        return batch_norm(x, *arguments, mixed=mixed)
    return _by_own_statistics(x, range(2, x.ndim), weight, bias, eps, CONTIGUOUS, mixed)[0]


@operator()
def group_norm(x: Tensor, groups: int, weight: _Maybe, bias: _Maybe, eps: float, _: bool) -> Tensor:
    y = norms.layer_norm(x.reshape(x.shape[0], groups, -1), eps).reshape(*x.shape)
    return norms.affine(y, *_by_channel(x, weight, bias))


@operator()
def native_group_norm(
    x: Tensor, weight: _Maybe, bias: _Maybe, *arguments: Any, mixed: _Modes
) -> list[Tensor]:
    """Here CUDA too saves the statistics in the input's type."""
    batch, _, _, groups, eps = arguments
    mean, centred, variance = norms.moments(x.reshape(batch, groups, -1), -1)
    inverse, save = norms.inverse_deviation(variance, eps), stored_on(*BOTH, skip=mixed)
    y = norms.affine((centred * inverse).reshape(*x.shape), *_by_channel(x, weight, bias))
    return [y, save(mean), save(inverse)]


@operator("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, axis: int) -> Tensor:
    """Here the axis -1 means one norm for the whole tensor."""
    if axis == -1:
        return direction * (length / reductions.vector_norm(direction, 2, range(direction.ndim)))
    return weight_norm_and_norms(direction, length, axis)[0]


@operator("_weight_norm_interface")
def weight_norm_and_norms(direction: Tensor, length: Tensor, axis: int) -> list[Tensor]:
    others = [each for each in range(direction.ndim) if each != axis % direction.ndim]
    sizes = reductions.vector_norm(direction, 2, others)
    return [direction * (length / sizes), stored_on()(sizes)]


def _by_own_statistics(
    x: Tensor,
    axes: Sequence[int],
    weight: _Maybe,
    bias: _Maybe,
    eps: float,
    layout: str,
    mixed: _Modes,
) -> list[Tensor]:
    """The result, the mean and the inverse deviation as saved, and the mean and the variance.

    On a CPU one kernel stores the statistics for another, and in bfloat16 the sum of squares too.
    A strided tensor gets other kernels, which round each step.
    """
    strided, save = layout == STRIDED, stored_on(CPU, skip=mixed)
    store = stored_on() if strided else total_stored_on(*on(CPU, "bfloat16"), skip=mixed)
    step = save if strided else unchanged
    mean = x.mean(axes)
    centred = x - mean
    count = x.builder.literal(x.node.size // mean.node.size, integer=True)
    variance = store(store((centred * centred).sum(axes)) / count)
    saved = [save(mean), save(norms.inverse_deviation(variance, eps))]
    weight, bias = _by_channel(x, weight, bias)
    y = step(x - saved[0]) * saved[1]
    y = y if weight is None else step(y) * weight
    return [y if bias is None else step(y) + bias, *saved, mean, variance]


def _by_channel(x: Tensor, *tensors: _Maybe) -> list[_Maybe]:
    return [None if each is None else per_channel(x, each) for each in tensors]
