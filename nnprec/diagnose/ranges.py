"""What is out of range: foreseen from the reference's magnitudes, or seen in a simulation.

A simulation is held against one whose formats keep their digits and have no limits.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from nnprec.diagnose.hazards import Hazard
from nnprec.engine.simulation import Simulation, Simulator, Step
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import Fact
from nnprec.measure.measurement import Measurement, measure
from nnprec.numerics.arrays import Array, laid_out
from nnprec.numerics.formats import FLOAT64, Format
from nnprec.numerics.norms import all_finite, peak
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.rules import Accumulate, LookUp, Quantize, Round, Rule, with_rounding
from nnprec.precision.table import Table
from nnprec.reference.model import ReferenceModel
from nnprec.results import Code

HEADROOM = 4  # inputs only this many times larger should not overflow
FIXED_HEADROOM = 2  # one spare bit: in fixed point, each costs a fraction bit


def is_past(format: Format, size: float) -> bool:
    """The one test of range. Up to half a step over the largest value still rounds to it."""
    return size > format.largest * (1 + 2.0 ** -(format.precision + 1))


def format_at(table: Table, node: Node) -> Format:
    rule = table.rules.get(node.index)
    return rule.rounding.format if rule else FLOAT64


def fixed_format(table: Table, node: Node) -> Format | None:
    """Of a step that the keys put in fixed point. Scaled integers and a file's codes are not."""
    rule = table.rules.get(node.index)
    storage = table.layers[node.layer].storage
    if rule is None and node.role == Role.RESULT and not node.integer:  # already in that format
        return storage if storage.fixed else None
    if rule is None or isinstance(rule, Quantize) or node.role == Role.CODES:
        return None
    return rule.rounding.format if rule.rounding.format.fixed else None


def is_stored_constant(node: Node) -> bool:
    return node.role in (Role.CONSTANT, Role.PARAMETER, Role.WEIGHTS)


def is_bounded(graph: Graph, node: Node) -> bool:
    """Within [-1, 1] for any input, as a tanh, a sigmoid or a softmax is."""
    if node.primitive.has(Fact.SATURATES) or Trait.PROBABILITY in node.traits:
        return True
    varying = [graph.nodes[arg] for arg in node.args if not graph.nodes[arg].constant]
    passes = node.primitive.keeps_sizes and node.op != "select" and bool(varying)
    return passes and all(is_bounded(graph, each) for each in varying)


def _too_small(node: Node, rule: Rule, size: float) -> Hazard:
    code: Code = "constant_out_of_range" if _is_unscaled_constant(node, rule) else "underflow"
    return Hazard(code, node, size)


def _too_large(node: Node, rule: Rule, size: float, clamped: bool) -> Hazard:
    code: Code = "saturation" if clamped else "overflow"
    if _is_unscaled_constant(node, rule):
        code = "constant_out_of_range"
    elif rule.rounding.wrap:
        code = "wraparound"
    return Hazard(code, node, size, too_large=True)


def _is_unscaled_constant(node: Node, rule: Rule) -> bool:
    return is_stored_constant(node) and not isinstance(rule, Quantize)


# Foreseen, with no simulation


def peak_at(reference: ReferenceModel, peaks: Mapping[int, float], node: Node) -> float:
    if node.index in peaks:
        return peaks[node.index]
    source = origin(reference.graph, node.index)
    while source.op == "cast":
        source = origin(reference.graph, source.args[0])
    return reference.pilot.constant_peak(source.index) if source.op == "constant" else 0.0


def largest_stored(reference: ReferenceModel) -> float:
    """Of the inputs, parameters and layers' results, masks aside. It takes a pass."""
    found = measure(reference, [], "Finding ranges")
    casts = (node for node in reference.program.nodes if node.role not in (None, Role.CONSTANT))
    sizes = (peak_at(reference, found.peaks, x) for x in casts if x.index not in found.masked)
    return max(sizes, default=0.0)


def range_hazards(reference: ReferenceModel, table: Table, found: Measurement) -> list[Hazard]:
    """In order. A value that is too large only because its operand already was gets none."""
    hazards: list[Hazard] = []
    reported: dict[int, float] = {}  # a large value's size, at the step that reported it
    for node in reference.program.nodes:
        rule = table.rules.get(node.index)
        before = max((reported.get(arg, 0.0) for arg in node.args), default=0.0)
        extreme = rule.extreme if isinstance(rule, Round) else 0.0
        if rule is None or isinstance(rule, Quantize) or extreme:
            reported[node.index] = max(before, extreme)
            continue
        format = rule.rounding.format
        if format.fixed and _always_fits(table.graph, node, format):
            continue
        size = peak_at(reference, found.peaks, node)
        if size * HEADROOM > before > 0:
            reported[node.index] = before
        if is_past(format, size):
            if before <= format.largest:
                clamped = rule.rounding.saturates or rule.rounding.mode == "toward_zero"
                hazards.append(_too_large(node, rule, size, clamped))
                reported[node.index] = size
        elif 0 < size < format.smallest / 2:
            hazards.append(_too_small(node, rule, size))
        elif node.index not in found.masked and _is_cramped(node, rule.rounding, size, before > 0):
            hazards.append(Hazard("low_headroom", node, size))
            reported[node.index] = size
    return hazards


def _always_fits(graph: Graph, node: Node, format: Format) -> bool:
    """In fixed point. A file's codes are clipped to fit."""
    holds_one = format.largest + format.smallest >= 1
    return node.role == Role.CODES or (holds_one and is_bounded(graph, node))


def _is_cramped(node: Node, rounding: Rounding, size: float, inherited: bool) -> bool:
    """In fixed point each step has a format of its own to size, so each is reported."""
    format = rounding.format
    if node.constant:
        return False
    if format.fixed:
        full = size * FIXED_HEADROOM > format.largest + format.smallest
        return full and not is_stored_constant(node)
    return size * HEADROOM > format.largest and not (rounding.saturates or inherited)


# Formats without their limits

_FLOOR = -960  # a least exponent that no value comes near
_REACH = 2.0**950  # within that of the quick kernel
_FIXED_BITS = 50  # so many steps of a fixed-point format still fit in a float64
_SAFE = 1e15  # products of magnitudes within this factor of 1 cannot leave float32's range


def without_floor(rule: Rule) -> Rule:
    """A rule under which nothing underflows, scaled formats and the CPU's accumulators aside."""
    if isinstance(rule, Quantize) or (isinstance(rule, Accumulate) and rule.native):
        return rule
    format = rule.rounding.format
    format = replace(format, min_exponent=min(format.min_exponent, _FLOOR))
    return with_rounding(rule, replace(rule.rounding, format=format))


def without_ceiling(rule: Rule) -> Rule:
    """A rule under which nothing overflows, the CPU's own accumulators aside."""
    return (
        rule if isinstance(rule, Accumulate) and rule.native else _with_range(rule, downwards=False)
    )


def _with_range(rule: Rule, downwards: bool) -> Rule:
    if isinstance(rule, Quantize) or rule.rounding == Rounding(FLOAT64):
        return rule
    if isinstance(rule, Accumulate) and rule.stored_every:
        terms, stored = rule.stored_every
        rule = replace(rule, stored_every=(terms, _roomy(stored, downwards)))
    return with_rounding(rule, _roomy(rule.rounding, downwards))


@cache
def _roomy(rounding: Rounding, downwards: bool) -> Rounding:
    format = rounding.format
    if format.largest > _REACH:
        return Rounding(format, rounding.mode)
    precision = _FIXED_BITS if format.fixed else format.precision
    exponent = format.min_exponent - format.precision + precision
    exponent = _FLOOR if downwards and not format.fixed else exponent
    wide = Format(format.name, 64, precision, exponent, _REACH)
    return Rounding(wide, rounding.mode, flush=rounding.flush and not (downwards or format.fixed))


class Unlimited:
    """The simulation's step in formats that have the same digits and all of float64's range."""

    def __init__(self, actual: Simulator) -> None:
        self.actual = actual
        self.wide = replace(
            actual, rules={i: _with_range(r, downwards=True) for i, r in actual.rules.items()}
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
            fast = rule.native and not rule.stored_every
            fast = fast and all(1 / _SAFE < (peak(x) or 1) < _SAFE for x in args)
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

    def watching(self, found: list[Hazard]) -> Step:
        """The actual step, which also notes each result that the limits of its format change."""

        def step(node: Node, args: list[Array]) -> Array:
            value, rule = self.actual.constant_step(node, args), self.actual.rules.get(node.index)
            if rule and (hazard := _limit_hit(node, rule, value, self.constant_step(node, args))):
                found.append(hazard)
            return value

        return step


def _limit_hit(node: Node, rule: Rule, actual: Array, unlimited: Array) -> Hazard | None:
    """From a step's results on the same operands, with and without the limits."""
    changed = (actual != unlimited) & ~np.isnan(unlimited)
    if not changed.any():
        return None
    scale = np.max(rule.scale) if isinstance(rule, Quantize) and rule.scale is not None else 1
    actual, unlimited = actual[changed], unlimited[changed]
    format = rule.rounding.format
    if isinstance(rule, LookUp) or (format.fixed and not isinstance(rule, Quantize)):
        over = (actual != 0) | (np.abs(unlimited) >= format.smallest * scale)  # 0 may be an end
    else:  # a change at the top is a quarter of the largest step or more
        slight = format.largest * scale * 2.0 ** -(format.precision + 2)
        over = ~(np.abs(actual - unlimited) <= slight) & (actual != 0)
    if not over.any():
        return _too_small(node, rule, float(np.abs(unlimited).max()))
    clamped, unlimited = all_finite(actual[over]), unlimited[over]
    negative = bool(format.lowest == 0 and unlimited.min() < 0)
    size = -unlimited.min() if negative else np.abs(unlimited).max()
    return replace(_too_large(node, rule, float(size), clamped), negative=negative)


# Values that are not finite


class NonFiniteOrigins:
    """Watches a simulation. `found` has the step to blame for each value that is not finite."""

    def __init__(
        self,
        simulation: Simulation,
        truth: Callable[[int], Array],
        excused: Callable[[int, Array], Array],
    ) -> None:
        """`truth` gives the reference's values, and `excused` the elements that may be anything."""
        self._simulation, self._truth, self._excused = simulation, truth, excused
        self.found: dict[int, Hazard] = {}

    def constant(self, index: int) -> Array:
        value = self._simulation.constants(index)
        if index not in self.found and self._is_broken(index, value):
            self.found[index] = self._hazard(origin(self._simulation.table.graph, index), value, [])
        return value

    def watching(self, simulate: Step) -> Step:
        def step(node: Node, args: list[Array]) -> Array:
            value = simulate(node, args)
            if self._is_broken(node.index, value):
                inherited = (self.found[arg] for arg in node.args if arg in self.found)
                self.found[node.index] = next(inherited, None) or self._hazard(node, value, args)
            return value

        return step

    def _is_broken(self, index: int, value: Array) -> bool:
        return not (all_finite(value) or (np.isfinite(value) | self._excused(index, value)).all())

    def _hazard(self, node: Node, value: Array, args: list[Array]) -> Hazard:
        size = float(np.abs(self._truth(node.index).real).max())
        # Overflow can give NaN too: in a format with no infinity, or as inf - inf inside a sum.
        sound = all(map(all_finite, args)) and not np.isnan(size)
        defined = sound and not node.primitive.has(Fact.PARTIAL)
        if is_at_pole(node, args) or (np.isnan(value).any() and not defined):
            masked_row = node.op == "sub" and bool((args[-1].real == -np.inf).any())
            return Hazard("invalid", node, masked_row=masked_row)
        return Hazard("overflow", node, size, too_large=True)


def is_at_pole(node: Node, args: list[Array]) -> bool:
    """Whether a step divides by zero, or takes its logarithm."""
    if node.op == "pow" and args:
        return bool(((args[0].real == 0) & (args[1].real < 0)).any())
    pole = node.primitive.pole
    return pole is not None and any((x.real == pole).any() for x in args[-1:])
