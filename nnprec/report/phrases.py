"""Figures in words, and the name of what is judged, spelt the same way in every report."""

import math
from collections.abc import Iterable, Iterator

from nnprec.harm import is_broken
from nnprec.numerics.formats import EXACT
from nnprec.precision.keys import DECLARED
from nnprec.report.document import Cell
from nnprec.results import Firmware, LayerResult, OutputResult, Report, Run

MISSING = "-"

_PLAN = "the plan"
EXACT_WEIGHTS = " The quantised weights are taken as exact."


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


def amount(value: float | None, signed: bool = False) -> str:
    """An error in its own units."""
    if value is None or not math.isfinite(value):
        return MISSING if value is None else "not finite"
    if value == 0:
        return "0"
    sign = "-" if value < 0 else "+"
    return sign + factor(abs(value)) if signed else factor(value)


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


def counts_from_storage(report: Report, run: Run) -> bool:
    """Whether it helps to count losses from one rounding to the storage format.

    Beside an original, or with quantised products, that format is not what the user asked about.
    """
    return not (report.original or report.quantised or run.scaled)


def is_exact_run(report: Report, run: Run) -> bool:
    """Asks the worst sample and feature too: an exact 1e30 hides other errors in the norm."""
    output = run.output
    parts = best_digits(output), output.worst_sample_digits, output.worst_feature_digits
    known = [digits for digits in parts if digits is not None]
    return bool(known) and all(is_exact(report, digits) for digits in known)


def digits_cell(report: Report, digits: float | None, places: int = 2) -> Cell:
    return Cell("exact") if is_exact(report, digits) else inexact_cell(digits, places)


def inexact_cell(digits: float | None, places: int = 2) -> Cell:
    return Cell(
        figure(digits, places), "bad" if digits is not None and is_broken(digits) else "plain"
    )


def best_digits(layer: LayerResult) -> float | None:
    """Measured or, failing that, predicted."""
    return layer.predicted_digits if layer.digits is None else layer.digits


def keeping(report: Report, digits: float, places: int = 1) -> str:
    return "is exact" if is_exact(report, digits) else f"keeps {digits:.{places}f} digits"


def keeps(layer: LayerResult) -> str:
    return "is predicted to keep" if layer.digits is None else "keeps"


def kept_digits(report: Report, run: Run) -> str:
    exact = is_exact_run(report, run)
    return "is exact" if exact else f"keeps {figure(run.output.digits, 1)} digits"


def is_converted(report: Report, run: Run) -> bool:
    """Whether it is a file as it was written, held against its original. No dtype was chosen."""
    return bool(report.original) and run.dtype == DECLARED


def module_name(path: str) -> str:
    """The children of a `Sequential` have bare numbers, which in a sentence read as figures."""
    return f"module {path}" if path.isdecimal() else path


def output_name(output: OutputResult) -> str:
    return output.tensor or output.name


def name_of(run: Run) -> str:
    return _PLAN if run.planned else run.dtype


def title(report: Report, run: Run) -> str:
    """For a column or a legend. Among several dtypes, `declared` is one that the user named."""
    return report.name if is_converted(report, run) and len(report.runs) == 1 else name_of(run)


def subject(report: Report, run: Run) -> str:
    """For a sentence, with the keys that were set: `'model-int8' in float16 (fma=false)`."""
    if is_converted(report, run):
        return f"'{report.name}'{run.qualifier}"
    label = _PLAN if run.planned else run.label
    return f"'{report.name}' in {label}" if report.original else label


def opening(report: Report, run: Run) -> str:
    """The subject at the start of a sentence. A dtype's name keeps its case."""
    if run.planned and not report.original:
        return _PLAN.capitalize()
    return against(report) + subject(report, run)


def against(report: Report, lead: str = "Against") -> str:
    """Opens a sentence with the original, if there is one."""
    return f"{lead} the original '{report.original}', " if report.original else ""


def vector_outputs(run: Run) -> list[OutputResult]:
    return [output for output in run.outputs if output.health]


def shared_figure(run: Run) -> str:
    """What the layers' shares are of."""
    logits = all(output.kl_divergence is not None for output in run.outputs)
    return "the KL divergence" if logits else "the error"


def vector_figures(run: Run) -> str:
    """Such as "KL 0.031, perplexity 32.1 (+2.8%), top-1 agreement 88.0%". Empty for values."""
    outputs = vector_outputs(run)
    if len(outputs) == 1:
        return ", ".join(_figures(outputs[0]))
    return "; ".join(f"{', '.join(_figures(x))} in {output_name(x)}" for x in outputs)


def divergence(value: float) -> str:
    return f"{value:.1e}" if 0 < value < 1e-3 else f"{value:.2g}" if value < 10 else f"{value:.3g}"


def change(ratio: float) -> str:
    """+0.03%, +2.8%, x3.50."""
    if ratio >= 2:
        return f"x{factor(ratio)}"
    return f"{ratio - 1:+z.2%}" if abs(ratio - 1) < 0.01 else f"{ratio - 1:+z.1%}"


def cosine(value: float) -> str:
    """With two figures after the nines, and never rounded to 1."""
    places = 1 - math.floor(math.log10(1 - value)) if value < 1 else 0
    return f">0.{'9' * 7}" if places > 8 else f"{value:z.{max(places, 2)}f}"


def _figures(output: OutputResult) -> Iterator[str]:
    if output.cosine is not None:
        yield f"least cosine {cosine(output.cosine)}"
    if output.kl_divergence is not None:
        yield f"KL {divergence(output.kl_divergence)}"
        if output.perplexity_ratio is not None:
            yield f"perplexity {factor(output.perplexity)} ({change(output.perplexity_ratio)})"
        yield f"top-1 agreement {percent(output.agreement, 1)}"


def least_agreement(run: Run, asked: bool = False) -> float | None:
    """Of the outputs that pick a class. A budget that limits it is taken to say that all do."""
    return least(output.agreement for output in run.outputs if asked or output.classifies)


def least(values: Iterable[float | None]) -> float | None:
    """Over the outputs, because a budget applies to every output."""
    return min((value for value in values if value is not None), default=None)


def memory_of(firmware: Firmware) -> str:
    flash, ram = size(firmware.flash_bytes), size(firmware.ram_bytes)
    return f"{flash} of flash, besides its code, and {ram} of RAM at its peak"
