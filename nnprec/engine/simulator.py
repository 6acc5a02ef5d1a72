"""The simulation's step: compute exactly enough, then round as the table says."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from nnprec.graph.movement import MOVEMENT, OVERLAPPING
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import ACCUMULATIONS
from nnprec.numerics import double_double, float64, pairs
from nnprec.numerics.accumulation import accumulate
from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.draws import Stream, gaussian, stream_key
from nnprec.numerics.extremes import with_extremes_of
from nnprec.numerics.formats import FLOAT32, INT32
from nnprec.numerics.narrow_product import narrow_product
from nnprec.numerics.native_product import native_product, pairwise_sum
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.numerics.running_sums import running_sums
from nnprec.numerics.scaling import block_scales, quantize
from nnprec.numerics.stacks import as_product
from nnprec.precision.table import Accumulate, Quantize, Round, Rule

_NATIVE = frozenset({"add", "sub", "mul", "div", "sqrt"})  # which the CPU rounds correctly
_FLOAT32 = Rounding(FLOAT32)


@dataclass(frozen=True)
class Simulator:
    """Values are float64 arrays, or float32 where that is their format; exact inputs are paired."""

    rules: Mapping[int, Rule]
    seed: int = 0
    first: int = 0  # the number of the batch's first evaluation, which places its random draws

    def starting_at(self, first: int) -> "Simulator":
        return replace(self, first=first)

    def step(self, node: Node, args: list[Array]) -> Array:
        rule = self.rules.get(node.index)
        if isinstance(rule, Accumulate):
            return self._accumulate(node, rule, args)
        if node.op in _NATIVE and _is_float32(rule) and all(x.dtype == np.float32 for x in args):
            return np.asarray(float64.FUNCTIONS[node.op](*args))
        paired = isinstance(rule, Round) and rule.needs_pairs
        return self.round(node, self.unrounded(node, args, paired))

    def constant_step(self, node: Node, args: list[Array]) -> Array:
        """Keeps weights in float32 where that is exact, as the float32 kernel wants them."""
        value, rule = self.step(node, args), self.rules.get(node.index)
        if node.role != Role.WEIGHTS:
            return value
        narrow = isinstance(rule, Quantize) or (rule and FLOAT32.holds(rule.rounding.format))
        return contiguous(value, np.float32 if narrow else value.dtype)

    def unrounded(self, node: Node, args: list[Array], paired: bool = False) -> Array:
        """A step's result before its rounding, in float64 or, if `paired`, in double-double."""
        if node.op == "constant":
            value = node.value
            return double_double.lift(value) if isinstance(value, Fraction) else np.asarray(value)
        if node.op == "cast":
            return args[0]
        if node.op == "noise":
            draws = gaussian(self.stream(node), args[0].shape)
            return pairs.add(args[0], node.attrs["noise"].std_at(args[0]) * draws)
        if node.op in OVERLAPPING:  # summed in float64, and rounded once
            args = [float64.lift(args[0]), *args[1:]]
        if node.op == "take":
            return _take(node, *args)
        if node.op in MOVEMENT:
            return MOVEMENT[node.op](node, *args)
        op, args = ("mul", args[:2]) if node.op == "per" else (node.op, args)
        numbers = double_double if paired else float64
        return np.asarray(numbers.FUNCTIONS[op](*map(numbers.lift, args)))

    def round(self, node: Node, exact: Array) -> Array:
        rule = self.rules.get(node.index)
        if rule is None:
            return exact
        if isinstance(rule, Round) and rule.extreme:
            exact = with_extremes_of(rule.rounding.format, exact, rule.extreme)
        if _is_float32(rule) and not np.iscomplexobj(exact):
            return exact.astype(np.float32)
        stream = self.stream(node) if rule.rounding.mode == "stochastic" else None
        if isinstance(rule, Quantize):
            exact = float64.lift(exact)
            scales = block_scales(exact, rule.format, node.attrs["axis"], np.asarray(rule.scale))
            return quantize(exact, rule.rounding, scales, stream)
        return round_array(exact, rule.rounding, stream)

    def stream(self, node: Node, *purpose: int) -> Stream:
        start = 0 if node.constant else self.first * node.size
        return Stream(stream_key(self.seed, node.index, *purpose), start)

    def _accumulate(self, node: Node, rule: Accumulate, args: list[Array]) -> Array:
        if node.op == "cumsum":
            return running_sums(args[0], rule.accumulator, self.stream(node), rule.native)
        total = self._total(node, rule, args)
        if len(args) == 3 and rule.native:
            total += args[2].astype(total.dtype)
        elif len(args) == 3:
            total = round_array(pairs.add(total, args[2]), rule.rounding, self.stream(node, 1))
        return total

    def _total(self, node: Node, rule: Accumulate, args: list[Array]) -> Array:
        """Before any bias, from the quickest kernel that gives the rule's bits."""
        (a, b), accumulator = factors(node, args), rule.accumulator
        if rule.scales:
            left, right = rule.scales
            whole = float64.FUNCTIONS["dot"](np.rint(a / left), np.rint(b / right))
            return np.asarray(round_array(whole, Rounding(INT32)) * (left * right))
        if rule.native:
            dtype = np.float32 if rule.rounding.format == FLOAT32 else np.float64
            if accumulator.order.tree:
                return pairwise_sum(a, dtype)
            return native_product(a, b, accumulator.order.run, dtype)
        total = narrow_product(a, b, accumulator)
        return accumulate(a, b, accumulator, self.stream(node)).total if total is None else total


def _take(node: Node, table: Array, indices: Array) -> Array:
    """An index that rounding takes out of range would crash a runtime, so it gives NaN."""
    inside = (indices >= -table.shape[-2]) & (indices < table.shape[-2])
    rows = MOVEMENT["take"](node, table, np.where(inside, indices, 0))
    return rows if inside.all() else np.where(inside[..., None], rows, np.nan)


def _is_float32(rule: Rule | None) -> bool:
    return isinstance(rule, Round) and rule.rounding == _FLOAT32


def factors(node: Node, args: list[Array]) -> tuple[Array, Array]:
    """A sum or a dot as the product of two matrices, or the last of the running totals."""
    assert node.op in ACCUMULATIONS
    return (args[0], args[1]) if node.op == "dot" else as_product(args[0])


def exact_inputs(feed: Mapping[int, Array]) -> dict[int, Array]:
    """Inputs as the simulation takes them, with all the digits that they have."""
    return {i: x if np.iscomplexobj(x) else float64.lift(x) for i, x in feed.items()}
