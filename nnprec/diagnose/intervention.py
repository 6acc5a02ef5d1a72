"""The one kind of experiment: simulate a few samples with something changed, and take the errors.

An `Intervention` is the change, and an `Excerpt` is the samples with their reference.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.severity import DIGIT
from nnprec.engine.evaluate import Stage, Values, Walk, evaluate
from nnprec.engine.model import LOSS_SCALE
from nnprec.engine.program import SMALL_CONSTANT
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation, Step
from nnprec.graph.nodes import Graph, Node
from nnprec.harm import LEAST_AGREEMENT, SMALL
from nnprec.measure.features import feature_norms
from nnprec.measure.gradients import MOST_WORKING
from nnprec.measure.outputs import LabelStats
from nnprec.measure.readings import simulations_of
from nnprec.measure.vectors import kl_norms
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.float64 import lift
from nnprec.numerics.formats import Format
from nnprec.numerics.norms import norms
from nnprec.precision.cache import CACHE_KEY, UNROUNDED
from nnprec.precision.keys import Keys, Precision, Resolved
from nnprec.precision.rules import Rule
from nnprec.precision.table import Table
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel

_USUAL_ROUNDINGS = 3  # in a whole output: the errors of about ten layers, added in squares
MOST_USUAL = 0.25  # so that an output of zeros is harmed in the coarsest format too

Features = Mapping[int, Array]  # by output: the norm that each feature is held against, or infinity
_SeeOutput = Callable[[JudgedValues, Array], None]  # takes the reference, and the simulated value


@dataclass(frozen=True)
class Intervention:
    """A simulation, with any other way to compute its steps or its constants."""

    simulation: Simulation
    step: Step | None = None
    constants: Callable[[int], Array] | None = None


def in_precision(reference: ReferenceModel, precision: Precision) -> Intervention:
    return Intervention(simulations_of(reference, [precision])[0])


def with_rules(simulation: Simulation, rules: dict[int, Rule]) -> Intervention:
    return Intervention(replace(simulation, table=replace(simulation.table, rules=rules)))


def keeping_only(simulation: Simulation, kept: Iterable[int], among: Iterable[int]) -> Intervention:
    """Of the roundings at these nodes, all but the `kept` ones are taken away."""
    removed = set(among).difference(kept)
    rules = simulation.table.rules
    return with_rules(simulation, {i: rule for i, rule in rules.items() if i not in removed})


def widened(
    precision: Precision, layers: frozenset[str], wider: Format, stored: Collection[str] = ()
) -> Precision:
    """Those of the layers that are also among the `stored` get a wider `storage` as well."""
    return _Widened(precision.keys, precision.layers, layers, wider.name, frozenset(stored))


def own_casts(graph: Graph, wider: Format) -> dict[str, Format]:
    """The layers of a training step that its own code narrows, even with `wider` as the dtype."""
    layers = graph.layers if graph.is_step else ()
    formats = {layer.name: layer.formats.get(wider.name, wider) for layer in layers}
    return {name: format for name, format in formats.items() if not format.holds(wider)}


def narrower(table: Table, wider: Format) -> list[str]:
    """The layers that widening to this format would change."""

    def holds(keys: Resolved) -> bool:
        own = [keys.storage, keys.weights, keys.operands, keys.compute, keys.accumulate]
        own += dict(keys.cache).values()
        return all(isinstance(each, Format) and each.holds(wider) for each in own)

    pairs = zip(table.graph.layers, table.layers, strict=True)
    return [layer.name for layer, keys in pairs if not holds(keys)]


@dataclass(frozen=True)
class _Widened(Precision):
    """As with a last rule for each of the `wide` layers, but with no globs to match."""

    wide: frozenset[str] = frozenset()
    wider: str = ""
    stored: frozenset[str] = frozenset()

    def keys_for(self, layer: str, module: str = "", line: str = "") -> Keys:
        if layer in self.wide:
            keys = ("dtype", "storage") if layer in self.stored else ("dtype",)
            rule = dict.fromkeys(keys, self.wider) | {CACHE_KEY: UNROUNDED}
            return Precision(self.keys, {layer: rule}).keys_for(layer)
        return super().keys_for(layer, module, line)


class Excerpt:
    """A few evaluations, with all that it takes to judge any simulation of them.

    Use it in a `with`, which frees the reference's values.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, figures: RunFigures, evaluations: Iterable[int], features: Features | None = None
    ) -> None:
        reference, evaluations = figures.reference, sorted(set(evaluations))
        self.figures, self._features, self._first = figures, features or {}, evaluations[0]
        self.unchanged = Intervention(figures.simulation)
        self.simulator = figures.simulation.simulator.starting_at(self._first)
        stretches = np.split(np.array(evaluations), np.flatnonzero(np.diff(evaluations) != 1) + 1)
        feeds = [reference.model.feed(range(each[0], each[-1] + 1)) for each in stretches]
        feed = {index: np.concatenate([feed[index] for feed in feeds]) for index in feeds[0]}
        self.inputs, self.trace = exact_inputs(feed), reference.trace(feed, remember=True)
        walks = reference.size_walks(self.trace)
        self.judged: dict[int, JudgedValues] = {}
        self._outputs, self._truths = reference.points.outputs, dict[int, Array]()
        self.samples = len(evaluations) * reference.graph.rows
        found = np.zeros((4, len(self._outputs), self.samples))  # as they are named below
        for stage in reference.judge(self.trace, reference.points.all_output_nodes):
            self.judged |= stage.judged
            walks.advance(stage.stage)
            for index, x in stage.judged.items():
                for i in reference.points.positions_of(index):
                    both = [x.norms, x.uncancelled]
                    if i in reference.sizes:
                        both = [*map(x.sample_norms, walks.finish(i, x))]
                    found[:, i] = np.hypot(found[:, i], [x.norms, *both, x.uncancelled])
        own, sizes, uncancelled = found[0], found[1:3], found[3]
        against = figures.measurement.typical.yardstick.of_outputs(own, sizes)
        self.against = np.maximum(against, uncancelled)
        self.against[figures.exempt] = np.inf  # so that only an infinite error shows
        self._rescaled = 1.0  # the simulations' loss scale over the reference's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.trace.close()

    def truth(self, node: Node) -> Array:
        """For a value that each experiment reads. The trace would run the reference each time."""
        if (value := self._truths.get(node.index)) is None:
            value = self.trace(node.index)
            if node.size <= SMALL_CONSTANT:
                self._truths[node.index] = value
        return value

    def at_loss_scale(self, scale: float | None) -> Self:
        """Simulations get this scale, if any, and their gradients are divided back."""
        if scale is None:
            return self
        other, index = copy(self), self.figures.reference.graph.inputs[LOSS_SCALE]
        other.inputs = {**self.inputs, index: np.full_like(self.inputs[index], scale)}
        other._rescaled = self._rescaled * scale / float(self.inputs[index].real.flat[0])
        return other

    def run(self, change: Intervention, wanted: Collection[int] | None = None) -> Values[Array]:
        """The values of the `wanted` nodes, or of the outputs."""
        simulation = change.simulation
        wanted = self.figures.reference.points.all_output_nodes if wanted is None else wanted
        step = change.step or simulation.step_from(self._first)
        steps, constants = simulation.steps_between((), wanted), change.constants
        return evaluate(steps, step, self.inputs, wanted, constants or simulation.constants)

    def sample_errors(self, change: Intervention) -> Array:
        """Each sample's relative error, in the worst of the outputs."""
        return np.asarray(self.output_errors(change).max(0))

    def output_errors(self, change: Intervention) -> Array:
        """Relative, as (outputs, samples)."""
        return relative_error(self._error_norms(change), self.against)

    @np.errstate(all="ignore")
    def part_errors(self, change: Intervention) -> Array:
        """The relative error of each part that the verdict judges, up to 1.

        In order: each whole output; each one's worst sample; its worst lost feature; each integer
        output. Logits go by their KL divergence. Their plain errors follow the `main_parts`, since
        a shift that softmax ignores may still miss a limit on digits.
        """
        reference, points = self.figures.reference, self.figures.reference.points
        divergences = np.zeros((len(self._outputs), self.samples))
        features = {position: np.zeros(len(x)) for position, x in self._features.items()}
        labels: dict[int, LabelStats] = {}

        def see(truth: JudgedValues, value: Array) -> None:
            if truth.node.integer:
                labels[truth.node.index] = LabelStats.of(truth, value, self.samples)
            for i in points.positions_of(truth.node.index):
                if i in points.logits:
                    divergences[i] = np.hypot(divergences[i], kl_norms(truth, value))
                if i in features:
                    own = feature_norms(
                        truth, truth.error(value), reference.graph.rows, self.samples
                    )
                    features[i] = np.hypot(features[i], own)

        sizes = self._error_norms(change, see)
        plain = self._whole_and_worst(sizes)[:, points.logits]
        sizes[points.logits] = divergences[points.logits]
        parts = [*self._whole_and_worst(sizes).flat]
        fraction = math.sqrt(self.samples / reference.model.samples.count)
        for position, against in self._features.items():
            parts.append(relative_error(features[position], against * fraction).max())
        for point in points.integer_outputs:
            parts.append(labels[point.node].harm(point.tensor in reference.model.levels))
        return np.minimum([*parts, *plain.flat], 1.0)

    @property
    def main_parts(self) -> int:
        integers = self.figures.reference.points.integer_outputs
        return 2 * len(self._outputs) + len(self._features) + len(integers)

    def usual_errors(self, ordinary: float = 0.0) -> Array:
        """What any network may lose in each part. `ordinary` is a sample's error with no hazard."""
        reference, unit = self.figures.reference, self.figures.simulation.unit_error
        whole, part = max(_USUAL_ROUNDINGS * unit, ordinary), max(DIGIT * unit, ordinary)
        outputs, logits = len(self._outputs), len(reference.points.logits)
        usual = [whole] * outputs + [part] * (outputs + len(self._features))
        labels = (1 - LEAST_AGREEMENT) / DIGIT
        for point in reference.points.integer_outputs:
            usual.append(part if point.tensor in reference.model.levels else labels)
        return np.minimum(usual + [whole] * logits + [part] * logits, MOST_USUAL)

    @property
    def usable_errors(self) -> Array:
        """By output of a training step: the most with which a gradient works, or a loss serves."""
        return np.array([MOST_WORKING if x.is_gradient else SMALL for x in self._outputs])

    @np.errstate(all="ignore")
    def _error_norms(self, change: Intervention, see: _SeeOutput = lambda *_: None) -> Array:
        """As (outputs, samples). Each output, or tile, is measured as it is made, and let go."""
        simulation, points = change.simulation, self.figures.reference.points
        sizes = np.zeros((len(self._outputs), self.samples))

        def measure(index: int, value: Array) -> None:
            truth = self.judged[index]
            if truth.node.is_gradient and self._rescaled != 1:
                value = lift(value.real) / self._rescaled
            for position in points.positions_of(index):
                sizes[position] = np.hypot(sizes[position], truth.sample_norms(truth.error(value)))
            see(truth, value)

        step = change.step or simulation.step_from(self._first)
        steps = simulation.steps_between((), points.all_output_nodes)
        given = frozenset(self.inputs)
        walk = Walk(step, self.inputs, change.constants or simulation.constants)
        walk.advance(Stage(steps, given), points.all_output_nodes, measure)
        return sizes

    def _whole_and_worst(self, sizes: Array) -> Array:
        whole = relative_error(norms(sizes, len(sizes)), norms(self.against, len(sizes)))
        return np.array([whole, relative_error(sizes, self.against).max(1)])
