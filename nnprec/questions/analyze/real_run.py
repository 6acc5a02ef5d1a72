"""Adds to a run what the user's own module really did. Where that is worse, its figures count."""

from dataclasses import replace

from nnprec.diagnose.diagnosis import ranked
from nnprec.diagnose.figures import RunFigures
from nnprec.numerics.arrays import Array
from nnprec.questions.analyze.summary import kept_digits, summarize
from nnprec.reference.model import ReferenceModel
from nnprec.results import Finding, Harm, OutputResult, RealRun, Run
from nnprec.witness.testimony import Testimony, clearly_fewer
from nnprec.witness.trial import Kept

# Of the fields of an output, those that a real run does not have.
_SIMULATED = ("predicted_digits", "predicted_interval", "beyond_first_order", "error_share")


def with_real_run(run: Run, said: Testimony, reference: ReferenceModel, caps: Array) -> Run:
    real = said.real_run
    if real is None or said.module is None:
        return replace(run, real_run=real)
    own = [layer.name for layer in run.layers[1:] if layer.module == said.module]
    layer = own[0] if own else said.module or run.output.name
    if real.error:
        return replace(run, real_run=real, findings=[_cannot_run(real, layer, own), *run.findings])
    if said.measured is None:
        return replace(run, real_run=real, findings=[*run.findings, _only_on_a_cpu(real, layer)])

    found, simulation = said.measured
    actual, simulated = (
        summarize(RunFigures(reference, found, simulation, errors, None), caps)
        for errors in found.runs
    )
    real = replace(
        real,
        samples=reference.model.samples.count,
        digits=actual.output.digits,
        simulated_digits=simulated.output.digits,
    )
    outputs, worse = [*run.outputs], []
    for position, output in enumerate(run.outputs):
        theirs, ours = (_kept(reference, position, x) for x in (actual, simulated))
        if clearly_fewer(theirs, ours):
            worse.append((actual.outputs[position], theirs, ours))
            judged = _kept(reference, position, run)
            if theirs.whole < judged.whole or theirs.part < judged.part:
                outputs[position] = _in_place_of(output, actual.outputs[position])
    if not worse:
        return replace(run, real_run=real)
    finding = _kernel_differs(real, layer, *min(worse, key=lambda each: each[1].whole))
    findings, output = ranked([finding, *run.findings]), min(outputs, key=kept_digits)
    return replace(run, real_run=real, outputs=outputs, output=output, findings=findings)


def _kept(reference: ReferenceModel, position: int, run: Run) -> Kept:
    output, samples = run.outputs[position], reference.model.samples.count
    part = min(output.worst_sample_digits or 0.0, output.worst_feature_digits or 0.0)
    part = min(part, output.lost_feature.digits) if output.lost_feature else part
    values = reference.size(reference.outputs[position]) * reference.model.evaluations
    return Kept(kept_digits(output), part, values, samples)


def _in_place_of(simulated: OutputResult, real: OutputResult) -> OutputResult:
    own = {name: getattr(simulated, name) for name in _SIMULATED}
    return replace(real, storage=simulated.storage, **own)


def _cannot_run(real: RealRun, layer: str, blamed: list[str]) -> Finding:
    return Finding(
        code="cannot_run",
        severity="error",
        layer=layer,
        message=f"PyTorch raises an error at {real.place}: {real.error}",
        remedy="Change that line so that it suits this dtype: take a constant from torch.finfo, "
        "give a new tensor its input's dtype, and keep layers in an nn.ModuleList.",
        blamed=blamed,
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


def _kernel_differs(
    real: RealRun, layer: str, output: OutputResult, theirs: Kept, ours: Kept
) -> Finding:
    by_whole = ours.whole - theirs.whole >= (ours.part - theirs.part) / 2
    kept, expected = (x.whole if by_whole else x.part for x in (theirs, ours))
    what = output.tensor if by_whole else f"the worst sample or feature of {output.tensor}"
    where = "a CPU" if real.device == "cpu" else "a GPU"
    elsewhere = " If it will run on a GPU, give --device cuda." if real.device == "cpu" else ""
    return Finding(
        code="kernel_differs",
        severity="error" if kept <= expected - 1 or kept < 1 else "warning",
        layer=layer,
        message=f"When PyTorch really runs on {where}, {what} keeps {kept:.1f} digits, where the "
        f"simulation keeps {expected:.1f}. The output's figures are those of the real run.",
        remedy=f"Run this module in a wider type.{elsewhere}",
        harm=Harm(part="output" if by_whole else "sample", digits=kept),
    )
