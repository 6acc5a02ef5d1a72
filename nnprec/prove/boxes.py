"""Splits the box of inputs until its parts' bounds are nearly as low as tiny boxes have them.

On a small box most ReLUs are surely on or off, and every curve is nearly straight. So the boxes
whose bounds are furthest above that are halved, again and again, along the input that widens their
values most. Work is counted, and not measured by the clock, so that results repeat.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.numerics.arrays import Array
from nnprec.prove.enclosure import Encloser
from nnprec.prove.intervals import LARGEST, Interval
from nnprec.prove.search import real_outputs, split_inputs

_CLOSE = 1.1  # a bound that is within this factor of the tiny boxes' is left alone
_PROGRESS, _TRIAL_PROGRESS = 1.04, 1.3  # the least gain from four times as many boxes, to go on
_TINY = 2.0**-14  # of the whole box's width, which splitting does not reach
_FEWEST_BOXES, _TINY_BOXES, _FEWEST_HALVED = 256, 64, 16
_BATCH_VALUES = 2**17  # of all nodes, in the boxes that are enclosed together
_BOX_PASSES, _BATCH_PASSES = 40, 30  # what a box, and a batch's Python, cost beside a plain pass


@dataclass(frozen=True)
class Proof:
    errors: Array  # a bound on each output value's; infinite if `blocked`
    floor: Array  # the same in tiny boxes, which no splitting is likely to beat
    ranges: Mapping[int, tuple[float, float]]  # of each watched node, before its rounding
    blocked: int | None  # a node at which values may not be finite
    overflowing: list[int]  # the steps whose format may not hold their value, in order


class _Parts(NamedTuple):
    """Boxes, with what was proved of each. Inputs and outputs are flat, one after another."""

    low: Array
    high: Array
    errors: Array  # (boxes, output values)
    tops: Array  # (boxes, 2, watched nodes): the highest value of each, and of its negative
    blocked: Array
    overflowing: Array  # (boxes, enclosed nodes)
    splits: Array  # the input along which to halve it

    def take(self, which: Array) -> "_Parts":
        return _Parts(*(x[which] for x in self))

    @classmethod
    def joined(cls, *parts: "_Parts") -> "_Parts":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Prover:
    def __init__(
        self,
        simulation: Simulation,
        box: Interval,
        watched: Iterable[int],
        errors: bool = True,
        report: Callable[[float], None] = lambda part: None,
    ) -> None:
        """Without `errors`, boxes are split only to narrow the ranges of the watched nodes.

        `report` is told the part of its allowance that a proof has spent.
        """
        self._errors, self._report = errors, report
        self._program, self._graph, self._box = simulation.program, simulation.table.graph, box
        self._encloser = Encloser(simulation)
        self._watched = sorted(set(watched).intersection(self._encloser.enclosed))
        self._batch, self._work = max(_BATCH_VALUES // self._program.values, 1), 0.0

    @property
    def work(self) -> float:
        return self._work + self._encloser.steps.work

    def prove(
        self,
        inputs: Array,
        settled: Callable[[Proof], bool] | None = None,
        allowance: Allowance = Allowance.PROOF,
    ) -> Proof:
        """The `inputs` have large errors. If a test says when it is `settled`, this is one of many
        trials, and also gives up sooner. A full proof passes through the same boxes as a trial, and
        its bounds never rise, so it confirms whatever the trial did.
        """
        progress = _TRIAL_PROGRESS if settled else _PROGRESS
        parts = self._bounded(self._box.each(np.atleast_2d))
        # Splitting gains next to nothing unless each input can be halved at least once.
        wide = int(np.count_nonzero(self._box.width))
        if not affordable(Allowance.PROOF, self.work * max(wide, 1), 1):
            return self._proof(parts, parts)
        tiny = self._around(inputs[: min(_TINY_BOXES, self._batch)])
        count, checked, before = 1, _FEWEST_BOXES, np.full(2, np.inf)
        excess = self._excess(parts, tiny)
        while affordable(allowance, self.work, 1):
            self._report(self.work / allowance.value[0])
            if settled and settled(self._proof(parts, tiny)):
                break
            if (tiny.blocked >= 0).any() or excess.max() <= 1:  # no splitting can help
                break
            order = np.argsort(-excess, kind="stable")
            if count >= checked:
                if (before < _levels(excess) * progress).all() and excess.max() < np.inf:
                    break
                worst = parts.take(order[: min(_TINY_BOXES, self._batch)])
                tiny = _Parts.joined(tiny, self._around(Interval(worst.low, worst.high).middle))
                excess = self._excess(parts, tiny)
                checked, before = 4 * count, _levels(excess)
                continue
            # Halving a box gains only so much, so those far below the worst can wait.
            near_worst = int(np.count_nonzero(excess >= excess.max() ** 0.5))
            chosen = min(self._batch, near_worst, max(len(order) // 4, _FEWEST_HALVED))
            halves = self._halved(parts.take(order[:chosen]))
            parts, count = _Parts.joined(parts.take(order[chosen:]), halves), count + 2 * chosen
            excess = np.concatenate([excess[order[chosen:]], self._excess(halves, tiny)])
        return self._proof(parts, tiny)

    def _proof(self, parts: _Parts, tiny: _Parts) -> Proof:
        highs, lows = parts.tops.max(0).tolist()
        ranges = {
            i: (0.0 - low, high) for i, low, high in zip(self._watched, lows, highs, strict=True)
        }
        # A tiny box that is blocked shows the likeliest place.
        blocked = [x for each in (tiny, parts) for x in each.blocked[each.blocked >= 0][:1]]
        first = int(blocked[0]) if (parts.blocked >= 0).any() else None
        overflowing = np.compress(parts.overflowing.any(0), self._encloser.enclosed).tolist()
        return Proof(parts.errors.max(0), tiny.errors.max(0), ranges, first, overflowing)

    def _around(self, points: Array) -> _Parts:
        return self._bounded((Interval.within(self._box.width * _TINY) + points) & self._box)

    def _halved(self, parts: _Parts) -> _Parts:
        twice = parts.take(np.repeat(np.arange(len(parts.low)), 2))
        low, high, rows = twice.low, twice.high, np.arange(0, len(twice.low), 2)
        middles = Interval(low, high).middle[rows, parts.splits]
        high[rows, parts.splits] = low[rows + 1, parts.splits] = middles
        halves = self._bounded(Interval(low, high))
        # What held of the whole holds of its halves.
        return halves._replace(
            errors=np.minimum(halves.errors, twice.errors),
            tops=np.minimum(halves.tops, twice.tops),
            blocked=np.where(twice.blocked < 0, -1, halves.blocked),
            overflowing=halves.overflowing & (twice.overflowing | (twice.blocked >= 0)[:, None]),
        )

    def _bounded(self, boxes: Interval) -> _Parts:
        count, graph = len(boxes.low), self._graph
        lows, highs = split_inputs(graph, boxes.low), split_inputs(graph, boxes.high)
        found = self._encloser.enclose({i: Interval(lows[i], highs[i]) for i in lows})
        self._work += _BOX_PASSES * self._program.work * count
        self._work += _BATCH_PASSES * self._program.batch_work(0)

        def rows(index: int, values: Array | None) -> Array:
            assert values is not None
            return np.broadcast_to(values, (count, *graph.nodes[index].shape)).reshape(count, -1)

        outputs = [node.index for node in real_outputs(graph)]
        errors = np.hstack([rows(i, found.values[i].error.bounds.size) for i in outputs])
        errors[(found.blocked >= 0) | np.isnan(errors).any(1)] = np.inf
        tops = np.empty((count, 2, len(self._watched)))
        for column, index in enumerate(self._watched):
            ends = found.unrounded.get(index) or found.values[index].simulated
            for side, values in enumerate((ends.high, -ends.low)):
                tops[:, side, column] = rows(index, values).max(1, initial=-np.inf)
            tops[(found.blocked >= 0) & (found.blocked < index), :, column] = np.inf
        tops[~(np.abs(tops) < LARGEST)] = np.inf
        influence = np.hstack([rows(i, found.values[i].exact.influence) for i in lows])
        widest = np.nan_to_num(boxes.width / np.where(self._box.width > 0, self._box.width, 1))
        splits = np.where(influence.max(1) > 0, influence.argmax(1), widest.argmax(1))
        return _Parts(boxes.low, boxes.high, errors, tops, found.blocked, found.overflowing, splits)

    @np.errstate(all="ignore")
    def _excess(self, parts: _Parts, tiny: _Parts) -> Array:
        """For each box, the largest factor by which a bound is above one that is left alone."""
        factors = (np.maximum(parts.tops, 0) / np.abs(tiny.tops).max((0, 1))).reshape(
            len(parts.low), -1
        )
        if self._errors:  # beside which a range need be good only to about an integer bit
            factors = np.hstack([parts.errors / tiny.errors.max(0), np.sqrt(factors)])
        # No factor means anything beside a floor of 0, as of an output that is switched off.
        largest = np.where(np.isfinite(factors), factors, 0.0).max(1, initial=0)
        return np.where(parts.blocked >= 0, np.inf, largest / _CLOSE)


def _levels(excess: Array) -> Array:
    """The worst box may stay as loose as the output's whole range, long after most improve."""
    return np.array([excess.max(), np.median(excess)])
