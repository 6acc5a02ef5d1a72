"""Where a step of training first gets a value that is not finite, though float64's is."""

from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.births import Births
from nnprec.diagnose.hazards import Hazard
from nnprec.engine.evaluate import evaluate
from nnprec.numerics.norms import peak
from nnprec.precision.table import Table, range_limits
from nnprec.questions.train.loop import TrainingStep
from nnprec.questions.train.objective import Objective


@dataclass(frozen=True)
class Birth:
    hazard: Hazard
    table: Table
    step: int
    backward: bool
    in_loss: bool
    excess: float  # the largest ratio of a float64 value to its format's limit, here or later


def find_birth(objective: Objective, step: TrainingStep) -> Birth | None:
    batch, graph = step.batch, objective.problem.graph(step.batch.rows)
    feed = objective.feed(step.weights, batch, objective.loss_scale)
    simulation, plain = objective.simulation(batch.rows), objective.float64.simulation(batch.rows)
    steps = simulation.steps_between(feed, graph.gradients.values())
    exact = evaluate(steps, plain.step_from(0), feed, None, plain.constants)
    births = Births(simulation, exact.__getitem__, lambda index, _: ~np.isfinite(exact[index]))
    evaluate(steps, births.watching(simulation.step_with(batch.seed)), feed, (), births.constant)

    found = births.found
    harmed = not found.keys().isdisjoint(graph.gradients.values())
    if objective.problem.train.gradient.type == "snr":  # it has no backward pass
        found = {index: hazard for index, hazard in found.items() if index <= graph.loss}
    # An infinite constant may be a harmless mask. It is blamed last, and only if a gradient broke.
    hazards = [hazard for hazard in found.values() if harmed or not hazard.node.constant]
    if not hazards:
        return None
    hazard = min(hazards, key=lambda hazard: (hazard.node.constant, hazard.node.index))
    limits = range_limits(simulation.table)
    return Birth(
        hazard,
        simulation.table,
        step.number,
        backward=hazard.node.index > graph.loss,
        in_loss=hazard.node.layer == graph.graph.nodes[graph.loss].layer,
        excess=max([1.0, *(peak(exact[i]) / limits[i] for i in found if i in limits)]),
    )
