"""Matrix products, and Einstein summation in terms of them."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnprec.graph.tensor import Tensor, dot
from nnprec.ops.elementwise import plus
from nnprec.ops.indexing import positions

# A tensor, with a letter for each axis.
_Term = tuple[Tensor, str]

_ELLIPSIS_LETTERS = "0123456789"


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """As numpy.matmul."""
    if a.ndim == 1:
        product = matmul(a.reshape(1, *a.shape), b, bias)
        columns = product.shape[-1:] if b.ndim > 1 else ()
        return product.reshape(*product.shape[:-2], *columns)
    if b.ndim == 1:
        product = matmul(a, b.reshape(*b.shape, 1), bias)
        return product.reshape(*product.shape[:-1])
    return dot(a.builder.operand(a, -1), a.builder.operand(b, -2), bias)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight is [out, in], as in PyTorch."""
    return matmul(x, weight.mT, bias)


def scaled_matmul(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """alpha a b + beta c. With beta = 0, c is not read."""
    bias = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1:
        return matmul(a, b, bias)
    return plus(matmul(a, b) * alpha, bias)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Contracts the operands from left to right, as matrix products."""
    terms, output = _parse(equation.replace(" ", ""), operands)
    x, letters = _diagonal(*terms[0])
    for position in range(1, len(terms)):
        needed = output + "".join(later for _, later in terms[position + 1 :])
        x, letters = _contract((x, letters), _diagonal(*terms[position]), needed)
    return _arrange(_sum_out((x, letters), output), *output)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], str]:
    """Gives the axes under an ellipsis letters of their own, aligned on the right."""
    left, arrow, output = equation.partition("->")
    subscripts = left.split(",")
    valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", s) for s in (*subscripts, output))
    if not valid or len(subscripts) != len(operands):
        raise ValueError(f"'{equation}' is not an equation for {len(operands)} operand(s)")
    terms, widest = [], ""
    for x, letters in zip(operands, subscripts, strict=True):
        hidden = x.ndim - len(letters.replace("...", "")) if "..." in letters else 0
        covered = _ELLIPSIS_LETTERS[: max(hidden, 0)][::-1]
        widest = max(widest, covered, key=len)
        terms.append((x, letters.replace("...", covered)))
    if not arrow:
        output = "..." + "".join(
            sorted(c for c, n in Counter(left).items() if n == 1 and c.isalpha())
        )
    output = output.replace("...", widest)
    if any(x.ndim != len(letters) for x, letters in terms) or not set(output) <= {*left, *widest}:
        raise ValueError(
            f"'{equation}' does not fit the shapes {[list(x.shape) for x in operands]}"
        )
    return terms, output


def _diagonal(x: Tensor, letters: str) -> _Term:
    distinct = "".join(dict.fromkeys(letters))
    if distinct == letters:
        return x, letters
    picked = np.einsum(positions(*x.shape), [*map(distinct.index, letters)], range(len(distinct)))
    return x.reshape(x.node.size).take(x.builder.literal(picked, integer=True)), distinct


def _sum_out(term: _Term, needed: str) -> _Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    kept = "".join(letter for letter in letters if letter in needed)
    return (x.sum(axes, keepdims=False), kept) if axes else term


def _arrange(term: _Term, *groups: str) -> Tensor:
    """One axis for each group of letters."""
    x, letters = term
    shape = [math.prod(x.shape[letters.index(letter)] for letter in group) for group in groups]
    return x.transpose(*map(letters.index, "".join(groups))).reshape(*shape)


def _contract(left: _Term, right: _Term, needed: str) -> _Term:
    (a, first), (b, second) = _sum_out(left, needed + right[1]), _sum_out(right, needed + left[1])
    lengths = dict(zip(first, a.shape, strict=True))
    for letter, length in zip(second, b.shape, strict=True):
        (lengths[letter],) = np.broadcast_shapes(lengths.get(letter, 1), length)
    a, b = (x.broadcast_to(tuple(lengths[c] for c in own)) for x, own in ((a, first), (b, second)))
    batch = "".join(c for c in first if c in second and c in needed)
    summed = "".join(c for c in first if c in second and c not in needed)
    rows = "".join(c for c in first if c not in second)
    columns = "".join(c for c in second if c not in first)
    a, b = _arrange((a, first), batch, rows, summed), _arrange((b, second), batch, summed, columns)
    letters = batch + rows + columns
    return (matmul(a, b) if summed else a * b).reshape(*(lengths[c] for c in letters)), letters
