"""A model in one precision: single steps are rounded, and sums are added up as a kernel would."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from nnprec.engine.constants import Constants
from nnprec.engine.evaluate import Values, Walk, evaluate
from nnprec.engine.program import Program
from nnprec.engine.rounder import Rounder, exact_inputs
from nnprec.graph.nodes import Node
from nnprec.numerics import float64, pairs
from nnprec.numerics.accumulation import accumulate, running_sums
from nnprec.numerics.arrays import Array, as_product
from nnprec.numerics.float64 import lift, product
from nnprec.numerics.formats import FLOAT32, INT32
from nnprec.numerics.native_product import native_product, pairwise_sum
from nnprec.numerics.quick_products import fixed_product, narrow_product
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaling import quantize
from nnprec.numerics.unit_product import Factor, unit_product
from nnprec.precision.rules import Accumulate, UnitOperand
from nnprec.precision.table import Table

_ONE = np.ones((1, 1))
_DEQUANTISING = 2.0**-22  # the relative error that float32 may have put on an element x its scale

Step = Callable[[Node, list[Array]], Array]


@dataclass(frozen=True)
class Simulator(Rounder):
    paired: frozenset[int] = frozenset()  # exact steps, for which float64 is not exact enough

    def starting_at(self, first: int) -> "Simulator":
        return replace(self, first=first)

    def step(self, node: Node, args: list[Array]) -> Array:
        rule = self.rules.get(node.index)
        if node.index in self.paired:
            return self.unrounded(node, args, paired=True)
        if isinstance(rule, Accumulate):
            return self._accumulate(node, rule, [x.real for x in args])
        return super().step(node, args)

    def method(self, node: Node) -> Hashable:
        return "paired" if node.index in self.paired else super().method(node)

    def _accumulate(self, node: Node, rule: Accumulate, args: list[Array]) -> Array:
        if node.op == "cumsum":
            return running_sums(args[0], rule.accumulator, self.stream(node), rule.native)
        if rule.before_bias and len(args) == 3:
            stored = round_array(self._accumulate(node, rule, args[:2]), rule.before_bias)
            return round_array(stored + args[2], rule.rounding)
        if rule.stored_every:
            return self._in_stored_runs(node, rule, *args)
        if rule.accumulator.unit:
            return unit_sums(rule, *args)
        if rule.channels > 1:
            order = np.arange(args[0].shape[-1]).reshape(rule.channels, -1).T.ravel()
            args = [args[0][..., order], args[1][..., order, :], *args[2:]]
        if len(args) == 3 and rule.accumulator.bias_first and args[2].shape[-2] == 1:
            args = _with_bias_first(*args)
        total = self._total(node, rule, args)
        if len(args) == 3 and rule.native:
            fits = np.broadcast_shapes(total.shape, args[2].shape) == total.shape
            total = np.add(total, args[2].astype(total.dtype), out=total if fits else None)
        elif len(args) == 3:
            total = round_array(pairs.add(total, args[2]), rule.rounding, self.stream(node, 1))
        return total

    def _in_stored_runs(self, node: Node, rule: Accumulate, a: Array, b: Array) -> Array:
        assert rule.stored_every
        (length, rounding), plain = rule.stored_every, replace(rule, stored_every=None)
        total = np.zeros(())
        for start in range(0, a.shape[-1], length):
            run = slice(start, start + length)
            part = self._accumulate(node, plain, [a[..., run], b[..., run, :]])
            total = round_array(np.add(total, part, dtype=np.float64), rounding)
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
        for quick in (fixed_product, narrow_product):
            if (total := quick(a, b, accumulator)) is not None:
                return total
        return accumulate(a, b, accumulator, self.stream(node)).total


@dataclass(frozen=True, eq=False)
class Simulation:
    """In each method, `first` is the number of the feed's first evaluation."""

    program: Program
    table: Table
    seed: int
    # `exact` means double-double, since the reference is finer than float64.
    paired: bool = field(default=False, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        """Without its constants, which belong to this process's cache."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def simulator(self) -> Simulator:
        paired = frozenset(self.table.exact if self.paired else self.table.wide)
        return Simulator(self.table.rules, self.seed, paired=paired)

    @cached_property
    def constants(self) -> Constants:
        return self.simulator.constants(self.program)

    @cached_property
    def unit_error(self) -> float:
        """The relative error of one rounding to the coarsest format that a value is held in."""
        rules = self.table.rules.values()
        formats = {rule.rounding.format for rule in rules if not isinstance(rule, Accumulate)}
        formats |= {keys.storage for keys in self.table.layers}
        return math.pow(10, -min(format.digits for format in formats))

    @cached_property
    def _routes(self) -> dict[tuple[tuple[int, ...], ...], list[Node]]:
        return {}

    def step_from(self, first: int) -> Step:
        return self.simulator.starting_at(first).step

    def step_with(self, seed: int) -> Step:
        """Takes its random draws from another seed. Constants keep theirs, and so their values."""
        steady, fresh = self.step_from(0), replace(self, seed=seed).step_from(0)
        return lambda node, args: (steady if node.constant else fresh)(node, args)

    def steps_between(self, given: Collection[int], wanted: Collection[int]) -> list[Node]:
        key = tuple(given), tuple(wanted)
        if key not in self._routes:
            needed = {node.index for node in self.program.graph.ancestors(wanted, given)}
            self._routes[key] = [node for node in self.program.live if node.index in needed]
        return self._routes[key]

    def compute(
        self, given: Mapping[int, Array], wanted: Collection[int], seed: int
    ) -> Values[Array]:
        """Runs only the steps between them. Values may be given at any node, and are not copied."""
        steps = self.steps_between(given, wanted)
        return evaluate(steps, self.step_with(seed), given, set(wanted), self.constants)

    def run(
        self, feed: Mapping[int, Array], first: int, keep: Collection[int] | None = None
    ) -> Values[Array]:
        step = self.step_from(first)
        return evaluate(self.program.live, step, exact_inputs(feed), keep, self.constants)

    def run_until(
        self, wanted: Collection[int], feed: Mapping[int, Array], first: int
    ) -> Values[Array]:
        steps = self.program.graph.ancestors(wanted)
        return evaluate(steps, self.step_from(first), exact_inputs(feed), None, self.constants)

    def walk(self, feed: Mapping[int, Array], first: int) -> Walk[Array]:
        return Walk(self.step_from(first), exact_inputs(feed), self.constants)


def _with_bias_first(a: Array, b: Array, bias: Array) -> list[Array]:
    """As one more term, 1 x bias, before the others."""
    lead = np.broadcast_shapes(b.shape[:-2], bias.shape[:-2])
    first = np.broadcast_to(bias, (*lead, 1, b.shape[-1]))
    b = np.concatenate([first, np.broadcast_to(b, (*lead, *b.shape[-2:]))], -2)
    return [np.concatenate([np.ones((*a.shape[:-1], 1), a.dtype), a], -1), b]


def factors(node: Node, args: list[Array]) -> tuple[Array, Array]:
    """A sum or a dot as the product of two matrices, or the last of the running totals."""
    return (args[0], args[1]) if node.op == "dot" else as_product(args[0])


def unit_sums(rule: Accumulate, a: Array, b: Array, bias: Array | None = None) -> Array:
    """On a matrix unit: the unit's sums, their promotion to float32, and the scales."""
    accumulator, unit, terms = rule.accumulator, rule.accumulator.unit, a.shape[-1]
    assert unit
    (left, left_scales), (right, right_scales) = map(_unscaled, rule.operands, (a, b))
    start: Array | float = 0.0
    if bias is not None and accumulator.bias_first:
        start, bias = round_array(bias, rule.rounding), None

    total, by_block = None, left_scales.shape[-1] > 1 or right_scales.shape[-2] > 1
    for first in range(0, max(terms, 1), accumulator.order.run):
        run = slice(first, first + accumulator.order.run)
        part = unit_product(
            _cut(left, slice(None), run), _cut(right, run, slice(None)), unit, start
        )
        if by_block:
            part *= _rounded(_at(left_scales, first, -1) * _at(right_scales, first, -2), rule)
        total, start = _rounded(part if total is None else part + total, rule), 0.0
    assert total is not None
    if not by_block and (left_scales is not _ONE or right_scales is not _ONE):
        total = _rounded(total * _rounded(left_scales * right_scales, rule), rule)
    return total if bias is None else _rounded(np.add(total, bias, dtype=np.float64), rule)


def redrawn_unit_sums(rule: Accumulate, a: Array, b: Array, factor: float) -> Array:
    """a @ b with another draw of the unit's errors: those that it makes on about factor x a.

    What truncation costs depends on how many bits the terms have, so the operands get no more.
    """
    a, b = lift(a), lift(b)
    left, right = map(_on_grid, rule.operands, (a * factor, b))
    total = unit_sums(rule, left, right)
    error = (total - product(left, right)) / factor
    return np.where(np.isfinite(total), product(a, b) + error, total)


def _on_grid(operand: UnitOperand, values: Array) -> Array:
    if not operand.scaling or not operand.cast:
        return round_array(values, Rounding(replace(operand.format, largest=FLOAT32.largest)))
    format, scales = operand.scaling.format, operand.scaling.grouped(operand.cast, values)
    return lift(quantize(values, format, Rounding(operand.format, saturate=True), scales, None))


def _unscaled(operand: UnitOperand, values: Array) -> tuple[Factor, Array]:
    """What the unit is given, and the scales that are left for later.

    A dynamic scale is found again from the quantised values. That fails if their largest is gone,
    as after a convolution's stride, and then they go in as they are, with no second rounding.
    """
    least = operand.format.smallest_normal
    if not operand.scaling or not operand.cast:
        return Factor(values, least), _ONE
    values = lift(values)
    scales = np.atleast_2d(operand.scaling.scales(operand.cast, values))
    if operand.scaled_inside:
        return Factor(values, least * scales), _ONE
    quotients = values / np.where(scales == 0, 1.0, scales)
    elements = round_array(quotients, Rounding(operand.format, saturate=True))
    on_grid = np.abs(elements - quotients) <= _DEQUANTISING * np.abs(elements)
    return Factor(np.where(on_grid, elements, quotients), least), scales


def _cut(factor: Factor, rows: slice, columns: slice) -> Factor:
    least = factor.least if isinstance(factor.least, float) else factor.least[..., rows, columns]
    return Factor(factor.values[..., rows, columns], least)


def _at(scales: Array, term: int, axis: int) -> Array:
    return scales.take([min(term, scales.shape[axis] - 1)], axis)


def _rounded(x: Array, rule: Accumulate) -> Array:
    if rule.rounding == Rounding(FLOAT32):
        return x.astype(np.float32)
    return round_array(x, rule.rounding)
