"""The whole analysis of one model in several precisions: measure, predict, and diagnose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from nnprec.diagnose.diagnosis import diagnose, diagnose_sound
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.triage import at_worst
from nnprec.engine import blas
from nnprec.engine.effort import Allowance, is_large
from nnprec.engine.executor import Executor
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.measure.measurement import Measurement, measure
from nnprec.measure.simulations import simulations_of
from nnprec.numerics.digits import digits_of
from nnprec.precision.caveats import caveats
from nnprec.precision.input_error import is_noisy
from nnprec.precision.keys import DEFAULT_DPS, Precision
from nnprec.precision.rules import Quantize
from nnprec.precision.scope import left_wide
from nnprec.precision.table import resolve_layers
from nnprec.predict.fan_in import fan_in_rule
from nnprec.predict.prediction import predict
from nnprec.questions.analyze.inputs import with_share
from nnprec.questions.analyze.noisy import NoisyDiagnosis
from nnprec.questions.analyze.summary import summarize, with_shares
from nnprec.reference.arithmetic import multiprecision
from nnprec.reference.calibration import calibration_note
from nnprec.reference.check import (
    ReferenceDigits,
    better_arithmetic,
    check_reference,
    first_arithmetic,
    is_affordable_in_mpmath,
)
from nnprec.reference.model import ReferenceModel
from nnprec.results import Report, Run


@dataclass(frozen=True)
class Setup:
    """How a question is worked out, apart from the model and the precisions."""

    kind: str = "auto"  # of reference
    dps: int = DEFAULT_DPS
    executor: Executor = field(default_factory=Executor)

    def reference(self, model: Model, precisions: Sequence[Precision]) -> ReferenceModel:
        layers = [keys for each in precisions for keys in resolve_layers(model.graph, each)]
        arithmetic, program = first_arithmetic(self.kind, self.dps, layers), Program(model.graph)
        self.executor.fit(model, program, len(precisions), paired=arithmetic.name != "float64")
        return ReferenceModel(model, program, arithmetic, self.dps, self.executor)


@dataclass(frozen=True)
class CheckedMeasurement:
    """A pass over the samples, whose reference mpmath has checked."""

    reference: ReferenceModel
    simulations: Sequence[Simulation]
    measurement: Measurement
    digits: ReferenceDigits

    @classmethod
    def of(
        cls, reference: ReferenceModel, simulations: Sequence[Simulation], found: Measurement
    ) -> "CheckedMeasurement":
        stats = [run.stats for run in found.runs]
        worst = [int(i) for x in stats for i in x.worst_samples[1][len(reference.layers) :, 0]]
        errors = np.min([x.relative_errors() for x in stats] or [np.zeros(1)], axis=0)
        best = digits_of(errors, 1.0, np.inf)
        digits = check_reference(reference, found.norms, found.peaks, worst, best, found.rescued)
        return cls(reference, simulations, found, digits)

    def better_reference(self, kind: str) -> ReferenceModel | None:
        """To start again with, if mpmath found this one wanting and there is a better."""
        better = None if self.digits.enough else better_arithmetic(self.reference, kind)
        return self.reference.in_arithmetic(better) if better else None

    def figures(self, predicted: bool = True) -> list[RunFigures]:
        tables, found = [each.table for each in self.simulations], self.measurement
        overflowing = [*dict.fromkeys(i for table in tables for i in found.overflowing(table))]
        predictions = predict(self.reference, tables, overflowing) if predicted else []
        return [
            RunFigures(self.reference, found, *each)
            for each in zip_longest(self.simulations, found.runs, predictions)
        ]

    def is_sound(self, figures: RunFigures, accepts: Callable[[Report, Run], bool]) -> bool:
        worst = at_worst(figures, summarize(figures, self.digits.caps))
        return worst is not None and accepts(self.report([]), worst)

    def run(self, figures: RunFigures, trials: bool = True, sound: bool = False) -> Run:
        run = summarize(figures, self.digits.caps)
        diagnosis = self._noisy.diagnose if is_noisy(self.reference.graph) else diagnose
        findings, sources = (
            diagnose_sound(figures, run) if sound else diagnosis(figures, run, trials)
        )
        limit = run.input_limit and with_share(run.input_limit, figures.simulation.table, sources)
        run = with_shares(run, sources) if figures.prediction or not sound else run
        return replace(run, findings=findings, input_limit=limit)

    @cached_property
    def _noisy(self) -> NoisyDiagnosis:
        return NoisyDiagnosis(self.reference, self.simulations, self.measurement, self.digits.caps)

    def report(self, runs: list[Run]) -> Report:
        model = self.reference.model
        static = any(
            isinstance(rule, Quantize) and rule.format.static and not model.graph.nodes[i].constant
            for each in self.simulations
            for i, rule in each.table.rules.items()
        )
        return Report(
            name=model.name,
            samples=model.samples.count,
            seed=model.seed,
            fingerprint=model.fingerprint,
            assumptions=[
                *model.assumptions,
                *[calibration_note(model)] * static,
                *left_wide(model.graph, [each.table.layers for each in self.simulations]),
                *caveats(each.table for each in self.simulations),
            ],
            shortcuts=self.reference.shortcuts.phrases(),
            quantised=model.quantised,
            original=model.original,
            fan_in_rule=fan_in_rule(self.reference.program),
            reference=self.digits.check,
            runs=runs,
        )


def checked_measurement(
    model: Model, precisions: Sequence[Precision], setup: Setup, simulate: bool = True
) -> CheckedMeasurement:
    """Starts again with a better reference for as long as mpmath finds this one wanting."""
    reference = setup.reference(model, precisions)
    while True:
        simulations = simulations_of(reference, precisions)
        found = measure(reference, simulations, simulate=simulate)
        helped = setup.kind == "auto" and found.rescued
        if helped and is_affordable_in_mpmath(reference, Allowance.MPMATH_INSTEAD):
            reference = reference.in_arithmetic(multiprecision(setup.dps))
            continue
        checked = CheckedMeasurement.of(reference, simulations, found)
        if not (better := checked.better_reference(setup.kind)):
            return checked
        reference = better


@dataclass(frozen=True)
class Need:
    """What a command needs of a large model, where that is less than all."""

    accepts: Callable[[Report, Run], bool]  # such a run needs no causes
    shares: bool  # whether the runs need the prediction, even if all are accepted


@blas.single_threaded()
def analyze_model(
    model: Model,
    precisions: Sequence[Precision],
    setup: Setup,
    simulate: bool = True,
    need: Need | None = None,
) -> Report:
    checked = checked_measurement(model, precisions, setup, simulate)
    if need is None or not is_large(checked.reference.program):
        return checked.report([checked.run(figures) for figures in checked.figures()])
    sound = [
        checked.is_sound(figures, need.accepts) for figures in checked.figures(predicted=False)
    ]
    checked.reference.shortcuts.note(Allowance.SOUND_RUNS, sound.count(False), len(sound))
    each = zip(checked.figures(predicted=need.shares or not all(sound)), sound, strict=True)
    return checked.report([checked.run(figures, sound=is_so) for figures, is_so in each])
