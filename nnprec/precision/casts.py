"""How a value is rounded where a kernel loads or stores it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, TF32, Format
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaled import TENSOR, ScaledFormat
from nnprec.numerics.scaling import group_scales, outer_scale
from nnprec.precision.devices import tf32_ties
from nnprec.precision.keys import Resolved
from nnprec.precision.rules import Quantize, Round, RoundedBy, Rule, changes_nothing, tile_of

# By cast, how far its values go above 0 and below it, stacked. None: scales are dynamic.
Peaks = Mapping[int, Array] | None


def cast_format(node: Node, keys: Resolved) -> Format | ScaledFormat:
    if node.role == Role.CODES:
        codes: Format = node.attrs["format"]
        return codes
    if node.role == Role.CACHE:
        return dict(keys.cache).get(node.attrs["part"], keys.storage)
    if node.role == Role.READ and keys.storage.fixed:
        return keys.operands if isinstance(keys.operands, Format) else EXACT
    if keys.constants and node.role in (Role.PARAMETER, Role.CONSTANT):
        return keys.constants
    by_role = {
        Role.WEIGHTS: keys.weights,
        Role.OPERANDS: keys.operands,
        Role.CONSTANT: keys.compute,
    }
    return by_role.get(node.role or Role.RESULT, keys.storage)


def cast_rule(node: Node, keys: Resolved, sources: RoundedBy, peaks: Peaks) -> Rule | None:
    format, role = cast_format(node, keys), node.role
    if role == Role.CACHE and node.attrs["part"] not in dict(keys.cache):
        return None
    if isinstance(format, ScaledFormat):
        mode = (role == Role.WEIGHTS and keys.weight_rounding) or keys.rounding
        mode = format.ties if mode == "nearest_even" else mode
        rounding = Rounding(format.element, mode, True, keys.flush)
        return Quantize(rounding, format, *_static_scale(node, format, peaks))
    if role == Role.CODES:  # the file fixes how, whatever the other keys say
        return Round(Rounding(EXACT if keys.storage == EXACT else format))
    rounding = keys.computing(format) if role == Role.CONSTANT else keys.storing(format)
    if role in (Role.PARAMETER, Role.WEIGHTS):
        rounding = keys.storing_offline(format)
    if format == TF32 and rounding.mode == "nearest_even" and format != keys.storage:
        rounding = replace(rounding, mode=tf32_ties(keys.device))
    if keys.clamp_constants and (node.constant or role in (Role.PARAMETER, Role.WEIGHTS)):
        rounding = replace(rounding, saturate=True, wrap=False)
    return None if changes_nothing(rounding, sources) else Round(rounding)


def _static_scale(cast: Node, format: ScaledFormat, peaks: Peaks) -> tuple[Array | None, Array]:
    """With its zero point."""
    if peaks is None or not format.static:
        return None, np.zeros(())
    above, below = sizes = peaks[cast.index]
    if format.tensor_scale:
        return outer_scale(format, sizes.max()), np.zeros(())
    if format.group == TENSOR:
        above, below = above.max(), below.max()
    peak = above if format.zero_point else np.maximum(above, below)
    # An infinite weight saturates, as the values that calibration has not seen do.
    found = group_scales(format, tile_of(cast, format), *map(np.nan_to_num, (peak, -below)))
    return np.where(found.step > 0, found.step, 1.0), found.zero
