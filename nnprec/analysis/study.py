"""The whole analysis of one model in several precisions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnprec.analysis.findings.diagnosis import diagnose
from nnprec.analysis.predict.fan_in import fan_in_rule
from nnprec.analysis.results import Report, Run
from nnprec.analysis.subject import Subject
from nnprec.analysis.summary import summarize, with_shares
from nnprec.analysis.sweep import Reading, Sweep, sweep
from nnprec.analysis.trust import (
    Trust,
    assess,
    better_arithmetic,
    first_arithmetic,
    is_better_in_mpmath,
)
from nnprec.engine.arithmetic import multiprecision
from nnprec.engine.calibration import build_tables, calibration_note
from nnprec.engine.model import Model
from nnprec.engine.precision import DEFAULT_DPS, Precision
from nnprec.engine.program import Program, one_blas_thread
from nnprec.engine.progress import Progress
from nnprec.engine.simulation import Simulation
from nnprec.engine.table import Quantize


@dataclass(frozen=True)
class Survey:
    """A sweep whose reference has been checked."""

    subject: Subject
    sweep: Sweep
    trust: Trust

    def run(self, reading: Reading, progress: Progress | None = None, trials: bool = True) -> Run:
        run = summarize(self.subject, self.sweep, reading, self.trust.caps)
        findings, sources = diagnose(self.subject, self.sweep, reading, run, progress, trials)
        return replace(with_shares(run, sources), findings=findings)

    def report(self, runs: list[Run]) -> Report:
        model = self.subject.model
        return Report(
            name=model.name,
            samples=model.samples.count,
            seed=model.seed,
            fingerprint=model.fingerprint,
            assumptions=[*model.assumptions, *self._calibration()],
            quantised=model.quantised,
            fan_in_rule=fan_in_rule(self.subject.program),
            reference=self.trust.check,
            runs=runs,
        )

    def _calibration(self) -> list[str]:
        rules = (rule for x in self.sweep.readings for rule in x.simulation.table.rules.items())
        nodes = self.subject.graph.nodes
        static = any(
            isinstance(r, Quantize) and r.format.tensor_scale and not nodes[i].constant
            for i, r in rules
        )
        return [calibration_note(self.subject.model)] * static


def survey(
    model: Model,
    precisions: Sequence[Precision],
    *,
    reference: str = "auto",
    dps: int = DEFAULT_DPS,
    measure: bool = True,
    progress: Progress | None = None,
) -> Survey:
    """Starts again with a better reference for as long as mpmath finds this one wanting."""
    program = Program(model.graph)
    tables = build_tables(model, program, precisions)
    arithmetic = first_arithmetic(reference, dps, tables)
    simulations = [Simulation(program, table, model.seed) for table in tables]
    while True:
        subject = Subject(model, program, arithmetic, dps)
        found = sweep(subject, simulations, measure=measure, progress=progress)
        if reference == "auto" and is_better_in_mpmath(subject, found):
            arithmetic = multiprecision(dps)
            continue
        trust = assess(subject, found)
        if trust.enough or not (better := better_arithmetic(subject, reference)):
            return Survey(subject, found, trust)
        arithmetic = better


def study(
    model: Model,
    precisions: Sequence[Precision],
    *,
    reference: str = "auto",
    dps: int = DEFAULT_DPS,
    measure: bool = True,
    progress: Progress | None = None,
) -> Report:
    with one_blas_thread():
        done = survey(
            model, precisions, reference=reference, dps=dps, measure=measure, progress=progress
        )
        return done.report([done.run(reading, progress) for reading in done.sweep.readings])
