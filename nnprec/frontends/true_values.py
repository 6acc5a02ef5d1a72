"""Keeps the true values of on-grid samples where the model is defined."""

from dataclasses import replace

import numpy as np

from nnprec.data.grid import TrueValues
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model

_PARTIAL = frozenset({"sqrt", "log", "log1p", "pow"})
_TRIED = 4  # evaluations


def within_domain(model: Model) -> Model:
    """A black pixel's true value may be below 0, unless the model takes its square root."""
    samples, nodes = model.samples, model.graph.nodes
    if not isinstance(samples, TrueValues) or all(node.op not in _PARTIAL for node in nodes):
        return model
    inside = replace(model, samples=replace(samples, within_range=True))
    return inside if _nans(model) > _nans(inside) else model


def _nans(model: Model) -> int:
    from nnprec.reference.arithmetic import FLOAT64

    graph, outputs = model.graph, set(model.graph.outputs.values())
    feed = {
        i: FLOAT64.lift(x) for i, x in model.feed(range(min(_TRIED, model.evaluations))).items()
    }
    values = evaluate(graph.nodes, FLOAT64.step, feed, outputs)
    return sum(int(np.isnan(values[index]).sum()) for index in outputs)
