"""Variance summation over one batch: every rounding's error, carried to each layer.

A rounding's variance is ulp^2 / 12 only for values with digits to spare. It is 0 for a product
with 0.5, more for the sum of two stored values, and no noise at all where tanh saturates. So each
step is tried once on stand-ins for its operands, reference values put on the format's grid, to see
which of these it is. At every dot product stand-ins start afresh from the reference and the mean
error. They only size the steps' own errors and show where the range gives out; what each layer
inherits is carried by the probes, through the derivatives.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulation
from nnprec.engine.simulator import exact_inputs
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import STAIRCASES
from nnprec.numerics import pairs
from nnprec.numerics.arrays import Array, difference
from nnprec.numerics.formats import FLOAT64
from nnprec.numerics.norms import all_finite, norms
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.table import Accumulate, Round, origin
from nnprec.predict.probes import Trial, disturb, output_variance, with_random_signs
from nnprec.predict.tangents import push
from nnprec.reference.judged import JudgedValues, deviation

_NEGLIGIBLE = 12  # an accumulator with this many more bits than its result adds nothing
_FLAT = 8  # times a rounding's typical error, which is about two last places


class State(NamedTuple):
    stand_in: Array
    error: Array | None = None  # by probe, or without that axis while all of it is known
    echo: Array | None = None  # the same, of the input's noise alone


@dataclass
class Propagated:
    errors: dict[int, Array] = field(
        default_factory=dict
    )  # norms by sample, of each judged_nodes node
    echoes: dict[int, Array] = field(default_factory=dict)
    variances: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by origin
    reads: dict[int, float] = field(default_factory=dict)


@dataclass
class Propagation:
    simulation: Simulation  # for its rules and rounded constants; it is not run
    values: Mapping[int, Array]
    gauges: Mapping[int, JudgedValues]
    sensitivities: Mapping[int, Array]
    probes: int  # with random signs; with none, each trial's error keeps its own
    first: int

    def run(self, feed: Mapping[int, Array]) -> Propagated:
        self._program = program = self.simulation.program
        self._simulator = self.simulation.simulator.starting_at(self.first)
        self._found = Propagated()
        digits = [keys.storage.digits for keys in self.simulation.table.layers]
        coarse = any(format.is_coarse for format in self.simulation.table.formats)
        self._coarse = coarse and max(digits) < FLOAT64.digits
        self._signed = self._coarse or not self.probes
        given = {i: State(x) for i, x in (self.simulation.constants | exact_inputs(feed)).items()}
        evaluate(program.live, self._step, given, keep=())
        with np.errstate(all="ignore"):
            for index in self.gauges.keys() & given.keys():
                self._record(index, State(given[index].stand_in, self._constant_error(index)))
        return self._found

    def _step(self, node: Node, args: list[State]) -> State:
        y, xs = self.values[node.index].real, [self.values[arg].real for arg in node.args]
        stand_in, own = self._try(node, [arg.stand_in for arg in args])
        if node.integer:
            return State(stand_in)
        error = push(node, y, xs, [arg.error for arg in args], secant=self._coarse)
        echo = push(node, y, xs, [arg.echo for arg in args])
        if node.op in STAIRCASES and error is not None:
            self._price(node, node, _first_probe(error - args[0].error, y), known=False)
        if self._coarse and node.op == "dot" and (moved := args[0].error) is not None:
            xs[0] = xs[0] + _first_probe(moved, xs[0])  # errors this large have a product too
        for position, arg in enumerate(node.args):
            if arg in self._program.frozen and (known := self._constant_error(arg)) is not None:
                alone = [known if i == position else None for i in range(len(args))]
                if (effect := push(node, y, xs, alone)) is not None:
                    self._price(node, self._maker(arg), effect, known=True)
                    error = effect if error is None else error + effect
        if own is None and node.role == Role.READ and node.index in self.sensitivities:
            self._price_read(node)
        if node.op == "noise":
            own = node.attrs["noise"].std_at(y)
            self._price(node, node, own, known=False)
            error = echo = with_random_signs(own, self.probes or 1, self._simulator.stream(node, 2))
        elif own is not None:
            if node.role == Role.INPUT:
                sizes = own if echo is None else np.hypot(own, echo[0])
                echo = with_random_signs(sizes, self.probes or 1, self._simulator.stream(node, 4))
            error = self._add(node, error, own, stand_in)
        if node.op == "dot" and not node.constant:
            stand_in = self._afresh(node, error)
        elif (
            error is not None and node.op not in MOVEMENT and (own is not None or node.op != "cast")
        ):
            error = self._where_linear(node, error, stand_in)
        return self._record(node.index, State(stand_in, error, echo))

    def _try(self, node: Node, args: list[Array]) -> tuple[Array, Array | None]:
        """The step's stand-in result, and the error that the step itself makes."""
        simulator = self._simulator
        rule = simulator.rules.get(node.index)
        if rule is None:
            return simulator.step(node, args), None
        wide = rule.rounding.format.needs_pairs
        if not isinstance(rule, Accumulate):
            paired = wide or (isinstance(rule, Round) and rule.needs_pairs)
            exact = simulator.unrounded(node, args, paired)
            rounded = simulator.round(node, exact)
            return rounded, deviation(rounded, exact)
        format, stored = rule.rounding.format, self.simulation.table.layers[node.layer].storage
        roomy = format.precision >= stored.precision + _NEGLIGIBLE and format.holds(stored)
        if roomy and node.op == "dot" and not node.constant:
            return self.values[node.index], None
        rounded = simulator.step(node, args)
        return rounded, deviation(rounded, simulator.unrounded(node, args, wide))

    def _afresh(self, node: Node, error: Array | None) -> Array:
        value, rounding = self.values[node.index], self._simulator.rules[node.index].rounding
        if error is not None:
            mean = error.mean(0) if error.ndim > value.ndim else error
            value = pairs.add(value, mean) if np.iscomplexobj(value) else value + mean
        return round_array(value, Rounding(rounding.format, saturate=rounding.saturate))

    def _add(self, node: Node, error: Array | None, own: Array, rounded: Array) -> Array:
        rule = self._simulator.rules[node.index]
        known = rule.rounding.directed or node.constant or node.size == 0
        if error is None or known or self._signed or _is_flat(self.values[node.index].real, own):
            self._price(node, node, own, known=known or error is None)
            return own if error is None else np.asarray(error + own)
        nearest = isinstance(rule, Round) and rule.rounding.mode != "stochastic"
        trial = Trial(own, rounded, difference(rounded, self.values[node.index]))
        format, stream = rule.rounding.format if nearest else None, self._simulator.stream(node, 2)
        error, sizes = disturb(error, trial, format, self.probes, stream)
        self._price(node, node, sizes, known=False)
        return error

    def _where_linear(self, node: Node, error: Array, stand_in: Array) -> Array:
        """Past the format's range no derivative holds: x / inf is 0, and exp(-inf) is harmless."""
        if all_finite(stand_in) and all_finite(error):
            return error
        linear = np.isfinite(error) & np.isfinite(stand_in)
        return np.where(linear, error, deviation(stand_in, self.values[node.index]))

    def _constant_error(self, index: int) -> Array | None:
        """Weights' errors are known exactly. Keeping them would double the memory."""
        if index not in self._program.frozen or self._program.graph.nodes[index].integer:
            return None
        if self._maker(index).index not in self._simulator.rules:
            return None
        return deviation(self.simulation.constants[index], self.values[index])

    def _maker(self, index: int) -> Node:
        """The last step that rounded a constant, or its leaf."""
        node = origin(self._program.graph, index)
        while node.args and node.index not in self._simulator.rules:
            largest = max(node.args, key=lambda arg: self._program.graph.nodes[arg].size)
            node = origin(self._program.graph, largest)
        return node

    def _price(self, node: Node, maker: Node, error: Array, known: bool) -> None:
        if node.index in self.sensitivities:
            variance = output_variance(node, self.sensitivities[node.index], error, known)
            self._found.variances[maker.index] += variance

    def _price_read(self, node: Node) -> None:
        """For plans: this read is exact here, but would round what a wider layer wrote."""
        keys, value = self.simulation.table.layers[node.layer], self.values[node.index]
        error = deviation(round_array(value, keys.storing(keys.storage)), value)
        slopes = self.sensitivities[node.index]
        self._found.reads[node.index] = output_variance(node, slopes, error, node.constant)

    def _record(self, index: int, state: State) -> State:
        if gauge := self.gauges.get(index):
            error = None if state.error is None else gauge.without_left_out(state.error)
            self._found.errors[index] = gauge.sample_norms(error)
            self._found.echoes[index] = gauge.sample_norms(state.echo)
        return state


def _is_flat(y: Array, own: Array) -> bool:
    """Samples that differ by less than a last place all round alike, so their error is no noise."""
    if len(y) < 2:
        return False
    spread = norms(y - y.mean(0))[0] * math.sqrt(2 * len(y) / (len(y) - 1))  # of pairs of samples
    return bool(spread < _FLAT * norms(own)[0])


def _first_probe(error: Array, y: Array) -> Array:
    return np.asarray(error[0] if error.ndim > y.ndim else error)
