"""The whole analysis of one model in several precisions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnprec.diagnose.diagnosis import diagnose
from nnprec.engine.model import Model
from nnprec.engine.program import Program, one_blas_thread
from nnprec.engine.progress import Progress
from nnprec.engine.simulation import Simulation
from nnprec.measure.batches import Reading, Sweep, sweep
from nnprec.precision.keys import DEFAULT_DPS, Precision
from nnprec.precision.table import Quantize
from nnprec.predict.fan_in import fan_in_rule
from nnprec.questions.analyze.summary import summarize, with_shares
from nnprec.questions.analyze.trust import (
    Trust,
    assess,
    better_arithmetic,
    first_arithmetic,
    is_better_in_mpmath,
)
from nnprec.reference.arithmetic import multiprecision
from nnprec.reference.calibration import build_tables, calibration_note
from nnprec.reference.model import ReferenceModel
from nnprec.results import Report, Run


@dataclass(frozen=True)
class Survey:
    """A sweep whose reference has been checked."""

    subject: ReferenceModel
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
        subject = ReferenceModel(model, program, arithmetic, dps)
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
