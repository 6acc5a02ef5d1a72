"""Every layer's simulated and reference values, for users who want to look for themselves."""

import numpy as np

from nnprec.engine.model import Model
from nnprec.engine.program import Program, in_parallel
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import DEFAULT_DPS, Precision
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64, multiprecision
from nnprec.reference.calibration import build_tables
from nnprec.reference.owners import sample_orders
from nnprec.reference.run import Reference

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
    """All evaluations' values of a node, along its own batch axis if that is its first."""
    node = model.graph.nodes[index]
    if node.constant or not batch_first or node.shape[:1] != (model.graph.rows,):
        return value
    return value.reshape(len(value) * node.shape[0], *node.shape[1:])[: model.samples.count]


def dump_arrays(
    model: Model, precision: Precision, reference_kind: str, dps: int = DEFAULT_DPS
) -> dict[str, Array]:
    program, names = Program(model.graph), named_values(model.graph)
    arithmetics = {arithmetic.name: arithmetic for arithmetic in (FLOAT64, DOUBLE_DOUBLE)}
    reference = Reference(program, arithmetics.get(reference_kind) or multiprecision(dps), dps)
    simulation = Simulation(program, build_tables(model, program, [precision])[0], model.seed)
    nodes = {f"{side}/{name}": index for side in _SIDES for name, index in names.items()}

    def run(batch: range) -> dict[str, Array]:
        feed = model.feed(batch)
        values = simulation.run(feed, batch.start, set(names.values())), reference.run(feed).of
        return {
            f"{side}/{name}": found[index].real
            for side, found in zip(_SIDES, values, strict=True)
            for name, index in names.items()
        }

    arrays = {}
    for key, index in nodes.items():
        node = model.graph.nodes[index]
        arrays[key] = np.empty(node.shape if node.constant else (model.evaluations, *node.shape))
    batches = program.batches(model.evaluations)
    for batch, found in zip(batches, in_parallel(run, batches), strict=True):
        for key, value in found.items():
            constant = model.graph.nodes[nodes[key]].constant
            arrays[key][... if constant else slice(batch.start, batch.stop)] = value
    orders = sample_orders(model, set(names.values()))
    return {
        key: _by_sample(model, index, arrays[key], isinstance(orders.get(index), slice))
        for key, index in nodes.items()
    }
