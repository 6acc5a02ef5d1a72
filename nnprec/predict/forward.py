"""Carries every step's error to each later layer, through the derivatives."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from nnprec.engine.evaluate import Walk
from nnprec.graph.nodes import Node, Trait
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import FUNCTIONS
from nnprec.numerics.norms import norms
from nnprec.numerics.rules import Rounding
from nnprec.precision.rules import Quantize, Round
from nnprec.predict.derivatives import at_singularities, push, push_secant
from nnprec.predict.probes import Probes
from nnprec.predict.roundings import LocalError
from nnprec.predict.steps import StepErrors
from nnprec.reference.judged import JudgedStage, JudgedValues

_ENOUGH_SAMPLES = 16  # to show that a value hardly varies

Error = Array | None  # (probes, evaluations, *shape), or a constant's own shape


class ErrorProbes:
    """An integer's error is how the probes change it, and None where they do not."""

    def __init__(self, steps: StepErrors, probes: Probes, inputs: Mapping[int, Array]) -> None:
        self.norms: dict[int, Array] = {}  # of each judged node: (probes, samples)
        self.decided: set[int] = set()  # the steps at which a changed decision outweighs the rest
        self._steps, self._probes = steps, probes
        self._coarse = steps.is_coarse
        self._walk: Walk[Error] = Walk(self._step, dict.fromkeys(inputs), self._stored)

    def advance(self, found: JudgedStage) -> None:
        self._peaks = found.peaks
        self._walk.advance(found.stage, found.judged, partial(self._see, found.judged))

    def close(self) -> None:
        del self._walk

    def _stored(self, index: int) -> Error:
        return self._steps.of_constant(index, self._probes.dtype)

    def _see(self, values: Mapping[int, JudgedValues], index: int, error: Error) -> None:
        judged, count = values[index], len(self._probes.numbers)
        if error is None:
            self.norms[index] = np.zeros((count, judged.samples))
        else:
            rows = judged.probe_norms(judged.without_left_out(error))
            self.norms[index] = np.broadcast_to(rows, (count, judged.samples))

    def _step(self, node: Node, errors: list[Error]) -> Error:
        if node.constant:
            return self._stored(node.index)
        errs = node.kind is Kind.IDENTITY or node.index in self._steps.table.rules
        if Trait.SEAMLESS in node.traits or (not errs and all(e is None for e in errors)):
            return None
        values, nodes = self._steps.values, self._steps.program.graph.nodes
        y, xs = values(node.index).real, [values(arg).real for arg in node.args]
        if node.primitive.decides and not all(nodes[i].integer for i in node.args):
            return self._decide(node, y, xs, errors)
        changed = [e if nodes[i].integer else None for i, e in zip(node.args, errors, strict=True)]
        errors = [None if nodes[i].integer else e for i, e in zip(node.args, errors, strict=True)]
        error = (push_secant if self._coarse else push)(node, y, xs, errors, self._probes.dtype)
        if node.primitive.has(Fact.STEEP_AT_ZERO) and not node.integer:
            tiny = math.sqrt(self._steps.table.layers[node.layer].storage.smallest_normal)
            error = at_singularities(node, y, xs, errors, error, tiny)
        if node.op == "select" and not node.integer and changed[0] is not None and changed[0].any():
            jump = self._jump(node, changed[0], xs[1:], errors[1:])
            error = jump if error is None else error + jump
        elif any(each is not None and each.any() for each in changed):
            self.decided.add(node.index)
        return None if node.integer else self._with_own(node, error, y)

    def _jump(self, node: Node, changes: Array, xs: list[Array], errors: list[Error]) -> Array:
        """What a changed condition adds. At a mere kink, that is less than the branches' errors."""
        da, db = (np.zeros(()) if error is None else error for error in errors)
        jump = np.where(changes != 0, changes * (xs[0] - xs[1] + (da - db)), 0.0)
        if not norms(jump)[0] <= norms(np.broadcast_to(abs(da) + abs(db), jump.shape))[0]:
            self.decided.add(node.index)
        return jump

    def _with_own(self, node: Node, error: Error, y: Array) -> Error:
        own = self._steps.own(node, self._peaks)
        if own is None:
            shape = (len(self._probes.numbers), *y.shape)
            return error if error is None or error.shape == shape else np.broadcast_to(error, shape)
        if node.op == "noise":
            own = LocalError(own.mean, np.broadcast_to(own.std, y.shape))
            return self._probes.spread_out(node, own, node.attrs["noise"].is_random)
        if node.op == "cumsum":
            gathered = self._probes.disturbed(node, None, own).cumsum(-1)
            return gathered if error is None else np.asarray(error + gathered)
        disturbed = self._probes.disturbed(node, error, own)
        rule = self._steps.table.rules.get(node.index)
        if not isinstance(rule, Round | Quantize) or not _is_repeatable(rule.rounding):
            return disturbed
        if (steady := self._steady(node, y, np.broadcast_to(own.std, y.shape))).any():
            rounded = self._steps.rounder.round(node, y if error is None else y + error)
            return np.where(steady, rounded - y, disturbed)
        return disturbed

    def _steady(self, node: Node, y: Array, std: Array) -> Array:
        """The values that stay within a last place from sample to sample, and so round alike."""
        if len(y) < 2:
            return np.array(False)
        if len(y) >= _ENOUGH_SAMPLES:
            some = slice(None, None, len(y) // _ENOUGH_SAMPLES)
            return np.asarray(np.ptp(y[some], axis=0) < math.sqrt(12) * std[some].max(0))
        # Among a few samples only equality tells, as of a sentence's first token.
        return np.asarray((y == np.roll(y, 1, 0)) & (std > 0))

    def _decide(self, node: Node, y: Array, xs: list[Array], errors: list[Error]) -> Error:
        """A comparison or a floor has no error, unless the probes change it."""
        shifts = [0.0 if error is None else error for error in errors]
        if node.op == "equal":  # which also changes if its operands cross
            gap = np.nan_to_num(xs[0] - xs[1])
            erring = np.nan_to_num(gap + (shifts[0] - shifts[1]))
            steady = np.isinf(xs[0]) & (y != 0)  # as the score of a query that sees no key is
            change = np.where((np.sign(erring) != np.sign(gap)) & ~steady, 1 - 2 * y, 0.0)
        else:
            change = FUNCTIONS[node.op](*map(np.add, xs, shifts)) - y
        if not np.nan_to_num(change).any():
            return None
        if not node.integer:
            self.decided.add(node.index)
        return np.broadcast_to(change, (len(self._probes.numbers), *y.shape))


def _is_repeatable(rounding: Rounding) -> bool:
    """Whether a probe can round a value in float64 just as the simulation does."""
    return rounding.mode != "stochastic" and not rounding.format.needs_pairs
