"""What a report says of the input's own error."""

from nnprec.numerics.formats import BFLOAT16, EXACT, FLOAT16, FLOAT32, FLOAT64
from nnprec.report.document import Document, Paragraph
from nnprec.report.phrases import counted, factor, is_exact_run, percent, rounds_nothing
from nnprec.results import Report

_NAMED_FEATURES = 5
_NO_ERROR = (
    "The input has no error of its own. To ask what one costs, give input.quantize or "
    "input.noise in the YAML file"
)
_USUAL_FORMATS = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)


def about_input(report: Report) -> Document:
    """Which features matter, and how few bits the arithmetic needs. All dtypes agree on that."""
    run = next((run for run in report.runs if run.input_limit), None)
    if run is None or run.input_limit is None:
        idle = all(rounds_nothing(each) and is_exact_run(report, each) for each in report.runs)
        stored = report.runs[0].layers[0].storage
        text = f"{_NO_ERROR}, or --set layers.input=float32."
        if stored != EXACT.name:
            text = f"The samples are {stored} values already. {_NO_ERROR}."
        return [Paragraph(text)] * idle
    sentences = []
    if run.input_shares and len(run.input_shares) > 1:
        names = run.input_features or [f"input[{i}]" for i in range(len(run.input_shares))]
        shares = zip(names, run.input_shares, strict=True)
        ranked = sorted(shares, key=lambda each: -each[1])
        named = _NAMED_FEATURES + (len(ranked) == _NAMED_FEATURES + 1)
        parts = [f"{name} {percent(share)}" for name, share in ranked[:named]]
        if rest := [share for _, share in ranked[named:]]:
            parts.append(f"{counted(len(rest), 'other')} {percent(sum(rest))}")
        sentences.append(f"Inputs that matter most: {', '.join(parts)}.")
    if bits := run.input_limit.arithmetic_bits:
        enough = next((format for format in _USUAL_FORMATS if format.precision >= bits), None)
        example = f" ({enough.name} has {enough.precision})" if enough else ""
        sentences.append(
            f"Arithmetic with {bits} significand bits would add little error{example}."
        )
    return [Paragraph(" ".join(sentences))] if sentences else []


def fan_in(report: Report) -> Document:
    """The rule speaks of the noise's variance, and so stands beside the true gain of that."""
    rule, outputs = report.fan_in_rule, (run.output for run in report.runs)
    output = next((each for each in outputs if each.noise_gain is not None), None)
    if rule is None or output is None:
        return []
    gain = rule.variance_gain
    ruled = f"{gain:,.0f}" if gain is not None and gain < 1e9 else f"10^{rule.lost_digits:.1f}"
    true = f"x{factor(output.noise_gain)} predicted"
    if output.measured_noise_gain is not None:
        true += f", x{factor(output.measured_noise_gain)} measured"
    return [
        Paragraph(f"Fan-in rule: the input's noise variance grows x{ruled}. True gain: {true}.")
    ]
