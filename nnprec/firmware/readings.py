"""An input before its first rounding. A leading scaler becomes its port's scale and offset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.firmware.constants import IntegerConstants
from nnprec.firmware.refusals import layer_name, refusal
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.quantizers import Quantizer
from nnprec.precision.table import Table


@dataclass(frozen=True, eq=False)
class Reading:
    """What is done to it so far is the caller's to do."""

    name: str
    places: Array
    quantizer: Quantizer | None = None
    steps: tuple[tuple[str, Array], ...] = ()

    def after(self, graph: Graph, node: Node, constants: IntegerConstants) -> "Reading":
        """One more step, without its rounding."""
        layer, constant = layer_name(graph, node.layer), scaling_constant(graph, node)
        if node.size != self.places.size or (constant is None and not only_copies(graph, node)):
            cause = f"{layer} reads an input that is not in fixed point"
            raise refusal(cause, "give the input a fixed-point format")
        if node.op == "noise":
            return replace(self, quantizer=node.attrs["noise"].quantizer)
        if move := node.primitive.move:
            others = map(constants.values, node.args[1:])
            return replace(self, places=move(node, self.places, *others))
        if constant is None:
            return self
        places, operand = self.places.reshape(node.shape), np.zeros(node.size)
        if np.unique(places).size < places.size:  # one code cannot have two scales
            cause = f"{layer} scales copies of one input that is not rounded"
            raise refusal(cause, "give the input a fixed-point format")
        operand[places] = constants.values(constant)
        if not np.isfinite(operand).all() or (node.op in ("mul", "div") and not operand.all()):
            raise refusal(f"{layer} scales an input by 0, or by infinity")
        return replace(self, places=places, steps=(*self.steps, (node.op, operand)))


def scaling_constant(graph: Graph, node: Node) -> int | None:
    """That of a step which an input's scale and offset can take the place of."""
    if node.op not in ("add", "sub", "mul", "div"):
        return None
    candidates = node.args if node.op in ("add", "mul") else node.args[1:]
    return next((arg for arg in candidates if graph.nodes[arg].constant), None)


def only_copies(graph: Graph, node: Node) -> bool:
    """Whether it stores or moves its first operand, by no varying index."""
    return node.primitive.copies and all(graph.nodes[arg].constant for arg in node.args[1:])


def first_roundings(table: Table, steps: Sequence[Node]) -> list[Node]:
    unrounded, found = set(table.graph.inputs.values()), []
    for node in steps:
        if unrounded.intersection(node.args):
            if node.index in table.rules:
                found.append(node)
            else:
                unrounded.add(node.index)
    return found
