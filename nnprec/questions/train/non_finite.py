"""Where a step of training first gets a value that is not finite."""

from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.ranges import NonFiniteOrigins
from nnprec.engine.evaluate import evaluate
from nnprec.graph.nodes import Layer, Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peaks
from nnprec.precision.table import Table, range_limits
from nnprec.questions.train.loop import TakenStep
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import TrainingBatch
from nnprec.reference.arithmetic import FLOAT64


@dataclass(frozen=True)
class FirstNonFinite:
    """Though float64's value is finite."""

    hazard: Hazard
    table: Table
    step: int
    scale: float
    backward: bool
    in_loss: bool
    excess: float  # the largest ratio of a float64 value to its format's limit, here or later

    @property
    def layer(self) -> Layer:
        return self.table.graph.layers[self.hazard.node.layer]


class _Truth:
    """What float64 gives at each step. Of finite values it keeps only the largest, to save room."""

    def __init__(self, objective: Objective, feed: dict[int, Array], rows: int) -> None:
        plain = objective.float64.simulation(rows)
        self._constants, self._kept = plain.constants, dict(feed)
        steps = plain.steps_between(feed, objective.problem.graph(rows).gradients.values())
        evaluate(steps, self._step, feed, (), plain.constants)

    def _step(self, node: Node, args: list[Array]) -> Array:
        value = FLOAT64.step(node, args)
        largest, finite = peaks(value)
        self._kept[node.index] = largest[0] if finite[0] else value
        return value

    def __call__(self, index: int) -> Array:
        return np.asarray(self._kept[index] if index in self._kept else self._constants(index))


def first_non_finite(objective: Objective, step: TakenStep) -> FirstNonFinite | None:
    return next(filter(None, (_in_batch(objective, step, batch) for batch in step.batches)), None)


def born_in_float64(objective: Objective, step: TakenStep) -> Layer | None:
    """The layer that makes a gradient NaN or infinite in any format."""
    nothing = np.zeros((), bool)  # is known of the true values, or is excused
    for batch in step.batches:
        graph, plain = objective.problem.graph(batch.rows), objective.float64.simulation(batch.rows)
        feed = objective.feed(step.weights, batch)
        origins = NonFiniteOrigins(plain, lambda _: nothing, lambda *_: nothing)
        steps = plain.steps_between(feed, graph.gradients.values())
        evaluate(steps, origins.watching(FLOAT64.step), feed, (), origins.constant)
        if found := [origins.found[i].node for i in graph.gradients.values() if i in origins.found]:
            return graph.graph.layers[min(found, key=lambda node: node.index).layer]
    return None


def _in_batch(objective: Objective, step: TakenStep, batch: TrainingBatch) -> FirstNonFinite | None:
    problem, simulation = objective.problem, objective.simulation(batch.rows)
    graph = problem.graph(batch.rows)
    feed = objective.feed(step.weights, batch, step.scale / problem.train.accumulate_steps)
    steps = simulation.steps_between(feed, graph.gradients.values())
    truth = _Truth(objective, feed, batch.rows)
    origins = NonFiniteOrigins(simulation, truth, lambda index, _: ~np.isfinite(truth(index)))
    evaluate(steps, origins.watching(simulation.step_with(batch.seed)), feed, (), origins.constant)

    found = origins.found
    harmed = not found.keys().isdisjoint(graph.gradients.values())
    if problem.train.gradient.type == "snr":  # it has no backward pass
        found = {index: hazard for index, hazard in found.items() if index <= graph.loss}
    # An infinite constant may be a harmless mask. It is blamed last, and only if a gradient broke.
    hazards = [hazard for hazard in found.values() if harmed or not hazard.node.constant]
    if not hazards:
        return None
    hazard = min(hazards, key=lambda hazard: (hazard.node.constant, hazard.node.index))
    limits = range_limits(simulation.table)
    return FirstNonFinite(
        hazard,
        simulation.table,
        step.number,
        step.scale,
        backward=hazard.node.index > graph.loss,
        in_loss=hazard.node.layer == graph.graph.nodes[graph.loss].layer,
        excess=max([1.0, *(peaks(truth(i))[0][0] / limits[i] for i in found if i in limits)]),
    )
