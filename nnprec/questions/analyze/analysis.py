"""The whole analysis of one model in several precisions: measure, predict, and diagnose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from nnprec.diagnose.diagnosis import diagnose, diagnose_without_causes
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.loss_scale import loss_scale_range, with_settled_scale
from nnprec.diagnose.remedies.budget import WithSettings, remedy_for_budget
from nnprec.diagnose.violations import violations
from nnprec.engine import blas
from nnprec.engine.effort import Allowance, is_large
from nnprec.engine.executor import Executor
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.graph.noise import is_noisy, noise_fingerprint
from nnprec.measure.measurement import Measurement, measure
from nnprec.measure.readings import simulations_of
from nnprec.numerics.digits import digits_of
from nnprec.precision.caveats import caveats
from nnprec.precision.keys import DEFAULT_DPS, Precision
from nnprec.precision.rules import Quantize
from nnprec.precision.scope import left_wide
from nnprec.precision.table import resolve_layers
from nnprec.predict.inputs import fan_in_rule
from nnprec.predict.prediction import Prediction, predict
from nnprec.questions.analyze.converter import ConverterSearch
from nnprec.questions.analyze.input_findings import NoisyDiagnosis
from nnprec.questions.analyze.real_run import with_real_run
from nnprec.questions.analyze.summary import summarize, with_shares
from nnprec.questions.analyze.tolerance import with_tolerances
from nnprec.questions.analyze.worst_case import Trials, with_worst_case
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
from nnprec.results import InputOrigin, Report, Run
from nnprec.verdict import rules
from nnprec.verdict.budget import Budget
from nnprec.witness.real_runs import RealRuns
from nnprec.witness.riding import riding_samples

T = TypeVar("T")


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

    def with_good_reference(
        self,
        reference: ReferenceModel,
        work: Callable[[ReferenceModel], tuple["CheckedMeasurement", T]],
    ) -> tuple["CheckedMeasurement", T]:
        """Starts again with a better reference for as long as mpmath finds this one wanting."""
        while True:
            checked, result = work(reference)
            if checked.digits.enough:
                return checked, result
            if not (better := better_arithmetic(checked.reference, self.kind)):
                return checked, result
            reference = checked.reference.in_arithmetic(better)


@dataclass(frozen=True)
class CheckedMeasurement:
    """A pass over the samples, whose reference mpmath has checked."""

    reference: ReferenceModel
    simulations: Sequence[Simulation]
    measurement: Measurement
    digits: ReferenceDigits
    real_runs: RealRuns = field(default_factory=RealRuns)

    @classmethod
    def of(
        cls, reference: ReferenceModel, simulations: Sequence[Simulation], found: Measurement
    ) -> "CheckedMeasurement":
        stats = [run.stats for run in found.runs]
        worst = [int(i) for x in stats for i in x.worst_samples[1][reference.points.at_outputs, 0]]
        errors = np.min([x.relative_errors() for x in stats] or [np.zeros(1)], axis=0)
        best = digits_of(errors, 1.0, np.inf)
        sizes = found.uncancelled
        digits = check_reference(reference, sizes, found.peaks, worst, best, found.rescued)
        return cls(reference, simulations, found, digits)

    def figures(self, *, shares_only: bool = False) -> list[RunFigures]:
        """With a prediction of each layer's digits and of the shares."""
        tables, found = [each.table for each in self.simulations], self.measurement
        overflowing = [*dict.fromkeys(i for table in tables for i in found.overflowing(table))]
        return self._figures(predict(self.reference, tables, overflowing, forward=not shares_only))

    def measured_figures(self) -> list[RunFigures]:
        return self._figures([])

    def run(self, figures: RunFigures, *, trials: bool = True) -> Run:
        run = with_tolerances(figures, summarize(figures, self.digits.caps))
        diagnosis = self._noisy.diagnose if is_noisy(self.reference.graph) else diagnose
        if (model := self.reference.model).step and figures.errors:
            self.reference.executor.announce("Finding the safe loss scales")
            safe = loss_scale_range(model, figures.simulation.table.precision)
            run = replace(run, loss_scale_range=safe)
        findings, sources = diagnosis(figures, run, trials)
        return self._completed(
            figures, replace(with_shares(figures, run, sources), findings=findings)
        )

    def run_without_causes(self, figures: RunFigures, trials: Trials | None = None) -> Run:
        """With no experiments. It has shares only if they were predicted."""
        run = with_tolerances(figures, summarize(figures, self.digits.caps))
        findings, sources = diagnose_without_causes(figures, run)
        if figures.prediction:
            run = with_shares(figures, run, sources)
        return self._completed(figures, replace(run, findings=findings), trials)

    def tried(
        self, reference: ReferenceModel, precision: Precision, trials: Trials, stage: str
    ) -> Run:
        """Only the figures that a budget limits, of another precision or another input error."""
        simulations = simulations_of(reference, [precision])
        found = measure(reference, simulations, stage)
        other = replace(self, reference=reference, simulations=simulations, measurement=found)
        (figures,) = other.measured_figures()
        return other._completed(figures, summarize(figures, self.digits.caps), trials)

    def _completed(self, figures: RunFigures, run: Run, trials: Trials | None = None) -> Run:
        """With what the samples alone cannot show: the module's real run, and the worst case."""
        outcome = self.real_runs.outcome(figures.simulation.table.precision)
        run = with_real_run(run, outcome, self.reference, self.digits.caps)
        return with_worst_case(figures, run, trials)

    def _figures(self, predictions: Sequence[Prediction]) -> list[RunFigures]:
        each = zip_longest(self.simulations, self.measurement.runs, predictions)
        return [RunFigures(self.reference, self.measurement, *parts) for parts in each]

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
            samples=model.given_samples,
            seed=model.seed,
            fingerprint=model.fingerprint,
            input_error=noise_fingerprint(model.graph),
            input_origins=[x for x in model.assumptions if isinstance(x, InputOrigin)],
            assumptions=[
                *model.assumptions,
                *self.real_runs.notes([each.table.precision for each in self.simulations]),
                *([calibration_note(model)] if static else []),
                *left_wide(model.graph, [each.table.layers for each in self.simulations]),
                *caveats(each.table for each in self.simulations),
            ],
            shortcuts=self.reference.shortcuts.phrases(),
            quantised=model.quantised,
            original=model.original,
            changed_settings=[*model.changed_settings],
            step=model.step,
            fan_in_rule=fan_in_rule(self.reference.program),
            reference=self.digits.check,
            runs=runs,
        )


def checked_measurement(
    model: Model, precisions: Sequence[Precision], setup: Setup, simulate: bool = True
) -> CheckedMeasurement:
    def measured(reference: ReferenceModel) -> tuple[CheckedMeasurement, None]:
        simulations = simulations_of(reference, precisions)
        run = partial(measure, reference, simulations, "Measuring", simulate)
        riders = riding if reference is first else None
        found = riders.measured_with(precisions, run, simulate) if riders else run()
        helped = setup.kind == "auto" and found.rescued
        if helped and is_affordable_in_mpmath(reference, Allowance.MPMATH_INSTEAD):
            return measured(reference.in_arithmetic(multiprecision(setup.dps)))
        return CheckedMeasurement.of(reference, simulations, found), None

    first = setup.reference(with_settled_scale(model, precisions), precisions)
    # A graph is confirmed before any long work, unless its real runs share the measuring pass.
    riding = riding_samples(first, precisions)
    real_runs = None if riding else RealRuns.of(first, simulate)
    checked, _ = setup.with_good_reference(first, measured)
    return replace(checked, real_runs=real_runs or RealRuns.of(first, simulate, riding))


@blas.single_threaded()
def analyze_model(
    model: Model,
    precisions: Sequence[Precision],
    setup: Setup,
    simulate: bool = True,
    budget: Budget | None = None,
) -> Report:
    """Given a `budget`, for inputs with a declared error, each run gets its converter's bits."""
    checked = checked_measurement(model, precisions, setup, simulate)
    report = _full_report(checked)
    if budget is None:
        return report

    trials = Trials(budget)

    def meets(precision: Precision, reference: ReferenceModel) -> bool:
        run = checked.tried(reference, precision, trials, "Trying a converter")
        return not rules.misses(budget, run, report.reference.verified_digits)

    search = ConverterSearch(checked.reference, budget.limits())
    found = (search.fewest_bits(partial(meets, precision)) for precision in precisions)
    runs = [replace(run, converter_bits=x) for run, x in zip(report.runs, found, strict=True)]
    return replace(report, runs=runs)


@blas.single_threaded()
def judge_model(
    model: Model,
    precisions: Sequence[Precision],
    setup: Setup,
    budget: Budget,
    *,
    shares: bool,
    with_settings: WithSettings | None = None,
) -> Report:
    """As `analyze_model`, but a large model gets only what a verdict needs.

    No digits are predicted, and a run with no misses gets no causes. If none has any, they get
    `shares` only on request. Given `with_settings`, each run that misses gets a remedy.
    """
    checked = checked_measurement(model, precisions, setup)
    report = _judged(checked, budget, shares)
    if with_settings is None:
        return report

    trials = Trials(budget)

    def passing(reference: ReferenceModel, precision: Precision) -> Run | None:
        run = checked.tried(reference, precision, trials, "Trying a remedy")
        return None if violations(budget, report, run) else run

    def remedied(figures: RunFigures, run: Run) -> Run:
        if not (missed := violations(budget, report, run)):
            return run
        return replace(run, remedy=remedy_for_budget(figures, run, missed, passing, with_settings))

    runs = [*map(remedied, checked.measured_figures(), report.runs)]
    return replace(report, runs=runs, shortcuts=checked.reference.shortcuts.phrases())


def _judged(checked: CheckedMeasurement, budget: Budget, shares: bool) -> Report:
    if not is_large(checked.reference.program):
        return _full_report(checked)
    figures = checked.measured_figures()
    runs = [*map(checked.run_without_causes, figures)]
    good = [not violations(budget, checked.report([]), run) for run in runs]
    checked.reference.shortcuts.note(Allowance.SOUND_RUNS, good.count(False), len(good))
    if all(good) and not shares:
        return checked.report(runs)
    pairs = zip(checked.figures(shares_only=True), good, strict=True)
    runs = [checked.run_without_causes(x) if is_good else checked.run(x) for x, is_good in pairs]
    return checked.report(runs)


def _full_report(checked: CheckedMeasurement) -> Report:
    return checked.report([checked.run(figures) for figures in checked.figures()])
