"""Matrix products and attention."""

from collections.abc import Sequence
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import CONTIGUOUS
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    NARROW_NUMBERS,
    NARROW_STEPS,
    NARROW_SUMS,
    kernel_has,
    operator,
    stored_on,
)
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import linear
from nnprec.ops.attention import (
    attention_and_logsumexp,
    attention_scores,
    fused_attention,
    masked,
    without_future,
)
from nnprec.ops.elementwise import plus
from nnprec.ops.indexing import along, stack
from nnprec.ops.linear import einsum


@operator("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return linear.matmul(a, b)


@operator("linear")
def dense(x: Tensor, weight: Tensor, bias: Tensor | None, *, layout: str = CONTIGUOUS) -> Tensor:
    """Only an input that can be viewed as a matrix gets the bias in the same kernel."""
    if x.ndim > 2 and layout != CONTIGUOUS:
        kernel_has(x, KernelArithmetic(bias_apart=True), *BOTH)
    return linear.dense(x, weight.with_rank(2), bias)


@operator("addmm", "baddbmm")
def addmm(c: Tensor, a: Tensor, b: Tensor, *_: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    if a.integer:
        alpha, beta = int(alpha), int(beta)
    return linear.scaled_matmul(a, b, c, alpha, beta)


@operator()
def addmv(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    kernel_has(a, NARROW_NUMBERS, *BOTH)
    return addmm(c.reshape(*c.shape, 1), a, b.reshape(*b.shape, 1), beta=beta, alpha=alpha)


@operator()
def addbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """One product after another is added to the stored result."""
    if not a.shape[0]:
        return addmm(c, a.reshape(a.shape[1], 0), b.reshape(0, b.shape[2]), beta=beta, alpha=alpha)
    kernel_has(a, NARROW_SUMS, *BOTH)
    first = addmm(c, a[:1], b[:1], beta=beta, alpha=alpha)
    others = [addmm(c, a[1:], b[1:], beta=0, alpha=alpha)] if a.shape[0] > 1 else []
    return concat([first, *others], 0).sum(0)


@operator()
def addr(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    kernel_has(a, NARROW_STEPS, *BOTH)
    outer = a.reshape(a.node.size, 1) * alpha * b
    return outer + c * beta if beta else outer


@operator("linalg_cross")
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    def turned(x: Tensor, by: int) -> Tensor:
        return concat([along(x, dim, slice(by, None)), along(x, dim, slice(by))], dim)

    kernel_has(a, NARROW_STEPS, *BOTH)
    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@operator()
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return plus(einsum("...i,oij,...j->...o", [a, weight, b]), bias)


@operator("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """What `bilinear` and its gradients run. Each operand lacks some axes, and some are summed."""
    *lacking, summed, _ = axes
    letters = ascii_lowercase[: a.ndim + len(lacking[0])]

    def without(gone: Sequence[int]) -> str:
        return "".join(x for i, x in enumerate(letters) if i not in gone)

    return einsum(f"{','.join(map(without, lacking))}->{without(summed)}", [a, b, c])


@operator("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor | None, *rest: Any, call: Call) -> Tensor:
    """Each run of x's rows has its own matrix. `tracing/patches.py` makes the runs constant."""
    if any(rest):
        raise ValueError("a bias is not supported")
    if ends is None:
        return linear.matmul(x, weights)
    if (x.ndim, weights.ndim) != (2, 3):
        raise ValueError("only groups of rows are supported")
    runs = enumerate(pairwise([0, *map(int, call.known(ends))]))
    products = [linear.matmul(x[a:b], weights[i : i + 1]) for i, (a, b) in runs if b > a]
    return concat(products, 1)


@operator("transformers::grouped_mm_fallback_backward")
def grouped_mm_backward(
    x: Tensor, weights: Tensor, ends: Tensor, gradient: Tensor, *, call: Call
) -> list[Tensor]:
    runs = pairwise([0, *map(int, call.known(ends))])
    of_weights = [linear.matmul(x[a:b].mT, gradient[a:b]) for a, b in runs]
    return [grouped_mm(gradient, weights.mT, ends, call=call), stack(of_weights)]


@operator()
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
) -> Tensor:
    if dropout:
        raise ValueError("its dropout is random even in eval()")
    q, k, v = (x.with_rank(3) for x in (q, k, v))
    return fused_attention(visible_scores(q, k, mask, causal, scale), v)


@operator("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    """It has no dropout. Each query's logsumexp is saved in float32."""
    y, logsumexp = attention_and_logsumexp(visible_scores(q, k, attn_mask, causal, scale), v)
    return [y, stored_on()(logsumexp)]


def visible_scores(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    scores = attention_scores(q, k, scale)
    if causal:
        scores = without_future(scores)
    return scores if mask is None else masked(scores, mask)


@operator("einsum")
def contraction(equation: str, operands: Sequence[Tensor]) -> Tensor:
    return einsum(equation, operands)
