"""The verdict on one call of a kernel. It does none of the work that only a report would need."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby, product

import numpy as np

from nnprec.data.stored import Stored
from nnprec.engine import blas
from nnprec.engine.effort import Allowance
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.graph.flow import downstream
from nnprec.graph.nodes import Node, Trait
from nnprec.harm import SMALL, is_broken, stands_out
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array, with_extremes_of
from nnprec.numerics.digits import digits, digits_of
from nnprec.numerics.norms import all_finite, norms
from nnprec.numerics.rounding import round_array
from nnprec.precision.keys import Precision
from nnprec.precision.rules import Round
from nnprec.precision.table import build_table
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.verify.implementations import (
    CorrectImplementations,
    Strictness,
    explaining_devices,
)
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Examined, Judgement
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.gradients import GradientTerms, LastSums
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.witness.confirmation import confirm

# A suite makes thousands of assertions.
_STRICTNESS = Strictness(Allowance.KERNEL_DRAWS, chance=1e-5, every_step=False, names_samples=False)
# Attention may scale and store its queries, its keys or both, in place of the scores. These are
# the powers of the scale that each gets.
_SCALINGS = (0, 0), (1, 0), (0, 1), (0.5, 0.5)


@dataclass(frozen=True)
class Mismatch:
    judgement: Judgement
    reason: str  # what it does wrong, or "" if its digits say it all
    index: tuple[int, ...]  # of the value that is furthest from its usual error
    actual: float
    exact: float


class KernelCheck:
    """For a model with one sample."""

    @blas.single_threaded()
    @np.errstate(all="ignore")
    def __init__(self, reference: ReferenceModel, simulation: Simulation) -> None:
        self._model, self._feed = reference.model, reference.model.feed(range(1))
        self._reference, self._simulation = reference, simulation
        self._correct = CorrectImplementations(reference, simulation, _STRICTNESS)
        self._cap, nodes = reference.arithmetic.digits, set(reference.graph.outputs.values())
        self._truth = reference.judged_values(reference.trace(self._feed, whole=True), nodes)
        self._simulated = simulated = simulation.run(self._feed, 0, nodes)
        self._expected = {  # digits, by node
            i: digits(truth.sample_norms(truth.error(simulated[i]))[0], truth.norms[0], self._cap)
            for i, truth in self._truth.items()
        }

    @classmethod
    @blas.single_threaded()
    @np.errstate(all="ignore")
    def of(cls, model: Model, precision: Precision) -> "KernelCheck":
        reference = Setup().reference(_with_own_extremes(model, precision), [precision])
        confirm(reference)
        return cls(reference, *simulations_of(reference, [precision]))

    def is_hopeless(self, outputs: Iterable[str]) -> bool:
        """Whether a correct kernel keeps under a digit of any of these."""
        return any(self._is_hopeless(self._model.graph.outputs[name]) for name in outputs)

    @np.errstate(all="ignore")
    def is_ruined(self, outputs: Iterable[str]) -> bool:
        """Whether that goes for most of its values, and not only for a few."""
        return any(self._ruins(self._model.graph.outputs[name]) for name in outputs)

    @blas.single_threaded()
    @np.errstate(all="ignore")
    def mismatches(self, actual: Mapping[str, Array]) -> dict[str, Mismatch]:
        """By output. A kernel may be as accurate as it likes."""
        found = {}
        for name, examined in self._examine(actual).items():
            judgement, index = examined.judgement, self._model.graph.outputs[name]
            if _is_wrong(examined):
                if not self._passes_unfused(name, actual[name], judgement):
                    found[name] = self._mismatch(examined, index, actual[name])
            elif is_broken(judgement.digits) and self._ruins(index):
                reason = "cannot be told from a wrong kernel, since a correct one keeps no digit"
                judgement = replace(judgement, outcome="no_digits", message=f"it {reason}")
                examined = examined._replace(judgement=judgement, reason=reason)
                found[name] = self._mismatch(examined, index, actual[name])
        return found

    def excused_by(
        self, other: "KernelCheck", actual: Mapping[str, Array], found: Iterable[str]
    ) -> set[str]:
        """The outputs that pass in the other's arithmetic, or that have its very bits."""
        still, outputs = other.mismatches(actual), other._model.graph.outputs
        return {
            name
            for name in found
            if name not in still
            or (
                not self.is_hopeless([name])
                and (other._simulated[outputs[name]] == actual[name].astype(float)).all()
            )
        }

    def relaxed_by(
        self, other: "KernelCheck", actual: Mapping[str, Array], found: Mapping[str, Mismatch]
    ) -> dict[str, Mismatch]:
        """The other's formula decides, for each output of which it does not cost a digit more."""
        fair = [x for x in found if not stands_out(other._digits_of(x), self._digits_of(x))]
        still = other.mismatches({name: actual[name] for name in fair}) if fair else {}
        return {
            name: still.get(name, x)
            for name, x in found.items()
            if name in still or name not in fair
        }

    @blas.single_threaded()
    def explained_by(self, actual: Mapping[str, Array], found: Mapping[str, Mismatch]) -> list[str]:
        """The devices on which there would be no mismatch."""
        rejected = [(self._model.graph.outputs[name], x.judgement) for name, x in found.items()]

        def passes(other: Simulation) -> bool:
            return not KernelCheck(self._reference, other).mismatches(actual)

        return explaining_devices(self._reference, self._simulation, rejected, passes)

    def _digits_of(self, output: str) -> float:
        return self._expected[self._model.graph.outputs[output]]

    def _is_hopeless(self, index: int) -> bool:
        """A gradient may be small or 0 because its terms cancel. A wrong one would not be."""
        truth, graph = self._truth[index], self._model.graph
        if truth.node.integer or not is_broken(self._expected[index]):
            return False
        # Not whole layers: a slope such as 1 - y is no sum of gradients, and may not cancel.
        upstream = [node.index for node in graph.nodes if Trait.UPSTREAM in node.traits]
        backward = downstream(graph.nodes, upstream)
        if index not in backward:
            return True
        terms = GradientTerms(LastSums(graph, [index], backward), 1)
        for stage in self._reference.trace(self._feed):
            terms.note(stage)
        error = truth.sample_norms(truth.error(self._simulated[index]))
        return is_broken(digits(error[0], terms.of(index, truth.norms)[0], self._cap))

    def _ruins(self, index: int) -> bool:
        truth = self._truth[index]
        sizes, errors = np.abs(truth.live_reference), np.abs(truth.error(self._simulated[index]))
        kept = (errors <= SMALL * sizes)[(sizes > 0) | (errors != 0)]
        return self._is_hopeless(index) and bool(2 * kept.sum() <= kept.size)

    def _examine(self, actual: Mapping[str, Array]) -> dict[str, Examined]:
        graph, arrays = self._model.graph, []
        for name, values in actual.items():
            node = graph.nodes[graph.outputs[name]]
            stored = Stored.holding(values if node.constant else values[None], "actual")
            arrays.append(Observed("it", node.index, True, stored, node.shape, None))
        found = self._correct.examine(arrays, self._expected, self._cap)
        return dict(zip(actual, found, strict=True))

    def _passes_unfused(self, name: str, values: Array, judgement: Judgement) -> bool:
        """Attention in several kernels stores its scores, which may well triple its error.

        Limits that allowed for that would let mistakes through. But every such kernel stores the
        same scores, so their effect is known: it is taken off, and the rest must pass as it is.
        Scores so large that storing them costs a digit must not be stored, even in one row.
        """
        index = self._model.graph.outputs[name]
        if judgement.digits is None or stands_out(judgement.digits, self._expected[index]):
            return False
        truth, values = self._truth[index], values.astype(float)
        worst = _digits_of_worst_row(truth, values)
        if is_broken(worst) or stands_out(worst, judgement.digits):
            return False
        shifts = map(truth.error, _unfused_results(self._simulation, self._feed, index))
        rests = (values - shift.reshape(values.shape) for shift in shifts if all_finite(shift))
        rest = min(rests, key=lambda x: norms(truth.error(x[None]))[0], default=None)
        return rest is not None and not _is_wrong(self._examine({name: rest})[name])

    def _mismatch(self, examined: Examined, index: int, values: Array) -> Mismatch:
        truth, worst = self._truth[index], int(examined.worst_places[0])
        place = tuple(map(int, np.unravel_index(worst, truth.node.shape)))
        actual, exact = float(values.flat[worst]), truth.reference.real.flat[worst]
        return Mismatch(examined.judgement, examined.reason, place, actual, exact)


def _is_wrong(examined: Examined) -> bool:
    return examined.judgement.outcome not in ("ok", "too_accurate")


def _digits_of_worst_row(truth: JudgedValues, values: Array) -> float:
    """Along the last axis. A row whose terms cancel is held against the usual size of a row."""
    rows = math.prod(truth.node.shape[:-1])
    errors, sizes = norms(truth.error(values[None]), rows), norms(truth.live_reference, rows)
    usual = norms(sizes)[0] / math.sqrt(rows)
    return float(digits_of(errors, np.maximum(sizes, usual), math.inf).min())


def _with_own_extremes(model: Model, precision: Precision) -> Model:
    """A model's `finfo(dtype).min` is float32's in the reference. A kernel's is its own type's."""
    graph, nodes = model.graph, [*model.graph.nodes]
    for index, rule in build_table(graph, precision, dynamic=True).rules.items():
        if not (isinstance(rule, Round) and rule.extreme):
            continue
        for node in graph.ancestors([index]):
            if extreme := node.attrs.get("extreme"):
                value = with_extremes_of(rule.rounding.format, np.asarray(node.value), extreme)
                attrs = {**node.attrs, "value": value, "extreme": 0.0}
                nodes[node.index] = replace(node, attrs=attrs)
    return replace(model, graph=replace(graph, nodes=tuple(nodes)))


def _stored_if_unfused(simulation: Simulation) -> list[list[Node]]:
    """For each layer with two matrix products, as attention has: the first product, and the steps
    that then scale or shift it. Each of those may end a kernel, which stores its result.

    Attention's backward pass begins with the same steps, and then subtracts the logsumexp.
    """
    chains, layers = [], simulation.table.graph.layers
    for layer, group in groupby(simulation.program.live, lambda node: node.layer):
        keys, steps = simulation.table.layers[layer], [*group]
        products = [node for node in steps if node.op == "dot"]
        is_attention = len(products) == 2 or (products and "attention" in layers[layer].type)
        if not is_attention or keys.storage.holds(keys.compute):
            continue
        chain = products[:1]
        for node in steps:
            if chain[-1].index in node.args:
                if not node.primitive.elementwise or node.op == "sub":
                    break
                chain.append(node)
        chains.append([node for node in chain if not node.primitive.exact])
    return chains


def _unfused_results(
    simulation: Simulation, feed: Mapping[int, Array], output: int
) -> Iterator[Array]:
    """The output, exact but for each choice of those steps to store, and of where to scale."""
    if not (chains := _stored_if_unfused(simulation)):
        return
    table = simulation.table
    inputs = {index: FLOAT64.lift(x) for index, x in feed.items()}
    scales = {}  # by product
    for dot, *later in chains:
        if later and later[0].op == "mul" and table.graph.nodes[i := later[0].args[1]].size == 1:
            scales[dot.index] = evaluate(table.graph.ancestors([i]), FLOAT64.step, inputs)[i]

    def store(node: Node, value: Array) -> Array:
        keys = table.layers[node.layer]
        return FLOAT64.lift(round_array(value, keys.storing(keys.storage)))

    def step(stored: Container[int], powers: Sequence[float], node: Node, xs: list[Array]) -> Array:
        for place, power in enumerate(powers):
            if power and node.index in scales:
                factor = scales[node.index] ** power
                xs[place] = store(node, xs[place] * factor) / factor
        value = FLOAT64.step(node, xs)
        return store(node, value) if node.index in stored else value

    steps, longest = table.graph.ancestors([output]), max(map(len, chains))
    for powers, choice in product(_SCALINGS, product((False, True), repeat=longest)):
        stored = {node.index for chain in chains for node in compress(chain, choice)}
        yield evaluate(steps, partial(step, stored, powers), inputs, {output})[output]
