"""The whole verification of one runtime's arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from nnprec.engine.model import Model
from nnprec.engine.program import one_blas_thread
from nnprec.engine.progress import Progress
from nnprec.engine.variants import Loose
from nnprec.graph.nodes import Noise
from nnprec.measure.features import DWARFED, feature_axes
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Survey, survey
from nnprec.questions.verify.integers import judge_integers
from nnprec.questions.verify.judge import Case
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.questions.verify.runtime_errors import NORM, RuntimeErrors, gather
from nnprec.results import OutputResult, Report, Run

_CHANCE = 2e-3  # of a false rejection by each test, for all outputs and for all layers
_FEWEST_DRAWS, _MOST_DRAWS = 6, 48
_DRAW_WORK = 1e9
_NODE_WORK = 3e5  # what Python spends on a step, in terms of a dot product


def verify(
    model: Model,
    precision: Precision,
    observed: Sequence[Observed],
    *,
    reference: str,
    dps: int,
    progress: Progress | None = None,
) -> tuple[Report, list[Judgement]]:
    """The simulation's own report, and a judgement of each array in the order of the layers."""
    with one_blas_thread():
        done = survey(
            _noiseless(model), [precision], reference=reference, dps=dps, progress=progress
        )
        run = done.run(done.sweep.readings[0], progress)
        return done.report([run]), _judge(done, run, observed, progress)


def _noiseless(model: Model) -> Model:
    """The runtime had the inputs as they are, and allowing for noise would excuse its bugs."""
    if all(node.op != "noise" for node in model.graph.nodes):
        return model
    nodes = tuple(
        replace(node, attrs={"noise": Noise()}) if node.op == "noise" else node
        for node in model.graph.nodes
    )
    note = "`input.noise` is left out: the runtime is taken to have had the inputs without it."
    return replace(
        model, graph=replace(model.graph, nodes=nodes), assumptions=(*model.assumptions, note)
    )


def _judge(
    done: Survey, run: Run, arrays: Sequence[Observed], progress: Progress | None
) -> list[Judgement]:
    subject, simulation = done.subject, done.sweep.readings[0].simulation
    graph, program, evaluations = subject.graph, subject.program, subject.model.evaluations
    observed = [each for each in arrays if not graph.nodes[each.node].integer]
    work = program.work * evaluations + _NODE_WORK * len(program.live)
    draws = min(max(int(_DRAW_WORK / work), _FEWEST_DRAWS), _MOST_DRAWS)
    batches = program.batches(evaluations, copies=2)
    outputs = {graph.outputs[output.tensor]: output for output in run.outputs}
    for any_order in (True, False):  # an order in which sums stagnate is not a correct one
        loose = Loose.draws(simulation, _MOST_DRAWS, any_order)
        evidence = gather(subject, simulation, observed, loose[:draws], batches, progress)
        by_node = {each.node: found for each, found in zip(observed, evidence, strict=True)}
        if not any(_stagnates(by_node[index], output) for index, output in outputs.items()):
            break

    @cache
    def closer_look(evaluation: int) -> list[Array]:
        batch = [range(evaluation, evaluation + 1)]
        return [each.loose for each in gather(subject, simulation, observed, loose, batch)]

    def more_draws(position: int, sample: int) -> Array:
        evaluation, row = divmod(sample, graph.rows)
        return closer_look(evaluation)[position][..., row : row + 1]

    layers = {layer.name: layer for layer in run.layers}
    inner = sum(not each.output for each in observed)
    judgements = []
    for position, (each, found) in enumerate(zip(observed, evidence, strict=True)):
        node = graph.nodes[each.node]
        judgement = Case(
            each,
            found,
            outputs[each.node] if each.output else layers[graph.layers[node.layer].name],
            rounding=10 ** -simulation.table.layers[node.layer].storage.digits,
            values=max(node.size // graph.rows, 1),
            axes=[*feature_axes(node, graph.rows), DWARFED],
            chance=_CHANCE / (len(observed) - inner if each.output else inner),
            cap=done.trust.check.verified_digits,
            more_draws=partial(more_draws, position) if draws < _MOST_DRAWS else None,
        ).judgement()
        judgements.append(
            _unless_hopeless(judgement, outputs[each.node], run) if each.output else judgement
        )
    return [
        judge_integers(subject, simulation, each, loose[:draws], batches)
        if graph.nodes[each.node].integer
        else judgements.pop(0)
        for each in arrays
    ]


def _stagnates(evidence: RuntimeErrors, output: OutputResult) -> bool:
    """Whether a loose implementation keeps under a digit, where the simulation does far better."""
    error, size = norms(evidence.loose[0, NORM]), norms(evidence.reference)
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
