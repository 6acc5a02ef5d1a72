"""The error that each step of a graph makes by itself, under one table."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import SMALL_CONSTANT, Program
from nnprec.engine.rounder import Rounder
from nnprec.graph.flow import downstream, origin
from nnprec.graph.nodes import Node, Role, Trait
from nnprec.graph.noise import Noise
from nnprec.graph.passes import backward_nodes, gradient_nodes
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.native_product import Native
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.interpolation import Interpolate
from nnprec.precision.rules import Accumulate, Quantize, Round
from nnprec.precision.table import Table
from nnprec.predict.roundings import LocalError, level_error, rounding_error, with_constant_term
from nnprec.predict.sums import dot_error, fixed_dot_error, running_errors, sum_error
from nnprec.predict.unit_sums import unit_dot_error
from nnprec.reference.masks import VANISHING

_ZERO = np.zeros(())
_NEGLIGIBLE = 12  # a step with this many more bits than its layer's result adds nothing to it


class StepErrors:
    """For one batch, whose reference `values` gives."""

    def __init__(
        self, program: Program, table: Table, seed: int, values: Callable[[int], Array]
    ) -> None:
        self.program, self.table, self.values = program, table, values
        self._graph, self.rounder = program.graph, Rounder(table.rules, seed)

    @cached_property
    def is_coarse(self) -> bool:
        """Some errors are too large for a slope, and none too small for a difference in float64."""
        formats = self.table.formats
        wide = any(keys.storage.needs_pairs for keys in self.table.layers)
        quantised = any(
            x.role == Role.CODES or Trait.RESTORED in x.traits for x in self._graph.nodes
        )
        coarse = any(format.is_coarse for format in formats) or (self.table.converted and quantised)
        return coarse and not wide

    @cached_property
    def backward(self) -> set[int]:
        return backward_nodes(self._graph)

    @cached_property
    def seeds(self) -> set[int]:
        """The first gradients, such as a mean's 1/N, which no value of the samples has reached."""
        nodes, gradients = self._graph.nodes, gradient_nodes(self._graph)
        varying = {x.index for x in nodes if not (x.constant or x.integer)} - gradients
        return gradients - downstream(nodes, varying)

    def of_constant(self, index: int, dtype: Native) -> Array | None:
        """All the error that a constant has gathered, which is known."""
        node = self._graph.nodes[index]
        if node.args and node.integer:  # such as the flag that picks a dtype's own kernels
            change = deviation(self._constants[index], self.values(index))
            return change if change.any() else None
        if not node.args or (index in self.program.frozen and self.maker(index) is None):
            return None
        rounded, exact = self._constants[index], self.values(index)
        if node.size > SMALL_CONSTANT and not np.iscomplexobj(exact):  # spare a copy in float64
            error = np.subtract(rounded, exact, out=np.empty_like(rounded, dtype))
            if np.isfinite(error.sum()):
                return np.asarray(error)
        return deviation(rounded, exact)

    def maker(self, index: int) -> int | None:
        """The last step that rounded a frozen constant."""
        node = origin(self._graph, index)
        while node.args and node.index not in self.table.rules:
            node = origin(self._graph, max(node.args, key=lambda i: self._graph.nodes[i].size))
        return node.index if node.args else None

    def own(self, node: Node, peaks: Mapping[int, Array]) -> LocalError | None:
        """For a `cumsum`, of each addition. `peaks` are the reference's, by node."""
        rule, y = self.table.rules.get(node.index), self.values(node.index)
        if node.op == "noise":
            return LocalError(*node.attrs["noise"].moments(y))
        if node.role == Role.TWIN and self.table.converted:
            return _converted(self.values(node.args[0]), y)
        if rule is None or not node.size:
            return None
        if node.constant:
            args = [self._constants[arg] for arg in node.args]
            exact = self.rounder.unrounded(node, args, rule.rounding.format.needs_pairs)
            return LocalError(deviation(self._constants[node.index], exact), _ZERO)
        if isinstance(rule, Interpolate):
            return _interpolated(rule, self.values(node.args[0]), y)
        if isinstance(rule, Quantize):
            return _quantised(node, rule, y.real)
        if isinstance(rule, Accumulate) and rule.before_bias:  # which dwarfs the sum's own error
            return rounding_error(y.real - self.values(node.args[2]).real, rule.before_bias)
        if isinstance(rule, Accumulate) and rule.stored_every:
            length, rounding = rule.stored_every
            earlier = -(-self._graph.nodes[node.args[0]].shape[-1] // length) - 1
            mean, std = rounding_error(y.real, rounding)  # on average a total has half y's square
            return LocalError(mean, std * (earlier / 2) ** 0.5)
        unit = rule.accumulator.unit if isinstance(rule, Accumulate) else None
        coarsest = unit.result if unit else rule.rounding
        if node.op != "cast" and self._is_negligible(node, coarsest, peaks[node.index]):
            return None
        if isinstance(rule, Accumulate):
            return None if rule.scales else self._accumulated(node, rule, y)
        if rule.stepwise:  # no formula knows which terms meet, so the reference's own are added
            added = self.rounder.step(node, [*map(self.values, node.args)])
            return LocalError(deviation(added, y), _ZERO)
        if node.role == Role.PARAMETER or rule.extreme:  # rows of a stored table
            return LocalError(deviation(self.rounder.round(node, y), y), _ZERO)
        if node.role == Role.INPUT:
            noise: Noise = self._graph.nodes[node.args[0]].attrs.get("noise", Noise())
            # What is stored is a level, which the format may hold exactly.
            return _stored_input(noise.quantized(y), rule.rounding, noise.is_random)
        return self._rounded(node, rule, y)

    @cached_property
    def _constants(self) -> Mapping[int, Array]:
        steps = [node for node in self.program.live if node.constant]
        return evaluate(steps, self._constant_step, {}, None, self.rounder.constants(self.program))

    def _constant_step(self, node: Node, args: list[Array]) -> Array:
        rule = self.table.rules.get(node.index)
        if node.op != "cumsum" or not isinstance(rule, Accumulate):
            return self.rounder.step(node, args)
        drift = running_errors(args[0].real.astype(float), rule.rounding)[0].cumsum(-1)
        return self.rounder.round(node, self.rounder.unrounded(node, args) + drift)

    def _is_negligible(self, node: Node, rounding: Rounding, peaks: Array) -> bool:
        format, stored = rounding.format, self.table.layers[node.layer].storage
        least = format.smallest_normal * 2.0**format.precision
        in_range = ((peaks == 0) | (peaks > least)).all() and peaks.max() < format.largest
        finer = format.precision >= stored.precision + _NEGLIGIBLE and not format.fixed
        return bool(finer and in_range)

    def _accumulated(self, node: Node, rule: Accumulate, y: Array) -> LocalError | None:
        a, *others = (self.values(arg).real for arg in node.args)
        bias = others[1] if len(others) > 1 else None
        if rule.accumulator.unit:
            return unit_dot_error(a, others[0], y.real, rule, bias is not None)
        if node.op == "dot" and rule.rounding.format.fixed:
            step = self.table.steps.get(node.index, 0.0)
            return fixed_dot_error(a, others[0], y.real, rule.accumulator, step)
        if node.op == "dot":
            return dot_error(a, others[0], y.real, bias, rule.accumulator)
        if node.op == "sum":
            return sum_error(a, rule.accumulator)
        # In runs or in a tree, a total goes through only a part of the earlier roundings.
        order, count = rule.accumulator.order, a.shape[-1]
        if order.tree:  # which adds terms of like size, so none is absorbed
            (mean, std), steps = rounding_error(y, rule.rounding), np.log2(count + 1)
        else:
            (mean, std), steps = running_errors(a, rule.rounding), order.run + count / order.run
        part = min(steps / count, 1.0)
        return LocalError(mean * part, std * part**0.5)

    def _rounded(self, node: Node, rule: Round, y: Array) -> LocalError:
        """Anchors are in the same format: a step's operands, or what a result's layer read."""
        if rule.rounding.format.fixed:
            return rounding_error(y, rule.rounding, step=self.table.steps.get(node.index, 0.0))
        if node.role != Role.RESULT and not node.primitive.elementwise:
            return rounding_error(y, rule.rounding)
        step, operands, blur = node, node.args[:2], 0.0
        if node.role:
            step, keys = self._graph.nodes[node.args[0]], self.table.layers[node.layer]
            operands = self._reads(step)[:2]
            blur = 2.0 ** (keys.storage.precision - keys.compute.precision - 1)
        summed = step.op in ("add", "sub") and set(operands) == set(step.args)
        error = rounding_error(y, rule.rounding, [*map(self.values, operands)], summed, blur)
        constant = [self._graph.nodes[index].constant for index in operands]
        if summed and constant == [False, True] and rule.rounding.mode == "nearest_even":
            sign = -1.0 if step.op == "sub" and step.args[1] == operands[1] else 1.0
            term, other = sign * self._constants[operands[1]].real, self.values(operands[0]).real
            return with_constant_term(error, y.real, other, term, rule.rounding.format)
        return error

    def _reads(self, step: Node) -> tuple[int, ...]:
        """What a layer read, and passed to a step value by value. Those that vary come first."""
        nodes, seen, todo = self._graph.nodes, set[int](), [step.index]
        while todo:
            node = nodes[todo.pop()]
            if node.index not in seen and node.primitive.elementwise and not node.integer:
                todo += node.args
            seen.add(node.index)
        reads = (i for i in seen if origin(self._graph, i).role in (Role.READ, Role.PARAMETER))
        return tuple(sorted(reads, key=lambda index: (nodes[index].constant, index)))


def _quantised(node: Node, rule: Quantize, y: Array) -> LocalError:
    found = rule.grouped(node, y)
    scales, zero = found.spread(found.step, y), found.spread(found.zero, y)
    elements = y / np.where(scales == 0, 1.0, scales) + zero
    if levels := rule.format.levels:
        mean, std = level_error(elements, levels)
    else:
        mean, std = rounding_error(elements, rule.rounding)
    return LocalError(np.where(scales == 0, -y, mean * scales), std * np.abs(scales))


def _interpolated(rule: Interpolate, x: Array, y: Array) -> LocalError:
    """The entries and the chords are known, and so is the error at the reference's own operand."""
    return LocalError(deviation(rule.at(x.real), y), _ZERO)


def _converted(value: Array, original: Array) -> LocalError:
    """A converter may clamp a mask, and then no probe could carry so large a difference."""
    masked = (value.real < -VANISHING) & (original.real < 2 * value.real)
    return LocalError(np.where(masked, 0.0, deviation(value, original)), _ZERO)


def _stored_input(x: Array, rounding: Rounding, noisy: bool) -> LocalError:
    """Equal values err alike, so where one repeats its neighbour, its error is known."""
    mean, std = rounding_error(x, rounding)
    if noisy or rounding.mode == "stochastic":
        return LocalError(mean, std)
    repeats = np.zeros(x.shape, bool)
    for axis in {0, x.ndim - 1}:
        if x.shape[axis] > 1:
            repeats |= x == np.roll(x, 1, axis)
    if not repeats.any():
        return LocalError(mean, std)
    known = deviation(round_array(x, rounding), x)
    return LocalError(np.where(repeats, known, mean), np.where(repeats, 0.0, std))
