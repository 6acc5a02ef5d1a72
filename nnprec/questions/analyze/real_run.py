"""Adds to a run what the user's own module really did. Where that is worse, its figures count."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.severity import ranked
from nnprec.engine.witness import RunFailed
from nnprec.harm import is_broken, is_judged, is_usable, stands_out
from nnprec.numerics.arrays import Array
from nnprec.questions.analyze.summary import kept_digits, summarize, worst_of
from nnprec.questions.analyze.tolerance import with_tolerances
from nnprec.reference.model import ReferenceModel
from nnprec.results import Finding, Harm, Health, IntegerOutput, OutputResult, RealRun, Run
from nnprec.witness.first_samples import KeptDigits, signed_digits
from nnprec.witness.real_runs import RealOutcome, is_clearly_worse

Output = TypeVar("Output", bound=OutputResult | IntegerOutput)

# The figures that are worse if lower, and those that are if higher, with those that go with each.
_LOWER = {
    "digits": (
        "digits_interval",
        "digits_stderr",
        "lost_digits",
        "added_lost_digits",
        "rms_error",
        "mean_error",
    ),
    "worst_sample_digits": ("worst_sample",),
    "worst_feature_digits": (),
    "lost_feature": (),
    "agreement": ("agreement_interval", "agreement_stderr"),
    "cosine": ("gain", "underflow"),
}
_HIGHER = {
    "max_abs_error": ("tolerance",),
    "nonfinite_samples": (),
    "kl_divergence": ("kl_divergence_interval", "kl_by_position"),
    "logprob_error": (),
    "perplexity": ("perplexity_ratio",),
    "health": (),
}


def with_real_run(run: Run, outcome: RealOutcome, reference: ReferenceModel, caps: Array) -> Run:
    run, real = replace(run, real_run=outcome.real_run), outcome.real_run
    if real and outcome.failures:
        return replace(run, findings=[_cannot_run(run, outcome), *run.findings])
    if real is None or outcome.module is None:
        return run
    layer = _layer_of(run, outcome.module)
    if outcome.measured is None:
        return replace(run, findings=[*run.findings, _only_on_a_cpu(real, layer)])

    found, simulation = outcome.measured
    figures = [RunFigures(reference, found, simulation, errors, None) for errors in found.runs]
    actual, simulated = (summarize(each, caps) for each in figures)
    real = replace(
        real,
        samples=reference.model.given_samples,
        digits=actual.output.digits,
        simulated_digits=simulated.output.digits,
    )
    kept = ([*_kept(reference, each)] for each in (actual, simulated))
    if not is_clearly_worse(reference.model, *kept):
        return replace(run, real_run=real)  # the first samples had differed by chance
    outputs = [*map(_worse, run.outputs, with_tolerances(figures[0], actual).outputs)]
    return replace(
        run,
        real_run=real,
        outputs=outputs,
        output=worst_of(outputs),
        integer_outputs=[*map(_worse, run.integer_outputs, actual.integer_outputs)],
        findings=ranked([_kernel_differs(real, layer, actual, simulated), *run.findings]),
    )


def _kept(reference: ReferenceModel, run: Run) -> Iterator[KeptDigits]:
    """Only differences between two runs count, so the whole error need have no yardstick."""
    samples, evaluations = reference.model.samples.count, reference.model.evaluations
    for point, output in zip(reference.points.outputs, run.outputs, strict=True):
        whole = float(signed_digits(output.rms_error or 0.0, reference.pilot.scale(point)))
        yield KeptDigits(whole, _worst_part(output), point.size * evaluations, samples)
    for point, integers in zip(reference.points.integer_outputs, run.integer_outputs, strict=True):
        yield KeptDigits.of_integers(1 - integers.agreement, point.size * evaluations)


def _worst_part(output: OutputResult) -> float:
    """As the verdict sees it: of thousands of logits, one is always near zero by chance."""
    part = output.worst_sample_digits or 0.0
    return min(part, output.lost_feature.digits) if output.lost_feature else part


def _worse(simulated: Output, real: Output) -> Output:
    """Figure by figure, since the simulation may have a recipe's errors that the real run lacks."""
    changes: dict[str, Any] = {}
    for figures, sign in ((_LOWER, -1), (_HIGHER, 1)):
        for name in figures.keys() & vars(real).keys():
            ours, theirs = (_as_number(getattr(x, name)) for x in (simulated, real))
            if theirs is not None and (ours is None or sign * theirs >= sign * ours):
                names = vars(real).keys() & {name, *figures[name]}
                changes |= {each: getattr(real, each) for each in names}
    if errors := vars(real).get("feature_max_abs_errors"):
        own = vars(simulated)["feature_max_abs_errors"]
        changes["feature_max_abs_errors"] = [*map(max, errors, own)]
    return replace(simulated, **changes)


def _as_number(figure: Any) -> Any:
    states = get_args(Health)
    return states.index(figure) if figure in states else getattr(figure, "digits", figure)


def _layer_of(run: Run, module: str) -> str:
    own = (layer.name for layer in run.layers[1:] if layer.module == module)
    return next(own, module or run.output.name)


def _cannot_run(run: Run, outcome: RealOutcome) -> Finding:
    modules = {failure.module for failure in outcome.failures}
    finding = cannot_run(outcome.failures, _layer_of(run, outcome.failures[0].module))
    return replace(finding, blamed=[x.name for x in run.layers[1:] if x.module in modules])


def cannot_run(failures: Sequence[RunFailed], layer: str) -> Finding:
    first, modules = failures[0], {failure.module for failure in failures}
    message = f"PyTorch raises an error at {first.place}: {first.cause}."
    if others := len(modules) - 1:
        message += f" It raises in {others} more of the modules too."
    return Finding(
        code="cannot_run",
        severity="error",
        layer=layer,
        message=message,
        remedy="Change that line so that it suits this dtype: take a constant from torch.finfo, "
        "give a new tensor its input's dtype, or run the step on x.float().",
    )


def _only_on_a_cpu(real: RealRun, layer: str) -> Finding:
    return Finding(
        code="kernel_differs",
        severity="info",
        layer=layer,
        message=f"On this CPU, PyTorch keeps {real.digits:.1f} digits, where the simulation of a "
        f"GPU keeps {real.simulated_digits:.1f}.",
        remedy="None is needed on a GPU. Run nnprec on one to confirm that.",
    )


def _kernel_differs(real: RealRun, layer: str, actual: Run, simulated: Run) -> Finding:
    """It speaks of what has lost most. A part scatters more, so its loss counts half."""
    losses: list[tuple[float, str, float, float]] = []
    for theirs, ours in zip(actual.outputs, simulated.outputs, strict=True):
        if not is_judged(theirs):
            continue
        worst = f"the worst sample or feature of {theirs.tensor}"
        for what, figure, weight in ((theirs.tensor, kept_digits, 1), (worst, _worst_part, 0.5)):
            kept, expected = figure(theirs), figure(ours)
            losses.append(((expected - kept) * weight, what, kept, expected))
    _, what, kept, expected = max(losses)
    said = f"{what} keeps {kept:.1f} digits, where the simulation keeps {expected:.1f}"
    for labels, usual in zip(actual.integer_outputs, simulated.integer_outputs, strict=True):
        if labels.agreement < usual.agreement:
            said += f", and {labels.tensor} has an agreement of {labels.agreement:.0%}"
    on_cpu, health = real.device == "cpu", None
    is_error = stands_out(kept, expected) or is_broken(kept)
    if any(output.backward for output in actual.outputs):  # gradients go by their health
        health = max((x.health for x in actual.outputs if x.health), key=_as_number)
        is_error = not all(map(is_usable, actual.outputs))
    elsewhere = " If it will run on a GPU, give --device cuda." if on_cpu else ""
    return Finding(
        code="kernel_differs",
        severity="error" if is_error else "warning",
        layer=layer,
        message=f"When PyTorch really runs on a {'CPU' if on_cpu else 'GPU'}, {said}. "
        "Each figure of an output is the worse of the two.",
        remedy=f"Run this module in a wider type.{elsewhere}",
        harm=Harm(part="output", digits=kept, health=health),
    )
