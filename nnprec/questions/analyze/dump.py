"""Every layer's simulated and reference values, for users who want to look for themselves."""

from functools import partial
from itertools import product

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Graph
from nnprec.graph.tiles import whole_results
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Setup
from nnprec.reference.model import ReferenceModel
from nnprec.reference.owners import sample_orders

_SIDES = ("simulated", "reference")


def named_values(graph: Graph) -> dict[str, int]:
    """The layers' results that are never cut into tiles."""
    return {name: tiles[0] for name, tiles in _named_tiles(graph).items() if len(tiles) == 1}


def _named_tiles(graph: Graph) -> dict[str, list[int]]:
    """Layers' results by name. A further result, or a further input, is `name:1` and so on."""
    names = {}
    for number, layer in enumerate(graph.layers):
        inputs = [[index] for index in graph.inputs.values()] if number == 0 else []
        for position, tiles in enumerate(whole_results(graph, layer.results) or inputs):
            names[f"{layer.name}:{position}" if position else layer.name] = tiles
    return names


def _by_sample(model: Model, index: int, value: Array, batch_first: bool) -> Array:
    """All evaluations' values of a node, along its own batch axis if that is its first.

    A training step's evaluations are whole batches, and keep an axis of their own.
    """
    node = model.graph.nodes[index]
    if node.constant or model.step or not batch_first or node.shape[:1] != (model.graph.rows,):
        return value
    return value.reshape(len(value) * node.shape[0], *value.shape[2:])[: model.samples.count]


def _batch_values(
    reference: ReferenceModel, simulation: Simulation, wanted: set[int], batch: Batch
) -> dict[tuple[str, int], Array]:
    """By side and node."""
    feed = batch.feed()
    simulated, true = simulation.run(feed, batch.evaluations.start, wanted), dict[int, Array]()
    for found in reference.trace(feed):
        true |= {index: found.values[index] for index in wanted & found.values.keys()}
    true |= {index: reference.runner.constant(index) for index in wanted - true.keys()}
    return {
        (side, index): values[index].real
        for side, values in zip(_SIDES, (simulated, true), strict=True)
        for index in wanted
    }


def dump_arrays(model: Model, precision: Precision, setup: Setup) -> dict[str, Array]:
    reference, names = setup.reference(model, [precision]), _named_tiles(model.graph)
    program, (simulation,) = reference.program, simulations_of(reference, [precision])
    wanted = {index for tiles in names.values() for index in tiles}

    arrays = {}
    for side, index in product(_SIDES, wanted):
        node = model.graph.nodes[index]
        lead = () if node.constant else (model.evaluations,)
        arrays[side, index] = np.empty((*lead, *node.shape))
    batches = program.batches(model.evaluations, held=program.values)
    job = partial(_batch_values, reference, simulation, wanted)
    results = setup.executor.map(job, model, program, batches, "Dumping")
    for batch, found in zip(batches, results, strict=True):
        for (side, index), value in found.items():
            constant = model.graph.nodes[index].constant
            arrays[side, index][... if constant else slice(batch.start, batch.stop)] = value
    orders = sample_orders(model, wanted)

    def whole(side: str, tiles: list[int]) -> Array:
        first, parts = tiles[0], [arrays[side, index] for index in tiles]
        value = np.concatenate(parts, -2) if len(parts) > 1 else parts[0]
        return _by_sample(model, first, value, isinstance(orders.get(first), slice))

    return {f"{side}/{name}": whole(side, names[name]) for side, name in product(_SIDES, names)}
