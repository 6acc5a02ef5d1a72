"""The whole verification of one runtime's arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nnprec.data.input_error import without_input_error
from nnprec.engine import blas
from nnprec.engine.effort import Allowance
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.harm import is_broken
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement, Setup, checked_measurement
from nnprec.questions.verify.coarse import with_coarse_rejected
from nnprec.questions.verify.devices import explaining_devices
from nnprec.questions.verify.jury import Jury, Standard
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.results import OutputResult, Report, Run

_STANDARD = Standard(Allowance.VERIFY_DRAWS, chance=2e-3, every_step=True)


class Verified(NamedTuple):
    report: Report  # the simulation's own
    judgements: list[Judgement]  # of each array, in the order of the layers
    explained_by: list[str]  # the devices that, if named, would turn a rejection into a pass


@blas.single_threaded()
def verify(
    model: Model, precision: Precision, observed: Sequence[Observed], setup: Setup
) -> Verified:
    checked = checked_measurement(noiseless(model), [precision], setup)
    run, (simulation,) = checked.run(checked.figures()[0]), checked.simulations
    judgements = _judge(checked, simulation, run, observed)
    report = checked.report([run])

    def passes(other: Simulation) -> bool:
        return all(each.outcome == "ok" for each in _judge(checked, other, run, observed))

    rejected = [(x.node, j) for x, j in zip(observed, judgements, strict=True) if j.outcome != "ok"]
    devices = explaining_devices(checked.reference, simulation, rejected, passes)
    return Verified(report, judgements, devices)


def noiseless(model: Model) -> Model:
    """The runtime had the inputs as they are, and allowing for noise would excuse its bugs."""
    noises = [node.attrs["noise"] for node in model.graph.nodes if node.op == "noise"]
    declared = {
        "noise": any(noise.is_random for noise in noises),
        "quantize": any(noise.quantizer for noise in noises),
    }
    notes = [
        f"`input.{key}` is left out: the runtime is taken to have had the inputs without it."
        for key, is_given in declared.items()
        if is_given
    ]
    exact = without_input_error(model) if noises else model
    return replace(exact, assumptions=(*exact.assumptions, *notes))


def _judge(
    checked: CheckedMeasurement, simulation: Simulation, run: Run, arrays: Sequence[Observed]
) -> list[Judgement]:
    reference = checked.reference
    graph, by_name = reference.graph, {layer.name: layer.digits for layer in run.layers}
    outputs = {graph.outputs[output.tensor]: output for output in run.outputs}
    layers = {x.node: graph.layers[graph.nodes[x.node].layer].name for x in arrays}
    expected = {index: by_name.get(name) or 0.0 for index, name in layers.items()}
    expected |= {index: output.digits or 0.0 for index, output in outputs.items()}
    jury = Jury(reference, simulation, _STANDARD)
    judgements = jury.judge(arrays, expected, checked.digits.check.verified_digits)
    judgements = with_coarse_rejected(judgements, arrays, reference.model, simulation)
    return [
        _unless_hopeless(judgement, outputs[each.node], run)
        if each.output and each.node in outputs
        else judgement
        for each, judgement in zip(arrays, judgements, strict=True)
    ]


def _unless_hopeless(judgement: Judgement, output: OutputResult, run: Run) -> Judgement:
    """Where the dtype itself destroys the output, right and wrong kernels look alike."""
    breaks = any(f.severity == "error" and f.code != "feature_lost" for f in run.findings)
    worst, sample = output.worst_sample_digits or 0.0, None
    if is_broken(expected := output.digits or 0.0):
        kept = f"{expected:.2f} digits of {judgement.name}"
    elif breaks and worst < 1:
        sample = output.worst_sample
        kept = f"{worst:.2f} digits of {judgement.name} in sample {sample}"
    else:
        return judgement
    message = f"a correct implementation would itself keep only {kept}"
    message += f"; the runtime keeps {judgement.digits:.2f}" + " overall" * (sample is not None)
    return replace(judgement, outcome="no_digits", message=message, sample=sample)
