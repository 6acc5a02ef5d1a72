"""Two experiments for fixed point: what if values wrapped, and what if a table were exact?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.fixed_formats import fixed_format, is_bounded, wrapping
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.latent import roomier
from nnprec.diagnose.wording import evidence, number, table_name
from nnprec.harm import is_broken
from nnprec.precision.fixed import table_of
from nnprec.precision.rules import LookUp
from nnprec.precision.table import Table
from nnprec.results import Finding, Harm

_MOST_SAMPLES = 8
_WORSE = 10**0.5  # half a digit, as for any warning


def harm_of_wrapping(figures: RunFigures, hazards: Sequence[Hazard]) -> Iterator[Finding]:
    """Saturation can hide an overflow, as before a ReLU, that most hardware would not forgive."""
    table = figures.simulation.table
    clamped = [
        hazard
        for hazard in hazards
        if hazard.code == "saturation"
        and fixed_format(table, hazard.node)
        and not is_bounded(table.graph, hazard.node)
    ]
    if not clamped or not (samples := figures.offenders()):
        return
    excerpt = _excerpt(figures, samples)
    wrapped = _worst_error(figures, excerpt, wrapping(table))
    if wrapped > _WORSE * _worst_error(figures, excerpt, table):
        first = clamped[0]
        yield Finding(
            code="wraparound",
            severity="warning",
            layer=table.graph.layers[first.node.layer].name,
            message=f"{evidence(table, first)}. Hardware that wraps around instead would leave "
            f"the worst sample {_digits(wrapped):.1f} digits.",
            remedy=f"Make sure that it saturates. Otherwise it {roomier(table, first)}.",
        )


def coarse_tables(figures: RunFigures, loss: Harm) -> Iterator[Finding]:
    """For a large loss that no hazard explains. A wider format leaves a table as it is."""
    table = figures.simulation.table
    lookups = [index for index, rule in table.rules.items() if isinstance(rule, LookUp)]
    if not lookups:
        return
    excerpt = _excerpt(figures, figures.worst_samples())

    def error_with(count: int) -> float:
        rules = {i: rule for i, rule in table.rules.items() if i not in lookups[count:]}
        return _worst_error(figures, excerpt, replace(table, rules=rules))

    without, actual = error_with(0), error_with(len(lookups))
    if actual <= _WORSE * without:
        return
    first = next(x for count, x in enumerate(lookups, 1) if error_with(count) > _WORSE * without)
    node = table.graph.nodes[first]
    layer = table.graph.layers[node.layer]
    lookup = table_of(layer, hls=True)
    assert lookup
    yield Finding(
        code="underflow",
        severity="error" if is_broken(loss.digits) else "warning",
        layer=layer.name,
        message=f"{table_name(table, node).capitalize()} is too coarse: its entries are "
        f"{number(lookup.step)} apart. The worst sample keeps {_digits(actual):.1f}"
        f" digits, and {_digits(without):.1f} with the true function.",
        remedy="Not tried: more `entries` for the table, or a smaller `range`.",
        harm=loss,
    )


def _excerpt(figures: RunFigures, samples: Sequence[tuple[float, int]]) -> Excerpt:
    rows = figures.reference.graph.rows
    return Excerpt(figures, {sample // rows for _, sample in samples[:_MOST_SAMPLES]})


def _worst_error(figures: RunFigures, excerpt: Excerpt, table: Table) -> float:
    simulation = replace(figures.simulation, table=table)
    values = simulation.run(excerpt.feed, excerpt.first, figures.reference.points.output_nodes)
    return float(excerpt.sample_errors(values).max())


def _digits(error: float) -> float:
    return max(-math.log10(max(error, 2.0**-53)), 0) + 0.0
