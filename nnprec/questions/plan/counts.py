"""How many values each layer stores."""

import numpy as np

from nnprec.engine.cost import layer_bytes
from nnprec.engine.program import Program
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import resolve


def parameter_counts(program: Program) -> list[int]:
    return [round(count) for count in _bytes(program, "q8.0", results=False)]


def has_parameters(graph: Graph) -> bool:
    return any(parameter_counts(Program(graph)))


def value_counts(program: Program) -> tuple[Array, Array]:
    """Those in each layer's `storage`, with one sample's results, and those in its `weights`."""
    both = _bytes(program, "q8.0")
    weights = _bytes(program, "q16.0") - both
    return both - weights, weights


def _bytes(program: Program, weights: str, results: bool = True) -> Array:
    """A value in `storage` takes one."""
    keys = resolve({"storage": "q8.0", "weights": weights})
    return np.array(layer_bytes(program, [keys] * len(program.graph.layers), results))
