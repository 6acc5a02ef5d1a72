"""Finds scores that keep their digits and lose their order, because many round to exactly 1."""

from dataclasses import replace

from nnprec.diagnose.cure import tried
from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.remedies import widening
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import MOVEMENT
from nnprec.harm import SMALL
from nnprec.numerics.formats import FLOAT32, FLOAT64
from nnprec.results import Finding, OutputResult, Run

# A sigmoid that is spelt out, as 1 / (1 + exp(-x)), already saturates in its sum.
_CARRIERS = frozenset({"cast", "add", "sub", "mul", "div", *MOVEMENT})
_ADVICE = "The logits keep their order: rank by those if you can."


def tied_scores(figures: RunFigures, run: Run, trials: bool) -> list[Finding]:
    """A warning, since the graph does not show whether anything ranks them."""
    found = (_tied(figures, i, x, trials) for i, x in enumerate(run.outputs) if _may_tie(x))
    return list(filter(None, found))


def _may_tie(output: OutputResult) -> bool:
    changes = output.agreement is not None and 1 - output.agreement > SMALL
    return changes and output.magnitudes is not None and 0.5 < output.magnitudes.high <= 1


def _tied(figures: RunFigures, position: int, output: OutputResult, trials: bool) -> Finding | None:
    reference, table = figures.reference, figures.simulation.table
    (index,) = reference.points.outputs[position].nodes
    chain = [*reference.graph.lineage(index, _CARRIERS)][::-1]
    excerpt = Excerpt(figures, figures.worst_evaluations([]))
    values = figures.simulation.run(excerpt.feed, excerpt.first, [node.index for node in chain])
    true, found = excerpt.judged[index].reference.real, values[index].real

    def ones(node: Node) -> int:
        return int(((values[node.index] == 1) & (excerpt.trace(node.index) != 1)).sum())

    ties = (found == 1).sum(-1) > 1
    changed = (true.argmax(-1) != found.argmax(-1)) & ties
    counts = [*map(ones, chain)]
    excerpt.trace.close()
    if not counts[-1] or true.min() < 0 or changed.mean() <= SMALL:
        return None
    chain = chain[next(i for i, count in enumerate(counts) if 2 * count >= counts[-1]) :]
    format = table.layers[chain[0].layer].storage
    wider = FLOAT64 if format.holds(FLOAT32) else FLOAT32
    layers = [*dict.fromkeys(reference.graph.layers[node.layer].name for node in chain)]
    remedy = widening(table, layers, wider)
    finding = Finding(
        code="saturation",
        severity="warning",
        layer=layers[0],
        message=f"{(found == 1).mean():.0%} of the scores are exactly 1 in {format.name}, so they "
        f"tie: the largest stays the same in only {output.agreement:.0%} of the vectors.",
        remedy=f"{remedy.words} {_ADVICE}",
        blamed=layers,
    )
    if not trials:
        return finding
    after, trial = tried(figures, remedy, wider)
    agreement = after.outputs[position].agreement.estimate("values")
    assert agreement and output.agreement is not None
    if 1 - agreement.value > (1 - output.agreement) / 2:
        return replace(finding, remedy=f"They tie in {wider.name} too. {_ADVICE}", blamed=[])
    words = f"{remedy.words} The largest then stays the same in {agreement.value:.0%}. {_ADVICE}"
    return replace(finding, remedy=words, trial=trial)
