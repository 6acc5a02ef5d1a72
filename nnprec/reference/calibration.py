"""Builds precision tables, measuring on the reference the magnitudes that set their scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.executor import Batch, Executor
from nnprec.engine.model import Model, Samples
from nnprec.engine.program import Program
from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table, build_table, calibrated_nodes
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.sequences import Padding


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
        noun = "samples" if count > 1 else "sample"
        return f"Static scales come from the calibration data: {count:,} {noun}."
    if model.samples.count == 1:
        return "Static scales come from the only sample; --calibration gives others."
    return (
        f"Static scales come from the first half of the samples ({count:,} of "
        f"{model.samples.count:,}); --calibration gives others."
    )


class Calibration:
    """One serves all the precisions, and measures each cast once."""

    def __init__(self, model: Model, program: Program, executor: Executor) -> None:
        self._model, self._program, self._executor = model, program, executor
        self._peaks: dict[int, Array] = {}

    def tables(self, precisions: Sequence[Precision]) -> list[Table]:
        graph, program = self._model.graph, self._program
        nodes = set().union(*(calibrated_nodes(graph, precision) for precision in precisions))
        if nodes := nodes - self._peaks.keys():
            self._executor.announce("Calibrating")
            evaluate(program.constants, partial(_recording, nodes, {}, self._peaks), {}, keep=())
            model = replace(self._model, samples=calibration_samples(self._model))
            # Padding that is in the user's own arrays would be calibrated on, but not ours.
            padding = Padding(model, program, nodes if model.text else ())
            job = partial(_peaks_in, ReferenceRunner(program, FLOAT64), nodes, padding)
            batches = [] if nodes <= program.frozen else program.batches(model.evaluations)
            for seen in self._executor.map(job, model, program, batches, "Calibrating"):
                self._peaks |= {i: np.maximum(self._peaks.get(i, x), x) for i, x in seen.items()}
            self._peaks |= dict.fromkeys(nodes - self._peaks.keys(), np.zeros(2))  # never run
        return [build_table(graph, precision, self._peaks) for precision in precisions]


def _peaks_in(
    runner: ReferenceRunner, nodes: set[int], padding: Padding, batch: Batch
) -> dict[int, Array]:
    seen: dict[int, Array] = {}
    given = {index: FLOAT64.lift(x) for index, x in batch.feed().items()}
    step = partial(_recording, nodes, padding.find(given), seen)
    evaluate(runner.program.live, step, given, (), runner.constants)
    return seen


def _recording(
    nodes: set[int],
    padded: Mapping[int, Array],
    peaks: dict[int, Array],
    node: Node,
    args: list[Array],
) -> Array:
    if node.index in nodes:
        value = np.where(padded[node.index], 0.0, args[0]) if node.index in padded else args[0]
        peaks[node.index] = _static_peak(node, value)
    return args[0] if node.role == Role.WEIGHTS else FLOAT64.step(node, args)


def _static_peak(cast: Node, value: Array) -> Array:
    """Above 0 and below: of each channel of weights, or of all samples without infinite masks."""
    axis = cast.attrs["axis"] if cast.role == Role.WEIGHTS else None
    if axis is None and not all_finite(value):
        value = np.where(np.isfinite(value), value, 0)
    high, low = (f(value, axis, keepdims=bool(axis), initial=0) for f in (np.max, np.min))
    return np.array([high, -low], np.float64)
