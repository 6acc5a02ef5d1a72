"""The places at which a budget wants digits, and how many a run has to spare there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.config.budget import KEYS, VECTOR_KEYS, Limits
from nnprec.precision.globs import matches
from nnprec.precision.table import Table
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import has_limit_in_its_units, spare_digits, wanted_digits


@dataclass(frozen=True)
class Goal:
    point: int  # among the reference's: a layer or an output
    limits: Limits
    digits: float  # that the limits ask for, roughly: the search corrects it by what it measures
    by_loss: bool = False  # it limits KL, perplexity or a cosine
    by_kl: bool = False  # logits, whose errors count only by what they do to the probabilities

    @property
    def stepwise(self) -> bool:
        """It counts changed decisions, which do not fall smoothly with the error."""
        return any(KEYS[key].scale == "decisions" for key in self.limits.given)

    @property
    def in_digits(self) -> bool:
        """No limit in its own units, or for its kind, takes the place of digits."""
        return not self.by_loss and not has_limit_in_its_units(self.limits)

    def spare(self, run: Run) -> float:
        """In digits, and negative where a limit is missed."""
        layer = [*run.layers, *run.outputs][self.point]
        spares = [layer.worst_sample_digits or 0.0] if self.in_digits else []
        return min([*spares, *spare_digits(self.limits, layer)], default=0.0)


def goals_of(reference: ReferenceModel, budget: Budget, tables: Sequence[Table]) -> list[Goal]:
    narrowest = min(table.layers[0].storage.digits for table in tables)

    def goal(number: int, limits: Limits) -> Goal:
        point = reference.points[number]
        typical = reference.pilot.scale(point) / math.sqrt(
            max(point.size, 1) / reference.graph.rows
        )
        keys = [key for key in limits.vector_keys if VECTOR_KEYS[key] == point.kind]
        wanted = [
            wanted_digits(key, limit, narrowest, typical, reference.model.samples.count)
            for key, limit in limits.given.items()
            if key in keys or key not in VECTOR_KEYS
        ]
        by_kl = point.kind == "logits" and limits.given.keys() <= VECTOR_KEYS.keys()
        by_kl &= bool(keys) or not budget
        return Goal(number, limits, max([0, *wanted]), bool(keys), by_kl)

    layers = [reference.graph.layers[x.layer] for x in reference.points]
    first = len(reference.points.layers)
    outputs = [goal(point, budget.config) for point in range(first, len(layers))]
    return outputs + [
        goal(point, limits)
        for glob, limits in budget.config.layers.items()
        for point, layer in enumerate(layers)
        if matches(layer.name, glob, layer.module) and reference.points[point].nodes
        if (point >= first) == bool(limits.vector_keys)  # only outputs have those figures
    ]
