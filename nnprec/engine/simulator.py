"""The simulation's step: single steps are rounded, and sums are added up as a kernel would."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.rounder import Rounder
from nnprec.engine.unit_sums import unit_sums
from nnprec.graph.nodes import Node
from nnprec.numerics import float64, pairs
from nnprec.numerics.accumulation import accumulate
from nnprec.numerics.arrays import Array
from nnprec.numerics.fixed_product import fixed_product
from nnprec.numerics.formats import FLOAT32, INT32
from nnprec.numerics.narrow_product import narrow_product
from nnprec.numerics.native_product import native_product, pairwise_sum
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.numerics.running_sums import running_sums
from nnprec.numerics.stacks import as_product
from nnprec.precision.rules import Accumulate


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
        if rule.accumulator.unit:
            return unit_sums(rule, *args)
        if rule.channels > 1:
            order = np.arange(args[0].shape[-1]).reshape(rule.channels, -1).T.ravel()
            args = [args[0][..., order], args[1][..., order, :], *args[2:]]
        if len(args) == 3 and rule.accumulator.bias_first and args[2].shape[-2] == 1:
            args = _with_bias_first(*args)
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
        for quick in (fixed_product, narrow_product):
            if (total := quick(a, b, accumulator)) is not None:
                return total
        return accumulate(a, b, accumulator, self.stream(node)).total


def _with_bias_first(a: Array, b: Array, bias: Array) -> list[Array]:
    """As one more term, 1 x bias, before the others."""
    lead = np.broadcast_shapes(b.shape[:-2], bias.shape[:-2])
    first = np.broadcast_to(bias, (*lead, 1, b.shape[-1]))
    b = np.concatenate([first, np.broadcast_to(b, (*lead, *b.shape[-2:]))], -2)
    return [np.concatenate([np.ones((*a.shape[:-1], 1), a.dtype), a], -1), b]


def factors(node: Node, args: list[Array]) -> tuple[Array, Array]:
    """A sum or a dot as the product of two matrices, or the last of the running totals."""
    return (args[0], args[1]) if node.op == "dot" else as_product(args[0])
