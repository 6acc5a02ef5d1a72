"""The worst that experiments could find in a run, so that a large model can be spared them."""

from dataclasses import replace

from nnprec.diagnose.features import lost_features_of
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.harm import nonfinite_samples, weighed, worst_sample_digits
from nnprec.diagnose.ranges import range_hazards
from nnprec.diagnose.symptoms import changed_integers
from nnprec.precision.input_error import is_noisy
from nnprec.results import Finding, Harm, Run


def at_worst(figures: RunFigures, run: Run) -> Run | None:
    """The run as if all its error were some hazard's doing, or None if it shows signs of one.

    No cause can harm a sample more than was measured. So a budget that this run meets is met
    whatever the causes are.
    """
    if not figures.errors or is_noisy(figures.reference.graph) or _shows_hazard(figures, run):
        return None
    worst = worst_sample_digits(run)
    harms = Harm(part="output", digits=run.output.digits), Harm(part="sample", digits=worst)
    findings = (
        Finding(code="amplification", severity="error", layer="", message="", remedy="", harm=harm)
        for harm in harms
    )
    return replace(run, findings=[weighed(run, finding) for finding in findings])


def _shows_hazard(figures: RunFigures, run: Run) -> bool:
    if nonfinite_samples(run) or any(changed_integers(run)):
        return True
    if any(x.finding.harm for x in lost_features_of(figures, run, figures.ordinary_digits)):
        return True
    hazards = range_hazards(figures.reference, figures.simulation.table, figures.measurement)
    return any(x.too_large and x.node.index not in figures.measurement.masked for x in hazards)
