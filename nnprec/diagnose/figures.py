"""All that the passes over the samples have found for one precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.measure.measurement import Measurement, RunErrors
from nnprec.numerics.digits import relative_error
from nnprec.predict.prediction import Prediction
from nnprec.reference.model import ReferenceModel
from nnprec.reference.yardstick import held_against

_MOST_EVALUATIONS = 256  # in an experiment, which a search repeats hundreds of times
_MOST_OFFENDERS = 8  # each takes a search for causes of its own


@dataclass(frozen=True)
class RunFigures:
    reference: ReferenceModel
    measurement: Measurement
    simulation: Simulation
    errors: RunErrors | None  # None with --no-measure
    prediction: Prediction | None  # None while a plan is sought, or if a large model passes

    @property
    def variances(self) -> dict[int, float]:
        """At the outputs, by the node of origin. There are none without a prediction."""
        return self.prediction.variances if self.prediction else {}

    @property
    def ordinary_digits(self) -> float:
        """Those that one rounding leaves."""
        return -math.log10(self.simulation.unit_error)

    def worst_samples(self) -> list[tuple[float, int]]:
        """Relative errors at the outputs, with their samples, the worst first."""
        outputs = self.reference.points.at_outputs
        if self.errors:
            errors, samples = (x[outputs] for x in self.errors.stats.worst_samples)
        else:
            assert self.prediction
            scales = self.reference.pilot.output_scales
            against = held_against(self.prediction.references[outputs], scales)
            errors = relative_error(self.prediction.errors[outputs].mean(1), against)
            samples = np.broadcast_to(self.prediction.samples, errors.shape)
        order = (-errors).argsort(None, kind="stable")
        return list(zip(errors.flat[order].tolist(), samples.flat[order].tolist(), strict=True))

    def worst_evaluations(self, suspects: Sequence[int] = ()) -> list[int]:
        """As many as can be afforded: all of them, in a small job."""
        reference, total = self.reference, self.reference.model.evaluations
        count = affordable(Allowance.WIDENING, reference.program.work, _MOST_EVALUATIONS, 1)
        if count >= total:
            return list(range(total))
        reference.shortcuts.note(
            Allowance.WIDENING, count * reference.graph.rows, reference.model.samples.count
        )
        ranked = [*suspects, *(sample for _, sample in self.worst_samples())]
        return list(dict.fromkeys(sample // reference.graph.rows for sample in ranked))[:count]

    def offenders(self) -> list[tuple[float, int]]:
        """As `worst_samples`: for each step that passes its format's limit, the worst that does."""
        if self.errors:
            return sorted(set(self.errors.offenders.values()), reverse=True)[:_MOST_OFFENDERS]
        evaluations = self.measurement.overflowing(self.simulation.table)
        samples = (self.reference.model.samples_in(range(i, i + 1)) for i in evaluations)
        return [(np.inf, sample) for each in samples for sample in each][:_MOST_OFFENDERS]
