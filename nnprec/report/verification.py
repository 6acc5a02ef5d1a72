"""The report of `verify`: whether a runtime's error is ordinary rounding, and if not, why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nnprec.errors import listed
from nnprec.questions.verify.results import Judgement, Outcome
from nnprec.report.analysis import Ruling
from nnprec.report.document import Answer, Cell, Column, Document, Notice, Paragraph, TableBlock
from nnprec.report.findings import error_notices
from nnprec.report.hints import explanation
from nnprec.report.junit import JunitCase, JunitSuite
from nnprec.report.notes import worded
from nnprec.report.phrases import counted, digits_cell, figure, sentence
from nnprec.report.presentable import json_fields
from nnprec.report.spreadsheet import Record
from nnprec.results import OutputResult, Report

_ROWS = 12
_VERDICTS: dict[Outcome, str] = {
    "ok": "ok",
    "nonfinite": "not finite",
    "too_large": "error too large",
    "bad_sample": "bad sample",
    "bad_feature": "bad feature",
    "wrong_bits": "wrong bits",
    "too_coarse": "narrower type",
    "wrong_integers": "wrong integers",
    "too_accurate": "too accurate",
    "no_digits": "dtype breaks",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Ruling):
    """True, as a condition, only if every array is as a correct implementation would give it."""

    reason: str
    arrays: list[Judgement]  # in the order of the layers
    first_departure: str | None  # the module, or else the layer, of the first rejected array
    not_judged: list[str]  # inner integers, constants, and tensors that cannot be split by sample
    unmatched_modules: list[str]  # those that ran in only one of the model and the deployed one
    hints: list[str]  # what besides a bug could explain a rejection
    explained_by: list[str]  # the devices with which a rejected runtime would pass

    @classmethod
    def of(
        cls,
        report: Report,
        arrays: list[Judgement],
        not_judged: list[str],
        hints: list[str],
        unmatched_modules: Sequence[str] = (),
        explained_by: Sequence[str] = (),
    ) -> Self:
        first = next((each.place for each in arrays if _rejected(each)), None)
        return cls(
            **worded(report),
            passed=first is None,
            reason=_reason(report.runs[0].label, arrays),
            arrays=arrays,
            first_departure=first,
            not_judged=not_judged,
            unmatched_modules=[*unmatched_modules],
            hints=[explanation(explained_by, "--device {}"), *hints] if explained_by else hints,
            explained_by=[*explained_by],
        )

    def document(self, everything: bool = False) -> Document:
        document: Document = [Answer(self.reason, "good" if self.passed else "bad")]
        first = next(filter(_rejected, self.arrays), None)
        if first and (not first.output or (first.module == "" and first != self.arrays[0])):
            lines = [sentence(first.message), *self._last_sound(first)]
            where = first.place or "the model's own code"
            document.append(Notice("departs", "bad", f"first in {where}", lines))
        if everything or any(each.outcome == "no_digits" for each in self.arrays):
            document += error_notices(self, everything)
        shown = self.arrays if everything else self._around(first)
        document.append(self._table(shown))
        integers = (each for each in shown if each.digits is None and each.outcome == "ok")
        document += [Paragraph(sentence(each.message)) for each in integers]
        document += [Paragraph(hint) for hint in self.hints]
        document += [Paragraph(_tolerance(y)) for y in self.runs[0].outputs if y.tolerance]
        if self.not_judged:
            names = listed(self.not_judged, None if everything else 3)
            document.append(Paragraph(f"Not judged: {names}."))
        if unmatched := self.unmatched_modules:
            names = listed(unmatched, None if everything else 3)
            skipped = f"Skipped {counted(len(unmatched), 'module')} that only one side runs"
            document.append(Paragraph(f"{skipped}: {names}."))
        return document + self.closing(everything)

    def records(self) -> Sequence[Record]:
        return [{"dtype": self.runs[0].dtype, **json_fields(each)} for each in self.arrays]

    def suites(self) -> Sequence[JunitSuite]:
        cases = [
            JunitCase(
                each.name,
                [each.message] * _rejected(each),
                each.message if each.digits is None else f"{figure(each.digits)} digits",
            )
            for each in self.arrays
        ]
        return [JunitSuite(self.runs[0].dtype, cases, self.runs[0].label)]

    def _last_sound(self, first: Judgement) -> list[str]:
        before = self.arrays[: self.arrays.index(first)]
        if not before:
            return []
        return [f"{counted(len(before), 'array')} before it passed, up to {before[-1].name}."]

    def _around(self, first: Judgement | None) -> list[Judgement]:
        """The outputs, and the inner layers that lead up to the first departure or to the end."""
        stop = self.arrays.index(first) + _ROWS // 3 if first else len(self.arrays)
        near = range(stop - _ROWS, stop) if len(self.arrays) > _ROWS else range(_ROWS)
        return [each for i, each in enumerate(self.arrays) if each.output or i in near]

    def _table(self, shown: Sequence[Judgement]) -> TableBlock:
        verdicts = [Cell(_VERDICTS[x.outcome], "bad" if _rejected(x) else "good") for x in shown]
        columns = [
            Column("array", [Cell(x.name) for x in shown], "name"),
            Column("digits", [digits_cell(self, x.digits) for x in shown]),
            Column("expected", [digits_cell(self, x.expected_digits) for x in shown]),
            Column("at least", [digits_cell(self, x.min_digits) for x in shown]),
        ]
        return TableBlock([*columns, Column("verdict", verdicts, "text")])


def _rejected(array: Judgement) -> bool:
    return array.outcome != "ok"


def _reason(label: str, arrays: Sequence[Judgement]) -> str:
    rejected = list(filter(_rejected, arrays))
    if not rejected:
        outputs = (each for each in arrays if each.output and each.digits is not None)
        worst = min(outputs, key=lambda each: each.digits or 0.0)
        return f"Passed: the error is ordinary {label} rounding. {sentence(worst.message)}"
    main = next((each for each in rejected if each.output), rejected[0])
    if main.outcome == "no_digits":
        return f"Rejected: in {label}, {sentence(main.message)}"
    if main.outcome == "too_accurate":
        return f"Rejected: the runtime did not compute in {label}. {sentence(main.message)}"
    return f"Rejected: this is not {label} rounding. {sentence(main.message)}"


def _tolerance(output: OutputResult) -> str:
    assert output.tolerance
    limits = f"atol={output.tolerance.atol:.1e}, rtol={output.tolerance.rtol:.1e}"
    return f"Tolerance for {output.tensor}, against an exact reference: {limits}."
