"""Rounds single steps as a table says. The prediction needs no more, to know a constant's error."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import count

import numpy as np

from nnprec.engine.constants import Constants
from nnprec.engine.program import Program
from nnprec.graph.movement import joined_in_runs, take_or_nan
from nnprec.graph.nodes import Node, Role
from nnprec.graph.noise import Noise
from nnprec.graph.primitives import Fact
from nnprec.numerics import double_double, float64
from nnprec.numerics.arrays import Array, is_large_float32, laid_out, with_extremes_of
from nnprec.numerics.draws import Stream, gaussian, stream_key
from nnprec.numerics.formats import FLOAT32, Format
from nnprec.numerics.native_product import Native
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaling import quantize
from nnprec.precision.interpolation import Interpolate
from nnprec.precision.rules import Accumulate, Quantize, Round, Rule, Shifted

_FLOAT32 = Rounding(FLOAT32)


@dataclass(frozen=True)
class Rounder:
    """Values are float64 arrays, or float32 where that holds them; exact inputs are paired."""

    rules: Mapping[int, Rule]
    seed: int = 0
    first: int = 0  # the number of the batch's first evaluation, which places its random draws

    def step(self, node: Node, args: list[Array]) -> Array:
        """A whole sum is rounded once."""
        rule = self.rules.get(node.index)
        if _is_float32(rule) and _is_native(node, args):
            return np.asarray(float64.FUNCTIONS[node.op](*args))
        if isinstance(rule, Interpolate):
            return rule.at(float64.lift(args[0]))
        if isinstance(rule, Round) and rule.stepwise:
            return self._added_stepwise(node, rule, args)
        paired = isinstance(rule, Round) and rule.needs_pairs
        return self.round(node, self.unrounded(node, args, paired))

    def _added_stepwise(self, node: Node, rule: Round, args: list[Array]) -> Array:
        turns = count()

        def rounded(x: Array) -> Array:
            return round_array(x, rule.rounding, self.stream(node, next(turns)))

        assert node.primitive.move
        terms, indices = float64.lift(args[0]), [x.real for x in args[1:]]
        if rule.stepwise > 1:
            terms = joined_in_runs(node, terms, indices[0], rule.stepwise)
        return node.primitive.move(node, terms, *indices, lambda a, b: rounded(a + rounded(b)))

    def constants(self, program: Program) -> Constants:
        return Constants(program, self.constant_step, self.method)

    def method(self, node: Node) -> Hashable:
        """All that a node's value depends on, besides its operands."""
        rule = self.rules.get(node.index)
        if isinstance(rule, Quantize):
            scale = None if rule.scale is None else np.append(rule.scale, rule.zero).tobytes()
            return self.seed, rule.rounding, rule.format, scale
        if isinstance(rule, Accumulate):
            kind = type(self).__name__
            stores = rule.before_bias, rule.stored_every
            return self.seed, kind, rule.accumulator, len(rule.scales), stores
        return self.seed, rule

    def unrounded(self, node: Node, args: list[Array], paired: bool = False) -> Array:
        """A step's result before its rounding, in float64 or, if `paired`, in double-double."""
        if node.op == "constant":
            value = node.value
            return double_double.lift(value) if isinstance(value, Fraction) else np.asarray(value)
        if node.op == "cast":
            return args[0]
        if node.op == "noise":
            noise: Noise = node.attrs["noise"]
            return noise.erring(args[0], gaussian(self.stream(node), args[0].shape))
        if node.primitive.has(Fact.OVERLAPS):  # summed in float64, and rounded once
            args = [float64.lift(args[0]), *args[1:]]
        if node.op == "take":
            return take_or_nan(node, args[0], args[1].real)
        if move := node.primitive.move:
            return move(node, *args)
        op = node.op
        if op == "per":  # kernels multiply by a rounded reciprocal
            op, args = ("mul", args[:2]) if node.index in self.rules else ("div", args[::2])
        if node.primitive.exact and not paired and any(map(is_large_float32, args)):
            return np.asarray(float64.FUNCTIONS[op](*map(_narrowest, args)))
        numbers = double_double if paired else float64
        return np.asarray(numbers.FUNCTIONS[op](*map(numbers.lift, args)))

    def round(self, node: Node, exact: Array) -> Array:
        rule = self.rules.get(node.index)
        if rule is None:
            return exact
        if isinstance(rule, Round) and rule.instead is not None:
            return np.full(exact.shape, rule.instead)
        if isinstance(rule, Round) and rule.extreme:
            exact = with_extremes_of(rule.rounding.format, exact, rule.extreme)
        if _is_float32(rule) and not np.iscomplexobj(exact):
            return exact.astype(np.float32)
        if isinstance(rule, Quantize):
            return self._quantize(node, rule, exact)
        stream = self.stream(node) if rule.rounding.mode == "stochastic" else None
        return round_array(exact, rule.rounding, stream, _holder_of(rule.rounding.format))

    def _quantize(self, node: Node, rule: Quantize, exact: Array) -> Array:
        if isinstance(rule, Shifted):  # powers of two scale exactly
            return round_array(exact / rule.powers, rule.rounding, self.stream(node)) * rule.powers
        scales = rule.grouped(node, exact.real)
        return quantize(exact.real, rule.format, rule.rounding, scales, self.stream(node))

    def stream(self, node: Node, *purpose: int) -> Stream:
        start = 0 if node.constant else self.first * node.size
        return Stream(stream_key(self.seed, node.index, *purpose), start)

    def constant_step(self, node: Node, args: list[Array]) -> Array:
        value = self.step(node, args)
        return laid_out(value) if node.role == Role.WEIGHTS else value


def exact_inputs(feed: Mapping[int, Array]) -> dict[int, Array]:
    """Inputs as a simulation takes them, with all the digits that they have."""
    return {i: x if np.iscomplexobj(x) else float64.lift(x) for i, x in feed.items()}


@cache
def _holder_of(format: Format) -> Native:
    return np.float32 if FLOAT32.holds(format) and not format.fixed else np.float64


def _narrowest(x: Array) -> Array:
    """A number that float32 holds does not make an exact step widen the array beside it."""
    if x.dtype == np.float32 or (x.size == 1 and x.real.astype(np.float32) == x.real):
        return x.real.astype(np.float32, copy=False)
    return float64.lift(x)


def _is_native(node: Node, args: list[Array]) -> bool:
    """The CPU's own float32 step rounds it correctly. A `per` never is, as its count is float64."""
    return node.primitive.has(Fact.IEEE) and all(x.dtype == np.float32 for x in args)


def _is_float32(rule: Rule | None) -> bool:
    return isinstance(rule, Round) and rule.rounding == _FLOAT32
