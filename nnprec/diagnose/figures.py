"""All that the passes over the samples have found for one precision."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.engine.simulation import Simulation
from nnprec.measure.measurement import Measurement, RunErrors
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.precision.input_error import InputError, is_noisy
from nnprec.predict.prediction import Prediction
from nnprec.reference.model import ReferenceModel


@dataclass(frozen=True)
class RunFigures:
    reference: ReferenceModel
    measurement: Measurement
    simulation: Simulation
    errors: RunErrors | None  # None with --no-measure
    prediction: Prediction | None  # None while a plan is sought

    @cached_property
    def noise(self) -> tuple[float, float]:
        """The outputs' error from `noise` and `quantize` alone: in all, and in the worst sample.

        No format can take it away, so it is no hazard's doing. 0 stands for none, or for a NaN.
        """
        first, found = len(self.reference.layers), np.zeros(2)
        if run := self.measurement.inputs.get(InputError()):
            whole, worst = run.stats.relative_errors(), run.stats.worst_samples[0]
            found = np.array([whole[first:].max(), worst[first:].max()])
        elif self.prediction and is_noisy(self.reference.graph):
            worst = self._predicted_errors(self.prediction.input_noise)
            found = np.array([self.prediction.relative_input_errors[first:].max(), worst.max()])
        whole, worst = np.nan_to_num(found, posinf=0.0).tolist()
        return whole, worst

    @property
    def unit(self) -> float:
        """The relative error that is nobody's fault: one rounding's, or what the noise causes."""
        return max(self.simulation.unit_error, min(self.noise[0], 1.0))

    def worst_samples(self) -> list[tuple[float, int]]:
        """Relative errors at the outputs, with their samples, the worst first."""
        first = len(self.reference.layers)
        if self.errors:
            errors, samples = (x[first:] for x in self.errors.stats.worst_samples)
        else:
            assert self.prediction
            errors = self._predicted_errors(self.prediction.errors.mean(1))
            samples = np.broadcast_to(self.prediction.samples, errors.shape)
        order = (-errors).argsort(None, kind="stable")
        return list(zip(errors.flat[order].tolist(), samples.flat[order].tolist(), strict=True))

    def offenders(self) -> list[tuple[float, int]]:
        """Likewise, for each step that passes its format's limit: the worst sample that does."""
        if self.errors:
            return sorted(set(self.errors.offenders.values()), reverse=True)
        evaluations = self.measurement.overflowing(self.simulation.table)
        samples = (self.reference.model.samples_in(range(i, i + 1)) for i in evaluations)
        return [(np.inf, sample) for each in samples for sample in each]

    def _predicted_errors(self, norms: Array) -> Array:
        """Relative ones, as (outputs, samples)."""
        assert self.prediction
        first = len(self.reference.layers)
        scales = [[self.reference.scale(point)] for point in self.reference.outputs]
        return relative_error(norms[first:], np.maximum(self.prediction.references[first:], scales))
