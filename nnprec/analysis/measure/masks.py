"""Finds the values that an attention mask can drive far below zero.

One mask of -1e9 would dwarf every live value beside it, so masked values are not measured.
"""

from collections.abc import Mapping

import numpy as np

from nnprec.engine.program import Program
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import IDENTITIES
from nnprec.numerics.arrays import Array

MASKED_BELOW = -1000.0

_SURELY_A_MASK = -1e8
_COPIES = {*IDENTITIES, *MOVEMENT}
_CARRIERS = {*_COPIES, "add", "sub", "mul", "div", "neg", "select", "maximum", "max"}


def maskable_nodes(program: Program, values: Mapping[int, Array]) -> set[int]:
    """What a mask reaches, going by the reference's `values` for a few samples.

    A bias of -5,000 that no exponential follows is no mask, and nor is a factor of 2,000.
    """
    before_exp = {node.args[0] for node in program.nodes if node.op == "exp"}
    for node in reversed(program.nodes):
        if node.index in before_exp:
            before_exp.update(_carried(node))

    def is_mask(index: int, user: Node) -> bool:
        source, value = program.graph.nodes[index], values[index].real
        if source.integer or not source.size:
            return False
        if not source.constant:  # a mask that comes as an input has two levels
            first = program.graph.nodes[_stored(program, index)[-1]]
            alone = first.attrs.get("role") == "input" and len(program.graph.inputs) > 1
            levels = alone and ((value == 0) | (value < MASKED_BELOW)).all()
            return bool(levels and user.index in before_exp)
        lowest = -value.max() if user.op == "sub" and index == user.args[1] else value.min()
        if user.op == "mul":
            flags = values[user.args[0] + user.args[1] - index].real
            lowest = -np.abs(value).max() if np.isin(flags, (-1, 0, 1)).all() else 0
        masking = lowest < MASKED_BELOW and user.index in before_exp
        return bool(masking or -np.inf < lowest <= _SURELY_A_MASK)

    masks: set[int] = set()
    reached: set[int] = set()
    for node in program.live:
        if node.op in ("add", "sub", "mul", "select", "dot"):
            for arg in _carried(node):
                if is_mask(arg, node):
                    masks.update(_stored(program, arg))
                    reached.add(node.index)
        if not node.integer and not reached.isdisjoint(_carried(node)):
            reached.add(node.index)
    return reached | masks


def _carried(node: Node) -> tuple[int, ...]:
    return node.args if node.op in _CARRIERS else node.args[2:] if node.op == "dot" else ()


def _stored(program: Program, index: int) -> list[int]:
    """A value and the casts and moves that led to it, back to the first cast."""
    chain = [program.graph.nodes[index]]
    while chain[-1].op in _COPIES and chain[-1].attrs.get("role") != "input":
        chain.append(program.graph.nodes[chain[-1].args[0]])
    return [node.index for node in chain]
