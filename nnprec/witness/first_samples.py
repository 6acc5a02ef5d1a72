"""A model's first samples with their reference, against which real and simulated runs are held."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.witness import Recording, RunFailed, Witness
from nnprec.errors import UserError
from nnprec.graph.noise import is_noisy
from nnprec.graph.tiles import results_and_joins
from nnprec.measure.features import feature_norms
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import norms
from nnprec.precision.keys import Precision
from nnprec.precision.modes import mode_of
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.reference.yardstick import held_against

_MOST_CALLS = 256  # of a model that takes no batch
_MOST_DIGITS = 15.0  # either way, so that an exact run and a NaN have figures to subtract

NodeValues = Mapping[int, Array]


@dataclass(frozen=True)
class KeptDigits:
    """The digits that one run keeps of one tensor. An error past its size gives negative ones."""

    whole: float
    part: float  # of its worst sample or feature
    values: int
    samples: int

    @classmethod
    def of_integers(cls, changed: float, count: int) -> "KeptDigits":
        """The fraction that changed stands for the error, and only those values scatter."""
        number = changed * count + 1
        digits = -math.log10(number / count)
        return cls(digits, digits, math.ceil(number), math.ceil(number))


class Norms(NamedTuple):
    """Of one tensor in one run: its errors' and its reference's, by sample and by feature."""

    errors: Array
    sizes: Array
    uncancelled: Array
    feature_errors: Array
    feature_sizes: Array


class Kept(NamedTuple):
    """What one run keeps of the outputs."""

    outputs: list[KeptDigits]
    changed: list[float]  # of each integer output, the fraction that differs from the reference
    integers: list[KeptDigits]  # the same as digits


Departs = Callable[[KeptDigits, KeptDigits], bool]  # takes the real run's, then the simulated


@np.errstate(divide="ignore")
def signed_digits(errors: Array | float, sizes: Array | float) -> Array:
    found: Array = -np.log10(relative_error(errors, sizes))
    return found.clip(-_MOST_DIGITS, _MOST_DIGITS)


def changed_part(truth: JudgedValues, value: Array) -> float:
    return float(np.mean(truth.error(value) != 0))


def outputs_are_huge(reference: ReferenceModel) -> bool:
    """A step's gradients, or a long text's logits."""
    return bool(reference.model.step or reference.program.tiles)


def first_evaluations(reference: ReferenceModel) -> int:
    """How many a real run takes. It needs two to show whether samples are mixed."""
    most, fewest = reference.model.evaluations, 1 if outputs_are_huge(reference) else 2
    return min(affordable(Allowance.REAL_RUN, reference.program.work, most, fewest), most)


class FirstSamples:
    def __init__(self, reference: ReferenceModel, nodes: Collection[int] | None = None) -> None:
        """The outputs are judged, unless other `nodes` are given."""
        model = reference.model
        assert model.witness
        self.witness: Witness = model.witness
        count = first_evaluations(reference)
        if count > _MOST_CALLS and not self.witness.takes_batches(model):
            count = _MOST_CALLS
        self.evaluations = range(count)
        self.samples = len(model.samples_in(self.evaluations))
        self.given_samples = self.samples * (model.step.batch_size if model.step else 1)
        self.whole = reference  # for all the samples, and with the input's own error
        self.reference = reference.on_recorded_inputs() if is_noisy(model.graph) else reference
        self._nodes = reference.points.all_output_nodes if nodes is None else nodes

    def with_modules(self) -> "FirstSamples":
        """In which all that each module takes and gives is judged."""
        model = self.witness.with_modules(self.reference.model)
        graph = model.graph
        nodes = results_and_joins(graph).intersection(graph.module_outputs.values())
        return FirstSamples(self.reference.of_model(model), nodes)

    def inside(self, mode: str, device: str) -> Recording:
        return self.witness.record(self.reference.model, self.evaluations, mode, device, inner=True)

    def real(self, mode: str, device: str) -> NodeValues:
        return self.witness.record(self.reference.model, self.evaluations, mode, device).outputs

    def simulated(self, precision: Precision) -> NodeValues:
        (simulation,) = simulations_of(self.reference, [precision])
        return simulation.run(self.feed, 0, self._nodes)

    def of_real(self, mode: str, device: str) -> Kept:
        return self._of_outputs(self.real(mode, device))

    def of_simulated(self, precision: Precision) -> Kept:
        return self._of_outputs(self.simulated(precision))

    def most_simulated(self) -> list[float]:
        """By output, the most digits that any of the job's runs keeps, if that is known yet."""
        return [math.inf] * len(self.reference.points.outputs)

    def judges(self, node: int) -> bool:
        return node in self._truth and not self._truth[node].node.integer

    def kept(self, node: int, value: Array) -> KeptDigits:
        truth = self._truth[node]
        return self._digits(self._norms(truth, value), truth.node.size)

    @np.errstate(all="ignore")
    def _norms(self, truth: JudgedValues, value: Array) -> Norms:
        rows, count = self.reference.graph.rows, self.samples
        if truth.node.is_gradient:  # which has no features, and may be large
            errors, features = truth.error_figures(value, count)[0], [np.zeros(1)] * 2
        else:
            errors = truth.sample_norms(error := truth.error(value))
            features = [feature_norms(truth, x, rows, count) for x in (error, truth.live_reference)]
        return Norms(*(x[:count] for x in (errors, truth.norms, truth.uncancelled)), *features)

    @np.errstate(all="ignore")
    def _digits(self, found: Norms, size: int) -> KeptDigits:
        """A sample may be small by chance, so it is held against at least the median one."""
        whole = float(signed_digits(norms(found.errors)[0], norms(found.sizes)[0]))
        by_sample = signed_digits(found.errors, held_against(found.sizes, np.median(found.sizes)))
        worst = min(by_sample.min(), signed_digits(found.feature_errors, found.feature_sizes).min())
        values = math.ceil(size * self.samples / self.reference.graph.rows)
        return KeptDigits(whole, float(worst), values, self.samples)

    def first_departure(self, precision: Precision, device: str, departs: Departs) -> str:
        """The first module whose real results leave the simulated ones behind.

        It is a path, or "" for the model's own code.
        """
        with suppress(UserError, RunFailed):  # hooks may be more than the model can take
            inner = self.with_modules()
            recording = inner.inside(mode_of(precision.keys), device)
            simulated = inner.simulated(precision)
            for each in recording.arrays:
                if inner.judges(each.node):
                    values = each.values, simulated[each.node]
                    if departs(*(inner.kept(each.node, x) for x in values)):
                        return each.maker
            return next(iter(recording.misshapen), "")
        return ""

    def _of_outputs(self, values: NodeValues) -> Kept:
        points = self.reference.points
        outputs = [self.kept(point.node, values[point.node]) for point in points.outputs]
        nodes = (point.node for point in points.integer_outputs)
        return self._with_integers(
            outputs, [changed_part(self._truth[i], values[i]) for i in nodes]
        )

    def _with_integers(self, outputs: list[KeptDigits], changed: list[float]) -> Kept:
        counts = (x.size * len(self.evaluations) for x in self.reference.points.integer_outputs)
        return Kept(outputs, changed, [*map(KeptDigits.of_integers, changed, counts)])

    @cached_property
    def feed(self) -> NodeValues:
        return self.reference.model.feed(self.evaluations)

    @cached_property
    @np.errstate(all="ignore")
    def _truth(self) -> dict[int, JudgedValues]:
        trace = self.reference.trace(self.feed, whole=True)
        return self.reference.judged_values(trace, self._nodes)
