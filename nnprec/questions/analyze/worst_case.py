"""Adds to a run what holds in all of `input.range`: the worst error found, and what is proved."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.engine.effort import Allowance, affordable, is_large
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Graph, Role
from nnprec.numerics.arrays import Array
from nnprec.prove.boxes import Proof, Prover
from nnprec.prove.enclosure import lacks_a_rule
from nnprec.prove.intervals import Interval
from nnprec.prove.search import Found, WorstInputSearch, real_outputs, split_inputs
from nnprec.results import OutputResult, Run, WorstCase
from nnprec.verdict.budget import Budget

_ROOM = 2.0  # a tried run's proof stops this far under its limit, which shows a bit to spare
_READ_TOGETHER = 2**14  # values, since drawing one sample costs as much as drawing its neighbours


class Trials:
    """Runs that one search only tries for a budget. Each gets no more of a proof than it needs.

    A proof's floor takes no splitting, and the bound ends up above it by about the same factor in
    every run. So a run that the last such factor puts past its limit is taken to miss.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget, self._looseness, self._work, self._has_passed = budget, 1.0, 0.0, False

    def needs_proof(self, run: Run, simulation: Simulation) -> bool:
        """Where values wrap, a plan must prove that none does."""
        wraps = any(keys.wrap for keys in simulation.table.layers)
        return wraps or bool(np.isfinite(self._limits(run)).any())

    def proof(self, prover: Prover, found: Found, run: Run) -> Proof:
        """If the run is taken to miss, the `errors` are only those to expect."""
        limits = self._limits(run)

        def expected(proof: Proof) -> Array:
            return np.maximum(proof.floor, found.errors) * self._looseness

        def has_room(proof: Proof) -> bool:
            return proof.blocked is None and bool((proof.errors <= limits / _ROOM).all())

        def is_hopeless(proof: Proof) -> bool:
            return bool((expected(proof) > limits).any())

        spent = self._has_passed and not affordable(Allowance.TRIAL_PROOFS, self._work, 1)
        allowance = Allowance.SHORT_PROOF if spent else Allowance.PROOF
        proof = prover.prove(found.suspects, lambda x: has_room(x) or is_hopeless(x), allowance)
        self._work += prover.work
        if is_hopeless(proof) and (proof.errors > limits).any():
            return replace(proof, errors=expected(proof))
        self._has_passed |= bool((proof.errors <= limits).all())
        if proof.blocked is None and proof.floor.any() and not (spent or has_room(proof)):
            self._looseness = max(float(proof.errors.max() / proof.floor.max()), 1.0)
        return proof

    def _limits(self, run: Run) -> Array:
        """`max_proved_error`, for each output value."""
        parts = []
        for output, node in zip(run.outputs, real_outputs(self._budget.graph), strict=True):
            own = np.full(node.shape, math.inf)
            for limits in self._budget.limits_for(output):
                own = np.minimum(own, limits.max_proved_error or math.inf)
            parts.append(own.ravel())
        return np.concatenate(parts)


def with_worst_case(figures: RunFigures, run: Run, trials: Trials | None = None) -> Run:
    model, graph = figures.reference.model, figures.reference.graph
    if not model.box or not figures.errors or not real_outputs(graph):
        return run
    simulation, box = _without_random_noise(figures.simulation), flat_box(model)
    figures.reference.executor.announce("Searching for the worst input")
    found = WorstInputSearch(simulation, box).run(_worst_samples(figures))
    proof, reason = None, _why_unprovable(model, simulation) or _why_not_the_kernels(run)
    if not reason and (not trials or trials.needs_proof(run, simulation)):

        def report(part: float) -> None:
            figures.reference.executor.progress("Proving a bound", int(100 * part), 100)

        report(0)
        prover = Prover(simulation, box, simulation.program.results, report=report)
        proof = trials.proof(prover, found, run) if trials else prover.prove(found.suspects)
        if proof.blocked is not None:
            reason = _why_blocked(graph, proof.blocked, found)
        elif (found.errors > proof.errors).any():  # the two share no code, so each checks the other
            proof, reason = None, "an input exceeds the bound, which is a fault in nnprec"

    proved = proof.errors if proof else np.full_like(found.errors, math.inf)
    ranges = _ranges(graph, proof) if proof else {}
    layers = [replace(x, proved_range=ranges.get(x.name)) for x in run.layers]
    outputs = [
        _output(replace(output, proved_range=ranges.get(output.name)), worst, bound)
        for output, worst, bound in zip(
            run.outputs, _by_output(graph, found.errors), _by_output(graph, proved), strict=True
        )
    ]
    overflowing = [graph.nodes[index] for index in proof.overflowing] if proof else []
    worst_case = WorstCase(
        error=float(found.errors.max()),
        input=_as_samples(graph, found.input),
        proved_error=float(proved.max()) if np.isfinite(proved).all() else None,
        reason=reason,
        overflowing=[*dict.fromkeys(graph.layers[node.layer].name for node in overflowing)],
        overflows_inside=bool(overflowing) and overflowing[0].role not in (Role.INPUT, Role.RESULT),
        features=model.features,
        without_noise=simulation is not figures.simulation,
    )
    if proof and not (reason or overflowing or worst_case.without_noise):  # no input is larger
        run = replace(run, findings=[x for x in run.findings if x.code != "low_headroom"])
    output = outputs[run.outputs.index(run.output)]
    return replace(run, layers=layers, outputs=outputs, output=output, worst_case=worst_case)


def proved_peaks(model: Model, simulation: Simulation) -> dict[int, float]:
    """The largest magnitude that each node can have, where that can be proved."""
    simulation, box = _without_random_noise(simulation), flat_box(model)
    if _why_unprovable(model, simulation):
        return {}
    inputs = box.low + box.width * np.random.default_rng(model.seed).integers(
        0, 2, (64, len(box.low))
    )
    stored = (node.index for node in simulation.program.live if node.role)
    ranges = (
        Prover(simulation, box, stored, errors=False)
        .prove(inputs, lambda proof: False, Allowance.SHORT_PROOF)
        .ranges
    )
    return {i: max(-low, high) for i, (low, high) in ranges.items() if math.isfinite(high - low)}


def flat_box(model: Model) -> Interval:
    """Of one evaluation, with one input after another."""
    assert model.box
    names = [name for name in model.graph.inputs if name in model.box]  # the others are empty
    low, high = np.concatenate([model.range_of(name) for name in names], 1)
    return Interval(low, high)


def _without_random_noise(simulation: Simulation) -> Simulation:
    """Gaussian noise has no bound."""
    graph = simulation.table.graph
    noisy = [x for x in graph.nodes if x.op == "noise" and x.attrs["noise"].is_random]
    if not noisy:
        return simulation
    nodes = [*graph.nodes]
    for node in noisy:
        quiet = replace(node.attrs["noise"], std=0.0, relative=0.0)
        nodes[node.index] = replace(node, attrs={"noise": quiet})
    graph = replace(graph, nodes=tuple(nodes))
    return replace(simulation, program=Program(graph), table=replace(simulation.table, graph=graph))


def _worst_samples(figures: RunFigures) -> Array:
    assert figures.errors
    model, at_outputs = figures.reference.model, figures.reference.points.at_outputs
    worst = np.unique(figures.errors.stats.worst_samples[1][at_outputs] // model.graph.rows)
    size = sum(model.graph.nodes[index].size for index in model.graph.inputs.values())
    stretch, points = max(_READ_TOGETHER // size, 1), []
    for near in np.split(worst, np.flatnonzero(np.diff(worst // stretch)) + 1):
        feed = model.feed(range(int(near[0]), int(near[-1]) + 1))
        rows = (x.real[near - near[0]] for x in feed.values())
        points.append(np.hstack([x.reshape(len(near), x[0].size) for x in rows]))
    return np.concatenate(points, dtype=float)


def _why_unprovable(model: Model, simulation: Simulation) -> str | None:
    if model.original:
        return "the reference is another model"
    if is_large(simulation.program):
        return "the model is too large"
    if lacking := lacks_a_rule(simulation):
        node, does = lacking
        return f"'{model.graph.layers[node.layer].name}' {does}, which no rule bounds"
    return None


def _why_not_the_kernels(run: Run) -> str | None:
    """A proof is about the simulation."""
    if any(x.code == "kernel_differs" and x.severity != "info" for x in run.findings):
        return "PyTorch's own kernels keep fewer digits than their simulation"
    return None


def _why_blocked(graph: Graph, index: int, found: Found) -> str:
    name = graph.layers[graph.nodes[index].layer].name
    if np.isinf(found.errors).any():
        return f"an input in the range gives a result that is not finite, perhaps from '{name}' on"
    return f"a value in '{name}' may overflow, wrap around or be undefined"


def _by_output(graph: Graph, values: Array) -> list[Array]:
    """As (rows, the last axis)."""
    nodes = real_outputs(graph)
    parts = np.split(values, np.cumsum([node.size for node in nodes])[:-1])
    return [part.reshape(-1, (1, *x.shape)[-1]) for part, x in zip(parts, nodes, strict=True)]


def _output(output: OutputResult, worst: Array, proved: Array) -> OutputResult:
    """The worst input counts as one more sample for the largest error."""
    output = replace(
        output,
        max_abs_error=max(output.max_abs_error or 0.0, float(worst.max())),
        worst_error=float(worst.max()),
        proved_error=float(proved.max()),
    )
    if output.feature_max_abs_errors is None:  # there are too many to list
        return output
    return replace(
        output,
        feature_max_abs_errors=np.maximum(output.feature_max_abs_errors, worst.max(0)).tolist(),
        feature_worst_errors=worst.max(0).tolist(),
        feature_proved_errors=proved.max(0).tolist(),
    )


def _ranges(graph: Graph, proof: Proof) -> dict[str, tuple[float, float]]:
    found = {}
    for layer in graph.layers:
        ends = np.array([proof.ranges[i] for i in layer.results if i in proof.ranges])
        if ends.size and np.isfinite(ends).all():
            found[layer.name] = float(ends.min()), float(ends.max())
    return found


def _as_samples(graph: Graph, point: Array) -> Any:
    """In the form of `input.data`'s samples, and by name if there are several inputs."""
    feed, found = split_inputs(graph, point[None]), {}
    for name, index in graph.inputs.items():
        x = feed[index][0]
        found[name] = (x[0] if x.shape[:1] == (1,) and graph.rows == 1 else x).tolist()
    return found if len(found) > 1 else next(iter(found.values()))
