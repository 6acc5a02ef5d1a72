"""Tries a remedy on all the samples, against a reference that can judge it."""

from collections.abc import Iterable

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.remedies.settings import Remedy
from nnprec.measure.measurement import RunErrors, measure
from nnprec.measure.readings import simulations_of
from nnprec.numerics.digits import digits
from nnprec.numerics.formats import Format
from nnprec.precision.keys import Precision
from nnprec.precision.table import resolve_layers
from nnprec.reference import arithmetic
from nnprec.reference.model import ReferenceModel
from nnprec.results import Trial


def tried(figures: RunFigures, remedy: Remedy) -> tuple[RunErrors, Trial]:
    """On all the samples."""
    precision = remedy.applied(figures.simulation.table.precision)
    reference = References(figures.reference).for_judging(precision, remedy.loss_scale)
    (after,) = measure(reference, simulations_of(reference, [precision]), "Trying a remedy").runs
    error = figures.counted(after.stats.relative_errors()[reference.points.at_outputs]).max()
    kept = digits(error, 1.0, reference.arithmetic.digits)
    return after, Trial(settings=remedy.options, loss_scale=remedy.loss_scale, digits=kept)


class References:
    def __init__(self, reference: ReferenceModel) -> None:
        self._own = reference
        self._made: dict[tuple[bool, float | None], ReferenceModel] = {}

    def for_judging(self, precision: Precision, loss_scale: float | None) -> ReferenceModel:
        layers = resolve_layers(self._own.graph, precision)
        return self.for_formats((keys.storage for keys in layers), loss_scale)

    def for_formats(self, formats: Iterable[Format], loss_scale: float | None) -> ReferenceModel:
        """Against float64, a layer in float64 would seem exact."""
        too_fine = any(format.needs_pairs for format in formats)
        finer = too_fine and self._own.arithmetic is arithmetic.FLOAT64
        if (key := (finer, loss_scale)) not in self._made:
            made = self._own.in_arithmetic(arithmetic.DOUBLE_DOUBLE) if finer else self._own
            self._made[key] = made.at_loss_scale(loss_scale) if loss_scale else made
        return self._made[key]
