"""All that the passes over the samples have found for one precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.graph.passes import gradient_nodes
from nnprec.measure.gradients import is_zero
from nnprec.measure.measurement import Measurement, RunErrors
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.predict.prediction import Prediction
from nnprec.reference.model import ReferenceModel
from nnprec.reference.yardstick import held_against
from nnprec.results import Exemption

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

    @property
    def is_step(self) -> bool:
        """The outputs are then a loss and its gradients, and each sample is a batch."""
        return self.reference.model.step is not None

    @cached_property
    def scaled(self) -> set[int]:
        """The steps of any backward pass whose values go as the loss scale."""
        return gradient_nodes(self.reference.graph)

    def exemption(self, position: int) -> Exemption | None:
        """Of an output."""
        points, found, step = self.reference.points, self.measurement, self.reference.model.step
        if points.outputs[position].is_gradient:
            at = len(points.layers) + position
            if points.outputs[position].node in found.broken:  # NaNs have a norm of 0 too
                return None
            return "zero" if is_zero(found.norms[at], found.uncancelled[at]) else None
        return "projection" if step and step.loss == "projection" else None

    @cached_property
    def exempt(self) -> Array:
        """By output."""
        positions = range(len(self.reference.points.outputs))
        return np.array([self.exemption(position) is not None for position in positions])

    def counted(self, errors: Array) -> Array:
        """Errors by output, on the first axis. An exempt one's counts only if it is infinite."""
        return np.where(self.exempt & np.isfinite(errors.T), 0.0, errors.T).T

    def output_errors(self, run: RunErrors) -> Array:
        """Those that count, in any run of this model. A gradient's is as its health sees it."""
        found, outputs = self.measurement, self.reference.points.at_outputs
        errors = run.stats.relative_errors()[outputs]
        cancels = self.is_step & (found.norms < found.uncancelled)[outputs] & np.isfinite(errors)
        errors[cancels] *= found.norms[outputs][cancels] / found.uncancelled[outputs][cancels]
        return self.counted(errors)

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
        errors = self.counted(errors)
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
