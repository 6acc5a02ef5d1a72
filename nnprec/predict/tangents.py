"""Pushes errors through one step's derivative, taken at the reference."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnprec.graph.movement import INDEXED, MOVEMENT
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import ELEMENTWISE, IDENTITIES, STAIRCASES
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import FUNCTIONS
from nnprec.numerics.norms import all_finite

_CURVED = {"max", *ELEMENTWISE} - {"add", "sub", "neg", "per", "select"}


def push(
    node: Node, y: Array, xs: Sequence[Array], errors: Sequence[Array | None], secant: bool = False
) -> Array | None:
    """The error of y = op(*xs), where errors may have a leading axis of probes.

    It is to first order or, with `secant`, by the slope between a value and its erring self.
    """
    if node.integer or all(error is None for error in errors):
        return None
    if node.op in IDENTITIES:
        return errors[0]
    if node.op in MOVEMENT:
        moved = [np.zeros(x.shape) if e is None else e for x, e in zip(xs, errors, strict=True)]
        return MOVEMENT[node.op](node, *((moved[0], xs[1]) if node.op in INDEXED else moved))
    # All of a staircase's error is in the few values that cross a step.
    if node.op in STAIRCASES or (secant and node.op in _CURVED):
        erring = (x if e is None else x + e for x, e in zip(xs, errors, strict=True))
        return np.asarray(FUNCTIONS[node.op](*erring) - y)
    parts = [_through(node, y, xs, i, error) for i, error in enumerate(errors) if error is not None]
    present = [part for part in parts if part is not None]
    if not present:
        return None
    total = np.asarray(reduce(np.add, present))
    shape = np.broadcast_shapes(total.shape, y.shape)
    return total if total.shape == shape else np.broadcast_to(total, shape)


def _through(
    node: Node, y: Array, xs: Sequence[Array], position: int, error: Array
) -> Array | None:
    match node.op, position:
        case "dot", 0:
            return FUNCTIONS["dot"](error, xs[1])
        case "dot", 1:
            return FUNCTIONS["dot"](xs[0], error)
        case "dot", _:
            return error
        case "sum" | "cumsum", _:
            return FUNCTIONS[node.op](error)
        case "max", _:
            winners = xs[0] == y
            chosen = FUNCTIONS["sum"](np.where(winners, error, 0.0))
            return np.asarray(chosen / np.maximum(FUNCTIONS["sum"](winners), 1))
    partial = ELEMENTWISE[node.op].partials[position]
    if partial is None or isinstance(partial, float):
        return None if partial is None else error if partial > 0 else -error
    slope = partial(lambda op, *args: FUNCTIONS[op](*args), y, *xs)
    product = np.asarray(slope * error)
    # An infinite mask on a path with no slope is no error, and nor is an infinite slope with none.
    return product if all_finite(product) else np.where((slope == 0) | (error == 0), 0.0, product)
