"""What the module really does in the dtype under test: it raises, agrees, or keeps fewer digits.

It runs on the first samples. Only if it keeps clearly fewer digits there than the simulation is it
measured on all of them, as one more reading.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nnprec.engine.evaluate import Stage
from nnprec.engine.executor import Batch, Executor, Submit
from nnprec.engine.model import Model, evaluations_in
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.engine.witness import RunFailed
from nnprec.graph.nodes import Layer
from nnprec.measure.measurement import Measurement, measure
from nnprec.measure.readings import InStep, See, simulations_of
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision
from nnprec.precision.modes import has_no_mode, is_native, mode_of, precision_in
from nnprec.precision.table import Table
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import RecordedModel, ReferenceModel
from nnprec.reference.sizes import FEW_VALUES
from nnprec.results import RealRun
from nnprec.witness.confirmation import confirm
from nnprec.witness.first_samples import FirstSamples, Kept, KeptDigits

# Digits by which correct kernels differ, as in the order of their sums: in a whole tensor, and in
# its worst part. Beyond that, the digits of n errors scatter by under 1 / sqrt(n).
_WHOLE_GAP, _PART_GAP = 0.2, 0.5


@dataclass(frozen=True)
class RealOutcome:
    """In one precision. It is empty where no real run stands for that."""

    real_run: RealRun | None = None
    note: str = ""  # what was not confirmed
    module: str | None = None  # that first departs
    failures: Sequence[RunFailed] = ()  # that any device would raise
    # If the real outputs are to count: their measurement, whose runs are the real one and the
    # simulated one, and that simulation.
    measured: tuple[Measurement, Simulation] | None = None


@dataclass(frozen=True)
class RealRuns:
    """Of a model whose graph is confirmed. It runs once in each mode, and only when it is asked."""

    first: FirstSamples | None = None  # None if the model is no PyTorch module
    unconfirmed: Sequence[str] = ()
    simulate: bool = True
    _outcomes: dict[tuple[str, str | None, bool], RealOutcome] = field(default_factory=dict)

    @classmethod
    def of(
        cls, reference: ReferenceModel, simulate: bool = True, first: FirstSamples | None = None
    ) -> "RealRuns":
        """Raises `UserError` if the graph is not the model."""
        return cls(*confirm(reference, first), simulate)

    def notes(self, precisions: Sequence[Precision]) -> list[str]:
        notes = [*self.unconfirmed, *(self.outcome(each).note for each in precisions)]
        return [*dict.fromkeys(filter(None, notes))]

    def outcome(self, precision: Precision) -> RealOutcome:
        """The module has none of the user's other keys, so it counts only where they agree."""
        if self.first is None or has_no_mode(precision.keys):
            return RealOutcome()
        device, layers = precision.keys.get("device"), self.first.reference.graph.layers[1:]
        own, excused = mode_of(precision.keys), list[RunFailed]()
        modes = (_mode_as_it_stands(precision, layer) for layer in layers)
        for mode in filter(None, dict.fromkeys([own, *modes])):
            is_judged = mode == own and is_native(precision.keys)
            found = self._in_mode(self.first, mode, device, is_judged)
            failures = [x for x in found.failures if _stands(layers, precision, mode, x.module)]
            if failures and found.real_run:
                raised = replace(found.real_run, error=failures[0].cause, place=failures[0].place)
                return RealOutcome(raised, failures=failures)
            excused += found.failures
        if excused:
            why = f"without the other settings, the module raises {excused[0].cause}"
            return RealOutcome(note=f"No real run confirmed {precision.dtype}: {why}.")
        if not is_native(precision.keys):
            return RealOutcome()
        found = self._in_mode(self.first, own, device, is_judged=True)
        if found.module is None or _stands(layers, precision, own, found.module):
            return found
        return RealOutcome(found.real_run)

    def _in_mode(
        self, first: FirstSamples, mode: str, device: str | None, is_judged: bool
    ) -> RealOutcome:
        """A run that is not judged shows only whether the module raises, and needs no reference."""
        key = mode, device, is_judged or (mode, device, True) in self._outcomes
        if key not in self._outcomes:
            self._outcomes[key] = _run(first, mode, device, is_judged, self.simulate)
        return self._outcomes[key]


def clearly_fewer(real: KeptDigits, simulated: KeptDigits) -> bool:
    in_whole = simulated.whole - real.whole > _WHOLE_GAP + 1 / math.sqrt(real.values)
    return in_whole or simulated.part - real.part > _PART_GAP + 1 / math.sqrt(real.samples)


def is_clearly_worse(
    model: Model, real: Sequence[KeptDigits], simulated: Sequence[KeptDigits]
) -> bool:
    """Both are by output.

    Among a step's hundreds, some simulated one is always lucky, so none counts as better than the
    median. A gradient's errors come from a few rows of the batch, and scatter as a few values do.
    """
    if not model.step:
        return any(map(clearly_fewer, real, simulated))
    theirs, usual = (float(np.median([x.whole for x in each])) for each in (real, simulated))
    return usual - theirs > _WHOLE_GAP + 1 / math.sqrt(len(real) * FEW_VALUES) or any(
        min(ours.whole, usual) - x.whole > _PART_GAP + 1 / math.sqrt(min(x.values, FEW_VALUES))
        for x, ours in zip(real, simulated, strict=True)
    )


def _stands(layers: Sequence[Layer], precision: Precision, mode: str, module: str | None) -> bool:
    """Whether that module is simulated just as PyTorch runs it in this mode."""
    own = [layer for layer in layers if layer.module == module]
    if not own:
        return mode == mode_of(precision.keys)
    return all(_mode_as_it_stands(precision, layer) == mode for layer in own)


def _mode_as_it_stands(precision: Precision, layer: Layer) -> str | None:
    """None where the keys stand for a change to the module's code."""
    keys = precision.keys_for(layer.name, layer.module, layer.short_line)
    changed = "storage" in keys or keys.get("clamp_constants") or has_no_mode(keys)
    return None if changed else mode_of(keys)


def _run(
    first: FirstSamples, mode: str, asked: str | None, is_judged: bool, simulate: bool
) -> RealOutcome:
    plain, device = precision_in(mode, asked), first.witness.device_for(asked)
    first.reference.executor.announce("Running the model")
    try:
        if not is_judged:
            first.real(mode, device)
            return RealOutcome()
        real = first.of_real(mode, device)
        found = RealRun(device=device, samples=first.given_samples, digits=_digits(first, real))
        if not simulate:
            return RealOutcome(found)
        simulated = first.of_simulated(plain)
        found = replace(found, simulated_digits=_digits(first, simulated))
        both = (x.outputs + x.integers for x in (real, simulated))
        if not is_clearly_worse(first.reference.model, *both):
            return RealOutcome(found)
        module = first.first_departure(plain, device, clearly_fewer)
        if device == "cpu" and asked not in (None, "cpu"):  # the user's kernels are a GPU's
            return RealOutcome(found, module=module)
        return RealOutcome(found, module=module, measured=_measured(first.whole, plain, device))
    except RunFailed as failure:
        every = failure, *first.witness.failures(first.reference.model, mode, device)
        if failures := [each for each in every if each.anywhere]:
            return RealOutcome(
                RealRun(device=device, samples=first.given_samples), failures=failures
            )
        return RealOutcome(note=f"No real run confirmed {plain.dtype}: {failure.cause}.")


def _digits(first: FirstSamples, kept: Kept) -> float:
    step = first.reference.model.step
    outputs = kept.outputs[1:] if step and step.loss == "projection" else kept.outputs
    return max(0.0, min(output.whole for output in outputs))


def _measured(
    reference: ReferenceModel, precision: Precision, device: str
) -> tuple[Measurement, Simulation]:
    (simulation,) = simulations_of(reference, [precision])
    here = copy(reference)
    here.executor = _ThisThread(reference.executor.progress)
    real = _RealReading(RecordedModel.of(reference.model), simulation.table, device)
    return measure(here, [real, simulation], "Running the model"), simulation


@dataclass(frozen=True)
class _RealReading:
    model: RecordedModel  # so that it gets the input's noise too
    table: Table
    device: str

    def walk(self, feed: Mapping[int, Array], first: int) -> InStep:
        assert self.model.witness
        evaluations = range(first, first + evaluations_in(feed))
        mode = mode_of(self.table.precision.keys)
        recording = self.model.witness.record(self.model, evaluations, mode, self.device)
        return _RealOutputs(recording.outputs)


@dataclass(frozen=True)
class _RealOutputs:
    """The inner layers count as exact."""

    values: Mapping[int, Array]

    def advance(self, stage: Stage, wanted: Mapping[int, JudgedValues], see: See) -> None:
        for index, truth in wanted.items():
            if (value := self.values.get(truth.whole.index)) is None:
                see(index, truth.reference)
            else:  # a constant is repeated for each evaluation
                see(index, truth.part_of(value[0] if truth.node.constant else value))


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
