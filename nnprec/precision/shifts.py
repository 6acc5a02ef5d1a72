"""`shifts`: a binary point for each of the input's features, in words of one length.

Feature i is held as x / 2^shift[i], and the weights that multiply it as w 2^shift[i]. The products
then share one last place, as if nothing had been shifted.
"""

from dataclasses import dataclass

import numpy as np

from nnprec.errors import UserError, counted
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, Format
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaled import Group, ScaledFormat
from nnprec.precision.keys import Resolved
from nnprec.precision.rules import Shifted

_EACH = Group(1, 1)  # value has a scale of its own


@dataclass(frozen=True)
class ShiftedCasts:
    input: Node
    weights: list[Node]  # each as (features, outputs)

    def scales(self, shifts: Array) -> dict[int, Array]:
        """By cast: what its format's values are multiplied by."""
        powers = np.exp2(shifts)
        return {
            self.input.index: powers[None],
            **{x.index: 1 / powers[:, None] for x in self.weights},
        }


def shifted_casts(graph: Graph) -> ShiftedCasts | None:
    """None unless the only input is a row of features, which dense layers alone read."""
    inputs = [node for node in graph.nodes if node.role == Role.INPUT]
    if len(graph.inputs) != 1 or len(inputs) != 1 or len(inputs[0].shape) != 2:
        return None
    passed, weights = {inputs[0].index}, []
    for node in (x for x in graph.nodes if passed.intersection(x.args)):
        if node.role in (Role.READ, Role.OPERANDS):
            passed.add(node.index)
        elif node.op == "dot" and passed.isdisjoint(node.args[1:]):
            weights.append(graph.nodes[node.args[1]])
        else:
            return None
    are_weights = all(x.role == Role.WEIGHTS and len(x.shape) == 2 for x in weights)
    is_output = not passed.isdisjoint(graph.outputs.values())
    return ShiftedCasts(inputs[0], weights) if are_weights and not is_output else None


def shifted_rules(graph: Graph, layers: list[Resolved]) -> dict[int, Shifted]:
    """By cast, if the input has `shifts` and is in fixed point.

    They cancel only where the products are of these very words. Otherwise the weights stay as they
    are, and the layers read the input's true values.
    """
    if not (shifts := layers[0].shifts):
        return {}
    if not (casts := shifted_casts(graph)):
        raise UserError("`shifts` needs one row of features, which only dense layers read")
    if len(shifts) != (count := casts.input.shape[-1]):
        given, wanted = counted(len(shifts), "number"), counted(count, "feature")
        raise UserError(f"`shifts` has {given}, and the input has {wanted}")
    if not layers[0].storage.fixed:
        return {}
    weights = {x.index: _weights_rounding(layers[x.layer]) for x in casts.weights}
    roundings = {casts.input.index: layers[0].storing(layers[0].storage)}
    if cancel := all(weights.values()):
        roundings |= {index: x for index, x in weights.items() if x}
    scales = casts.scales(np.array(shifts))
    return {
        index: Shifted(
            x, ScaledFormat(x.format.name, x.format, _EACH), scales[index], cancel=cancel
        )
        for index, x in roundings.items()
    }


def _weights_rounding(keys: Resolved) -> Rounding | None:
    """None unless the layer multiplies the words that it reads by weights in fixed point."""
    format = keys.weights
    if not (isinstance(format, Format) and format.fixed and keys.storage.fixed):
        return None
    return keys.storing_offline(format) if keys.operands == EXACT else None
