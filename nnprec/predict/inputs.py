"""The input's own error: how it grows from layer to layer, and each feature's part in it."""

import math
import sys
from collections.abc import Mapping

import numpy as np

from nnprec.engine.program import Program
from nnprec.graph.nodes import Node, Role
from nnprec.graph.tiles import size_when_whole
from nnprec.numerics.arrays import Array
from nnprec.predict.forward import Error, ErrorProbes
from nnprec.predict.probes import Probes
from nnprec.predict.roundings import LocalError
from nnprec.predict.steps import StepErrors
from nnprec.results import FanInRule

# Every step in one format of ample range. Each further bit leaves a quarter of its variance.
UNIFORM_BITS = 16
UNIFORM = {"dtype": f"e11m{UNIFORM_BITS - 1}", "compute": "storage", "accumulate": "storage"}


class InputProbes(ErrorProbes):
    """J e, for input errors e with orthogonal signs. The table rounds nothing but the input."""

    def __init__(self, steps: StepErrors, probes: Probes, inputs: Mapping[int, Array]) -> None:
        super().__init__(steps, probes, inputs)
        self._coarse = False  # a gain is that of small errors

    def _stored(self, index: int) -> Error:
        return None

    def _with_own(self, node: Node, error: Error, y: Array) -> Error:
        if node.role != Role.INPUT:
            return error
        mean, std = _own_error(self._steps, node)
        return self._probes.orthogonal(node, std, node.index, 0) + mean.astype(self._probes.dtype)


class FeatureVariances:
    """At the outputs, from each feature j: the sum over i of (dy_i / dx_j)^2 var(x_j)."""

    def __init__(self, steps: StepErrors) -> None:
        self._steps = steps
        stored, rows = stored_inputs(steps.program), steps.program.graph.rows
        self._shapes = {node.index: feature_shape(node, rows) for node in stored}
        self._sums = {index: np.zeros(count) for index, (count, _) in self._shapes.items()}

    def add(self, node: Node, slopes: Array, peaks: Mapping[int, Array]) -> None:
        if node.role == Role.INPUT and node.size:
            sizes = np.hypot(*_own_error(self._steps, node))
            effects = np.nan_to_num(slopes * sizes, posinf=0, neginf=0)
            effects = effects.reshape(-1, *self._shapes[node.index])
            self._sums[node.index] += np.einsum("ijk,ijk->j", effects, effects)

    def joined(self) -> Array:
        """Summed over the probes and the samples, for one input after another."""
        return np.concatenate([np.zeros(0), *self._sums.values()])


def stored_inputs(program: Program) -> list[Node]:
    return [node for node in program.live if node.role == Role.INPUT]


def feature_shape(stored: Node, rows: int) -> tuple[int, int]:
    """How many features a sample has, and how many values each of those.

    They lie along its first axis, which follows the batch's if the model takes a batch.
    """
    sample = stored.shape[1:] if stored.shape[:1] == (rows,) else stored.shape
    return math.prod(sample[:1]), math.prod(sample[1:])


def _own_error(steps: StepErrors, stored: Node) -> LocalError:
    """Of each value, once an input is `stored`."""
    mean = std = np.zeros(steps.values(stored.index).shape)
    for node in (steps.program.graph.nodes[stored.args[0]], stored):
        if own := steps.own(node, {}):
            mean, std = mean + own.mean, np.hypot(std, own.std)
    return LocalError(mean, std)


def fan_in_rule(program: Program) -> FanInRule | None:
    """The rule of thumb: each dense layer multiplies the input's noise variance by its fan-in.

    It speaks only of a chain of dense layers, with no branch around any of them.
    """
    nodes, products = program.graph.nodes, []
    depths: dict[int, int] = {}  # the products before each value that varies
    for node in (node for node in program.live if not node.constant):
        before = {depths[arg] for arg in node.args if not nodes[arg].constant}
        weighted = sum(nodes[arg].constant for arg in node.args[:2]) == 1
        if len(before) > 1 or node.op == "windows" or (node.op == "dot" and not weighted):
            return None
        if node.op in ("mul", "div") and weighted and before == {0}:  # the input has other units
            return None
        depths[node.index] = max(before, default=0)
        if node.op == "dot":
            depths[node.index] += 1
            products += [node] if size_when_whole(program.graph, node.index) else []
    if not products or len(products) > max(depths.values()):
        return None
    gain = math.prod(max(program.fan_in(node), 1) for node in products)
    return FanInRule(
        variance_gain=float(gain) if gain < sys.float_info.max else None,
        lost_digits=math.log10(gain),
    )
