"""A loss scale as the remedy for a backward pass that is out of range."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nnprec.config.train import FIRST_DYNAMIC_SCALE
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.ranges import (
    HEADROOM,
)
from nnprec.diagnose.remedies.settings import (
    Remedy,
    is_pytorch,
)
from nnprec.precision.keys import AUTOCAST
from nnprec.precision.table import Table, range_limits


def loss_scales(figures: RunFigures, hazards: Sequence[Hazard]) -> list[float]:
    """Powers of two to try, if a backward pass is out of range: a usual one, and then a larger.

    A backward pass is linear in the scale, so the reference's peaks show what fits.
    """
    step, peaks = figures.reference.model.step, figures.measurement.peaks
    passed = (x for x in hazards if x.too_large or x.code == "underflow")
    if step is None or figures.scaled.isdisjoint(hazard.node.index for hazard in passed):
        return []
    limits = range_limits(figures.simulation.table)
    rooms = [limits[i] / peaks[i] for i in figures.scaled.intersection(limits) if peaks.get(i)]
    if not 0 < (most := step.loss_scale * min(rooms, default=0.0)) < math.inf:
        return []
    top = 2.0 ** math.floor(math.log2(most))
    roomy = top / HEADROOM
    scales = (FIRST_DYNAMIC_SCALE, roomy) if roomy > FIRST_DYNAMIC_SCALE else (roomy, top)
    return [scale for scale in scales if scale != step.loss_scale]


def subnormal_gradients(figures: RunFigures) -> list[Hazard]:
    """The results of a backward pass of which at least one value in a hundred is."""
    table, quantiles = figures.simulation.table, figures.reference.pilot.quantiles
    return [
        Hazard("underflow", node, sizes[0])
        for node in table.graph.nodes
        if node.index in figures.scaled
        and (sizes := quantiles.get(node.index))
        and sizes[0] < table.layers[node.layer].storage.smallest_normal
    ]


def with_scale(table: Table, remedy: Remedy, scale: float | None) -> Remedy:
    if scale is None:
        return remedy
    factor = f"{scale:,.0f}" if scale >= 1 else f"1/{1 / scale:,.0f}"
    words = f"{remedy.words} Also use" if remedy.words else "Use"
    words += f" a loss scale of {factor}."
    if table.precision.dtype in AUTOCAST:
        words += " In PyTorch, torch.amp.GradScaler finds one."
    elif is_pytorch(table):  # whose GradScaler refuses float16 gradients
        words += (
            " In PyTorch, multiply the loss by it before backward(), and divide each gradient by "
            "it in float32. Under autocast, torch.amp.GradScaler does that."
        )
    return replace(remedy, words=words, loss_scale=scale)
