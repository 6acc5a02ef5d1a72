"""Computes the reference. Samples that leave float64's range are computed again with mpmath."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import numpy as np

from nnprec.engine.constants import Constants
from nnprec.engine.evaluate import Stage, Values, evaluate
from nnprec.engine.model import evaluations_in
from nnprec.engine.program import Program
from nnprec.graph.movement import take_or_nan
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics.arrays import Array, contiguous, is_large_float32
from nnprec.numerics.norms import peaks
from nnprec.precision.keys import DEFAULT_DPS
from nnprec.reference.arithmetic import FLOAT64, Arithmetic, multiprecision
from nnprec.reference.rescue import Rescue, misses_tiny_values, overflowed

_KEEP_ALL_VALUES = ("reshape", "transpose", "broadcast", "windows")  # and so their operand's peak

TwinValues = Callable[[Sequence[Node]], Mapping[int, Array]]  # the original's, for these steps


@dataclass(frozen=True)
class Checkpoint:
    """All that a stage starts from."""

    values: Mapping[int, Array]  # in the arithmetic's own form
    beyond: Array  # the evaluations in which some of them are outside float64's range


@dataclass(frozen=True)
class StageValues:
    stage: Stage
    values: Values[Array]  # float64 or double-double: the stage's own, and all that it was passed
    peaks: dict[int, Array]  # each of its nodes' largest finite magnitude, by evaluation
    rescued: Array  # the evaluations that needed mpmath


class ReferenceRunner:
    def __init__(self, program: Program, arithmetic: Arithmetic, dps: int = DEFAULT_DPS) -> None:
        self.program, self.arithmetic, self.dps = program, arithmetic, dps
        # By identity, since mpmath's numbers belong to the context that made them.
        self.constants = Constants(program, self._constant_step, lambda node: arithmetic)
        self.original: ReferenceRunner | None = (
            ReferenceRunner(program.original, arithmetic, dps) if program.original else None
        )
        self._lowered: dict[int, Array] = {}
        # mpmath's functions change their context's precision as they work, so threads take turns.
        self._turn = Lock() if arithmetic.dps else nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReferenceRunner, (self.program, self.arithmetic, self.dps)

    def for_erring_input(self) -> "ReferenceRunner":
        """With the same constants. An index out of range is then a result, and not bad input."""
        other = object.__new__(ReferenceRunner)
        vars(other).update(vars(self), arithmetic=replace(self.arithmetic, take=take_or_nan))
        other.original = self.original and self.original.for_erring_input()
        return other

    def constant(self, index: int) -> Array:
        if not self.arithmetic.dps:
            return self.constants(index)
        with self._turn:
            if index not in self._lowered:
                self._lowered[index] = self.arithmetic.lower(self.constants(index))
        return self._lowered[index]

    def start(self, feed: Mapping[int, Array]) -> Checkpoint:
        count = evaluations_in(feed)
        return Checkpoint(
            {i: self.arithmetic.lift(x) for i, x in feed.items()}, np.zeros(count, bool)
        )

    def run(
        self, stage: Stage, start: Checkpoint, feed: Mapping[int, Array], twins: TwinValues
    ) -> tuple[StageValues, Checkpoint]:
        arithmetic, count = self.arithmetic, len(start.beyond)
        read = {arg for node in stage.nodes for arg in node.args} & self.program.frozen
        known = twins(stage.nodes)
        with self._turn:
            given = {**start.values, **self.constants.holding(read)}
            given |= {index: arithmetic.lift(x) for index, x in known.items()}
            own = evaluate(stage.nodes, arithmetic.step, given)
            lowered = own.keys() - self.program.frozen if arithmetic.dps else own
            values = Values({i: arithmetic.lower(own[i]) for i in lowered}, self.constant)
        largest, lost = self._peaks(stage, values, count)
        beyond = np.zeros(count, bool)
        lost = beyond if arithmetic.dps else lost | start.beyond  # mpmath's range has no end
        if lost.any():
            if self._rescue(stage, feed, twins, lost, values):
                beyond = lost
            largest, own = self._peaks(stage, values, count)[0], values
        passed_on = Checkpoint({index: own[index] for index in stage.kept}, beyond)
        return StageValues(stage, values, largest, lost), passed_on

    def _constant_step(self, node: Node, args: list[Array]) -> Array:
        if node.role == Role.WEIGHTS and self.arithmetic is FLOAT64 and is_large_float32(args[0]):
            return args[0]
        if node.role == Role.WEIGHTS:  # laid out as the kernels read them
            dtype = np.float64 if self.arithmetic is FLOAT64 else args[0].dtype
            args = [contiguous(args[0], dtype)]
        return self.arithmetic.step(node, args)

    def _peaks(
        self, stage: Stage, values: Mapping[int, Array], count: int
    ) -> tuple[dict[int, Array], Array]:
        """And the evaluations in which float64's range gave out."""
        largest: dict[int, Array] = {}
        lost = np.zeros(count, bool)
        for node in stage.nodes:
            copied = node.kind is Kind.IDENTITY or node.op in _KEEP_ALL_VALUES
            if copied and node.role != Role.TWIN and node.args[0] in largest:
                largest[node.index] = largest[node.args[0]]
                continue
            value = values[node.index]
            largest[node.index], finite = peaks(value, 1 if node.constant else count)
            if node.constant or node.integer:
                continue
            if not finite.all() and node.primitive.has(Fact.OVERFLOWS):
                born = overflowed(node, value, [values[arg] for arg in node.args])
                lost |= born.reshape(count, -1).any(1)
            if (missed := misses_tiny_values(self.program.graph, node, values)) is not None:
                lost |= missed
        return largest, lost

    def _rescue(
        self,
        stage: Stage,
        feed: Mapping[int, Array],
        twins: TwinValues,
        lost: Array,
        values: dict[int, Array],
    ) -> bool:
        """Mends the `lost` evaluations, from the inputs on. Must the next stage do so too?"""
        rescue = Rescue(self.program.graph, self.arithmetic, multiprecision(self.dps))
        steps = [node for node in self.program.live if node.index <= stage.nodes[-1].index]
        given = {
            index: self.arithmetic.lift(x[lost]) for index, x in {**feed, **twins(steps)}.items()
        }
        keep = stage.kept | {node.index for node in stage.nodes}
        again = evaluate(steps, rescue.step, given, keep, self.constants)
        for node in stage.nodes:
            if not node.constant:
                values[node.index] = patched = np.array(values[node.index])
                patched[lost] = rescue.lower(again[node.index])
        return any(again[index].dtype == object for index in stage.kept)
