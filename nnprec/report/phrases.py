"""Figures in words, spelt the same way in every report."""

from nnprec.harm import is_broken
from nnprec.numerics.formats import EXACT
from nnprec.report.document import Cell
from nnprec.results import LayerResult, Report, Run

MISSING = "-"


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


def kept_digits(report: Report, run: Run) -> str:
    exact = is_exact_run(report, run)
    return "is exact" if exact else f"keeps {figure(run.output.digits, 1)} digits"
