"""Finds the values that an attention mask can drive far below zero.

One mask of -1e9 would dwarf every live value beside it, so masked values are not measured.
"""

import numpy as np

from nnprec.engine.program import Program
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import IDENTITIES

MASKED_BELOW = -1000.0

_SURELY_A_MASK = -1e8
_CARRIERS = {*IDENTITIES, *MOVEMENT, "add", "sub", "mul", "div", "neg", "select", "maximum", "max"}


def maskable_nodes(program: Program) -> set[int]:
    """What a mask reaches. A bias of -5,000 that no exponential follows is a bias, not a mask."""
    before_exp = {node.args[0] for node in program.nodes if node.op == "exp"}
    for node in reversed(program.nodes):
        if node.index in before_exp:
            before_exp.update(_carried(node))
    weights = _weight_leaves(program)
    cast = {node.args[0] for node in program.nodes if node.op == "cast" or node.op in MOVEMENT}
    several_inputs = len(program.graph.inputs) > 1

    reached: set[int] = set()
    for node in program.nodes:
        if node.integer or node.size == 0:
            continue
        if node.op == "constant" and node.index in cast and node.index not in weights:
            value = np.asarray(node.attrs["value"], np.float64)
            large = np.abs(value).max() > -MASKED_BELOW and node.index in before_exp
            is_mask = large or _SURELY_A_MASK >= value.min() > -np.inf
        elif node.op == "input":  # a mask may come as an input of its own
            is_mask = several_inputs and node.index in before_exp
        else:
            is_mask = not reached.isdisjoint(_carried(node))
        if is_mask:
            reached.add(node.index)
    return reached


def _carried(node: Node) -> tuple[int, ...]:
    return node.args if node.op in _CARRIERS else node.args[2:] if node.op == "dot" else ()


def _weight_leaves(program: Program) -> set[int]:
    """Matrices and embedding tables: never masks, and too large to scan for nothing."""
    tables = {n.index for n in program.nodes if n.attrs.get("role") == "weights" or n.op == "take"}
    for node in reversed(program.nodes):
        if node.index in tables and node.args and node.op in {"cast", *MOVEMENT}:
            tables.add(node.args[0])
    return tables
