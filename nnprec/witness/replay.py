"""Measures the module's real outputs on all the samples, exactly as a simulation's are measured."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from nnprec.engine.evaluate import Stage
from nnprec.engine.executor import Batch, Executor, Submit
from nnprec.engine.model import Model, evaluations_in
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.measure.measurement import Measurement, measure
from nnprec.numerics.arrays import Array
from nnprec.precision.modes import mode_of
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel


def measure_real(reference: ReferenceModel, simulation: Simulation, device: str) -> Measurement:
    """Its runs are the real one, whose inner layers count as exact, and the simulated one."""
    here = copy(reference)
    here.executor = _ThisThread(reference.executor.progress)
    model = replace(reference.model, recorded=True)  # so that it gets the input's noise too
    real = _Replay(simulation.program, simulation.table, simulation.seed, model, device)
    return measure(here, [real, simulation], "Running the model")


@dataclass(frozen=True, eq=False)
class _Replay(Simulation):
    model: Model
    device: str

    def walk(self, feed: Mapping[int, Array], first: int) -> Any:
        assert self.model.witness
        evaluations, mode = range(first, first + evaluations_in(feed)), self.table.precision.keys
        recording = self.model.witness.record(self.model, evaluations, mode_of(mode), self.device)
        return _Outputs(recording.outputs)


@dataclass(frozen=True)
class _Outputs:
    values: Mapping[int, Array]

    def advance(
        self, stage: Stage, wanted: Mapping[int, JudgedValues], see: Callable[[int, Array], None]
    ) -> None:
        for index, truth in wanted.items():
            value = self.values.get(index, truth.reference)
            is_repeated = truth.node.constant and index in self.values  # for each evaluation
            see(index, value[0] if is_repeated else value)


class _ThisThread(Executor):
    """The user's code runs where it was called from, and cannot be sent to a cluster."""

    @contextmanager
    def _workers(
        self, job: Callable[[Batch], Any], model: Model, program: Program
    ) -> Iterator[tuple[Submit, int]]:
        def run(batch: Batch) -> "Future[Any]":
            done = Future[Any]()
            done.set_result(job(batch))
            return done

        yield run, 1
