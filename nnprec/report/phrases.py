"""Figures and layers in words, spelt the same way in every report."""

from nnprec.numerics.formats import EXACT
from nnprec.questions.train.results import TrainingRun
from nnprec.report.document import Answer, Cell, Tone
from nnprec.results import Breakdown, Finding, InputLimit, LayerResult, Report, Run

MISSING = "-"
BREAKDOWNS: dict[Breakdown, str] = {
    "range": "values leave the format's range",
    "decision": "rounding changes a discrete decision",
    "under_a_digit": "under one digit is left",
}
_MOST = 0.5  # a cause is blamed only if it makes this share of the error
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
}


def figure(value: float | None, places: int = 2) -> str:
    return MISSING if value is None else f"{value:z.{places}f}"


def percent(fraction: float | None, places: int = 0) -> str:
    """Never rounds to 0% or 100%: 0.001 is `<1%`, and 0.999 is `>99%`."""
    if fraction is None:
        return MISSING
    step = 0.01 / 10**places
    if 0 < fraction < step / 2:
        return f"<{step:.{places}%}"
    if 1 - step / 2 <= fraction < 1 - 1e-12:
        return f">{1 - step:.{places}%}"
    return f"{fraction:.{places}%}"


def factor(value: float | None) -> str:
    """To three digits: 0.0123, 1.00, 1,230, 1.23e+08."""
    if value is None:
        return MISSING
    return f"{float(f'{value:.3g}'):,.0f}" if 99.95 <= value < 1e6 else f"{value:#.3g}"


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def sentence(text: str) -> str:
    """Ends with a full stop. It is not capitalised, as it may begin with a user's name."""
    return text if text.endswith((".", "?", "!")) else f"{text}."


def is_exact(report: Report, digits: float | None) -> bool:
    """Whether the error is too small for the reference to detect."""
    check = report.reference
    return digits is not None and digits >= max(check.verified_digits, check.exact_digits)


def rounds_nothing(run: Run) -> bool:
    """Unless other keys or layer rules say so."""
    return run.precision["storage"] == EXACT.name


def is_exact_run(report: Report, run: Run) -> bool:
    """Asks the worst sample and feature too: an exact 1e30 hides other errors in the norm."""
    output = run.output
    parts = best_digits(output), output.worst_sample_digits, output.worst_feature_digits
    known = [digits for digits in parts if digits is not None]
    return bool(known) and all(is_exact(report, digits) for digits in known)


def digits_cell(report: Report, digits: float | None, places: int = 2) -> Cell:
    return Cell("exact") if is_exact(report, digits) else inexact_cell(digits, places)


def inexact_cell(digits: float | None, places: int = 2) -> Cell:
    return Cell(figure(digits, places), "bad" if digits is not None and digits < 1 else "plain")


def best_digits(layer: LayerResult) -> float | None:
    """Measured or, failing that, predicted."""
    return layer.predicted_digits if layer.digits is None else layer.digits


def owner(run: Run, name: str) -> str:
    """A layer by the user's own name for its module, where there is one."""
    return next((layer.module for layer in run.layers if layer.name == name), "") or name


def place(run: Run, name: str) -> str:
    """`encoder.norm (Pow)` for the layer `/encoder/norm/Pow` of the module `encoder.norm`."""
    module = owner(run, name)
    return name if name.startswith(module) else f"{module} ({name.rpartition('/')[2] or name})"


def trouble(finding: Finding) -> str:
    name = "a NaN born" if finding.code == "invalid" else finding.code.replace("_", " ")
    return name + "s" * finding.code.endswith("_gradient")


def trouble_in(run: Run, finding: Finding) -> str:
    return f"{trouble(finding)} in {owner(run, finding.layer)}"


def root_cause(run: Run | TrainingRun) -> Finding | None:
    return next((finding for finding in run.findings if finding.severity == "error"), None)


def breakage(run: Run) -> Finding | None:
    """The root cause, if some error leaves a part of an output under one digit."""
    errors = (finding.harm for finding in run.findings if finding.severity == "error")
    return root_cause(run) if any(not harm or (harm.digits or 0) < 1 for harm in errors) else None


def module_shares(run: Run) -> dict[str, float]:
    shares: dict[str, float] = {}
    for layer in run.layers:
        module = layer.module or layer.name
        shares[module] = shares.get(module, 0) + (layer.error_share or 0)
    return shares


def answer(report: Report, run: Run) -> Answer:
    """What a run keeps and why. If it breaks, the root cause comes first."""
    kept = _kept(report, run)
    label = run.label + " with the quantised weights taken as exact" * report.quantised
    if cause := breakage(run):
        return Answer(f"{label} breaks: {trouble_in(run, cause)}. It {kept}{_worst(run)}.", "bad")
    digits = best_digits(run.output)
    tone: Tone = "bad" if digits is not None and digits < 1 else "plain"
    if run.input_limit and digits is not None:
        label, kept = f"{label}:", _in_and_out(run, run.input_limit, digits)
    elif not is_exact_run(report, run):
        if run.output.lost_digits is not None and not rounds_nothing(run):
            kept += f", {run.output.lost_digits:.1f} lost"
        kept += f"; {_blame(run)}"
    if cause := root_cause(run):
        return Answer(f"{label} {kept}. Look first at {trouble_in(run, cause)}.", "warning")
    return Answer(f"{label} {kept}.", tone)


def _kept(report: Report, run: Run) -> str:
    digits = best_digits(run.output)
    measured = run.output.digits is not None
    if is_exact_run(report, run):
        return "is exact on these inputs" if measured else "is predicted to be exact"
    if digits is None and run.output.beyond_first_order:
        return f"cannot be predicted, since {BREAKDOWNS[run.output.beyond_first_order]}"
    verb = "keeps" if measured else "is predicted to keep"
    output = f" of {run.output.tensor or run.output.name}" if len(run.outputs) > 1 else ""
    return f"{verb} {figure(digits, 1)} digits{output}"


def _worst(run: Run) -> str:
    """Names a sample that is a digit or more worse, as one among many hardly moves `digits`."""
    digits, worst = run.output.digits, run.output.worst_sample_digits
    if digits is None or worst is None or worst > digits - 1:
        return ""
    return f", and {worst:.1f} in the worst sample"


def _in_and_out(run: Run, limit: InputLimit, digits: float) -> str:
    """And whether the input or the arithmetic limits the result."""
    output = f" in {run.output.tensor or run.output.name}" * (len(run.outputs) > 1)
    text = f"{limit.digits_in:.1f} digits in, {digits:.1f} out{output}"
    text += " as predicted" * (run.output.digits is None)
    if limit.share == 1:
        return text
    if limit.share >= _MOST:
        return f"{text}. The input limits the result: it causes {percent(limit.share)} of the error"
    alone = f"the input alone would leave {limit.digits_out:.1f}"
    return f"{text}. The arithmetic limits the result: {alone}"


def _blame(run: Run) -> str:
    if not run.sources:
        return "the error could not be attributed to any layer"
    top = run.sources[0]
    if top.share >= _MOST:
        cause = _SOURCES[top.source][0].format(owner(run, top.layer))
        return f"{percent(top.share)} of the error comes from {cause}"
    module, share = max(module_shares(run).items(), key=lambda item: item[1])
    if share >= _MOST:
        return f"{percent(share)} of the error arises in {module}"
    for source, (_, cause) in _SOURCES.items():
        total = sum(part.share for part in run.sources if part.source == source)
        if total >= _MOST:
            return f"no single layer is to blame: {percent(total)} comes from {cause}"
    return f"no single layer is to blame: the largest share is {percent(share)}, in {module}"
