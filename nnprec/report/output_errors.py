"""Each output's error in its own units: on the samples, and in all of any `input.range`."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from nnprec.errors import listed
from nnprec.report.document import Cell, Column, Document, Heading, Paragraph, TableBlock, grouped
from nnprec.report.phrases import amount, output_name, sentence, title
from nnprec.results import OutputResult, Report, Run, WorstCase

_FEATURES = 8  # a wider output is seldom one quantity for each place
_ROWS = 16
_INPUT_VALUES = 8  # of the worst input, that are printed; the JSON has any more


class _ErrorRow(NamedTuple):
    name: str
    run: Run
    typical: float | None
    mean: float | None
    largest: float | None  # or, in a range, the worst that was found
    proved: float | None


def output_errors(report: Report, everything: bool) -> Document:
    """By feature, by output or for each run's worst output, whichever first fits.

    Logits and embeddings have no units, and the answer has their own figures.
    """
    outputs = [
        (run, output)
        for run in report.runs
        for output in run.outputs
        if output.rms_error is not None and (everything or run.worst_case or not output.health)
    ]
    rows = [row for run, output in outputs for row in _by_feature(run, output, everything)]
    if len(rows) > _ROWS and not everything:
        rows = [_whole(run, output) for run, output in outputs]
    detail = "in each output's own units"
    if len(rows) > _ROWS and not everything:
        rows = [_whole(run, output) for run, output in outputs if output == run.output]
        detail = "of the output that keeps the fewest digits, in its own units"
    if not rows:
        return []
    if not all(run.worst_case for run in report.runs):
        return [Heading("Errors", detail), _table(report, rows)]
    return [
        Heading("Errors within input.range", detail),
        _table(report, rows),
        *_worst_cases(report),
    ]


def errors_in_range(report: Report, everything: bool) -> Document:
    """For the reports that give errors only if there is a range."""
    return output_errors(report, everything) if all(x.worst_case for x in report.runs) else []


def _whole(run: Run, output: OutputResult) -> _ErrorRow:
    name = output_name(output)
    largest = output.worst_error if run.worst_case else output.max_abs_error
    return _ErrorRow(name, run, output.rms_error, output.mean_error, largest, output.proved_error)


def _by_feature(run: Run, output: OutputResult, everything: bool) -> list[_ErrorRow]:
    typical, means = output.feature_rms_errors or [], output.feature_mean_errors or []
    are_quantities = len(typical) <= _FEATURES and not output.classifies
    if len(typical) < 2 or not (are_quantities or everything):
        return [_whole(run, output)]
    largest = output.feature_worst_errors or output.feature_max_abs_errors or []
    figures = zip_longest(typical, means, largest, output.feature_proved_errors or [])
    return [_ErrorRow(f"{output_name(output)}[{i}]", run, *x) for i, x in enumerate(figures)]


def _table(report: Report, rows: Sequence[_ErrorRow]) -> TableBlock:
    """The dtypes of one output stand together, since only they have the same units."""
    names = [*dict.fromkeys(row.name for row in rows)]
    rows = sorted(rows, key=lambda row: names.index(row.name))
    columns = [Column("output", [Cell(row.name) for row in rows], "name")]
    if len(report.runs) > 1:
        columns.append(Column("dtype", [Cell(title(report, row.run)) for row in rows], "text"))
    columns += [
        Column("typical", [Cell(amount(row.typical)) for row in rows]),
        Column("mean", [Cell(amount(row.mean, signed=True)) for row in rows]),
    ]
    largest = [Cell(amount(row.largest)) for row in rows]
    if not all(row.run.worst_case for row in rows):
        return TableBlock([*columns, Column("largest", largest)])
    proved = [_proved(row.proved) for row in rows]
    return TableBlock([*columns, Column("worst found", largest), Column("proved", proved)])


def rounded_up(bound: float) -> str:
    """To three digits, so that what is printed is a bound too."""
    if not 0 < bound < math.inf:
        return amount(bound)
    nearest = float(f"{bound:.3g}")
    place = 10.0 ** (math.floor(math.log10(bound)) - 2)
    return amount(nearest if nearest >= bound else nearest + place)


def _proved(bound: float | None) -> Cell:
    if bound is None or math.isinf(bound):
        return Cell("none", "warning")
    return Cell(rounded_up(bound))


def _remarks(run: Run, alone: bool) -> str:
    case = run.worst_case
    assert case
    parts = [sentence(f"Nothing is proved, since {case.reason}")] if case.reason else []
    if case.overflowing:
        parts.append(f"{listed(case.overflowing, 3)} may overflow: {_first_overflow(run, case)}.")
    elif not case.reason:
        parts.append("No input in the range can overflow a layer.")
    if alone and (input := _shown_input(case)):
        # It often lies beside a tie, which seven digits may put it on the other side of.
        parts.append(f"The worst input found is about {input}.")
    if case.without_noise:
        parts.append("These claims leave out `input.noise`, which has no bound.")
    return " ".join(parts)


def _first_overflow(run: Run, case: WorstCase) -> str:
    name = case.overflowing[0]
    layer = next((x for x in run.layers if x.name == name), None)
    if case.overflows_inside or not layer or not layer.proved_range:
        return f"an operand or a step inside {name} is not proved to fit its format"
    low, high = layer.proved_range
    ends = f"[{low:.4g}, {high:.4g}]"
    return f"{name} is proved only to lie in {ends}, which {layer.storage} does not hold"


def _shown_input(case: WorstCase) -> str:
    if isinstance(case.input, dict) or np.size(case.input) > _INPUT_VALUES:
        return ""
    values = [f"{x:.7g}" for x in np.ravel(case.input)]
    if len(case.features) != len(values):
        return f"[{', '.join(values)}]"
    return ", ".join(f"{name} = {x}" for name, x in zip(case.features, values, strict=True))


def _worst_cases(report: Report) -> Document:
    alike = grouped(report.runs, lambda run: _remarks(run, alone=len(report.runs) == 1))
    if len(alike) == 1:
        return [*map(Paragraph, alike)]
    names = ([title(report, run) for run in runs] for runs in alike.values())
    return [Paragraph(f"{listed(x)}: {text}") for x, text in zip(names, alike, strict=True)]
