"""Builds and simulates small graphs."""

import numpy as np

from nnprec.engine.executor import Executor
from nnprec.engine.model import Model, StoredSamples
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.graph.builder import Builder
from nnprec.precision.keys import Precision
from nnprec.reference.calibration import Calibration


def chain(samples, **layers):
    """A model of functions from a tensor to a tensor, each a layer named by its keyword."""
    builder = Builder()
    x = builder.input("x", (1, *samples.shape[1:]))
    for name, function in layers.items():
        with builder.layer(name, name):
            x = builder.result(function(x))
    return Model("chain", builder.finish({"y": x}), StoredSamples({"x": samples}))


def simulation_of(model, keys, layers=None, seed=0):
    program = Program(model.graph)
    (table,) = Calibration(model, program, Executor()).tables([Precision(keys, layers or {})])
    return Simulation(program, table, seed)


def simulate(model, keys, layers=None, seed=0, batches=None):
    """Each layer's result, by sample."""
    simulation = simulation_of(model, keys, layers, seed)
    keep = simulation.program.results
    runs = [
        simulation.run(model.feed(b), b.start, keep) for b in batches or [range(model.evaluations)]
    ]
    return {
        layer.name: np.concatenate([run[layer.results[0]][:, 0] for run in runs])
        for layer in model.graph.layers
    }
