"""How each kind of step carries an exact value x and its error e, before its own rounding.

linear       f(e)
a product    Wq e + (Wq - W) x, for weights W that are stored as Wq
any other    d e, for a slope d that the step has somewhere between x and x + e
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import NODE_WORK, Program
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Kind, Reach
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.prove import intervals
from nnprec.prove.forms import Form, Term
from nnprec.prove.intervals import ZERO, Interval
from nnprec.reference.arithmetic import FLOAT64

EVERYWHERE = np.array(True)

Adjoint = Callable[[Array, Sequence[Array]], Array]  # from (weights on a result, the operands)


class Enclosed(NamedTuple):
    """One node's values, in each box."""

    exact: Form
    error: Form
    rounded: Interval  # of the simulated value, by intervals alone

    @property
    def simulated(self) -> Interval:
        return self.rounded & (self.exact.bounds + self.error.bounds)

    @property
    def between(self) -> Interval:
        """All the way from any exact value to its simulated one."""
        return self.exact.bounds | self.simulated


class Steps:
    """The rules, for one graph."""

    def __init__(self, program: Program) -> None:
        self._program, self._graph = program, program.graph
        # Of one node's values, in one box.
        self._most_rows = affordable(Allowance.PROOF_STEP, program.work, program.largest)
        self._adjoints: dict[tuple[int, str, int], Adjoint] = {}
        self.work = 0.0  # of all the tightening so far, which is most of a proof's

    def tighten(self, form: Form, where: Array) -> None:
        """Where that is affordable. Otherwise the bounds are only looser."""
        if not form.gains_by_substitution or not affordable(Allowance.PROOF, self.work + 1, 1):
            return
        where = np.broadcast_to(where, form.bounds.low.shape)
        rows = int(np.count_nonzero(where))
        if 0 < rows <= self._most_rows * len(where):
            self.work += max(rows * self._program.work, form.tighten(where) * NODE_WORK)

    def unrounded(self, node: Node, operands: Sequence[Enclosed]) -> Enclosed:
        if node.kind is Kind.IDENTITY:
            return operands[0]
        if node.primitive.decides:
            return _decision(node, operands)
        if node.op == "select":
            return self._selection(node, operands)
        if node.primitive.elementwise:
            return self._elementwise(node, operands)
        if node.primitive.indexed and not self._graph.nodes[node.args[1]].constant:
            exact, simulated = _ranges(node, operands)
            return Enclosed(Form(exact), Form(simulated - exact), simulated)
        if node.kind is Kind.CHOICE:
            return self._largest(node, *operands)
        rule = self._product if node.primitive.reach is Reach.MATRIX else self._linear
        y = rule(node, operands)
        if node.primitive.accumulates:  # where intervals forget the most
            self.tighten(y.exact, EVERYWHERE)
            self.tighten(y.error, y.error.bounds.width > SMALL * y.exact.bounds.width)
        return y

    def _linear(self, node: Node, operands: Sequence[Enclosed]) -> Enclosed:
        """A movement or a sum."""
        exact, simulated = _ranges(node, operands)
        sources = [self._graph.nodes[arg] for arg in values_of(node)]
        zeros = [Interval.of(np.zeros(source.shape)) for source in sources]
        indices = [x.exact.bounds for x in operands[len(sources) :]]

        def of(forms: Sequence[Form], known: Interval) -> Form:
            stored, terms = [*zeros, *indices], []
            for i, source in enumerate(sources):
                if source.constant:
                    stored[i] = forms[i].bounds
                else:
                    terms.append(self._through(node, i, forms[i], [*zeros, *indices]))
            return Form.sum(terms, intervals.apply(node, stored), known)

        if all(x.error.bounds.is_zero.all() for x in operands[len(sources) :]):
            error = of([x.error for x in operands], simulated - exact)
        else:  # the simulation computes other indices
            error = Form(simulated - exact)
        return Enclosed(of([x.exact for x in operands], exact), error, simulated)

    def _product(self, node: Node, operands: Sequence[Enclosed]) -> Enclosed:
        """(a + da)(b + db) - a b = da (b + db) + a db. Only weights make that linear."""
        exact, simulated = _ranges(node, operands)
        varying = [i for i, arg in enumerate(node.args) if not self._graph.nodes[arg].constant]
        bias, bias_error = ZERO, ZERO
        if len(operands) > 2:
            bias, bias_error = operands[2].exact.bounds, operands[2].error.bounds
        if varying not in ([0], [1]):
            a, b = operands[:2]
            error = intervals.apply(node, [a.error.bounds, b.simulated, bias_error])
            error += intervals.apply(node, [a.exact.bounds, b.error.bounds])
            return Enclosed(Form(exact), Form(error & (simulated - exact)), simulated)
        x, weights = operands[varying[0]], operands[1 - varying[0]]

        def times(form: Form, matrix: Interval) -> Term:
            return self._through(node, varying[0], form, [matrix, matrix])

        errors = [times(x.error, weights.rounded)]
        if not weights.error.bounds.is_zero.all():
            errors.append(times(x.exact, weights.error.bounds))
        value = Form.sum([times(x.exact, weights.exact.bounds)], bias, exact)
        return Enclosed(value, Form.sum(errors, bias_error, simulated - exact), simulated)

    def _through(self, node: Node, position: int, form: Form, others: Sequence[Interval]) -> Term:
        """A step as a linear function of one operand. The others are points."""
        before, after = others[:position], others[position + 1 :]
        bounds = intervals.apply(node, [*before, form.bounds, *after])
        if node.kind is Kind.PRODUCT:
            before, after = ([Interval.of(x.size) for x in each] for each in (before, after))
        size = intervals.apply(node, [*before, Interval.of(form.bounds.size), *after]).high
        if (key := (node.index, node.op, position)) not in self._adjoints:
            self._adjoints[key] = _adjoint(self._graph, node, position)
        adjoint, points = self._adjoints[key], [x.low for x in others]
        return Term(form, bounds, size, lambda weights, boxes: adjoint(weights, points))

    def _elementwise(self, node: Node, operands: Sequence[Enclosed]) -> Enclosed:
        places = range(len(values_of(node)))
        for i in places:  # where a slope is in doubt, the error's own size counts
            slopes = intervals.slope(node, i, [x.between for x in operands])
            if slopes.low.shape == operands[i].error.bounds.low.shape:
                self.tighten(operands[i].error, slopes.width > SMALL * slopes.size)
        exact, simulated = _ranges(node, operands)
        between, ranges = [x.between for x in operands], [x.exact.bounds for x in operands]
        parts = [(operands[i].error, intervals.slope(node, i, between), 0.0) for i in places]
        error = Form.combination(parts, ZERO, simulated - exact)
        if node.op == "maximum" and self._graph.nodes[node.args[1]].constant:
            return Enclosed(_rectified(operands[0].exact, ranges[1], exact), error, simulated)
        # f(x) = f(m) + d (x - m), about the middles m.
        start = intervals.RULES[node.op](*(Interval.of(x.middle) for x in ranges))
        about = [
            (operands[i].exact, intervals.slope(node, i, ranges), ranges[i].middle) for i in places
        ]
        return Enclosed(Form.combination(about, start, exact), error, simulated)

    def _selection(self, node: Node, operands: Sequence[Enclosed]) -> Enclosed:
        """With the condition c and its simulation s, e = s da + (1 - s) db + (s - c)(a - b)."""
        exact, simulated = _ranges(node, operands)
        condition, a, b = operands
        c, s = condition.exact.bounds, condition.simulated
        decided = c.is_nonzero | c.is_zero
        both = decided & (s.is_nonzero | s.is_zero)

        def of(parts: Sequence[tuple[Form, Array]], rest: Interval, known: Interval) -> Form:
            weighted = [(form, Interval.of(x), 0.0) for form, x in parts if x.any()]
            return Form.combination(weighted, rest, known)

        value = of([(a.exact, c.is_nonzero), (b.exact, c.is_zero)], exact.where(~decided, 0), exact)
        changed = np.where(both, s.is_nonzero.astype(float) - c.is_nonzero, 0.0)
        parts = [(a.error, both & s.is_nonzero), (b.error, both & s.is_zero)]
        parts += [(a.exact, changed), (b.exact, -changed)]
        either = a.error.bounds | b.error.bounds
        in_doubt = either.where(condition.error.bounds.is_zero, simulated - exact)
        return Enclosed(value, of(parts, in_doubt.where(~both, 0), simulated - exact), simulated)

    def _largest(self, node: Node, x: Enclosed) -> Enclosed:
        """The error of a row's maximum lies between those of the values that may be the largest."""
        exact, simulated = _ranges(node, [x])
        may_win = (x.exact.bounds.high >= exact.low) | (x.simulated.high >= simulated.low)
        sure = may_win.sum(-1, keepdims=True) == 1
        self.tighten(x.error, may_win & ~sure)
        leads = np.arange(may_win.shape[-1]) == x.exact.bounds.low.argmax(-1, keepdims=True)
        errors = Interval(
            np.where(may_win, x.error.bounds.low, np.inf).min(-1, keepdims=True),
            np.where(may_win, x.error.bounds.high, -np.inf).max(-1, keepdims=True),
        )

        def summed(form: Form, lower: Array, offset: Interval, known: Interval) -> Form:
            each = form.between(lower, leads & sure, ZERO, form.bounds.where(leads, 0) | ZERO)
            total = self._through(replace(node, op="sum"), 0, Form.sum([each]), [])
            return Form.sum([total._replace(bounds=Interval.of(math.nan))], offset, known)

        # The leader is always a lower bound.
        above = Interval(np.zeros_like(exact.low), np.where(sure, 0.0, exact.high))
        error = summed(x.error, leads & sure, errors.where(~sure, 0), errors & (simulated - exact))
        return Enclosed(summed(x.exact, leads, above, exact), error, simulated)


def _ranges(node: Node, operands: Sequence[Enclosed]) -> tuple[Interval, Interval]:
    """Of the exact result and of the unrounded one, by intervals alone."""
    exact = intervals.apply(node, [x.exact.bounds for x in operands])
    return exact, intervals.apply(node, [x.simulated for x in operands])


def _decision(node: Node, operands: Sequence[Enclosed]) -> Enclosed:
    exact, simulated = _ranges(node, operands)
    erring = np.asarray(sum(x.error.bounds.size for x in operands) != 0)
    return Enclosed(Form(exact), Form((simulated - exact).where(erring, 0)), simulated)


def _rectified(x: Form, floor: Interval, known: Interval) -> Form:
    """max(x, floor) is under its chord, and above x or the floor: whichever it is nearer to."""
    low, high = x.bounds.low - floor.high, x.bounds.high - floor.high
    upper = np.clip(np.nan_to_num(high / (high - low), nan=1.0), 0.0, 1.0)
    lower = np.where(low + high > 0, 1.0, 0.0)
    gap = upper * np.maximum(-low, 0.0)
    offset = Interval((1 - lower) * floor.low, (1 - upper) * floor.high + gap)
    return Form.sum([x.between(lower, upper, offset, known)])


def _adjoint(graph: Graph, node: Node, position: int) -> Adjoint:
    """A linear step's own backward pass."""
    builder = Builder()
    args = [builder.emit("input", (), graph.nodes[arg].shape) for arg in node.args]
    result = builder.emit(node.op, args, node.shape, **node.attrs)
    seed = builder.emit("input", (), node.shape)
    gradient = backward(builder, {result.node.index: seed}, [position])[position].node.index
    steps = builder.finish({}).ancestors([gradient])

    def adjoint(weights: Array, operands: Sequence[Array]) -> Array:
        given = {**dict(enumerate(operands)), seed.node.index: weights}
        return evaluate(steps, FLOAT64.step, given)[gradient]

    return adjoint
