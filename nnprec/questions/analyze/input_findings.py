"""Diagnoses a noisy input's own error and the arithmetic's apart, so that neither hides the other.

Each is a pair of readings of its own: the noisy input against the clean one in exact arithmetic,
and then the simulation against exact arithmetic on that same noisy input.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from nnprec.diagnose.checks import input_harms, mismatch
from nnprec.diagnose.diagnosis import diagnose
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.severity import is_costly, ranked
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import INPUT_LAYER
from nnprec.harm import stands_out
from nnprec.measure.measurement import Measurement, measure
from nnprec.measure.readings import simulation_of
from nnprec.numerics.arrays import Array
from nnprec.precision.input_error import InputError
from nnprec.predict.shares import shares
from nnprec.questions.analyze.summary import summarize
from nnprec.reference.model import ReferenceModel
from nnprec.results import Finding, Run, SourceShare


class NoisyDiagnosis:
    """For the simulations of one measurement."""

    def __init__(
        self,
        reference: ReferenceModel,
        simulations: Sequence[Simulation],
        found: Measurement,
        caps: Array,
    ) -> None:
        self._reference, self._found, self._caps = reference, found, caps
        self._rounding = [each for each in simulations if each.table.rules]

    def diagnose(
        self, figures: RunFigures, run: Run, trials: bool
    ) -> tuple[list[Finding], list[SourceShare]]:
        harms, alone = self._input_alone
        if alone is None:  # nothing was measured
            alone = run.input_limit.digits_out if run.input_limit else float(self._caps.max())
        sources, findings = shares(self._reference.graph, figures.variances), list[Finding]()
        if figures.simulation in self._rounding:
            findings, own, kept = self._arithmetic_alone(figures, trials)
            findings = [_beside_noise(finding, alone) for finding in findings]
            if any(map(is_costly, findings)):  # where first order does not hold
                sources = _mixed(own, 1 / (1 + 100.0 ** (alone - kept)))
        # A NaN that the input causes is in the arithmetic's reference too.
        findings = [x for x in findings if not (x.code == "invalid" and alone == 0 and harms)]
        if missed := mismatch(figures, run):
            findings.append(missed)
        return ranked([*harms, *findings]), sources

    @cached_property
    def _input_alone(self) -> tuple[list[Finding], float | None]:
        """The input's own harms, and the output's digits with its error alone."""
        reference, errors = self._reference, self._found.inputs.get(InputError())
        if errors is None:
            return [], None
        simulation = simulation_of(reference, InputError().table(reference.graph))
        figures = RunFigures(reference, self._found, simulation, errors, None)
        run = summarize(figures, self._caps)
        return input_harms(figures, run), run.output.digits or 0.0

    @cached_property
    def _recorded(self) -> tuple[ReferenceModel, Measurement]:
        reference, simulate = self._reference.on_recorded_inputs(), bool(self._found.runs)
        return reference, measure(reference, self._rounding, "Measuring the arithmetic", simulate)

    def _arithmetic_alone(
        self, figures: RunFigures, trials: bool
    ) -> tuple[list[Finding], list[SourceShare], float]:
        reference, found = self._recorded
        errors = found.runs[self._rounding.index(figures.simulation)] if found.runs else None
        prediction, nodes = figures.prediction, reference.graph.nodes
        if prediction:
            rounding = {i: x for i, x in prediction.variances.items() if nodes[i].op != "noise"}
            prediction = replace(prediction, variances=rounding)
        own = RunFigures(reference, found, figures.simulation, errors, prediction)
        run = summarize(own, self._caps)
        findings, sources = diagnose(own, run, trials)
        findings = [finding for finding in findings if finding.code != "model_mismatch"]
        return findings, sources, run.output.digits or 0.0


def _mixed(sources: Sequence[SourceShare], noise: float) -> list[SourceShare]:
    """`noise` is the input's part of the variance, and the sources split the rest."""
    mixed = [replace(each, share=each.share * (1 - noise)) for each in sources]
    mixed.append(SourceShare(layer=INPUT_LAYER, source="noise", share=noise))
    return sorted((x for x in mixed if x.share > 0), key=lambda each: -each.share)


def _beside_noise(finding: Finding, alone: float) -> Finding:
    """The input's error may dwarf a harm. It outlasts a remedy, and the two variances add."""
    if finding.harm and stands_out(alone, finding.harm.digits or 0) and alone > 0:
        message = f"{finding.message} The input's own error leaves only {alone:.1f}."
        return replace(finding, severity="info", message=message, harm=None, trial=None)
    if finding.trial is None:
        return finding
    digits = -math.log10(math.hypot(10**-finding.trial.digits, 10**-alone))
    return replace(finding, trial=replace(finding.trial, digits=max(digits, 0.0)))
