"""Builds precision tables, measuring on the reference the magnitudes that set their scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model, Samples
from nnprec.engine.program import Program, in_parallel
from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table, build_table, calibrated_nodes
from nnprec.reference.arithmetic import FLOAT64


@dataclass(frozen=True)
class _Head:
    samples: Samples
    count: int

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        return self.samples.read(start, min(stop, self.count))

    def part(self, start: int, stop: int) -> Samples:
        return _Head(self.samples.part(start, min(stop, self.count)), self.count)


def calibration_samples(model: Model) -> Samples:
    """Scales that had seen every sample would never clip, as they do once deployed."""
    return model.calibration or _Head(model.samples, -(-model.samples.count // 2))


def calibration_note(model: Model) -> str:
    count = calibration_samples(model).count
    if model.calibration:
        return f"Static scales come from the calibration data: {count:,} sample{'s' * (count > 1)}."
    if model.samples.count == 1:
        return "Static scales come from the only sample; --calibration gives others."
    return (
        f"Static scales come from the first half of the samples ({count:,} of "
        f"{model.samples.count:,}); --calibration gives others."
    )


def calibrate(model: Model, program: Program, nodes: set[int]) -> dict[int, Array]:
    """The largest finite magnitudes: of each channel of weights, or over the samples."""
    if not nodes:
        return {}
    found: dict[int, Array] = {index: np.zeros(()) for index in nodes}

    def recording(into: dict[int, Array], node: Node, args: list[Array]) -> Array:
        if node.index in nodes:
            channels = node.role == Role.WEIGHTS
            into[node.index] = (
                np.abs(args[0]).max(node.attrs["axis"], keepdims=True, initial=0)
                if channels
                else np.asarray(peak(args[0]))
            )
        return FLOAT64.step(node, args)

    model = replace(model, samples=calibration_samples(model))
    constants = program.constants(lambda node, args: recording(found, node, args))

    def run(batch: range) -> dict[int, Array]:
        seen: dict[int, Array] = {}
        given = constants | {i: FLOAT64.lift(x) for i, x in model.feed(batch).items()}
        evaluate(program.live, lambda node, args: recording(seen, node, args), given, keep=())
        return seen

    for seen in in_parallel(run, program.batches(model.evaluations)):
        found |= {index: np.maximum(found[index], value) for index, value in seen.items()}
    return found


class Calibration:
    """One calibration serves all the precisions, and each cast is measured once."""

    def __init__(self, model: Model, program: Program) -> None:
        self._model, self._program = model, program
        self._peaks: dict[int, Array] = {}

    def tables(self, precisions: Sequence[Precision]) -> list[Table]:
        graph = self._model.graph
        nodes = set().union(*(calibrated_nodes(graph, precision) for precision in precisions))
        self._peaks |= calibrate(self._model, self._program, nodes - self._peaks.keys())
        return [build_table(graph, precision, self._peaks) for precision in precisions]


def build_tables(model: Model, program: Program, precisions: Sequence[Precision]) -> list[Table]:
    return Calibration(model, program).tables(precisions)
