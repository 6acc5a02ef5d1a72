"""A model's first samples with their reference, against which real and simulated runs are held."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.engine.witness import Recording, RunFailed, Witness
from nnprec.errors import UserError
from nnprec.graph.noise import is_noisy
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

_FEWEST = 2  # evaluations, which show whether samples are mixed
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


@np.errstate(divide="ignore")
def signed_digits(errors: Array | float, sizes: Array | float) -> Array:
    found: Array = -np.log10(relative_error(errors, sizes))
    return found.clip(-_MOST_DIGITS, _MOST_DIGITS)


class FirstSamples:
    def __init__(self, reference: ReferenceModel, nodes: Collection[int] | None = None) -> None:
        """The outputs are judged, unless other `nodes` are given."""
        model = reference.model
        assert model.witness
        self.witness: Witness = model.witness
        most = model.evaluations
        count = min(affordable(Allowance.REAL_RUN, reference.program.work, most, _FEWEST), most)
        if count > _MOST_CALLS and not self.witness.takes_batches(model):
            count = _MOST_CALLS
        self.evaluations = range(count)
        self.samples = len(model.samples_in(self.evaluations))
        self.given_samples = self.samples * (model.step.batch_size if model.step else 1)
        self.whole = reference  # for all the samples, and with the input's own error
        self.reference = reference.on_recorded_inputs() if is_noisy(model.graph) else reference
        self._nodes = reference.points.all_output_nodes if nodes is None else nodes

    @classmethod
    def of(
        cls, model: Model, like: ReferenceModel, nodes: Collection[int] | None = None
    ) -> "FirstSamples":
        """For a model that has no reference yet."""
        program = Program(model.graph)
        return cls(ReferenceModel(model, program, like.arithmetic, like.dps, like.executor), nodes)

    def with_modules(self) -> "FirstSamples":
        """In which all that each module takes and gives is judged."""
        model = self.witness.with_modules(self.reference.model)
        graph = model.graph
        results = {index for layer in graph.layers for index in layer.results}
        return FirstSamples.of(model, self.reference, results & {*graph.module_outputs.values()})

    def inside(self, mode: str, device: str) -> Recording:
        return self.witness.record(self.reference.model, self.evaluations, mode, device, inner=True)

    def real(self, mode: str, device: str) -> NodeValues:
        return self.witness.record(self.reference.model, self.evaluations, mode, device).outputs

    def simulated(self, precision: Precision) -> NodeValues:
        (simulation,) = simulations_of(self.reference, [precision])
        return simulation.run(self._feed, 0, self._nodes)

    def judges(self, node: int) -> bool:
        return node in self._truth and not self._truth[node].node.integer

    @np.errstate(all="ignore")
    def kept(self, node: int, value: Array) -> KeptDigits:
        """A sample may be small by chance, so it is held against at least the median one."""
        truth, rows = self._truth[node], self.reference.graph.rows
        error, own = truth.error(value), truth.uncancelled[: self.samples]
        errors = truth.sample_norms(error)[: self.samples]
        whole = float(signed_digits(norms(errors)[0], norms(own)[0]))
        values = math.ceil(truth.node.size * self.samples / rows)
        if truth.node.is_gradient:
            return KeptDigits(whole, whole, values, self.samples)
        feature_errors, sizes = (
            feature_norms(truth, x, rows, self.samples) for x in (error, truth.live_reference)
        )
        by_sample = signed_digits(errors, held_against(own, np.median(own)))
        worst = min(by_sample.min(), signed_digits(feature_errors, sizes).min())
        return KeptDigits(whole, float(worst), values, self.samples)

    def outputs_kept(self, values: NodeValues) -> list[KeptDigits]:
        nodes = (point.node for point in self.reference.points.outputs)
        return [self.kept(node, values[node]) for node in nodes]

    def changed_integers(self, values: NodeValues) -> Iterator[float]:
        """For each integer output, the fraction of it that differs from the reference."""
        for node in (point.node for point in self.reference.points.integer_outputs):
            yield float(np.mean(self._truth[node].error(values[node]) != 0))

    def integers_kept(self, values: NodeValues) -> list[KeptDigits]:
        points, changed = self.reference.points.integer_outputs, self.changed_integers(values)
        counts = (point.size * len(self.evaluations) for point in points)
        return [*map(KeptDigits.of_integers, changed, counts)]

    @cached_property
    def _feed(self) -> NodeValues:
        return self.reference.model.feed(self.evaluations)

    @cached_property
    @np.errstate(all="ignore")
    def _truth(self) -> dict[int, JudgedValues]:
        return self.reference.judged_values(self.reference.trace(self._feed), self._nodes)


def first_departure(
    first: FirstSamples,
    precision: Precision,
    device: str,
    departs: Callable[[KeptDigits, KeptDigits], bool],
) -> str:
    """The first module whose real results leave the simulated ones behind.

    It is a path, or "" for the model's own code. `departs` takes real, then simulated.
    """
    with suppress(UserError, RunFailed):  # hooks may be more than the model can take
        if first.reference.model.step:
            return _first_in_step(first, precision, device, departs)
        inner = first.with_modules()
        recording = inner.inside(mode_of(precision.keys), device)
        simulated = inner.simulated(precision)
        for each in recording.arrays:
            if inner.judges(each.node):
                values = each.values, simulated[each.node]
                if departs(*(inner.kept(each.node, x) for x in values)):
                    return each.maker
        return next(iter(recording.misshapen), "")
    return ""


def _first_in_step(
    first: FirstSamples,
    precision: Precision,
    device: str,
    departs: Callable[[KeptDigits, KeptDigits], bool],
) -> str:
    """The owner of the first gradient that departs, in the order of the backward pass."""
    graph = first.reference.graph
    both = first.real(mode_of(precision.keys), device), first.simulated(precision)
    for node in sorted(filter(first.judges, both[0])):
        if graph.nodes[node].is_gradient and departs(*(first.kept(node, x[node]) for x in both)):
            return graph.layers[graph.nodes[node].layer].module
    return ""
