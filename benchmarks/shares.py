"""Shares of the error, against simulations that round one layer at a time."""

from dataclasses import replace

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.frontends.job import load_job
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table
from nnprec.reference.arithmetic import FLOAT64
from tests.networks import run_of

MLPS = ["linear", "positive inputs", "leaky", "gelu", "trained classifier", "trained regressor"]


def share_gap(path, dtype, by_setting=False):
    """The largest, over the layers. A layer that `--set` narrows also rounds what it reads."""
    model = load_job(path).model
    graph, program = model.graph, Program(model.graph)
    feed, (output,) = model.feed(range(model.evaluations)), graph.outputs.values()
    exact = evaluate(graph.nodes, FLOAT64.step, {i: FLOAT64.lift(x) for i, x in feed.items()})[
        output
    ]
    whole, wide = (build_table(graph, Precision({"dtype": x})) for x in (dtype, "float32"))

    def variance(number, layer):
        own = {i: rule for i, rule in whole.rules.items() if graph.nodes[i].layer == number}
        table = replace(whole, rules=wide.rules | own)
        if by_setting:
            table = build_table(graph, Precision({}, {layer.name: {"dtype": dtype}}))
        return ((Simulation(program, table, 0).run(feed, 0, {output})[output] - exact) ** 2).sum()

    variances = np.array([variance(*each) for each in enumerate(graph.layers)])
    shares = [layer.error_share for layer in run_of(path, dtype).layers]
    return np.abs(variances / variances.sum() - shares).max()
