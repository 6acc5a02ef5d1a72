"""Losses whose kernels round otherwise than their decompositions do."""

from nnprec.frontends.torch.operators.registry import BOTH, NARROW_STEPS, kernel_has, operator
from nnprec.graph.tensor import Tensor
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import reductions
from nnprec.ops.indexing import gather_elements
from nnprec.precision.modes import CPU, CUDA, on

NONE, MEAN = 0, 1  # PyTorch's reductions. The third is the sum.


@operator()
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    kernel_has(x, NARROW_STEPS, *BOTH)
    error = x - target
    return _reduced(error * error, reduction)


@operator()
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "float16"))
    size = abs(x - target)
    losses = (size < beta).select(0.5 * size * size / beta, size - beta / 2) if beta else size
    return _reduced(losses, reduction)


@operator()
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "bfloat16"))
    size = abs(x - target)
    return _reduced((size < delta).select(0.5 * size * size, delta * (size - delta / 2)), reduction)


@operator("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> list[Tensor]:
    """With the labels' total weight. A CPU adds the losses in a tree, in their own type."""
    kernel_has(x, KernelArithmetic(sums="storage", order="pairwise"), CPU)
    unreduced, x = reduction == NONE and x.ndim > 1, x.with_rank(2)
    target = target.reshape(x.shape[0], 1, *x.shape[2:])
    skipped = target.apply("equal", ignored)
    labels = skipped.select(0, target)
    weights = weight.take(labels) if weight else x.builder.literal(1, integer=True)
    losses = -gather_elements(x, labels, 1)
    losses = skipped.select(0.0, losses * weights if weight else losses)
    if unreduced:
        return [losses, x.builder.literal(0.0)]
    count = _total(skipped.select(0, weights))
    return [_total(losses) / count if reduction == MEAN else _total(losses), count]


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    if reduction != MEAN:
        return _total(losses)
    count = losses.builder.literal(losses.node.size, integer=True)  # too large for float16, often
    return _total(losses) / count


def _total(x: Tensor) -> Tensor:
    return reductions.total(x.reshape(x.node.size))
