"""Every layer's simulated and reference values, for users who want to look for themselves."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Graph
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Setup
from nnprec.reference.model import ReferenceModel
from nnprec.reference.owners import sample_orders

_SIDES = ("simulated", "reference")


def named_values(graph: Graph) -> dict[str, int]:
    """Layers' results by name. A further result, or a further input, is `name:1` and so on."""
    names = {}
    for number, layer in enumerate(graph.layers):
        results = layer.results or (list(graph.inputs.values()) if number == 0 else [])
        for position, index in enumerate(results):
            names[f"{layer.name}:{position}" if position else layer.name] = index
    return names


def _by_sample(model: Model, index: int, value: Array, batch_first: bool) -> Array:
    """All evaluations' values of a node, along its own batch axis if that is its first.

    A training step's evaluations are whole batches, and keep an axis of their own.
    """
    node = model.graph.nodes[index]
    if node.constant or model.step or not batch_first or node.shape[:1] != (model.graph.rows,):
        return value
    return value.reshape(len(value) * node.shape[0], *node.shape[1:])[: model.samples.count]


def _batch_values(
    reference: ReferenceModel, simulation: Simulation, names: Mapping[str, int], batch: Batch
) -> dict[str, Array]:
    feed, wanted = batch.feed(), set(names.values())
    simulated, true = simulation.run(feed, batch.evaluations.start, wanted), dict[int, Array]()
    for found in reference.trace(feed):
        true |= {index: found.values[index] for index in wanted & found.values.keys()}
    true |= {index: reference.runner.constant(index) for index in wanted - true.keys()}
    return {
        f"{side}/{name}": values[index].real
        for side, values in zip(_SIDES, (simulated, true), strict=True)
        for name, index in names.items()
    }


def dump_arrays(model: Model, precision: Precision, setup: Setup) -> dict[str, Array]:
    reference, names = setup.reference(model, [precision]), named_values(model.graph)
    program, (simulation,) = reference.program, simulations_of(reference, [precision])
    nodes = {f"{side}/{name}": index for side in _SIDES for name, index in names.items()}

    arrays = {}
    for key, index in nodes.items():
        node = model.graph.nodes[index]
        arrays[key] = np.empty(node.shape if node.constant else (model.evaluations, *node.shape))
    batches = program.batches(model.evaluations, held=program.values)
    job = partial(_batch_values, reference, simulation, names)
    results = setup.executor.map(job, model, program, batches, "Dumping")
    for batch, found in zip(batches, results, strict=True):
        for key, value in found.items():
            constant = model.graph.nodes[nodes[key]].constant
            arrays[key][... if constant else slice(batch.start, batch.stop)] = value
    orders = sample_orders(model, set(names.values()))
    return {
        key: _by_sample(model, index, arrays[key], isinstance(orders.get(index), slice))
        for key, index in nodes.items()
    }
