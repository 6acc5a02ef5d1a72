"""The verdict on one call of a kernel. It does none of the work that only a report would need."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.data.stored import Stored
from nnprec.engine import blas
from nnprec.engine.effort import Allowance
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Trait
from nnprec.measure.simulations import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits, relative_error
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.verify import limits
from nnprec.questions.verify.devices import explaining_devices
from nnprec.questions.verify.jury import Jury
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.reference.model import ReferenceModel
from nnprec.reference.sizes import SMALL

_CHANCE = 1e-5  # of a false rejection by each test: a suite makes thousands of assertions


@dataclass(frozen=True)
class Mismatch:
    judgement: Judgement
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
        self._jury = Jury(reference, simulation, Allowance.KERNEL_DRAWS, _CHANCE)
        self._cap, nodes = reference.arithmetic.digits, set(reference.graph.outputs.values())
        self._truth = reference.judged_values(reference.trace(self._feed), nodes)
        simulated = simulation.run(self._feed, 0, nodes)
        self._expected = {  # digits, by node
            i: digits(truth.sample_norms(truth.error(simulated[i]))[0], truth.norms[0], self._cap)
            for i, truth in self._truth.items()
        }

    @classmethod
    @blas.single_threaded()
    @np.errstate(all="ignore")
    def of(cls, model: Model, precision: Precision) -> "KernelCheck":
        reference = Setup().reference(model, [precision])
        return cls(reference, *simulations_of(reference, [precision]))

    def is_hopeless(self, outputs: Iterable[str]) -> bool:
        """Whether a correct kernel keeps under a digit of any of these."""
        nodes = (self._model.graph.nodes[self._model.graph.outputs[name]] for name in outputs)
        return any(self._expected[node.index] < 1 for node in nodes if not node.integer)

    @blas.single_threaded()
    @np.errstate(all="ignore")
    def mismatches(self, actual: Mapping[str, Array]) -> dict[str, Mismatch]:
        """By output. A kernel may be as accurate as it likes."""
        graph, observed = self._model.graph, []
        for name, values in actual.items():
            node = graph.nodes[graph.outputs[name]]
            stored = Stored.holding(values if node.constant else values[None], "actual")
            observed.append(Observed("it", node.index, True, stored, node.shape, None))
        judgements = self._jury.judge(observed, self._expected, self._cap)
        found = {}
        for name, each, judgement in zip(actual, observed, judgements, strict=True):
            values = each.read(range(1))
            if judgement.outcome in ("ok", "too_accurate"):
                judgement = self._further(judgement, each.node, values)
            if judgement.outcome != "ok":
                found[name] = self._mismatch(judgement, each.node, values)
        return found

    @blas.single_threaded()
    def explained_by(self, actual: Mapping[str, Array], found: Mapping[str, Mismatch]) -> list[str]:
        """The devices on which there would be no mismatch."""
        rejected = [(self._model.graph.outputs[name], x.judgement) for name, x in found.items()]

        def passes(other: Simulation) -> bool:
            return not KernelCheck(self._reference, other).mismatches(actual)

        return explaining_devices(self._reference, self._simulation, rejected, passes)

    @cached_property
    def _draws(self) -> dict[int, Array]:
        """Each value's error, as (draws, values)."""
        runs = (each.run(self._feed, 0, self._truth.keys()) for each in self._jury.draws)
        errors = [{i: self._errors(i, run[i]) for i in self._truth} for run in runs]
        return {i: np.nan_to_num([x[i] for x in errors], posinf=0.0) for i in self._truth}

    def _errors(self, index: int, values: Array) -> Array:
        errors = np.abs(self._truth[index].error(values)).ravel()
        return np.where(np.isnan(errors), np.inf, errors)

    def _rounding(self, index: int) -> float:
        return 10 ** -self._simulation.table.layers[self._truth[index].node.layer].storage.digits

    def _further(self, judgement: Judgement, index: int, values: Array) -> Judgement:
        truth = self._truth[index]
        if not truth.node.integer and max(judgement.digits or 0.0, self._expected[index]) < 1:
            message = "it cannot be told from a wrong kernel, since a correct one keeps no digit"
            return replace(judgement, outcome="no_digits", message=message)
        if Trait.PROBABILITY in self._model.graph.traits_of_result(index):
            # No probability is small through cancellation, so each is held to its own size.
            sizes = np.abs(truth.live_reference).ravel()
            sizes = np.maximum(sizes, SMALL * sizes.mean())
            worst = relative_error(self._errors(index, values), sizes).max(keepdims=True)
            draws = relative_error(self._draws[index], sizes).max(1, keepdims=True)
            floors = np.array([self._rounding(index)])
            (ratio,), (limit,) = limits.by_part(worst, draws, floors, len(sizes), _CHANCE)
            if excess := limits.Excess(ratio, limit):
                message = f"it has a value's relative error that is {excess}"
                return replace(judgement, outcome="bad_sample", message=message)
        return replace(judgement, outcome="ok")

    def _mismatch(self, judgement: Judgement, index: int, values: Array) -> Mismatch:
        truth, errors = self._truth[index], self._errors(index, values)
        draws, sizes = self._draws[index], np.abs(truth.live_reference).ravel()
        floors = limits.part_floors(draws, sizes, np.zeros(1), self._rounding(index))
        ratios = relative_error(errors, limits.usual(draws, floors))
        worst = int(np.where(ratios == ratios.max(), errors, -1.0).argmax())
        place = tuple(map(int, np.unravel_index(worst, truth.node.shape)))
        return Mismatch(judgement, place, values.flat[worst], truth.reference.real.flat[worst])
