"""What a declared input error costs, input by input, and how few bits a converter needs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnprec.errors import counted, listed
from nnprec.numerics.formats import BFLOAT16, EXACT, FLOAT16, FLOAT32, FLOAT64
from nnprec.report.assumptions import budget_terms
from nnprec.report.document import Cell, Column, Document, Heading, Paragraph, TableBlock, grouped
from nnprec.report.phrases import (
    amount,
    inexact_cell,
    is_exact_run,
    name_of,
    output_name,
    percent,
    rounds_nothing,
)
from nnprec.results import Obstacle, Report, Run

_FITS = 20  # up to this many inputs get a row each
_LARGEST = 8  # of more, those with the largest shares do
_NO_ERROR = (
    "The input has no error of its own. To ask what one costs, give input.quantize or "
    "input.noise in the YAML file"
)
_USUAL_FORMATS = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
_OBSTACLES: dict[Obstacle, str] = {
    "noise": "the noise is too much even without one",
    "range": "the range clips too much",
    "arithmetic": "the arithmetic misses it even on exact inputs",
}


class InputRow(NamedTuple):
    name: str
    share: float
    features: Sequence[int]  # one, or all that have no row of their own

    def own(self, values: Sequence[float] | None) -> float | None:
        return values[self.features[0]] if values and len(self.features) == 1 else None


def erring_run(report: Report) -> Run | None:
    """The first with a declared input error. All dtypes agree on what that does."""
    return next((run for run in report.runs if run.input_limit), None)


def input_rows(run: Run, everything: bool = False) -> list[InputRow]:
    shares = run.input_shares or []
    names = run.input_features or [f"input[{i}]" for i in range(len(shares))]
    rows = [InputRow(name, shares[i], [i]) for i, name in enumerate(names)]
    if everything or len(rows) <= _FITS:
        return rows
    rows.sort(key=lambda row: -row.share)
    rest = [row.features[0] for row in rows[_LARGEST:]]
    others = InputRow(counted(len(rest), "other"), sum(shares[i] for i in rest), rest)
    return [*rows[:_LARGEST], others]


def input_share(run: Run, share: float) -> str:
    return percent(share, 0 if len(run.input_shares or ()) <= _FITS else 1)


def needed_bits(report: Report) -> dict[str, list[int]]:
    """Each feature's, by dtype. Where all dtypes need the same, they have one title."""
    first, *others = map(_bits_of, report.runs)
    if first and all(other == first for other in others):
        return {"needs": first}
    return {name_of(run): bits for run in report.runs if (bits := _bits_of(run))}


def _bits_of(run: Run) -> list[int]:
    found, count = run.converter_bits, len(run.input_shares or ())
    if found is None or found.shared is None:
        return []
    if found.by_feature and len(found.by_feature) == count:
        return found.by_feature
    return [found.shared] * count


def about_input(report: Report, everything: bool) -> Document:
    run = erring_run(report)
    if run is None:
        return _without_input_error(report)
    document: Document = []
    if rows := input_rows(run, everything):
        detail = "what each one's own error costs"
        if needed_bits(report):
            detail += ", and the converter bits that it needs"
        document += [Heading("Inputs", detail), _table(report, run, rows)]
    if any(run.converter_bits for run in report.runs):
        document.append(Paragraph(" ".join(_about_converter(report))))
    if sentences := [*_about_arithmetic(run), *_invitation(report)]:
        document.append(Paragraph(" ".join(sentences)))
    return document


def _table(report: Report, run: Run, rows: Sequence[InputRow]) -> TableBlock:
    single = [row for row in rows if len(row.features) == 1]
    names = [Cell(row.name, "quiet" if len(row.features) > 1 else "plain") for row in rows]
    columns = [
        Column("input", names, "name"),
        Column("error", [Cell(amount(x.own(run.input_rms_errors))) for x in single], minor=True),
        Column("digits", [_digits_cell(x.own(run.input_digits)) for x in single]),
    ]
    if (caused := _caused_error(run)) is not None:
        cells = [Cell(amount(caused * math.sqrt(row.share))) for row in rows]
        columns.append(Column(f"in {output_name(run.output)}", cells, optional=True))
    columns.append(Column("share", [Cell(input_share(run, x.share), bar=x.share) for x in rows]))
    found = next((x.converter_bits for x in report.runs if x.converter_bits), None)
    needed = needed_bits(report)
    if found and found.declared:
        columns.append(_bits_column("declared", found.declared, rows))
    elif found and found.ranges and needed:
        ends = [found.ranges[row.features[0]] for row in single]
        columns.append(Column("range", [Cell(f"[{a:.12g}, {b:.12g}]") for a, b in ends]))
    return TableBlock([*columns, *(_bits_column(k, bits, rows) for k, bits in needed.items())])


def _bits_column(title: str, bits: Sequence[int], rows: Sequence[InputRow]) -> Column:
    each = ([bits[feature] for feature in row.features] for row in rows)
    texts = (f"{min(x)}-{max(x)}" if min(x) < max(x) else f"{x[0]}" for x in each)
    return Column(title, [*map(Cell, texts)])


def _digits_cell(digits: float | None) -> Cell:
    return Cell("exact") if digits == math.inf else inexact_cell(digits)


def _caused_error(run: Run) -> float | None:
    """The typical error that all the inputs cause, if the output is one quantity."""
    output, limit = run.output, run.input_limit
    if len(run.outputs) > 1 or len(output.feature_rms_errors or ()) != 1:
        return None
    if not (limit and limit.digits_out and output.digits and output.rms_error):
        return None
    return output.rms_error * math.pow(10, output.digits - limit.digits_out)


def _about_converter(report: Report) -> Iterator[str]:
    searched = [(run, run.converter_bits) for run in report.runs if run.converter_bits]
    first = searched[0][1]
    if first.obstacle == "effort":
        yield "The job is too large to seek the converter's bits: try fewer --samples."
        return
    subject = f"The budget ({listed(budget_terms(first.budget), limit=2)})"
    searched.sort(key=lambda each: each[1].shared or 0)
    alike = grouped(searched, lambda each: (each[1].shared, each[1].obstacle))
    for (bits, obstacle), runs in alike.items():
        where = f" in {listed([name_of(run) for run, _ in runs])}" if len(alike) > 1 else ""
        if obstacle:
            yield f"{subject} is met by no converter{where}: {_OBSTACLES[obstacle]}."
        else:
            yield f"{subject} is met{where} with {counted(bits or 0, 'bit')} for every input."
        subject = "It"
    met = [found for _, found in searched if found.shared]
    if any(len({*bits}) > 1 for bits in needed_bits(report).values()):
        yield "It is also met with the table's bits, all at once."
    if met and first.spans_samples:
        yield "No converter is declared, so each was given a range that spans its values."
    if met:
        yield f"That was run on these {counted(report.samples, 'sample')}, and leaves no margin."


def _about_arithmetic(run: Run) -> Iterator[str]:
    if bits := run.input_limit and run.input_limit.arithmetic_bits:
        enough = next((format for format in _USUAL_FORMATS if format.precision >= bits), None)
        example = f" ({enough.name} has {enough.precision})" if enough else ""
        yield f"Arithmetic with {bits} significand bits would add little error{example}."


def _invitation(report: Report) -> Iterator[str]:
    run = report.runs[0]
    if report.input_error and run.output.digits is not None and not run.converter_bits:
        yield "Give --min-digits or --budget to see the fewest converter bits."


def _without_input_error(report: Report) -> Document:
    """Where nothing rounds and nothing errs, the user may have meant to declare an error."""
    if not all(rounds_nothing(run) and is_exact_run(report, run) for run in report.runs):
        return []
    if (stored := report.runs[0].layers[0].storage) != EXACT.name:
        return [Paragraph(f"The samples are {stored} values already. {_NO_ERROR}.")]
    return [Paragraph(f"{_NO_ERROR}, or --set layers.input=float32.")]
