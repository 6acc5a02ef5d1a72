"""What can be said of a run without experiments, and the worst that they could find."""

import math
from dataclasses import replace

from nnprec.diagnose.features import lost_features_of
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.harm import weighed
from nnprec.diagnose.ranges import range_hazards
from nnprec.diagnose.symptoms import changed_integers
from nnprec.precision.input_error import is_noisy
from nnprec.results import Finding, Harm, Run


def at_worst(figures: RunFigures, run: Run) -> Run | None:
    """The run as if all its error were some hazard's doing, or None if it shows signs of one.

    No cause can harm a sample more than was measured. So a budget that this run meets is met
    whatever the causes are.
    """
    reference, found = figures.reference, figures.measurement
    if not figures.errors or is_noisy(reference.graph) or any(changed_integers(run)):
        return None
    features = lost_features_of(figures, run, -math.log10(figures.simulation.unit_error))
    hazards = range_hazards(reference, figures.simulation.table, found)
    if (
        any(output.nonfinite_samples for output in run.outputs)
        or any(each.finding.harm for each in features)
        or any(x.too_large and x.node.index not in found.masked for x in hazards)
    ):
        return None
    worst = min(output.worst_sample_digits or 0.0 for output in run.outputs)
    harms = Harm(part="output", digits=run.output.digits), Harm(part="sample", digits=worst)
    findings = (
        Finding(code="amplification", severity="error", layer="", message="", remedy="", harm=harm)
        for harm in harms
    )
    return replace(run, findings=[weighed(run, finding) for finding in findings])
