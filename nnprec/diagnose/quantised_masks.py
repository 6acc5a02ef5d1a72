"""Finds an attention mask that a file quantises, together with the scores that it is added to.

The scale must then span the mask's constant, which leaves the scores no levels at all.
"""

from collections.abc import Sequence

from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.ranges import peak_at
from nnprec.diagnose.wording import number
from nnprec.graph.nodes import Trait
from nnprec.harm import SMALL
from nnprec.reference.masks import VANISHING, Masks
from nnprec.results import SourceShare

_MOST = 0.5  # of the error's variance


def mask_advice(figures: RunFigures, sources: Sequence[SourceShare]) -> str:
    """Empty unless such a mask's softmax and the steps before it make most of the error."""
    reference, graph = figures.reference, figures.reference.graph
    carrying = Masks(reference.program, set()).carrying
    peaks = figures.measurement.peaks
    restored = (i for i in sorted(carrying) if Trait.RESTORED in graph.nodes[i].traits)
    large = [i for i in restored if peak_at(reference, peaks, graph.nodes[i]) > VANISHING]
    steps = set(carrying)
    for node in reversed(graph.nodes) if large else ():  # back to the product that gives the scores
        if node.index in steps and node.op != "dot":
            steps.update(node.args)
    layers = (graph.layers[graph.nodes[index].layer] for index in steps)
    names = {layer.part_of or layer.name for layer in layers}
    if not large or sum(x.share for x in sources if x.layer in names) < _MOST:
        return ""
    trace = Excerpt(figures, figures.worst_evaluations([])).trace
    # Scores that are merely large reach as far on both sides of zero.
    sizes = [peak_at(reference, peaks, graph.nodes[index]) for index in large]
    masks = [x for i, x in zip(large, sizes, strict=True) if trace(i).real.max() < SMALL * x]
    trace.close()
    if not masks:
        return ""
    return (
        f"A mask of -{number(max(masks))} is quantised. Use a smaller constant, such as -30, and "
        "quantise again. Or leave the steps from the mask to the softmax out of the quantisation "
        "(nodes_to_exclude)."
    )
