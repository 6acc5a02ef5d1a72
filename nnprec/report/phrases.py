"""Figures and layers in words, spelt the same way in every report."""

from nnprec.diagnose.harm import is_breaking
from nnprec.graph.nodes import INPUT_LAYER
from nnprec.numerics.formats import EXACT
from nnprec.questions.train.results import TrainingRun
from nnprec.report.document import Cell
from nnprec.results import Breakdown, Finding, LayerResult, Report, Run

MISSING = "-"
OWN_ERROR = "(input error)"
BREAKDOWNS: dict[Breakdown, str] = {
    "range": "values leave the format's range",
    "decision": "rounding changes a discrete decision",
    "under_a_digit": "under one digit is left",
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


def relative_error(digits: float | None) -> str:
    """What so many digits mean: 0.8 is 16%. Digits stop at 0, which hides any larger error."""
    if digits is None:
        return MISSING
    error = 10**-digits
    if error >= 0.0995:
        return percent(error) if digits else ">=100%"
    return f"{100 * error:#.2g}%" if error >= 1e-5 else f"{error:.1e}"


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
    if finding.code == "input_error":
        return "the input's own error"
    return f"{trouble(finding)} in {owner(run, finding.layer)}"


def root_cause(run: Run | TrainingRun) -> Finding | None:
    return next((finding for finding in run.findings if finding.severity == "error"), None)


def breakage(run: Run) -> Finding | None:
    """The root cause, if some error breaks an output or a part of it."""
    errors = (finding.harm for finding in run.findings if finding.severity == "error")
    return root_cause(run) if any(map(is_breaking, errors)) else None


def module_shares(run: Run) -> dict[str, float]:
    shares: dict[str, float] = {}
    for layer in run.layers:
        module = layer.module or layer.name
        shares[module] = shares.get(module, 0) + (layer.error_share or 0)
    if noise := noise_share(run):  # which no format of the input's changes
        shares |= {INPUT_LAYER: max(shares[INPUT_LAYER] - noise, 0.0), OWN_ERROR: noise}
    return shares


def noise_share(run: Run) -> float:
    return sum(each.share for each in run.sources if each.source == "noise")
