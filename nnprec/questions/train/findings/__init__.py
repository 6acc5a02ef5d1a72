"""What went wrong in a run, or will in a longer one, with the cures that are worth trying."""

from nnprec.diagnose.severity import severity_rank
from nnprec.questions.train.findings import breakdowns, gradients, updates
from nnprec.questions.train.findings.evidence import Evidence, Trouble


def troubles_of(run: Evidence) -> list[Trouble]:
    """Root causes first."""
    causes = [*breakdowns.unfit_start(run), *gradients.clipping(run), *updates.broken_state(run)]
    found = causes or [*breakdowns.explosion(run)]
    found += [*gradients.accumulation(run), *breakdowns.non_finite(run)]
    if run.outcome != "diverges":  # divergence makes small gradients and updates irrelevant
        found += [*gradients.vanishing(run), *updates.lost_updates(run), *updates.lost_decay(run)]
        found += [*updates.stuck_average(run), *updates.lasting_squares(run)]
    elif not any(x.severity == "error" for x in found):
        found.append(breakdowns.unexplained(run))
    return sorted(found, key=lambda each: severity_rank(each.severity))
