"""Findings that the figures alone show: changed labels, a large loss, a prediction that missed."""

from collections.abc import Iterator

from nnprec.diagnose.harm import with_health, worst_sample_digits
from nnprec.harm import APART, is_breaking, is_far_below, is_usable
from nnprec.results import Finding, Harm, Run

_GAP = 0.15


def changed_integers(run: Run) -> Iterator[Finding]:
    for output in run.integer_outputs:
        if is_usable(output):
            continue
        if output.digits is None:
            harm = Harm(part="labels", digits=None)
            message = f"{1 - output.agreement:.0%} of the values of {output.tensor} change."
        else:
            harm = Harm(part="output", digits=output.digits)
            message = f"The whole numbers of {output.tensor} keep {output.digits:.1f} digits."
        yield Finding(
            code="decision_flip",
            severity="error",
            layer=output.name,
            message=message,
            remedy="",
            harm=harm,
        )


def large_loss(run: Run, ordinary: float) -> Harm | None:
    """Two digits fewer than the `ordinary` ones, or one fewer and broken, or a ruined sample."""
    whole = run.output.digits
    if whole is None:
        return None
    worst = worst_sample_digits(run)
    harm = Harm(part="output", digits=whole)
    if is_far_below(whole, ordinary) or (
        whole < ordinary - APART and is_breaking(with_health(run, harm))
    ):
        return harm
    ruined = any(output.health == "ruined" for output in run.outputs)
    return Harm(part="sample", digits=worst) if is_far_below(worst, ordinary) or ruined else None


def mismatch(run: Run) -> Finding | None:
    """One layer in twenty falls outside its interval by chance, so a miss must also be large."""
    missed = [
        (layer, layer.digits, layer.predicted_digits)
        for layer in run.layers
        if layer.digits is not None
        and not layer.nonfinite_samples  # which has a finding of its own
        and layer.predicted_digits is not None
        and layer.predicted_interval
        and not layer.predicted_interval[0] <= layer.digits <= layer.predicted_interval[1]
        and abs(layer.digits - layer.predicted_digits) > _GAP
    ]
    if not missed:
        return None
    first, measured, predicted = missed[0]
    later = f"; {len(missed) - 1} later layers differ too" if len(missed) > 2 else ""
    overrated = (run.output.predicted_digits or 0) - (run.output.digits or 0) > 0.5
    return Finding(
        code="model_mismatch",
        severity="warning" if overrated else "info",
        layer=first.name,
        message=f"{predicted:.2f} digits were predicted and {measured:.2f} measured{later}.",
        remedy="Go by the measurement. The prediction takes roundings as independent, so it "
        "misses where many values round the same way.",
    )
