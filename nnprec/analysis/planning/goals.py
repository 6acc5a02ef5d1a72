"""The places at which a budget wants digits, and how many a run has to spare there."""

import math
from dataclasses import dataclass

from nnprec.analysis.budget import Budget, held_against
from nnprec.analysis.results import Run
from nnprec.analysis.subject import Subject
from nnprec.engine.globs import matches
from nnprec.io.config.budget import Limits


@dataclass(frozen=True)
class Goal:
    point: int  # among the subject's: a layer or an output
    limits: Limits

    @property
    def digits(self) -> float:
        return max(self.limits.min_digits or 0, self.limits.min_worst_sample_digits or 0)

    def spare(self, run: Run) -> float:
        """Negative where a limit is missed."""
        layer, limits = [*run.layers, *run.outputs][self.point], self.limits
        worst = layer.worst_sample_digits or 0.0
        kept = held_against("min_digits", layer)[0] or 0.0
        most_lost = math.inf if limits.max_lost_digits is None else limits.max_lost_digits
        return min(
            kept - (limits.min_digits or 0),
            worst - (limits.min_worst_sample_digits or 0),
            most_lost - (layer.lost_digits or 0),
        )


def goals_of(subject: Subject, budget: Budget) -> list[Goal]:
    layers = [subject.graph.layers[point.layer] for point in subject.layers]
    outputs = [Goal(point, budget.config) for point in range(len(layers), len(subject.points))]
    return outputs + [
        Goal(point, limits)
        for glob, limits in budget.config.layers.items()
        for point, layer in enumerate(layers)
        if matches(layer.name, glob, layer.module) and subject.points[point].nodes
    ]
