"""The harm that the input's `noise` and `quantize` do by themselves, which no format can cure."""

from dataclasses import replace

from nnprec.diagnose.features import lost_features_of
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.harm import nonfinite_samples, weighed, with_health
from nnprec.diagnose.symptoms import changed_integers, large_loss
from nnprec.graph.nodes import INPUT_LAYER
from nnprec.harm import is_breaking
from nnprec.results import Finding, Harm, Run

_REMEDY = "No format helps: the input must be measured more finely, or the network changed."


def input_harms(figures: RunFigures, run: Run) -> list[Finding]:
    """From the run in exact arithmetic. Parts of an output are held against the whole."""
    ordinary, samples = run.output.digits or 0.0, figures.reference.model.samples.count
    found = [*changed_integers(run)]
    if broken := nonfinite_samples(run):
        first = next(layer.name for layer in run.layers if layer.nonfinite_samples)
        message = f"{first} is NaN or infinite, and so are {broken:,} of {samples:,} outputs."
        found.append(_finding(message, Harm(part="sample", digits=0.0)))
    elif (loss := large_loss(run, ordinary)) and is_breaking(with_health(run, loss)):
        message = f"The worst sample keeps {loss.digits:.1f} digits, and the whole {ordinary:.1f}."
        found.append(_finding(message, loss))
    found += [x.finding for x in lost_features_of(figures, run, ordinary) if x.finding.harm]
    return [
        replace(
            weighed(run, finding),
            code="input_error",
            layer=INPUT_LAYER,
            message=f"{finding.message} That is so even in exact arithmetic.",
            remedy=_REMEDY,
        )
        for finding in found
    ]


def _finding(message: str, harm: Harm) -> Finding:
    return Finding(
        code="input_error", severity="error", layer="", message=message, remedy="", harm=harm
    )
