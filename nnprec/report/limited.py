"""The figure that a term of a budget limits, as the verdict sees it, for a table or a picture."""

import math
from typing import NamedTuple

from nnprec.config.budget import KEYS, Limits
from nnprec.harm import SMALL
from nnprec.report.document import Cell
from nnprec.report.phrases import MISSING, factor
from nnprec.results import Limit, Run
from nnprec.verdict.limits import held_figures, meets
from nnprec.verdict.rules import matched_layers


class LimitedFigure(NamedTuple):
    key: str
    figure: float
    limit: float
    feature: int | None  # where each has a limit of its own

    @property
    def excess(self) -> float:
        """Larger is worse. Features have their own units, so they go by parts of their limits."""
        if self.feature is None:
            return self.figure if self.key.startswith("max") else -self.figure
        if self.limit:
            return self.figure / self.limit
        return math.inf if self.figure else 0.0


def limit_title(limit: Limit) -> str:
    return limit.key if limit.glob is None else f"{limit.key} in {limit.glob}"


def limited_figure(run: Run, limit: Limit) -> LimitedFigure | None:
    """The worst, of all the outputs or layers and all the features that the limit holds."""
    limits = Limits.empty().model_copy(update={limit.key: limit.value})
    by_feature = isinstance(limit.value, tuple) and len(limit.value) > 1
    found = [
        LimitedFigure(limit.key, held.figure, held.limit, feature if by_feature else None)
        for layer in (run.outputs if limit.glob is None else matched_layers(run, limit.glob))
        for feature, held in enumerate(held_figures(limits, layer))
        if held.figure is not None
    ]
    if limit.key == "min_agreement" and limit.glob is None and isinstance(limit.value, float):
        labels = (x.agreement for x in run.integer_outputs if x.digits is None)
        found += [LimitedFigure(limit.key, each, limit.value, None) for each in labels]
    return max(found, key=lambda each: each.excess, default=None)


def limited_cell(found: LimitedFigure | None) -> Cell:
    """Its digits show its side of the limit, and how far a cosine or a ratio is from 1."""
    if found is None:
        return Cell(MISSING)
    key, figure, limit, feature = found
    is_met, loss = meets(key, figure, limit), KEYS[key].loss

    def is_faithful(places: int) -> bool:
        rounded = float(f"{figure:.{places}g}")
        is_near = math.isclose(loss(rounded), loss(figure), rel_tol=SMALL)
        return is_near and meets(key, rounded, limit) == is_met

    places = next(filter(is_faithful, range(3, 18)), 3)
    text = factor(figure) if places == 3 else f"{figure:.{places}g}"
    return Cell(text if feature is None else f"{text} in [{feature}]", "plain" if is_met else "bad")
