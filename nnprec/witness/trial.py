"""A model's first samples with their reference, against which real and simulated runs are held."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.engine.witness import Recording, Witness
from nnprec.measure.features import feature_norms
from nnprec.measure.simulations import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import norms
from nnprec.precision.input_error import is_noisy
from nnprec.precision.keys import Precision
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.reference.yardstick import held_against

_FEWEST = 2  # evaluations, which show whether samples are mixed
_MOST_CALLS = 256  # of a model that takes no batch
_MOST_DIGITS = 15.0

Values = Mapping[int, Array]  # by node


@dataclass(frozen=True)
class Kept:
    """The digits that one run keeps of one tensor. An error past its size gives negative ones."""

    whole: float
    part: float  # of its worst sample or feature
    values: int
    samples: int

    @classmethod
    def of_integers(cls, changed: float, count: int) -> "Kept":
        """The fraction that changed stands for the error, and only those values scatter."""
        number = changed * count + 1
        digits = -math.log10(number / count)
        return cls(digits, digits, math.ceil(number), math.ceil(number))


@np.errstate(divide="ignore")
def signed_digits(errors: Array | float, sizes: Array | float) -> Array:
    found: Array = -np.log10(relative_error(errors, sizes))
    return found.clip(-_MOST_DIGITS, _MOST_DIGITS)


class Trial:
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
        self.whole = reference  # for all the samples, and with the input's own error
        self.reference = reference.on_recorded_inputs() if is_noisy(model.graph) else reference
        self._nodes = reference.points.all_output_nodes if nodes is None else nodes

    @classmethod
    def of(
        cls, model: Model, like: ReferenceModel, nodes: Collection[int] | None = None
    ) -> "Trial":
        """For a model that has no reference yet."""
        program = Program(model.graph)
        return cls(ReferenceModel(model, program, like.arithmetic, like.dps, like.executor), nodes)

    def with_modules(self) -> "Trial":
        """In which all that each module takes and gives is judged."""
        model = self.witness.with_modules(self.reference.model)
        graph = model.graph
        results = {index for layer in graph.layers for index in layer.results}
        return Trial.of(model, self.reference, results & {*graph.module_outputs.values()})

    def inside(self, mode: str, device: str) -> Recording:
        return self.witness.record(self.reference.model, self.evaluations, mode, device, inner=True)

    def real(self, mode: str, device: str) -> Values:
        return self.witness.record(self.reference.model, self.evaluations, mode, device).outputs

    def simulated(self, precision: Precision) -> Values:
        (simulation,) = simulations_of(self.reference, [precision])
        return simulation.run(self._feed, 0, self._nodes)

    def judges(self, node: int) -> bool:
        return node in self._truth and not self._truth[node].node.integer

    @np.errstate(all="ignore")
    def kept(self, node: int, value: Array) -> Kept:
        """A sample may be small by chance, so it is held against at least the median one."""
        truth, rows = self._truth[node], self.reference.graph.rows
        error, own = truth.error(value), truth.norms[: self.samples]
        errors = truth.sample_norms(error)[: self.samples]
        whole = float(signed_digits(norms(errors)[0], norms(own)[0]))
        feature_errors, sizes = (
            feature_norms(truth, x, rows, self.samples) for x in (error, truth.live_reference)
        )
        by_sample = signed_digits(errors, held_against(own, np.median(own)))
        worst = min(by_sample.min(), signed_digits(feature_errors, sizes).min())
        values = math.ceil(truth.node.size * self.samples / rows)
        return Kept(whole, float(worst), values, self.samples)

    def outputs_kept(self, values: Values) -> list[Kept]:
        nodes = (point.nodes[0] for point in self.reference.points.outputs)
        return [self.kept(node, values[node]) for node in nodes]

    def changed_integers(self, values: Values) -> Iterator[float]:
        """For each integer output, the fraction of it that differs from the reference."""
        for node in (point.nodes[0] for point in self.reference.points.integer_outputs):
            yield float(np.mean(self._truth[node].error(values[node]) != 0))

    def integers_kept(self, values: Values) -> list[Kept]:
        points, changed = self.reference.points.integer_outputs, self.changed_integers(values)
        counts = (point.size * len(self.evaluations) for point in points)
        return [*map(Kept.of_integers, changed, counts)]

    @cached_property
    def _feed(self) -> Values:
        return self.reference.model.feed(self.evaluations)

    @cached_property
    @np.errstate(all="ignore")
    def _truth(self) -> dict[int, JudgedValues]:
        return self.reference.judged_values(self.reference.trace(self._feed), self._nodes)
