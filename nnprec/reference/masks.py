"""Finds masked values: those that reach an output only through exponentials that make them 0.

An attention score of -1e9 would dwarf every live value beside it, and its own digits are of no
account. A backward pass gives each value the best fate that any of its paths has.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnprec.engine.evaluate import Stage
from nnprec.engine.program import Program
from nnprec.graph.flow import pulled, values_of
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.norms import peaks

VANISHING = 1075 * math.log(2)  # exp(-x) is 0 in float64 from this x on

# Fates are small numbers, and a value that is not used has 0, since sums and products of them are
# far quicker than NumPy's `where`.
_ZEROED, _LIVE = np.int8(1), np.int8(2)


class Masks:
    """`logits` are the outputs that the user takes a softmax of."""

    def __init__(self, program: Program, logits: set[int]) -> None:
        self._graph, self._frozen, self._logits = program.graph, program.frozen, logits
        steps = [node for node in program.nodes if node.index not in program.tiles]
        carrying = {node.args[0] for node in steps if node.op == "exp"} | logits
        outputs = (i for x in self._graph.outputs.values() for i in program.parts_of(x))
        self._live = set(outputs) - logits  # whatever their values are
        for node in reversed(steps):
            carried = _carried(node) if node.index in carrying else ()
            carrying.update(carried)
            if node.index in self._live and node.op not in ("select", "max"):
                self._live.update(carried)
            if node.op != "exp":
                self._live.update(set(node.args).difference(carried))
        self._nodes = [node for node in reversed(steps) if node.index in carrying]
        self.carrying = carrying  # the nodes whose values reach an exponential or the logits

    def late(self, stages: Sequence[Stage]) -> list[Node]:
        """The nodes whose fate is known only after the last stage, such as a shared mask's."""
        late = self._frozen.union(*(stage.kept - self._logits for stage in stages[:-1]))
        found = []
        for node in self._nodes:
            if node.index in late and node.index not in self._live:
                late.update(node.args if node.op == "exp" else _carried(node))
                found.append(node)
        return found[::-1]

    def find(
        self, nodes: Sequence[Node], values: Mapping[int, Array], fates: dict[int, Array], rows: int
    ) -> dict[int, Array]:
        """Where these nodes' values are masked, in a batch of `rows` evaluations.

        `fates` passes on to the `late` nodes what their readers have shown so far. Values too
        small to zero an exponential by themselves dwarf nothing, and are measured.
        """
        zeros = [(node.args[0], values[node.index].real == 0) for node in nodes if node.op == "exp"]
        zeros += [
            (n.index, improbable(values[n.index].real)) for n in nodes if n.index in self._logits
        ]
        nodes = [node for node in reversed(nodes) if node.index in self.carrying]
        open_fates = (fates[node.index] for node in nodes if node.index in fates)
        if not any(x.any() for _, x in zeros) and not any((x == _ZEROED).any() for x in open_fates):
            read = [*(index for index, _ in zeros), *(arg for n in nodes for arg in _carried(n))]
            fates |= dict.fromkeys(read, np.array(_LIVE))
            return {}
        for index, where in zeros:
            _improve(fates, index, np.asarray(_LIVE - where))
        masked = {}
        for node in nodes:
            fate = fates.pop(node.index, np.array(_LIVE))
            if node.index in self._live or fate.min(initial=_LIVE) == _LIVE:
                fate = np.array(_LIVE)
            elif _holds_huge(value := values[node.index].real):
                # A batch that needs no masking leaves the mask's constant unused.
                found = fate != _LIVE if node.constant else fate == _ZEROED
                if (found := found & ((value < -VANISHING) | (value > VANISHING))).any():
                    masked[node.index] = found
            for arg in set(_carried(node)) - self._live:
                source = self._graph.nodes[arg]
                shape = source.shape if source.constant else (rows, *source.shape)
                _improve(fates, arg, self._pull(node, arg, shape, fate, values))
        return masked

    def _pull(
        self, node: Node, arg: int, shape: Shape, fate: Array, values: Mapping[int, Array]
    ) -> Array:
        """The fate that one step gives to the values of its operand, which has this shape."""
        if node.op == "max":
            fate = np.asarray(fate * (values[arg] == values[node.index]))
        elif node.op == "select" and node.args.count(arg) == 1:
            chosen = (values[node.args[0]].real != 0) == (arg == node.args[1])
            fate = np.asarray(fate * chosen)
        if not fate.ndim:
            return fate
        indices = values[node.args[1]].real if node.primitive.indexed else None
        return pulled(self._graph, node, arg, shape, fate, indices)


def _improve(fates: dict[int, Array], index: int, fate: Array) -> None:
    fates[index] = np.maximum(fates[index], fate) if index in fates else fate


def _holds_huge(value: Array) -> bool:
    (largest,), (is_finite,) = peaks(value)
    return bool(largest > VANISHING or not is_finite)


def _carried(node: Node) -> tuple[int, ...]:
    """The operands whose values a step passes on one by one, so that a huge one stays huge."""
    primitive = node.primitive
    if node.integer:
        return ()
    if primitive.accumulates:
        return node.args[2:]  # a bias
    passes = primitive.has(Fact.LINEAR) or primitive.kind in (Kind.PRODUCT, Kind.CHOICE)
    return values_of(node) if passes else ()


def improbable(logits: Array) -> Array:
    """The classes whose probability is 0."""
    return np.asarray(logits < logits.max(-1, keepdims=True, initial=-np.inf) - VANISHING)
