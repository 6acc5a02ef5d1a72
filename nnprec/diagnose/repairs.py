"""A simulation with its hazards taken away, against which their cost can be measured.

It keeps every format's digits but has no limits of range, no sum in it stagnates, and no
step magnifies errors.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from nnprec.diagnose.hazards import Hazard, is_stored_constant
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulator, factors
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import ELEMENTWISE, MOVEMENT
from nnprec.numerics.accumulation import accumulate
from nnprec.numerics.arrays import Array, deviation, laid_out
from nnprec.numerics.float64 import FUNCTIONS, term_sizes
from nnprec.numerics.formats import FLOAT64, Format
from nnprec.numerics.norms import norms, peak, peaks
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.rules import Accumulate, LookUp, Quantize, Round, Rule, with_rounding
from nnprec.results import Code

_FLOOR = -960  # a least exponent that no value comes near
_REACH = 2.0**950  # within that of the quick kernel
_SAFE = 1e15  # products of magnitudes within this factor of 1 cannot leave float32's range
_MAGNIFYING = 10  # the least factor that is looked into
_CANCELLING = frozenset({"add", "sub", "sum", "dot", "log"})
_AMPLIFYING = frozenset({"sin", "cos", "exp", "expm1", "pow"})


@cache
def _widened(rounding: Rounding, downwards: bool) -> Rounding:
    format = rounding.format
    if format.largest > _REACH:
        return Rounding(format, rounding.mode)
    precision = 50 if format.fixed else format.precision
    exponent = format.min_exponent - format.precision + precision
    exponent = _FLOOR if downwards and not format.fixed else exponent
    wide = Format(format.name, 64, precision, exponent, _REACH)
    return Rounding(wide, rounding.mode, flush=rounding.flush and not (downwards or format.fixed))


def _with_range(rule: Rule, downwards: bool) -> Rule:
    if isinstance(rule, Quantize) or rule.rounding == Rounding(FLOAT64):
        return rule
    return with_rounding(rule, _widened(rule.rounding, downwards))


def without_floor(rule: Rule) -> Rule:
    """A rule under which nothing underflows, scaled formats and the CPU's accumulators aside."""
    if isinstance(rule, Quantize) or (isinstance(rule, Accumulate) and rule.native):
        return rule
    format = rule.rounding.format
    format = replace(format, min_exponent=min(format.min_exponent, _FLOOR))
    return with_rounding(rule, replace(rule.rounding, format=format))


def without_ceiling(rule: Rule) -> Rule:
    """A rule under which nothing overflows, the CPU's own accumulators aside."""
    return rule if isinstance(rule, Accumulate) and rule.native else _with_range(rule, False)


class Unlimited:
    """The simulation's step in formats that have the same digits and all of float64's range."""

    def __init__(self, actual: Simulator) -> None:
        self.actual = actual
        self.wide = replace(
            actual, rules={i: _with_range(r, True) for i, r in actual.rules.items()}
        )

    def method(self, node: Node) -> Hashable:
        return Unlimited, self.actual.method(node)

    def constant_step(self, node: Node, args: list[Array]) -> Array:
        if node.role != Role.WEIGHTS:
            return self.step(node, args)
        rule = self.actual.rules.get(node.index)
        floating = isinstance(rule, Round) and not rule.rounding.format.fixed
        # With fewer digits a float32 is still one, which takes half the memory.
        if floating and args[0].dtype == np.float32 and peak(args[0]) < _SAFE:
            rounding = self.wide.rules[node.index].rounding
            return round_array(args[0], rounding, self.wide.stream(node), np.float32)
        return laid_out(self.step(node, args))

    def step(self, node: Node, args: list[Array]) -> Array:
        rule = self.actual.rules.get(node.index)
        if isinstance(rule, Accumulate):
            fast = rule.native and all(1 / _SAFE < (peak(x) or 1) < _SAFE for x in args)
            return (self.actual if fast else self.wide).step(node, args)
        value = self.wide.step(node, args)
        if isinstance(rule, LookUp):  # the entry at each end serves for one step beyond it
            x, format = args[0].real / rule.scales(node, value), rule.rounding.format
            beyond = (x >= format.largest + 1) | (x <= format.lowest - 1)
            value = np.where(beyond, args[0].real, value)
        elif isinstance(rule, Quantize) and rule.is_fixed:
            x, format = args[0].real / rule.scales(node, value) + rule.zero, rule.rounding.format
            value = np.where((x > format.largest) | (x < format.lowest), args[0].real, value)
        if rule and (isinstance(rule, Quantize) or rule.rounding.format.fixed):
            return np.where(value == 0, self.actual.unrounded(node, args).real, value)
        return value


def range_hazard(node: Node, rule: Rule, actual: Array, unlimited: Array) -> Hazard | None:
    """What the limits did to a step, from its results on the same operands with and without."""
    changed = (actual != unlimited) & ~np.isnan(unlimited)
    if not changed.any():
        return None
    scale = np.max(rule.scale) if isinstance(rule, Quantize) and rule.scale is not None else 1
    actual, unlimited = actual[changed], unlimited[changed]
    format = rule.rounding.format
    largest = format.largest * scale
    slight = np.abs(actual - unlimited) <= largest * 2.0 ** (-format.precision - 2)
    over = ~slight & (actual != 0)
    if isinstance(rule, LookUp) or (format.fixed and not isinstance(rule, Quantize)):
        over = (actual != 0) | (np.abs(unlimited) >= format.smallest * scale)  # 0 may be an end
    code: Code = "underflow"
    if over.any():
        code = "saturation" if np.isfinite(actual[over]).all() else "overflow"
        code = "wraparound" if rule.rounding.wrap else code
        unlimited = unlimited[over]
    negative = bool(over.any() and format.lowest == 0 and unlimited.min() < 0)
    if is_stored_constant(node) and not isinstance(rule, Quantize):
        code = "constant_out_of_range"
    size = -unlimited.min() if negative else np.abs(unlimited).max()
    return Hazard(code, node, float(size), too_large=bool(over.any()), negative=negative)


def mend_stagnation(
    simulator: Simulator, node: Node, args: list[Array], value: Array
) -> tuple[Array, Hazard | None]:
    rule = simulator.rules.get(node.index)
    if not isinstance(rule, Accumulate) or rule.scales or rule.accumulator.unit:
        return value, None
    unit = 2.0**-rule.rounding.format.precision
    terms, order = args[0].shape[-1], rule.accumulator.order
    longest = 0 if order.tree else max(min(terms, order.run), terms // order.run)
    if longest * unit < 1e-3:
        return value, None
    exact = simulator.unrounded(node, args)
    totals = slice(-1 if node.op == "cumsum" else 0, None)
    error, size = norms((value - exact)[..., totals])[0], norms(exact[..., totals])[0]
    if not 4 * unit * size < error < np.inf:
        return value, None
    absorbed = accumulate(*factors(node, args), rule.accumulator, simulator.stream(node)).absorbed
    lost = norms(absorbed)[0]
    if lost < error / 2 or rule.rounding.mode == "stochastic":
        return value, None
    return exact, Hazard("stagnation", node, min(lost / size, 1.0))


def relative_matters(program: Program) -> set[int]:
    """Values on their way to a root, a logarithm or a denominator, such as a variance."""
    found: set[int] = set()
    for node in reversed(program.live):
        varying = [arg for arg in node.args if not program.graph.nodes[arg].constant]
        if node.op in ("sqrt", "log", "div", "pow"):
            found.add(node.args[-1] if node.op == "div" else node.args[0])
        scales = node.op in ("cast", "mul", "per", "sum", "abs", "maximum", *MOVEMENT)
        if node.index in found and (scales or (node.op == "add" and len(varying) == 1)):
            found.update(varying)
    return found


class Magnifiers:
    """Divides a step's error by its condition number: terms / |y| for a sum, else |x f'(x) / y|.

    Row by row, so that one token cannot hide behind another. A value that only chances to be near
    zero magnifies nothing, hence the `typical` peaks.
    """

    def __init__(self, trace: Callable[[int], Array], typical: Mapping[int, float]) -> None:
        self._trace, self._typical = trace, typical
        self._factors: dict[int, Array | None] = {}  # which follow from the reference alone

    def mend(self, node: Node, value: Array) -> tuple[Array, Hazard | None]:
        if node.index not in self._factors:
            self._factors[node.index] = self._factor(node)
        if (factor := self._factors[node.index]) is None:
            return value, None
        y = self._trace(node.index)
        error = deviation(value, y)
        magnified = (factor >= _MAGNIFYING) & (_row_peaks(error) > 0)
        if not magnified.any():
            return value, None
        code: Code = "cancellation" if node.op in _CANCELLING else "amplification"
        hazard = Hazard(code, node, float(np.where(magnified, factor, 0).max()))
        return np.where(magnified, y.real + error / factor, value), hazard

    def _factor(self, node: Node) -> Array | None:
        if node.op not in _CANCELLING | _AMPLIFYING or node.integer or not node.size:
            return None
        y, xs = self._trace(node.index).real, [self._trace(arg).real for arg in node.args]
        size = np.maximum(_row_peaks(y), self._typical.get(node.index, 0.0))
        factor = np.where(size > 0, _sensitivity(node, y, xs, size) / size, 0.0)
        return factor if (factor >= _MAGNIFYING).any() else None


def _sensitivity(node: Node, y: Array, xs: list[Array], size: Array) -> Array:
    """By row, how far the result moves if its operands change by their own size."""
    if node.op in _AMPLIFYING:
        slope = ELEMENTWISE[node.op].slopes[0]
        assert callable(slope)
        return _row_peaks(xs[0] * slope(lambda op, *args: FUNCTIONS[op](*args), y, *xs))
    if node.op != "dot":  # a logarithm near 1 is in effect a difference from 1
        return np.ones(()) if node.op == "log" else reduce(np.maximum, map(_row_peaks, xs))
    terms = _row_peaks(xs[0]) * peak(xs[1]) * xs[0].shape[-1] ** 0.5  # a bound, which is cheap
    if (terms >= _MAGNIFYING * size).any():
        terms = _row_peaks(term_sizes(xs[0], xs[1]))
    return np.asarray(reduce(np.maximum, map(_row_peaks, xs[2:]), terms))


def _row_peaks(x: Array) -> Array:
    if not x.ndim or not x.size:
        return np.asarray(peak(x))
    return peaks(x, x.size // x.shape[-1])[0].reshape(*x.shape[:-1], 1)
