"""The verification of a deployed module, from a recording of all that its modules took and gave."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnprec.data.stored import Stored
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.engine.witness import Recorded
from nnprec.graph.nodes import Graph
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.verify import Verified, verify
from nnprec.reference.arithmetic import FLOAT64


def verify_module(
    model: Model, precision: Precision, recorded: Sequence[Recorded], setup: Setup
) -> Verified:
    """Names of one node stay in the order of the run, so a child comes before its parent."""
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
        steps = graph.ancestors([each.node]) if each.node in suspects and not each.output else []
        for i in range(model.evaluations) if steps and all(x.integer for x in steps) else ():
            feed = {index: FLOAT64.lift(x) for index, x in model.feed(range(i, i + 1)).items()}
            if (
                evaluate(steps, FLOAT64.step, feed, {each.node})[each.node] != each.values[i]
            ).any():
                return each
    return None
