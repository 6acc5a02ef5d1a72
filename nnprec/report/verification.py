"""What `verify` and `assert_close` say: whether an error is ordinary rounding, and if not, why."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from nnprec.errors import counted, listed
from nnprec.harm import is_broken, stands_out
from nnprec.questions.verify.results import ArrayOutcome, Judgement
from nnprec.report.analysis import Ruling
from nnprec.report.assumptions import worded
from nnprec.report.document import Answer, Cell, Column, Document, Notice, Paragraph, TableBlock
from nnprec.report.findings import error_notices
from nnprec.report.phrases import digits_cell, figure, sentence
from nnprec.report.presentable import JunitCase, JunitSuite, Record, json_fields
from nnprec.results import InputOrigin, Note, OutputResult, Report, WeightsOrigin

if TYPE_CHECKING:
    from nnprec.questions.verify.kernel import Mismatch

_ROWS = 12
_VERDICTS: dict[ArrayOutcome, str] = {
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
                [each.message] if _rejected(each) else [],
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


def explanation(devices: Sequence[str], option: str) -> str:
    """`option` spells how one of them is named."""
    *others, last = devices
    names = f"{', '.join(others)} or {last}" if others else last
    example = option.format("NAME" if others else last)
    return (
        f"A GPU's matrix unit truncates its sums, and that of {names} would explain this error. "
        f"If that is what ran, say so with {example}."
    )


def hints_for(report: Report, arrays: Sequence[Judgement], text: bool) -> list[str]:
    """What besides a bug could explain a rejection. `text`: the values came from a CSV file."""
    outcomes = {each.outcome for each in arrays}
    if "no_digits" in outcomes:
        return []
    if "too_accurate" in outcomes:
        return [
            "Runtimes fall back on a wider type where they lack a kernel, as ONNX Runtime does "
            "for float16 on a CPU. Verify these outputs with that --dtype."
        ]
    rejected = [*filter(_rejected, arrays)]
    if "wrong_bits" in outcomes:
        return [
            "If the device is meant to truncate, to wrap or to round each product, say so with "
            "--set rounding=down, --set overflow=wrap or --set accumulate=FORMAT."
        ]
    inner_only = all(each.module is not None and not each.output for each in rejected)
    if inner_only and any(is_broken(each.digits) for each in rejected):
        return [
            "The outputs pass. If the inner values are meant to differ, as where a norm is folded "
            "into the layer before it, judge only the outputs: outputs=lambda *x: deployed(*x)."
        ]
    if outcomes.isdisjoint(("too_large", "bad_feature")):
        return []
    hints, keys = list[str](), report.runs[0].precision
    floats = [(each.digits, each.min_digits or 0.0) for each in arrays if each.digits is not None]
    if any(is_broken(kept) for kept, _ in floats):
        hints += _about_draws(report.assumptions)
    is_close = not any(stands_out(kept, least) for kept, least in floats)
    if is_close and keys["compute"] != keys["storage"]:
        hints.append(
            "If the runtime is meant to round every step or its running sums, say so with "
            "--set compute=storage, or --set accumulate=storage."
        )
    if text:
        hints.append(
            "Numbers written with few digits add an error of their own: %.17g keeps them all."
        )
    return hints


def _about_draws(notes: Sequence[Note]) -> Iterator[str]:
    if any(isinstance(note, InputOrigin) and note.is_drawn for note in notes):
        yield (
            "The inputs were drawn here, and a runtime has them only if it read `reference/input` "
            "from `analyze --dump`. Otherwise give its inputs with --data."
        )
    if WeightsOrigin(None) in notes:
        yield (
            "The weights were drawn here, and no runtime has them. Give its weights with --weights."
        )


def mismatch_message(name: str, function: str, dtype: str, mismatch: "Mismatch") -> str:
    """Of a failed `assert_close`. `name` is as Python would spell the tensor."""
    found, lines = mismatch.judgement, [f"{name} is not {function} with {dtype} rounding."]
    if found.digits is not None:
        lines.append(
            f"It keeps {found.digits:.2f} digits, where a correct kernel keeps about "
            f"{found.expected_digits:.2f}, and at least {found.min_digits:.2f}."
        )
    if found.outcome == "nonfinite":
        lines.append(
            "It has a NaN or an infinity."
            if math.isfinite(mismatch.exact)
            else "The exact result is itself not finite."
        )
    elif mismatch.reason:
        lines.append(sentence(f"It {mismatch.reason}"))
    place = ", ".join(map(str, mismatch.index)) or "()"
    shown = 17 if found.digits is None else min(math.ceil(found.expected_digits or 0) + 3, 17)
    actual, exact = (f"{x:.{shown}g}" for x in (mismatch.actual, mismatch.exact))
    lines.append(f"The worst place is {name}[{place}]: {actual}, where {exact} is exact.")
    return "\n".join(lines)
