"""What is known of the formats that a value already fits."""

import math

import numpy as np

from nnprec.graph.nodes import LazyArray, Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format, ieee
from nnprec.numerics.rules import Rounding
from nnprec.precision.rules import Accumulate, Quantize, Rule

_INFINITIES = Rounding(ieee(2, 1))  # the least format that has them

# A value's grid is the roundings that its elements are known to come from. None: it may be
# anything. Knowing it spares casts that would change nothing.
Grid = frozenset[Rounding] | None


def grid_of(node: Node, rule: Rule | None, operands: list[Grid]) -> Grid:
    if node.op == "constant" and (format := node.attrs.get("format")) and node.size > 1:
        return frozenset({Rounding(format)})
    if node.op == "constant":
        return _constant_grid(node.attrs["value"])
    if node.integer or node.op in ("input", "noise"):
        return frozenset({Rounding(FLOAT64)}) if node.integer else None
    if isinstance(rule, Quantize):
        return frozenset({Rounding(FLOAT32)})
    if isinstance(rule, Accumulate) and rule.scales:
        return frozenset({Rounding(FLOAT64)})
    if rule:
        return frozenset({rule.rounding})
    known = [grid for grid in operands if grid is not None]
    if len(known) < len(operands):
        return None
    grid = frozenset().union(*known)
    if node.kind in (Kind.SIGN, Kind.STAIRCASE) and not all(_is_roomy(x.format) for x in grid):
        return frozenset({Rounding(FLOAT64)})
    return grid


def _constant_grid(value: object) -> Grid:
    if not isinstance(value, np.ndarray | LazyArray) or value.dtype.kind == "c":
        return None
    fillers = 0, math.inf, -math.inf  # of padding and masks
    if isinstance(value, np.ndarray) and value.size == 1 and value.item() in fillers:
        return frozenset({_INFINITIES} if value.any() else ())
    return frozenset({Rounding(FLOAT32 if value.dtype == np.float32 else FLOAT64)})


def _is_roomy(format: Format) -> bool:
    """Fixed point does not hold -(-128), nor float6_e2m3fn rint(7.5), nor fnuz -(0)."""
    return format.signed_zero and format.largest.is_integer()


def fits(grid: Grid, format: Format) -> bool:
    return grid is not None and all(format.holds(source.format) for source in grid)


def changes_nothing(rounding: Rounding, grid: Grid) -> bool:
    if grid is not None and grid <= {rounding}:
        return True
    keeps_extremes = rounding.format.beyond == "infinity" and not rounding.saturate
    return keeps_extremes and not rounding.flush and fits(grid, rounding.format)
