"""Builds precision tables, measuring on the reference the magnitudes that set their scales."""

from collections.abc import Sequence

import numpy as np

from nnprec.engine.arithmetic import FLOAT64
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.engine.precision import Precision
from nnprec.engine.program import Program, in_parallel
from nnprec.engine.table import Table, build_table, calibrated_nodes
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak


def calibrate(model: Model, program: Program, nodes: set[int]) -> dict[int, Array]:
    """The largest finite magnitudes: of each channel of weights, or over all samples."""
    if not nodes:
        return {}
    found: dict[int, Array] = {index: np.zeros(()) for index in nodes}

    def recording(into: dict[int, Array], node: Node, args: list[Array]) -> Array:
        if node.index in nodes:
            channels = node.attrs["role"] == "weights"
            into[node.index] = (
                np.abs(args[0]).max(node.attrs["axis"], keepdims=True, initial=0)
                if channels
                else np.asarray(peak(args[0]))
            )
        return FLOAT64.step(node, args)

    constants = program.constants(lambda node, args: recording(found, node, args))

    def run(batch: range) -> dict[int, Array]:
        seen: dict[int, Array] = {}
        given = constants | {i: FLOAT64.lift(x) for i, x in model.feed(batch).items()}
        evaluate(program.live, lambda node, args: recording(seen, node, args), given, keep=())
        return seen

    for seen in in_parallel(run, program.batches(model.evaluations)):
        found |= {index: np.maximum(found[index], value) for index, value in seen.items()}
    return found


def build_tables(model: Model, program: Program, precisions: Sequence[Precision]) -> list[Table]:
    """One calibration serves all the precisions."""
    nodes = set().union(*(calibrated_nodes(model.graph, precision) for precision in precisions))
    peaks = calibrate(model, program, nodes)
    return [build_table(model.graph, precision, peaks) for precision in precisions]
