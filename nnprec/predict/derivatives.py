"""Pushes errors through one step's derivative, taken at the reference."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnprec.graph.flow import moved
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact, Kind
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import FUNCTIONS, product
from nnprec.numerics.native_product import Native


def push(
    node: Node, y: Array, xs: Sequence[Array], errors: Sequence[Array | None], dtype: Native
) -> Array | None:
    """The error of y = op(*xs) to first order. Errors may have a leading axis of probes."""
    if node.integer or all(error is None for error in errors):
        return None
    if node.kind is Kind.IDENTITY:
        return errors[0]
    if node.kind is Kind.MOVEMENT:
        each = [
            np.zeros(x.shape, dtype) if e is None else e for x, e in zip(xs, errors, strict=True)
        ]
        return moved(node, each, xs[-1])
    parts = [
        _through(node, y, xs, i, np.asarray(error, dtype))
        for i, error in enumerate(errors)
        if error is not None
    ]
    present = [part for part in parts if part is not None]
    if not present:
        return None
    total = np.asarray(reduce(np.add, present))
    shape = np.broadcast_shapes(total.shape, y.shape)
    return total if total.shape == shape else np.broadcast_to(total, shape)


def push_secant(
    node: Node, y: Array, xs: Sequence[Array], errors: Sequence[Array | None], dtype: Native
) -> Array | None:
    """For large errors: f(x + dx) - f(x). So (a + da)(w + dw) has its second-order term da dw."""
    straight = node.primitive.has(Fact.LINEAR) or node.kind is Kind.STAIRCASE
    if straight or node.integer or all(error is None for error in errors):
        return push(node, y, xs, errors, dtype)
    erring = (x if error is None else x + error for x, error in zip(xs, errors, strict=True))
    value = FUNCTIONS[node.op](*erring)
    return np.where(value == y, 0.0, value - y)


def at_singularities(
    node: Node,
    y: Array,
    xs: Sequence[Array],
    errors: Sequence[Array | None],
    error: Array | None,
    tiny: float,
) -> Array | None:
    """No slope holds where an underflow wipes out the last operand, or float64 cannot hold it.

    Only a `tiny` operand can have underflowed.
    """
    x, erring = xs[-1], xs[-1] if errors[-1] is None else xs[-1] + errors[-1]
    wiped = (abs(erring) <= SMALL * abs(x)) & (abs(x) < tiny)
    if not (singular := wiped | ~np.isfinite(x)).any():
        return error
    value = FUNCTIONS[node.op](*xs[:-1], np.where(np.isfinite(x), 0.0, x))
    return np.where(singular, np.where(value == y, 0.0, value - y), 0.0 if error is None else error)


def _through(
    node: Node, y: Array, xs: Sequence[Array], position: int, error: Array
) -> Array | None:
    match node.op, position:
        case "dot", 0:
            return product(error, xs[1], error.dtype.type)
        case "dot", 1:
            return product(xs[0], error, error.dtype.type)
        case "dot", _:
            return error
        case "sum" | "cumsum", _:
            return FUNCTIONS[node.op](error)
        case "max", _:
            winners = xs[0] == y
            chosen = FUNCTIONS["sum"](np.where(winners, error, 0.0))
            return np.asarray(chosen / np.maximum(FUNCTIONS["sum"](winners), 1), error.dtype)
    partial = node.primitive.slopes[position]
    if partial is None or isinstance(partial, float):
        return None if partial is None else error if partial > 0 else -error
    slope = partial(lambda op, *args: FUNCTIONS[op](*args), y, *xs)
    part = np.asarray(np.asarray(slope, error.dtype) * error)
    if np.isfinite(part.sum()):
        return part
    if (node.op, position) == ("div", 1):  # x / inf is 0
        part = np.where(np.isfinite(error), part, -y.astype(error.dtype))
    # An infinite mask on a path with no slope is no error, and nor is an infinite slope with none.
    return np.where((slope == 0) | (error == 0), 0.0, part)
