"""How a value is rounded where a kernel loads or stores it."""

from collections.abc import Mapping
from dataclasses import replace

from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, TF32, Format, ScaledFormat
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaling import outer_scale
from nnprec.precision.devices import tf32_ties
from nnprec.precision.grids import Grid, changes_nothing
from nnprec.precision.keys import Resolved
from nnprec.precision.rules import (
    Quantize,
    Round,
    Rule,
    is_by_channel,
)

Peaks = Mapping[int, Array] | None  # None: scales are dynamic


def cast_format(node: Node, keys: Resolved) -> Format | ScaledFormat:
    if node.role == Role.CODES:
        codes: Format = node.attrs["format"]
        return codes
    if node.role == Role.READ and keys.storage.fixed:
        return keys.operands if isinstance(keys.operands, Format) else EXACT
    by_role = {
        Role.WEIGHTS: keys.weights,
        Role.OPERANDS: keys.operands,
        Role.CONSTANT: keys.compute,
    }
    return by_role.get(node.role or Role.RESULT, keys.storage)


def cast_rule(node: Node, keys: Resolved, grid: Grid, peaks: Peaks) -> Rule | None:
    format, role = cast_format(node, keys), node.role
    if isinstance(format, ScaledFormat):
        scale = _static_scale(node, format, peaks)
        mode = (role == Role.WEIGHTS and keys.weight_rounding) or keys.rounding
        return Quantize(Rounding(format.element, mode, True, keys.flush), format, scale)
    if role == Role.CODES:  # the file fixes how, whatever the other keys say
        return Round(Rounding(EXACT if keys.storage == EXACT else format))
    rounding = keys.computing(format) if role == Role.CONSTANT else keys.storing(format)
    if role in (Role.PARAMETER, Role.WEIGHTS):
        rounding = keys.storing_offline(format)
    if format == TF32 and rounding.mode == "nearest_even" and format != keys.storage:
        rounding = replace(rounding, mode=tf32_ties(keys.device))
    if keys.clamp_constants and (node.constant or role in (Role.PARAMETER, Role.WEIGHTS)):
        rounding = replace(rounding, saturate=True, wrap=False)
    return None if changes_nothing(rounding, grid) else Round(rounding)


def _static_scale(cast: Node, format: ScaledFormat, peaks: Peaks) -> Array | float | None:
    if not format.tensor_scale:
        return 1.0
    if peaks is None:
        return None
    peak = peaks[cast.index]
    return outer_scale(format, peak if is_by_channel(cast, format) else peak.max())
