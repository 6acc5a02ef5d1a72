"""The whole verification of a runtime: of the arrays that it gave, or of a deployed module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnprec.data.input_error import without_input_error
from nnprec.data.stored import Stored
from nnprec.engine import blas
from nnprec.engine.effort import Allowance
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.engine.witness import Recorded
from nnprec.graph.nodes import Graph
from nnprec.graph.noise import noises_of
from nnprec.harm import is_broken
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement, Setup, checked_measurement
from nnprec.questions.verify.implementations import (
    CorrectImplementations,
    Strictness,
    explaining_devices,
)
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.reference.arithmetic import FLOAT64
from nnprec.results import OutputResult, Report, Run

_STRICTNESS = Strictness(Allowance.VERIFY_DRAWS, chance=2e-3, every_step=True, names_samples=True)
_NARROWER = {4: "fp8", 8: "bfloat16", 11: "float16"}  # by significant bits
# Different values, each of which would lack its last bits by luck once in 8 times at most.
_BEYOND_LUCK = 30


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


def verify_module(
    model: Model, precision: Precision, recorded: Sequence[Recorded], setup: Setup
) -> Verified:
    """From a recording of all that its modules took and gave.

    Names of one node stay in the order of the run, so a child comes before its parent.
    """
    graph, recorded = model.graph, sorted(recorded, key=lambda each: each.node)
    integers = [each for each in recorded if graph.nodes[each.node].integer]
    observed = [
        _observed(graph, each)
        for each in recorded
        if not (node := graph.nodes[each.node]).integer or (each.output and not node.constant)
    ]
    report, judgements, devices = verify(model, precision, observed, setup)
    first = next((i for i, each in enumerate(judgements) if each.outcome != "ok"), None)
    if first is not None and (cause := _wrong_integers(model, integers, observed[: first + 1])):
        message = f"{judgements[first].message}; it depends on {cause.name}, which differs"
        judgements[first] = replace(judgements[first], module=cause.maker, message=message)
    return Verified(report, judgements, devices)


def noiseless(model: Model) -> Model:
    """The runtime had the inputs as they are, and allowing for noise would excuse its bugs."""
    noises = noises_of(model.graph)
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
    correct = CorrectImplementations(reference, simulation, _STRICTNESS)
    examined = correct.examine(arrays, expected, checked.digits.check.verified_digits)
    judgements = [each.judgement for each in examined]
    judgements = _with_coarse_rejected(judgements, arrays, reference.model, simulation)
    return [
        _unless_broken(judgement, outputs[each.node], run)
        if each.output and each.node in outputs
        else judgement
        for each, judgement in zip(arrays, judgements, strict=True)
    ]


def _unless_broken(judgement: Judgement, output: OutputResult, run: Run) -> Judgement:
    """Where the dtype itself destroys the output, right and wrong kernels look alike."""
    breaks = any(f.severity == "error" and f.code != "feature_lost" for f in run.findings)
    worst, sample = output.worst_sample_digits or 0.0, None
    if is_broken(expected := output.digits or 0.0):
        kept = f"{expected:.2f} digits of {judgement.name}"
    elif breaks and is_broken(worst):
        sample = output.worst_sample
        kept = f"{worst:.2f} digits of {judgement.name} in sample {sample}"
    else:
        return judgement
    message = f"a correct implementation would itself keep only {kept}"
    message += f"; the runtime keeps {judgement.digits:.2f}"
    if sample is not None:
        message += " overall"
    return replace(judgement, outcome="no_digits", message=message, sample=sample)


def _with_coarse_rejected(
    judgements: Sequence[Judgement],
    arrays: Sequence[Observed],
    model: Model,
    simulation: Simulation,
) -> list[Judgement]:
    """A module that computes in a narrower type may inherit an error that hides its own. But its
    values lack their last bits, where the simulation's have them.
    """
    batch, found = simulation.program.batches(model.evaluations)[0], [*judgements]
    suspects = {}
    for position, each in enumerate(arrays):
        node = model.graph.nodes[each.node]
        if found[position].outcome == "ok" and each.module is not None and not node.integer:
            values, stored = each.read(batch), simulation.table.layers[node.layer].storage.precision
            if fits := [x for x in _NARROWER if x < stored and not len(_finer(values, x))]:
                suspects[position] = node.index, fits[0], stored
    nodes = {index for index, *_ in suspects.values()}
    simulated = simulation.run(model.feed(batch), 0, nodes) if nodes else dict[int, Array]()
    for position, (index, bits, stored) in suspects.items():
        if len(np.unique(_finer(simulated[index].real, bits))) >= _BEYOND_LUCK:
            message = (
                f"{arrays[position].name} has only {bits} significant bits, as in "
                f"{_NARROWER[bits]}, where a correct implementation gives {stored}"
            )
            found[position] = replace(found[position], outcome="too_coarse", message=message)
    return found


def _finer(values: Array, bits: int) -> Array:
    """The values that have more significant bits."""
    finite = values[np.isfinite(values)]
    return np.asarray(finite[np.ldexp(np.frexp(finite)[0], bits) % 1 != 0])


def _observed(graph: Graph, recorded: Recorded) -> Observed:
    node, values = graph.nodes[recorded.node], recorded.values
    if node.constant:  # every sample should have the same: take one that does not, if any
        values = np.asarray(
            next((x for x in values if not np.array_equal(x, values[0])), values[0])
        )
    stored = Stored.holding(values, recorded.name)
    return Observed(
        recorded.name, node.index, recorded.output, stored, node.shape, None, recorded.maker
    )


def _wrong_integers(
    model: Model, integers: Sequence[Recorded], observed: Sequence[Observed]
) -> Recorded | None:
    """A boolean mask or a table of positions that differs, and first reaches the last array.

    By itself it rejects nothing, since correct masks differ in the rows that are padding.
    """
    graph, (*sound, departing) = model.graph, observed
    suspects = {node.index for node in graph.ancestors([departing.node])}
    suspects -= {node.index for node in graph.ancestors(each.node for each in sound)}
    for each in integers:
        if each.output or each.node not in suspects:
            continue
        steps = graph.ancestors([each.node])
        if not all(step.integer for step in steps):
            continue
        for i in range(model.evaluations):
            feed = {index: FLOAT64.lift(x) for index, x in model.feed(range(i, i + 1)).items()}
            exact = evaluate(steps, FLOAT64.step, feed, {each.node})[each.node]
            if (exact != each.values[i]).any():
                return each
    return None
