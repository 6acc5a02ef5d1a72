"""What besides a bug could explain a rejection by `verify` or `assert_close`."""

from collections.abc import Sequence

from nnprec.questions.verify.results import Judgement
from nnprec.results import InputOrigin, Report, WeightsOrigin


def explanation(devices: Sequence[str], option: str) -> str:
    """`option` spells how one of them is named."""
    *others, last = devices
    names = f"{', '.join(others)} or {last}" if others else last
    example = option.format("NAME" if others else last)
    return (
        f"A GPU's matrix unit truncates its sums, and that of {names} would explain this error. "
        f"If that is what ran, say so with {example}."
    )


def hints(report: Report, arrays: Sequence[Judgement], text: bool) -> list[str]:
    """`text` says that the values were read from a CSV file."""
    outcomes = {each.outcome for each in arrays}
    if "no_digits" in outcomes:
        return []
    if "too_accurate" in outcomes:
        return [
            "Runtimes fall back on a wider type where they lack a kernel, as ONNX Runtime does "
            "for float16 on a CPU. Verify these outputs with that --dtype."
        ]
    rejected = [each for each in arrays if each.outcome != "ok"]
    if "wrong_bits" in outcomes:
        return [
            "If the device is meant to truncate, to wrap or to round each product, say so with "
            "--set rounding=down, --set overflow=wrap or --set accumulate=FORMAT."
        ]
    inner_only = all(each.module is not None and not each.output for each in rejected)
    if inner_only and any((each.digits or 0.0) < 1 for each in rejected):
        return [
            "The outputs pass. If the inner values are meant to differ, as where a norm is folded "
            "into the layer before it, judge only the outputs: outputs=lambda *x: deployed(*x)."
        ]
    if outcomes.isdisjoint(("too_large", "bad_feature")):
        return []
    narrow = report.runs[0].precision["compute"] != report.runs[0].precision["storage"]
    floats = [(each.digits, each.min_digits or 0.0) for each in arrays if each.digits is not None]
    unrelated = any(kept < 1 for kept, _ in floats)
    notes = report.assumptions if unrelated else ()
    drawn_weights = WeightsOrigin(None) in notes
    drawn_inputs = any(isinstance(note, InputOrigin) and note.is_drawn for note in notes)
    close = all(kept > least - 1 for kept, least in floats)
    possible = {
        "The inputs were drawn here, and a runtime has them only if it read `reference/input` "
        "from `analyze --dump`. Otherwise give its inputs with --data.": drawn_inputs,
        "The weights were drawn here, and no runtime has them. Give its weights with "
        "--weights.": drawn_weights,
        "If the runtime is meant to round every step or its running sums, say so with "
        "--set compute=storage, or --set accumulate=storage.": narrow and close,
        "Numbers written with few digits add an error of their own: %.17g keeps them all.": text,
    }
    return [hint for hint, applies in possible.items() if applies]
