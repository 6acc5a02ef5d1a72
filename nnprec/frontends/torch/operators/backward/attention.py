"""The backward kernel of flash attention."""

from nnprec.frontends.torch.operators.linear import visible_scores
from nnprec.frontends.torch.operators.registry import as_saved, in_registers, kernel_has, operator
from nnprec.graph.tensor import Tensor
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops.attention import head_products, score_factor, weighted_values
from nnprec.ops.linear import matmul
from nnprec.precision.modes import CPU

_BLOCKS = (768, 256), (192, 64), (0, 32)  # from so many queries on, a block has so many


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    logsumexp: Tensor,
    _: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    """It finds the weights again from the logsumexp, and their mean gradient from the stored y.

    A CPU adds each block of queries to the stored gradients of the keys and the values.
    """
    length, factor = q.shape[2], score_factor(q, scale)
    block = next(size for least, size in _BLOCKS if length >= least)
    blocks = -(-length // block)
    kernel_has(q, KernelArithmetic(stored_every=-(-length // blocks)), CPU)
    with in_registers(q):
        scores = visible_scores(q, k, attn_mask, causal, scale)
        weights = (scores - as_saved(logsumexp).reshape(*logsumexp.shape, 1)).apply("exp")
        of_scores = weights * (head_products(gradient, v) - (gradient * y).sum())
        of_q = weighted_values(of_scores, k) * factor
    of_k = _over_queries(of_scores, q, k.shape[1]) * factor
    return [of_q, of_k, _over_queries(weights, gradient, v.shape[1])]


def _over_queries(weights: Tensor, rows: Tensor, heads: int) -> Tensor:
    """For each key, the weighted sum of a row for each query, in all the heads that share it."""
    weights, rows = (x.reshape(x.shape[0], heads, -1, x.shape[-1]) for x in (weights, rows))
    return matmul(weights.mT, rows)
