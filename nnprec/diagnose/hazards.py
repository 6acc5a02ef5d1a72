"""What can go wrong at a step, and the hazards that need no limit of range, each with its repair.

A sum may stagnate, in one kernel or over the steps of a loop; a value may saturate; and a step
may magnify the errors of its operands. `ranges.py` has the hazards of range. A new hazard is a
`Repair` here, an entry in the `_repairs` of `suspects.py`, and a case of `wording.evidence`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from nnprec.diagnose.intervention import Excerpt
from nnprec.diagnose.severity import DIGIT
from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulator, factors
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact, Kind
from nnprec.harm import SMALL
from nnprec.numerics.accumulation import accumulate
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.digits import relative_error
from nnprec.numerics.float64 import FUNCTIONS, term_sizes
from nnprec.numerics.formats import Format
from nnprec.numerics.norms import all_finite, norms, peak, peaks
from nnprec.precision.rules import Accumulate, Round, Rule
from nnprec.results import Code

_RANGE_CODES = frozenset(
    {"overflow", "underflow", "saturation", "wraparound", "constant_out_of_range", "invalid"}
)


class Subnormals(NamedTuple):
    part: float  # of a result's nonzero values
    median: float  # of their sizes


@dataclass(frozen=True)
class Hazard:
    code: Code
    node: Node
    size: float = 0.0  # the magnitude that did not fit, the factor of growth, or the part lost
    too_large: bool = False
    negative: bool = False  # the value was -size, in a format with no sign
    pole: Node | None = None  # a later step whose value or slope this rounding makes infinite
    masked_row: bool = False  # the NaN comes from a row that is all minus infinity
    in_reference: bool = False  # exact arithmetic has this NaN or infinity too
    subnormals: Subnormals | None = None  # of an underflow in a training step

    @property
    def is_of_range(self) -> bool:
        return self.code in _RANGE_CODES

    @property
    def magnifies(self) -> bool:
        return self.code in ("cancellation", "amplification")

    @property
    def is_noise(self) -> bool:
        """It works on rounding errors, which have either sign."""
        return self.magnifies or self.code == "decision_flip"

    @property
    def is_stall(self) -> bool:
        """Stagnation over the steps of a loop, and not inside one kernel's sum."""
        sums = self.node.primitive.accumulates or self.node.primitive.has(Fact.OVERLAPS)
        return self.code == "stagnation" and not sums


class Repaired(NamedTuple):
    value: Array
    hazard: Hazard


# From a step, its operands and its simulated value: that value without a hazard, if it had one.
Repair = Callable[[Node, list[Array], Array], Repaired | None]


# Sums that stagnate

_SHORT_SUM = 1e-3  # n terms of like size stagnate where n * unit nears 1
_PLAIN_ERROR = 4  # times `unit`: what a sum may be off by with no term lost


def _stagnates(lost: float, error: float) -> bool:
    """Whether what rounds away altogether is at least half of a total's error, both as norms."""
    return error / 2 <= lost < np.inf and lost > 0


def repair_stagnation(
    simulator: Simulator, node: Node, args: list[Array], value: Array
) -> Repaired | None:
    rule = simulator.rules.get(node.index)
    if not isinstance(rule, Accumulate) or rule.scales or rule.accumulator.unit:
        return None
    unit = 2.0**-rule.rounding.format.precision
    terms, order = args[0].shape[-1], rule.accumulator.order
    longest = 0 if order.tree else max(min(terms, order.run), terms // order.run)
    if longest * unit < _SHORT_SUM or rule.rounding.mode == "stochastic":
        return None
    exact = simulator.unrounded(node, args)
    totals = slice(-1 if node.op == "cumsum" else 0, None)
    error, size = norms((value - exact)[..., totals])[0], norms(exact[..., totals])[0]
    if not _PLAIN_ERROR * unit * size < error < np.inf:
        return None
    absorbed = accumulate(*factors(node, args), rule.accumulator, simulator.stream(node)).absorbed
    if not _stagnates(lost := norms(absorbed)[0], error):
        return None
    return Repaired(exact, Hazard("stagnation", node, min(lost / size, 1.0)))


def stored_in(rule: Rule | None) -> Format | None:
    """Of a backward kernel that adds to its stored result, with no wider accumulator."""
    if isinstance(rule, Accumulate) and rule.stored_every:
        return rule.stored_every[1].format
    return rule.rounding.format if isinstance(rule, Round) and rule.stepwise else None


def repair_stored_sum(
    simulator: Simulator, node: Node, args: list[Array], value: Array
) -> Repaired | None:
    if not (format := stored_in(simulator.rules.get(node.index))):
        return None
    exact = simulator.unrounded(node, args)
    error, size = norms(value - exact)[0], norms(exact)[0]
    if not _PLAIN_ERROR * 2.0**-format.precision * size < error < np.inf:
        return None
    return Repaired(exact, Hazard("stagnation", node, float(relative_error(error, size))))


# Loops that stall. An average, an integrator or `total = total + x` is a chain of steps, each of
# which changes its operand little.


@dataclass(frozen=True)
class Stall:
    hazard: Hazard  # at the first step that rounds away. Its size is the part of them that do.
    nodes: frozenset[int]  # every rounding of the totals, which a repair takes away


@dataclass
class _Total:
    """Errors are squared norms."""

    steps: int = 0
    nodes: list[int] = field(default_factory=list)
    error: float = 0.0
    lost: dict[Node, float] = field(default_factory=dict)  # where the total stayed as it was
    counts: dict[Format, Array] = field(default_factory=dict)  # of values lost, and of all

    @property
    def stalls(self) -> bool:
        """Each step loses at most one rounding's worth, so under ten cannot cost a digit."""
        return self.steps >= DIGIT and _stagnates(sum(self.lost.values()) ** 0.5, self.error**0.5)


@dataclass(frozen=True)
class _Link:
    """A value's place in a chain, and what the total was when each format last held it."""

    total: _Total
    steps: int
    held: Mapping[Format, Array]


_Linked = tuple[Array, _Link | None]


def find_stall(excerpt: Excerpt) -> Stall | None:
    """All such totals together, since many may each do a small part of the harm."""
    simulation, simulator, totals = excerpt.figures.simulation, excerpt.simulator, list[_Total]()

    def step(node: Node, operands: list[_Linked]) -> _Linked:
        args = [value for value, _ in operands]
        value, rule = simulator.step(node, args), simulator.rules.get(node.index)
        link = _next_link(node, value, operands, totals)
        if link and isinstance(rule, Round) and rule.rounding.mode != "stochastic":
            error = (simulator.unrounded(node, args) - value).real
            link = _rounded(link, node, rule.rounding.format, value, error)
        return value, link

    given: dict[int, _Linked] = {i: (x, None) for i, x in excerpt.inputs.items()}
    evaluate(simulation.program.live, step, given, (), lambda i: (simulation.constants(i), None))
    stalled = [total for total in totals if total.stalls]
    if not stalled:
        return None
    worst = max(stalled, key=lambda total: sum(total.lost.values()))
    node = next(x for x, lost in worst.lost.items() if lost >= SMALL * max(worst.lost.values()))
    lost, count = worst.counts[simulator.rules[node.index].rounding.format]
    nodes = frozenset(index for total in stalled for index in total.nodes)
    return Stall(Hazard("stagnation", node, float(lost / count)), nodes)


def _next_link(
    node: Node, value: Array, operands: list[_Linked], totals: list[_Total]
) -> _Link | None:
    """A chain that starts here joins the `totals`."""
    if node.primitive.copies or node.op == "select":
        return max((x for _, x in operands if x), key=lambda link: link.steps, default=None)
    updates = node.primitive.elementwise and node.kind in (Kind.ADDITION, Kind.PRODUCT)
    if not updates or node.integer:
        return None
    for operand, link in operands:
        if _is_near(value, operand):
            if link is None:
                totals.append(_Total())
                link = _Link(totals[-1], 0, {})
            link.total.steps = max(link.total.steps, link.steps + 1)
            return replace(link, steps=link.steps + 1)
    return None


def _is_near(value: Array, operand: Array) -> bool:
    if np.shape(operand) != np.shape(value):
        return False
    return bool(norms((value - operand).real)[0] < SMALL * norms(operand.real)[0])


def _rounded(link: _Link, node: Node, format: Format, value: Array, error: Array) -> _Link:
    """Notes a rounding of the total in its record."""
    total, before = link.total, link.held.get(format)
    total.nodes.append(node.index)
    total.error += float(norms(error)[0] ** 2)
    if before is not None and np.shape(before) == np.shape(value) and error.any():
        lost = (value == before) & (error != 0)
        total.lost[node] = float(norms(np.where(lost, error, 0.0))[0] ** 2)
        total.counts[format] = total.counts.get(format, 0) + np.array([lost.sum(), lost.size])
    return replace(link, held={**link.held, format: value})


# Values that saturate. A slope such as 1 - y^2 is made of their distance from 1, which a forward
# pass seldom needs.


def repair_saturation(
    simulator: Simulator, node: Node, args: list[Array], value: Array
) -> Repaired | None:
    """Among values that are all on one side of 1 in size, some round to exactly that.

    Each is left unrounded if its distance from 1 would keep under a digit.
    """
    if not isinstance(simulator.rules.get(node.index), Round) or not node.size:
        return None
    sizes = np.abs(value.real)
    if sizes.max() != 1 and sizes.min() != 1:
        return None
    exact = simulator.unrounded(node, args).real
    if np.abs(exact).min() < 1 < np.abs(exact).max():
        return None
    lost = SMALL * np.abs(1 - np.abs(exact)) < np.abs(value.real - exact)
    if not (ones := value.real[lost & (sizes == 1)]).size:
        return None
    return Repaired(np.where(lost, exact, value), Hazard("saturation", node, float(ones.max())))


def repair_pole(
    trace: Callable[[int], Array], node: Node, args: list[Array], value: Array
) -> Repaired | None:
    """In formats with no limits, only rounding can have moved an operand out of its domain."""
    if node.integer or all_finite(value) or not all(map(all_finite, args)):
        return None
    true = trace(node.index).real
    if not (lost := ~np.isfinite(value) & np.isfinite(true)).any():
        return None
    return Repaired(np.where(lost, true, value), Hazard("invalid", node))


# Steps that magnify errors


def relative_matters(program: Program) -> set[int]:
    """Values on their way to a root, a logarithm or a denominator, such as a variance."""
    found: set[int] = set()
    for node in reversed(program.live):
        if node.primitive.has(Fact.STEEP_AT_ZERO):
            found.add(node.args[-1])
        elif node.op == "pow":
            found.add(node.args[0])
        if node.index in found:
            varying = [arg for arg in values_of(node) if not program.graph.nodes[arg].constant]
            scales = node.primitive.keeps_sizes or node.op in ("mul", "per", "sum")
            if scales or (node.op == "add" and len(varying) == 1):  # such as an epsilon
                found.update(varying)
    return found


class Magnifiers:
    """Divides a step's error by its condition number: terms / |y| for a sum, else |x f'(x) / y|.

    Row by row, so that one token cannot hide behind another. A value that only chances to be near
    zero magnifies nothing, hence the `typical` peaks.
    """

    def __init__(self, excerpt: Excerpt, typical: Mapping[int, float]) -> None:
        self._excerpt, self._trace, self._typical = excerpt, excerpt.trace, typical
        self._factors: dict[int, Array | None] = {}  # which follow from the reference alone

    def repair(self, node: Node, args: list[Array], value: Array) -> Repaired | None:
        if node.index not in self._factors:
            self._factors[node.index] = self._factor(node)
        if (factor := self._factors[node.index]) is None:
            return None
        y = self._excerpt.truth(node)
        error = deviation(value, y)
        magnified = (factor >= DIGIT) & (_row_peaks(error) > 0)
        if not magnified.any():
            return None
        code: Code = "amplification" if node.primitive.has(Fact.AMPLIFIES) else "cancellation"
        hazard = Hazard(code, node, float(np.where(magnified, factor, 0).max()))
        return Repaired(np.where(magnified, y.real + error / factor, value), hazard)

    def _factor(self, node: Node) -> Array | None:
        adds = node.kind is Kind.ADDITION or node.primitive.accumulates
        magnifies = adds or node.primitive.has(Fact.AMPLIFIES | Fact.CROSSES_ZERO)
        if not magnifies or node.integer or not node.size:
            return None
        y, xs = self._trace(node.index).real, [self._trace(arg).real for arg in node.args]
        size = np.maximum(_row_peaks(y), self._typical.get(node.index, 0.0))
        factor = np.where(size > 0, _sensitivity(node, y, xs, size) / size, 0.0)
        return factor if (factor >= DIGIT).any() else None


def _sensitivity(node: Node, y: Array, xs: list[Array], size: Array) -> Array:
    """By row, how far the result moves if its operands change by their own size."""
    if node.kind is Kind.FUNCTION:
        slope = node.primitive.slopes[0]
        assert callable(slope)
        return _row_peaks(xs[0] * slope(lambda op, *args: FUNCTIONS[op](*args), y, *xs))
    if node.kind is Kind.ADDITION:
        return reduce(np.maximum, map(_row_peaks, xs))
    terms = _row_peaks(xs[0]) * peak(xs[1]) * xs[0].shape[-1] ** 0.5  # a bound, which is cheap
    if (terms >= DIGIT * size).any():
        terms = _row_peaks(term_sizes(xs[0], xs[1]))
    return np.asarray(reduce(np.maximum, map(_row_peaks, xs[2:]), terms))


def _row_peaks(x: Array) -> Array:
    if not x.ndim or not x.size:
        return np.asarray(peak(x))
    return peaks(x, x.size // x.shape[-1])[0].reshape(*x.shape[:-1], 1)
