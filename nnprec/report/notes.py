"""The words for typed notes and for a budget's limits. Nothing reads them back."""

from collections.abc import Iterable
from typing import Any

from numpy import format_float_positional

from nnprec.errors import first_few, listed
from nnprec.questions.train.results import TrainingReport
from nnprec.results import InputOrigin, Limit, Note, QuantizeNote, Report, WeightsOrigin
from nnprec.verdict.limits import shown


def worded(report: Report | TrainingReport) -> dict[str, Any]:
    """Its fields as users get them, with every assumption a sentence."""
    training = isinstance(report, TrainingReport)
    return vars(report) | {"assumptions": [in_words(x, training) for x in report.assumptions]}


def in_words(note: Note, training: bool = False) -> str:
    weights = "The first weights" if training else "Weights"
    match note:
        case str():
            return note
        case InputOrigin(how, what, input, part):
            subject = "Inputs" if input is None else f"The values of '{input}'"
            if part:
                what = f"the first {part[0]:,} of the {part[1]:,} samples in {what}"
            return f"{subject} were {how} {what}."
        case WeightsOrigin(None):
            return f"{weights} were drawn at random{'' if training else ', not trained'}."
        case WeightsOrigin(source, unused):
            left = f", where no layer uses {first_few(unused)}" if unused else ""
            return f"{weights} were read from {source}{left}."
        case QuantizeNote():
            return _about_quantize(note)


def _about_quantize(note: QuantizeNote) -> str:
    where = "the input" if note.input is None else f"'{note.input}'"
    if note.features:
        where = f"{listed(note.features, 4)} in {where}"
    if note.clipped is None:
        return (
            f"The values of {where} already lie on the grid of `input.quantize`, "
            "so the true values were taken to be uniform within half a step of them."
        )
    part = format_float_positional(100 * note.clipped, 2, unique=False, fractional=False, trim="-")
    return f"{part}% of the values of {where} are clipped by the range of `input.quantize`."


def budget_terms(limits: Iterable[Limit]) -> list[str]:
    """Each limit in words. A key of `budget:` needs none of its own."""
    return [*map(_term, limits)]


def _term(limit: Limit) -> str:
    if limit.baseline is not None:
        return f"a drop of at most {limit.value:g} from {limit.baseline}"
    if limit.key == "max_bits":
        return f"max_bits {limit.value:g}"
    scope = "every output" if limit.glob is None else limit.glob
    return f"{limit.key} {shown(limit.value)} for {scope}"
