"""Spends a little on the layers of a plan that are close to overflowing."""

from collections.abc import Callable, Sequence

from nnprec.diagnose.ranges import range_hazards
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table
from nnprec.questions.plan.prices import Choice, Prices
from nnprec.questions.plan.search import Attempt

_WORTH_PAYING = 0.01  # of the plan's bytes, for all its warnings together


def with_headroom(
    best: Attempt,
    prices: Prices,
    tables: Sequence[Table],
    units: Sequence[int],
    precision_of: Callable[[Choice], Precision],
) -> Choice:
    """The choice, less the `low_headroom` warnings that are cheap to remove."""
    if not any(finding.code == "low_headroom" for finding in best.run.findings):
        return best.choice
    reference, found = best.checked.reference, best.checked.measurement
    ranges = [table.layers[0].storage.largest for table in tables]
    most_bytes = prices.cost(best.choice) * (1 + _WORTH_PAYING)
    most_variance = prices.variance(best.choice) * 100 ** best.spares.clip(max=20)

    def cramped(choice: Choice) -> set[int]:
        (table,) = reference.calibration.tables([precision_of(choice)])
        hazards = range_hazards(reference, table, found)
        return {units[x.node.layer] for x in hazards if x.code == "low_headroom" or x.too_large}

    def widened(choice: Choice, unit: int) -> Choice | None:
        roomier = (dtype for dtype, x in enumerate(ranges) if x > 2 * ranges[choice[unit]])
        options = ((*choice[:unit], dtype, *choice[unit + 1 :]) for dtype in roomier)
        affordable = (
            x
            for x in options
            if prices.allows(x) and prices.cost(x) <= most_bytes
            if (prices.variance(x) <= most_variance).all()
        )
        return min(
            affordable, key=lambda x: (prices.cost(x), prices.variance(x).sum()), default=None
        )

    chosen, warned = best.choice, cramped(best.choice)
    for unit in sorted(warned, key=lambda unit: prices.bytes[unit].max()):
        # A warning moves on to the next layer that holds the large value, so follow it.
        trial = widened(chosen, unit) if unit in warned else None
        while trial and (moved := (left := cramped(trial)) - (warned - {unit})):
            trial = widened(trial, min(moved))
        if trial:
            chosen, warned = trial, left
    return chosen
