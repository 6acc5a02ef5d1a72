"""The places at which a budget wants digits, and how many a run has to spare there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.config.budget import VECTOR_KEYS, Limits
from nnprec.precision.globs import matches
from nnprec.precision.table import Table
from nnprec.reference.model import ReferenceModel
from nnprec.results import OutputResult, Run
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import held_against, limits_of

_PEAK_TO_RMS = 4  # of a few thousand errors
_FINEST_DISAGREEMENT = 1e-4
_FINEST_LOSS = 1e-40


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
        return self.limits.min_agreement is not None

    @property
    def in_digits(self) -> bool:
        """No limit in its own units, or for its kind, takes the place of digits."""
        return not self.by_loss and self.limits.max_abs_error is None

    def spare(self, run: Run) -> float:
        """In digits, and negative where a limit is missed."""
        layer = [*run.layers, *run.outputs][self.point]
        spares = [layer.worst_sample_digits or 0.0] if self.in_digits else []
        for key, limit, figure, _ in held_against(self.limits, layer):
            if figure is None:
                continue
            if key in VECTOR_KEYS and isinstance(layer, OutputResult):
                spares.append(_spare_loss(key, limit, figure, layer))
            elif key == "max_abs_error":
                spares.append(digits_between(figure, limit, math.ulp(0)))
            elif key == "min_agreement":
                if figure < limit:  # where it is met, it does not show by how much
                    spares.append(digits_between(1 - figure, 1 - limit, _FINEST_DISAGREEMENT))
            else:
                spares.append(limit - figure if key == "max_lost_digits" else figure - limit)
        return min(spares, default=0.0)


def goals_of(reference: ReferenceModel, budget: Budget, tables: Sequence[Table]) -> list[Goal]:
    narrowest = min(table.layers[0].storage.digits for table in tables)

    def goal(number: int, limits: Limits) -> Goal:
        point = reference.points[number]
        wanted = [limits.min_digits or 0, limits.min_worst_sample_digits or 0]
        if limits.max_lost_digits is not None:
            wanted.append(narrowest - limits.max_lost_digits)
        if limits.min_agreement is not None:
            # Decisions change about as often as the error is large, and none under one in n.
            finest = max(1 / reference.model.samples.count, _FINEST_DISAGREEMENT)
            wanted.append(digits_between(1 - limits.min_agreement, 1, finest))
        values = max(point.size, 1) / reference.graph.rows
        typical = reference.pilot.scale(point) / math.sqrt(values)
        if limits.max_abs_error is not None:
            error = min(limits.max_abs_error) / _PEAK_TO_RMS
            wanted.append(digits_between(error, typical, typical * 1e-20))
        keys = [key for key in limits.vector_keys if VECTOR_KEYS[key] == point.kind]
        for key in keys:  # KL = (the logits' error)^2 / 2, and 1 - cos = (relative error)^2 / 2
            error = math.sqrt(2 * _loss(key, getattr(limits, key)))
            size = 1.0 if key == "min_cosine" else typical
            wanted.append(digits_between(error, size, size * 1e-20))
        by_kl = point.kind == "logits" and limits_of(limits).keys() <= VECTOR_KEYS.keys()
        by_kl &= bool(keys) or not budget
        return Goal(number, limits, max(wanted), bool(keys), by_kl)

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


def _loss(key: str, figure: float) -> float:
    """What grows with the errors' variance. The logarithm of a perplexity ratio is about KL."""
    if key == "max_perplexity_ratio":
        return math.log(max(figure, 1.0))
    return 1 - figure if key == "min_cosine" else figure


def _spare_loss(key: str, limit: float, figure: float, output: OutputResult) -> float:
    loss, most = _loss(key, figure), _loss(key, limit)
    if key == "max_perplexity_ratio":  # it may fall by luck, so KL says how much room there is
        loss = max(loss, min(output.kl_divergence or 0.0, most))
    return digits_between(loss, most, _FINEST_LOSS) / 2


def digits_between(small: float, large: float, finest: float) -> float:
    return max(math.log10(large + finest) - math.log10(small + finest), -20.0)
