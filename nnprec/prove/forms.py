"""Quantities that lie between two linear functions of earlier ones, in each of a batch of boxes.

Intervals alone forget that values share their causes, and so grow with every layer. A `Form`
remembers. To bound one of its values, its upper function is put in its place, then those of the
forms in that, and so on back to the inputs and the roundings. Only there are intervals taken.

Arrays are (boxes, *shape) or, while a bound is sought, (rows, *shape), with a box for each row.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, Shape, contiguous
from nnprec.numerics.jit import kernel, statistic
from nnprec.prove.intervals import ZERO, Interval

# Substituting is done in float64, where each sum errs by at most its length x 2^-53 of its terms'
# sizes. Every form is widened by this part of those, which covers sums of up to 2^22 terms.
_SLACK = 2.0**-30
_ROW_VALUES = 2**17  # of the weights in one substitution, which the CPU's cache then holds
_DEPTH = 256  # forms in one substitution, so that a long recurrence takes only linear time

_numbers = count()


class Term(NamedTuple):
    form: Form
    bounds: Interval  # of its value
    size: Array  # of the parts that this is a sum of
    back: Callable[[Array, Array], Array]  # from (weights on the term, boxes) to those on its form
    offset: Interval = ZERO  # by which it may lie off its linear functions


@dataclass(eq=False)
class Form:
    bounds: Interval
    terms: Sequence[Term] = ()
    offset: Interval | None = None  # that is added to the terms, if there are any
    is_constant: bool = False  # its arrays then have no axis of boxes
    influence: Array | None = None  # of an input: each value's part in the widths of later ones

    def __post_init__(self) -> None:
        self._number = next(_numbers)  # a form is made after all those in its terms

    @property
    def ends(self) -> Interval:
        """What it adds to its terms."""
        return self.offset or self.bounds

    @property
    def gains_by_substitution(self) -> bool:
        return any(term.form.terms for term in self.terms)

    @classmethod
    def sum(
        cls, terms: Sequence[Term], offset: Interval = ZERO, known: Interval | None = None
    ) -> Form:
        """`known` bounds may be tighter than those of the terms."""
        bounds = sum((term.bounds for term in terms), offset)
        if known:
            bounds &= known
        if not terms:
            return cls(bounds)
        offset = sum((term.offset for term in terms if term.offset is not ZERO), offset)
        slack = _SLACK * sum((term.size for term in terms), offset.size)
        offset = Interval(offset.low - slack, offset.high + slack)
        return cls(bounds, terms, _full(offset, bounds.low.shape))

    @classmethod
    def combination(
        cls,
        parts: Sequence[tuple[Form, Interval, Array | float]],
        offset: Interval,
        known: Interval,
    ) -> Form:
        """offset + the sum of d (x - m), over parts (x, slopes d, m).

        Where a slope has no bound, as a square root's at 0, all that is left is what is `known`.
        """
        moving = [(x, d, m) for x, d, m in parts if not (x.bounds - m).is_zero.all()]
        steep = ~np.isfinite(sum(d.width for _, d, _ in moving))
        terms = []
        for x, d, m in moving:
            if x.is_constant:
                offset += d * (x.bounds - m)
            else:
                terms.append(x.times(d.where(~steep, 0), known.low.shape, m))
        return cls.sum(terms, offset.where(~steep, known), known)

    def itself(self) -> Term:
        return Term(self, self.bounds, self.bounds.size, lambda weights, boxes: weights)

    def times(self, slopes: Interval, shape: Shape, about: Array | float = 0.0) -> Term:
        """d (x - about), for any d among the slopes, broadcast to the shape of (boxes, *node).

        Above, that is max(d.low x, d.high x), which is convex, and so under its chord.
        """
        x = self.bounds - about if np.any(about) else self.bounds
        above_zero = np.clip(np.nan_to_num(x.high / x.width, nan=1.0), 0.0, 1.0)
        turn = slopes.width * above_zero
        lower, upper = slopes.high - turn, slopes.low + turn
        gap = turn * np.maximum(-x.low, 0.0)
        offset = Interval(-gap - lower * about, gap - upper * about)
        return self.between(lower, upper, offset, _full(slopes * x, shape))

    def between(self, lower: Array, upper: Array, offset: Interval, bounds: Interval) -> Term:
        """A value from lower x + offset.low to upper x + offset.high, with these bounds."""
        shape, own = bounds.low.shape, self.bounds.low.shape
        slopes = _full(Interval(lower, upper), shape).each(_by_box)
        shared = tuple(axis for axis in range(1, len(own)) if own[axis] != shape[axis])

        def back(weights: Array, boxes: Array) -> Array:
            scaled = np.empty(weights.shape)
            _scale_into(_by_box(scaled), _by_box(weights), boxes, slopes.low, slopes.high)
            return np.asarray(scaled.sum(shared, keepdims=True)) if shared else scaled

        size = np.maximum(np.abs(lower), np.abs(upper)) * self.bounds.size + offset.size
        return Term(self, bounds, size, back, offset)

    def tighten(self, where: Array) -> int:
        """Bounds these values by substitution. Returns how many forms that visited."""
        shape = self.bounds.low.shape
        low, high = (np.array(_by_box(x)) for x in (self.bounds.low, self.bounds.high))
        chosen = np.argwhere(_by_box(np.broadcast_to(where, shape)))
        most, visits = max(_ROW_VALUES // (2 * low.shape[1]), 1), 0
        for start in range(0, len(chosen), most):
            boxes, places = chosen[start : start + most].T
            weights = np.zeros((2, len(boxes), low.shape[1]))
            weights[:, np.arange(len(boxes)), places] = [[1.0], [-1.0]]
            tops, visited = self._highest(weights.reshape(-1, *shape[1:]), np.tile(boxes, 2))
            visits += visited
            high[boxes, places] = np.fmin(high[boxes, places], tops[: len(boxes)])
            low[boxes, places] = np.fmax(low[boxes, places], -tops[len(boxes) :])
        self.bounds = Interval(low.reshape(shape), high.reshape(shape))
        return visits

    def _highest(self, weights: Array, boxes: Array) -> tuple[Array, int]:
        """For each row, the most that the sum of weights x values can be in its box."""
        total, visited = np.zeros(len(boxes)), 0
        waiting, forms, queue = {self._number: weights}, {self._number: self}, [-self._number]
        while queue:
            number = -heapq.heappop(queue)
            form, weights = forms.pop(number), contiguous(waiting.pop(number))
            visited += 1
            ends, terms = (form.ends, form.terms) if visited <= _DEPTH else (form.bounds, ())
            ends = ends.each(_by_box)
            _add_highest(total, _by_box(weights), boxes, ends.low, ends.high)
            if form.influence is not None:
                _add_influence(_by_box(form.influence), _by_box(weights), boxes, ends.width)
            for term in terms:
                part, number = term.back(weights, boxes), term.form._number
                if number in waiting:
                    part = part + waiting[number]
                else:
                    heapq.heappush(queue, -number)
                waiting[number], forms[number] = part, term.form
        return total, visited


def _full(interval: Interval, shape: Shape) -> Interval:
    return interval.each(lambda x: contiguous(np.broadcast_to(x, shape)))


def _by_box(values: Array) -> Array:
    return contiguous(values, values.dtype).reshape(len(values), math.prod(values.shape[1:]))


@statistic
def _add_highest(total: Array, weights: Array, boxes: Array, low: Array, high: Array) -> None:
    for row in range(len(weights)):
        box, found = boxes[row], 0.0
        for j in range(weights.shape[1]):
            weight = weights[row, j]
            found += max(weight * low[box, j], weight * high[box, j])
        total[row] += found


@kernel
def _scale_into(out: Array, weights: Array, boxes: Array, lower: Array, upper: Array) -> None:
    for row in range(len(weights)):
        box = boxes[row]
        for j in range(weights.shape[1]):
            weight = weights[row, j]
            out[row, j] = max(weight, 0.0) * upper[box, j] + min(weight, 0.0) * lower[box, j]


@kernel
def _add_influence(influence: Array, weights: Array, boxes: Array, widths: Array) -> None:
    for row in range(len(weights)):
        box, total = boxes[row], 0.0
        for j in range(weights.shape[1]):
            total += abs(weights[row, j]) * widths[box, j]
        if total > 0:
            for j in range(weights.shape[1]):
                influence[box, j] += abs(weights[row, j]) * widths[box, j] / total
