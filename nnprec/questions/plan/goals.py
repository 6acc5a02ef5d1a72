"""The places at which a budget wants digits, and how many a run has to spare there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.config.budget import Limits
from nnprec.precision.globs import matches
from nnprec.precision.table import Table
from nnprec.questions.budget.gate import Budget, held_against
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run

_PEAK_TO_RMS = 4  # of a few thousand errors
_FINEST_DISAGREEMENT = 1e-4


@dataclass(frozen=True)
class Goal:
    point: int  # among the reference's: a layer or an output
    limits: Limits
    digits: float  # that the limits ask for, roughly: the search corrects it by what it measures

    def spare(self, run: Run) -> float:
        """In digits, and negative where a limit is missed."""
        layer = [*run.layers, *run.outputs][self.point]
        spares = [layer.worst_sample_digits or 0.0]
        for key, limit, figure, _ in held_against(self.limits, layer):
            if figure is None:
                continue
            if key == "max_abs_error":
                spares.append(_digits_between(figure, limit, math.ulp(0)))
            elif key == "min_agreement":
                spares.append(_digits_between(1 - figure, 1 - limit, _FINEST_DISAGREEMENT))
            else:
                spares.append(limit - figure if key == "max_lost_digits" else figure - limit)
        return min(spares)


def goals_of(reference: ReferenceModel, budget: Budget, tables: Sequence[Table]) -> list[Goal]:
    narrowest = min(table.layers[0].storage.digits for table in tables)

    def goal(number: int, limits: Limits) -> Goal:
        point = reference.points[number]
        wanted = [limits.min_digits or 0, limits.min_worst_sample_digits or 0]
        if limits.max_lost_digits is not None:
            wanted.append(narrowest - limits.max_lost_digits)
        if (
            limits.min_agreement is not None
        ):  # decisions change about as often as the error is large
            wanted.append(_digits_between(1 - limits.min_agreement, 1, _FINEST_DISAGREEMENT))
        if limits.max_abs_error is not None:
            typical = reference.scale(point) / math.sqrt(
                reference.size(point) / reference.graph.rows
            )
            error = min(limits.max_abs_error) / _PEAK_TO_RMS
            wanted.append(_digits_between(error, typical, typical * 1e-20))
        return Goal(number, limits, max(wanted))

    layers = [reference.graph.layers[point.layer] for point in reference.layers]
    outputs = [goal(point, budget.config) for point in range(len(layers), len(reference.points))]
    return outputs + [
        goal(point, limits)
        for glob, limits in budget.config.layers.items()
        for point, layer in enumerate(layers)
        if matches(layer.name, glob, layer.module) and reference.points[point].nodes
    ]


def _digits_between(small: float, large: float, finest: float) -> float:
    return max(math.log10(large + finest) - math.log10(small + finest), -20)
