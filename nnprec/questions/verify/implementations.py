"""The correct implementations of one precision, against which a runtime's arrays are held.

They are draws of the loosest one, each of whose roundings falls differently. Fixed point is apart:
its keys define nearly every bit, so a runtime is held to the simulation's. They leave open how a
device gets what no finite word holds, such as a tanh with no table, a quotient, or a product with
0.1. The rounding of such a value may be off by a step.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation, Simulator
from nnprec.engine.variants import Loose
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact, Kind
from nnprec.harm import is_broken
from nnprec.measure.features import feature_axes
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.float64 import lift
from nnprec.numerics.norms import norms
from nnprec.numerics.rules import Accumulator
from nnprec.precision.devices import DEVICES, device_of
from nnprec.precision.fixed import table_of
from nnprec.precision.interpolation import Interpolate
from nnprec.precision.rules import Accumulate, Round
from nnprec.precision.table import Table
from nnprec.questions.verify.integers import examine_integers
from nnprec.questions.verify.limits import ArrayCheck
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Examined, Judgement
from nnprec.questions.verify.runtime_errors import NORM, ErrorMeter, SampleErrors
from nnprec.reference.model import ReferenceModel

_FEWEST_DRAWS, _MOST_DRAWS = 6, 48
_WORD = 2.0**16  # a layer's own number is taken as exact if it is a multiple of 1 over this
# A matrix unit that adds less than this to the error could turn a verdict only by the draws' luck.
_LEAST_GROWTH = 1.2


class Strictness(NamedTuple):
    allowance: Allowance  # for the draws
    chance: float  # of a false rejection by each test, for all outputs and for all layers
    every_step: bool  # as for `Bounds`
    names_samples: bool  # in messages


class CorrectImplementations:
    def __init__(
        self, reference: ReferenceModel, simulation: Simulation, strictness: Strictness
    ) -> None:
        self._reference, self._simulation, self._strictness = reference, simulation, strictness
        program, evaluations = reference.program, reference.model.evaluations
        work, allowance = program.batch_work(evaluations), strictness.allowance
        self._count = affordable(allowance, work, _MOST_DRAWS, _FEWEST_DRAWS)
        reference.shortcuts.note(allowance, self._count, _MOST_DRAWS)
        self._batches = program.batches(evaluations, held=program.values // 8 + program.width)
        self._fixed = _FixedPointNodes.of(simulation)
        self._draws = self._drawn(any_order=True)

    def examine(
        self, arrays: Sequence[Observed], expected: Mapping[int, float], cap: float
    ) -> list[Examined]:
        """`expected` has the simulation's digits by node, and `cap` is the reference's."""
        reference, nodes = self._reference, self._reference.graph.nodes
        reals = [array for array in arrays if not nodes[array.node].integer]
        found = iter(self._examine_reals(reals, expected, cap))
        integers = partial(
            examine_integers,
            reference,
            [self._simulation, *self._draws[: self._count]],
            self._batches,
            self._strictness.names_samples,
        )
        return [integers(x) if nodes[x.node].integer else next(found) for x in arrays]

    def _examine_reals(
        self, arrays: Sequence[Observed], expected: Mapping[int, float], cap: float
    ) -> list[Examined]:
        graph, simulation, strictness = self._reference.graph, self._simulation, self._strictness
        fixed, defined = self._fixed.reached, self._fixed.defined
        meter = ErrorMeter(
            self._reference, simulation, arrays, strictness.every_step, fixed, defined
        )
        errors = meter.measure(self._draws[: self._count], self._batches)
        pairs = zip(arrays, errors, strict=True)
        if any(x.output and _stagnates(found.samples, expected[x.node]) for x, found in pairs):
            self._draws = self._drawn(any_order=False)  # such an order is not a correct one
            errors = meter.measure(self._draws[: self._count], self._batches)

        @cache
        def all_draws(evaluation: int) -> list[Array]:
            found = meter.measure(self._draws, [range(evaluation, evaluation + 1)])
            return [each.samples.draws for each in found]

        def more_draws(position: int, sample: int) -> Array:
            evaluation, row = divmod(sample, graph.rows)
            return all_draws(evaluation)[position][..., row : row + 1]

        alike, examined = Counter(array.output for array in arrays), []
        for position, array in enumerate(arrays):
            node = graph.nodes[array.node]
            check = ArrayCheck(
                array=array,
                errors=errors[position],
                layer=graph.layers[node.layer].name,
                expected=expected[array.node],
                cap=cap,
                rounding=10 ** -simulation.table.layers[node.layer].storage.digits,
                values=max(node.size // graph.rows, 1),
                axes=feature_axes(node, graph.rows),
                chance=strictness.chance / alike[array.output],
                defined=array.node in defined,
                names_samples=strictness.names_samples,
                more_draws=partial(more_draws, position) if self._count < _MOST_DRAWS else None,
            )
            examined.append(check.examined())
        return examined

    def _drawn(self, any_order: bool) -> list[Loose]:
        """The sums of a fixed-point layer stay in the order that the keys give."""
        draws = Loose.draws(self._simulation, _MOST_DRAWS, any_order)
        if not self._fixed.reached:
            return draws
        table, open = self._simulation.table, self._fixed.open
        kept = {i: rule for i, rule in table.rules.items() if rule.rounding.format.fixed}
        rules = {**draws[0].rules, **kept}
        return [_Firmware(x.program, table, x.seed, rules, x.draw, open) for x in draws]


def _stagnates(errors: SampleErrors, expected: float) -> bool:
    """Whether a draw keeps no digit, where the simulation does over half a digit better."""
    error, size = norms(errors.draws[0, NORM]), norms(errors.reference)
    kept = digits(error[0], size[0], math.inf)
    return is_broken(kept) and kept < expected - 0.5


@dataclass(frozen=True)
class _FixedPointNodes:
    reached: frozenset[int]  # by a layer in fixed point
    defined: frozenset[int]  # those of them whose every bit the keys define
    open: frozenset[int]  # the roundings that may fall otherwise

    @classmethod
    def of(cls, simulation: Simulation) -> "_FixedPointNodes":
        table = simulation.table
        reached, doubtful, endless, open = set[int](), set[int](), set[int](), set[int]()
        for node in simulation.program.nodes:
            index, rule = node.index, table.rules.get(node.index)
            if table.layers[node.layer].storage.fixed or not reached.isdisjoint(node.args):
                reached.add(index)
            is_endless = _is_endless(table, node) or not endless.isdisjoint(values_of(node))
            if not (rule and rule.rounding.format.fixed):
                if is_endless or (rule and node.op != "cast"):  # floating point has no set order
                    endless.add(index)
            elif (is_endless and not node.constant) or rule.rounding.mode == "stochastic":
                open.add(index)
            inherits = any(i in doubtful for i in node.args)
            if not node.constant and (inherits or index in open or index in endless):
                doubtful.add(index)
        return cls(frozenset(reached), frozenset(reached - doubtful), frozenset(open))


def _is_endless(table: Table, node: Node) -> bool:
    """Whether this step gives digits without end, even from whole words."""
    if node.integer or table_of(table.graph.layers[node.layer], table.layers[node.layer].hls):
        return False
    if isinstance(table.rules.get(node.index), Interpolate):
        return False
    if node.op == "constant":
        numbers = np.zeros(()) if node.is_parameter else lift(node.value)
        return bool((np.rint(numbers * _WORD) != numbers * _WORD).any())
    step = node.primitive
    if step.kind is Kind.FUNCTION:
        return True
    return step.kind is Kind.PRODUCT and not step.has(Fact.WHOLE | Fact.LINEAR)  # a quotient


@dataclass(frozen=True, eq=False)
class _Firmware(Loose):
    """Errs by up to half a step in all values of an open rounding alike, and by half in each."""

    open: frozenset[int]

    def step(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        rule = simulator.rules.get(node.index)
        if not self.table.layers[node.layer].storage.fixed:
            return super().step(simulator, node, args)
        if node.index not in self.open or not isinstance(rule, Round):
            return simulator.step(node, args)
        key = [self.seed, self.draw, node.index]
        exact = lift(simulator.unrounded(node, args))
        steps = np.random.default_rng([*key, simulator.first + 1]).uniform(-0.5, 0.5, exact.shape)
        steps += np.random.default_rng(key).uniform(-0.5, 0.5)
        format = rule.rounding.format
        inside = (format.lowest <= exact) & (exact <= format.largest)
        moved = np.clip(exact + steps * format.smallest, format.lowest, format.largest)
        return simulator.round(node, np.where(inside, moved, exact))


@np.errstate(all="ignore")
def explaining_devices(
    reference: ReferenceModel,
    simulation: Simulation,
    rejected: Sequence[tuple[int, Judgement]],
    passes: Callable[[Simulation], bool],
) -> list[str]:
    """The GPUs whose matrix units would explain a rejection, where the user has named none.

    `rejected` has each rejected array's node. `passes` judges them all against a simulation.
    """
    precision, nodes = simulation.table.precision, {index for index, _ in rejected}
    named = any(keys.device == "cpu" or device_of(keys.device) for keys in simulation.table.layers)
    if named or not rejected or not all(_may_be_truncation(x) for _, x in rejected):
        return []
    precisions = [replace(precision, keys={**precision.keys, "device": name}) for name in DEVICES]
    others = dict(zip(DEVICES, simulations_of(reference, precisions), strict=True))
    units = {name: _units(other) for name, other in others.items()}
    distinct = {units[name]: other for name, other in others.items() if units[name]}
    if not distinct:
        return []
    usual, *errors = _loose_errors(reference, [simulation, *distinct.values()], nodes)
    explains = {
        key: (error > _LEAST_GROWTH * usual).any() and passes(other)
        for (key, other), error in zip(distinct.items(), errors, strict=True)
    }
    return [name for name in DEVICES if explains.get(units[name])]


def _may_be_truncation(judgement: Judgement) -> bool:
    too_large = judgement.outcome in ("too_large", "bad_sample", "bad_feature")
    return judgement.outcome == "wrong_integers" or (too_large and not is_broken(judgement.digits))


def _units(simulation: Simulation) -> frozenset[tuple[int, Accumulator]]:
    rules = simulation.table.rules.items()
    sums = ((index, rule.accumulator) for index, rule in rules if isinstance(rule, Accumulate))
    return frozenset(each for each in sums if each[1].unit)


def _loose_errors(
    reference: ReferenceModel, simulations: Sequence[Simulation], nodes: Collection[int]
) -> list[Array]:
    """For one draw of each simulation, each node's error in the first batch."""
    feed = reference.model.feed(reference.program.batches(reference.model.evaluations)[0])
    truth = reference.judged_values(reference.trace(feed, whole=True), nodes)
    runs = (Loose.draws(each, 1)[0].run(feed, 0, nodes) for each in simulations)
    return [np.array([norms(truth[i].error(run[i]))[0] for i in nodes]) for run in runs]
