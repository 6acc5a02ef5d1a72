"""The whole verification of one runtime's arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from nnprec.data.input_error import without_input_error
from nnprec.engine import blas
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.model import Model
from nnprec.engine.variants import Loose
from nnprec.measure.features import DWARFED, feature_axes
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement, Setup, checked_measurement
from nnprec.questions.verify.integers import judge_integers
from nnprec.questions.verify.judge import Case
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.questions.verify.runtime_errors import NORM, RuntimeErrors, gather
from nnprec.results import OutputResult, Report, Run

_CHANCE = 2e-3  # of a false rejection by each test, for all outputs and for all layers
_FEWEST_DRAWS, _MOST_DRAWS = 6, 48


@blas.single_threaded()
def verify(
    model: Model, precision: Precision, observed: Sequence[Observed], setup: Setup
) -> tuple[Report, list[Judgement]]:
    """The simulation's own report, and a judgement of each array in the order of the layers."""
    checked = checked_measurement(_noiseless(model), [precision], setup)
    run = checked.run(checked.figures()[0])
    judgements = _judge(checked, run, observed)
    return checked.report([run]), judgements


def _noiseless(model: Model) -> Model:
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


def _judge(checked: CheckedMeasurement, run: Run, arrays: Sequence[Observed]) -> list[Judgement]:
    reference, (simulation,) = checked.reference, checked.simulations
    graph, program, evaluations = reference.graph, reference.program, reference.model.evaluations
    observed = [each for each in arrays if not graph.nodes[each.node].integer]
    draws = affordable(
        Allowance.VERIFY_DRAWS, program.batch_work(evaluations), _MOST_DRAWS, _FEWEST_DRAWS
    )
    reference.shortcuts.note(Allowance.VERIFY_DRAWS, draws, _MOST_DRAWS)
    batches = program.batches(evaluations, held=program.values // 8 + program.width)
    outputs = {graph.outputs[output.tensor]: output for output in run.outputs}
    for any_order in (True, False):  # an order in which sums stagnate is not a correct one
        loose = Loose.draws(simulation, _MOST_DRAWS, any_order)
        runtime_errors = gather(reference, simulation, observed, loose[:draws], batches)
        by_node = {each.node: found for each, found in zip(observed, runtime_errors, strict=True)}
        if not any(_stagnates(by_node[index], output) for index, output in outputs.items()):
            break

    @cache
    def closer_look(evaluation: int) -> list[Array]:
        batch = [range(evaluation, evaluation + 1)]
        return [each.loose for each in gather(reference, simulation, observed, loose, batch)]

    def more_draws(position: int, sample: int) -> Array:
        evaluation, row = divmod(sample, graph.rows)
        return closer_look(evaluation)[position][..., row : row + 1]

    layers = {layer.name: layer for layer in run.layers}
    inner = sum(not each.output for each in observed)
    judgements = []
    for position, (each, found) in enumerate(zip(observed, runtime_errors, strict=True)):
        node = graph.nodes[each.node]
        judgement = Case(
            each,
            found,
            outputs[each.node] if each.output else layers[graph.layers[node.layer].name],
            rounding=10 ** -simulation.table.layers[node.layer].storage.digits,
            values=max(node.size // graph.rows, 1),
            axes=[*feature_axes(node, graph.rows), DWARFED],
            chance=_CHANCE / (len(observed) - inner if each.output else inner),
            cap=checked.digits.check.verified_digits,
            more_draws=partial(more_draws, position) if draws < _MOST_DRAWS else None,
        ).judgement()
        judgements.append(
            _unless_hopeless(judgement, outputs[each.node], run) if each.output else judgement
        )
    return [
        judge_integers(reference, simulation, each, loose[:draws], batches)
        if graph.nodes[each.node].integer
        else judgements.pop(0)
        for each in arrays
    ]


def _stagnates(runtime_errors: RuntimeErrors, output: OutputResult) -> bool:
    """Whether a loose implementation keeps under a digit, where the simulation does far better."""
    error, size = norms(runtime_errors.loose[0, NORM]), norms(runtime_errors.reference)
    return digits(error[0], size[0], math.inf) < min(1, (output.digits or 0) - 0.5)


def _unless_hopeless(judgement: Judgement, output: OutputResult, run: Run) -> Judgement:
    """Where the dtype itself destroys the output, right and wrong kernels look alike."""
    breaks = any(f.severity == "error" and f.code != "feature_lost" for f in run.findings)
    worst, sample = output.worst_sample_digits or 0.0, None
    if (expected := output.digits or 0.0) < 1:
        kept = f"{expected:.2f} digits of {judgement.name}"
    elif breaks and worst < 1:
        sample = output.worst_sample
        kept = f"{worst:.2f} digits of {judgement.name} in sample {sample}"
    else:
        return judgement
    message = f"a correct implementation would itself keep only {kept}"
    message += f"; the runtime keeps {judgement.digits:.2f}" + " overall" * (sample is not None)
    return replace(judgement, outcome="no_digits", message=message, sample=sample)
