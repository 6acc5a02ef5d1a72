"""The sentences that a report opens with: what a run keeps, and why."""

from nnprec.harm import MOST, is_broken, is_usable, stands_out
from nnprec.report.document import Answer, Document, Paragraph, Tone
from nnprec.report.findings import (
    BREAKDOWNS,
    at_line,
    breakage,
    module_shares,
    owner,
    root_cause,
    trouble_in,
)
from nnprec.report.gradients import Gradients, in_short, kept_of_gradients, remarks
from nnprec.report.phrases import (
    best_digits,
    counts_from_storage,
    factor,
    figure,
    is_exact_run,
    keeps,
    opening,
    output_name,
    percent,
    relative_error,
    shared_figure,
    vector_figures,
    vector_outputs,
)
from nnprec.results import Finding, InputLimit, Report, Run

# Each source in words: in one layer, and in all of them.
_SOURCES = {
    "noise": ("the input's own error", "the input's own error"),
    "input": ("rounding the input", "rounding the input"),
    "weights": ("rounding {}'s weights", "rounding the weights"),
    "storage": ("rounding {}'s constants to `storage`", "rounding constants to `storage`"),
    "operands": ("rounding {}'s operands", "rounding the operands"),
    "compute": ("the steps inside {}", "the steps inside layers"),
    "accumulate": ("{}'s accumulator", "the accumulators"),
    "result": ("rounding {}'s result", "rounding layers' results"),
    "codes": ("quantising activations at {}", "quantising the activations"),
    "cache": ("rounding {}'s cache", "rounding the cache"),
}


def answer(report: Report, run: Run) -> Answer:
    """What a run keeps and why. If it breaks, the root cause comes first."""
    if report.step:
        return _of_step(report, run)
    label = opening(report, run)
    if report.quantised:
        label += " with the quantised weights taken as exact"
    if cause := breakage(run):
        return Answer(_broken(report, run, label, cause), "bad")
    digits, figures = best_digits(run.output), vector_figures(run)
    tone: Tone = "bad" if digits is not None and is_broken(digits) else "plain"
    if figures:
        tone = "plain" if all(map(is_usable, run.outputs)) else "bad"
        label = f"{label}{_health(run)}: {figures}. It"
    if run.input_limit and digits is not None:
        text = f"{label}{' has' if figures else ':'} {_in_and_out(run, run.input_limit, digits)}"
    elif is_exact_run(report, run):
        text = f"{label} {_kept(report, run)}"
    else:
        text = f"{label} {_kept(report, run)}{_lost(report, run)}; {_blame(run)}"
    if cause := root_cause(run):
        return Answer(f"{text}. Look first at {trouble_in(run, cause)}.", "warning")
    return Answer(f"{text}.", tone)


def _of_step(report: Report, run: Run) -> Answer:
    cause, notes = root_cause(run), [*remarks(report, run)]
    where = trouble_in(run, cause) + at_line(run, cause.layer) if cause else ""
    label, kept = opening(report, run), kept_of_gradients(report, run)
    if breakage(run):
        return Answer(
            " ".join([f"{label} breaks: {where}.", *in_short(report, run), *notes]), "bad"
        )
    worst, health = Gradients.of(run).worst, _health(run, "the gradients")
    tone: Tone = "plain"
    if run.output.digits is None:
        if worst and worst.beyond_first_order:
            kept = f"cannot be predicted, since {BREAKDOWNS[worst.beyond_first_order]}"
        sentences = [f"{label} {kept}.", *notes]
    elif all(map(is_usable, run.outputs)):
        sentences = [f"{label}{health}: it {kept}.", *notes]
    else:
        lead = f"{label}{health or ' breaks the loss'}."
        sentences, tone = [lead, *in_short(report, run), *notes], "bad"
    if cause:
        return Answer(" ".join([*sentences, f"Look first at {where}."]), "warning")
    if run.sources:
        backward = sum(layer.error_share or 0.0 for layer in run.layers if layer.backward)
        share, which = max((1 - backward, "forward"), (backward, "backward"))
        sentences.append(f"The {which} pass makes {percent(share)} of the error; {_blame(run)}.")
    return Answer(" ".join(sentences), tone)


def _broken(report: Report, run: Run, label: str, cause: Finding) -> str:
    if cause.code == "input_error" and run.input_limit:
        digits_in, out = run.input_limit.digits_in, figure(best_digits(run.output), 1)
        both = f"{digits_in:.1f} digits in, {out} out"
        return f"{label}: {both}. The input's own error breaks the result."
    text = f"{label} breaks: {trouble_in(run, cause)}."
    if figures := vector_figures(run):
        text += f" It has {figures}."
    return f"{text} It {_kept(report, run)}{_worst(run)}."


def _lost(report: Report, run: Run) -> str:
    if counts_from_storage(report, run):
        return "" if run.output.lost_digits is None else f", {run.output.lost_digits:.1f} lost"
    digits = best_digits(run.output)
    return f" (a relative error of {relative_error(digits)})" if digits else ""


def _health(run: Run, what: str = "the model") -> str:
    states = {output.health for output in vector_outputs(run)}
    if "ruined" in states:
        return " breaks"
    if "degraded" in states:
        return f" degrades {what}"
    return " works" if all(map(is_usable, run.outputs)) else ""


def _kept(report: Report, run: Run) -> str:
    digits = best_digits(run.output)
    measured = run.output.digits is not None
    if is_exact_run(report, run):
        return "is exact on these inputs" if measured else "is predicted to be exact"
    if digits is None and run.output.beyond_first_order:
        return f"cannot be predicted, since {BREAKDOWNS[run.output.beyond_first_order]}"
    output = f" of {output_name(run.output)}" if len(run.outputs) > 1 else ""
    return f"{keeps(run.output)} {figure(digits, 1)} digits{output}"


def _worst(run: Run) -> str:
    """Names a sample that is a digit or more worse, as one among many hardly moves `digits`."""
    digits, worst = run.output.digits, run.output.worst_sample_digits
    if digits is None or worst is None or not stands_out(worst, digits):
        return ""
    return f", and {worst:.1f} in the worst sample"


def _in_and_out(run: Run, limit: InputLimit, digits: float) -> str:
    """And whether the input or the arithmetic limits the result."""
    output = f" in {output_name(run.output)}" if len(run.outputs) > 1 else ""
    text = f"{limit.digits_in:.1f} digits in, {digits:.1f} out{output}"
    if run.output.digits is None:
        text += " as predicted"
    if limit.share == 1:
        return text
    if limit.share >= MOST:
        return f"{text}. The input limits the result: it causes {percent(limit.share)} of the error"
    alone = f"the input alone would leave {limit.digits_out:.1f}"
    return f"{text}. The arithmetic limits the result: {alone}"


def _blame(run: Run) -> str:
    if not run.sources:
        return "the error could not be attributed to any layer"
    top, error = run.sources[0], shared_figure(run)
    if top.share >= MOST:
        cause = _SOURCES[top.source][0].format(owner(run, top.layer))
        return f"{percent(top.share)} of {error} comes from {cause}"
    module, share = max(module_shares(run).items(), key=lambda item: item[1])
    if share >= MOST:
        return f"{percent(share)} of {error} arises in {module}"
    for source, (_, cause) in _SOURCES.items():
        total = sum(part.share for part in run.sources if part.source == source)
        if total >= MOST:
            return f"no single layer is to blame: {percent(total)} comes from {cause}"
    return f"no single layer is to blame: the largest share is {percent(share)}, in {module}"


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
