"""The reference run. Samples that leave float64's range are computed again, with mpmath's help."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import IDENTITIES
from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.norms import peaks
from nnprec.precision.keys import DEFAULT_DPS
from nnprec.reference.arithmetic import Arithmetic, multiprecision
from nnprec.reference.rescue import Rescue, misses_tiny_values, overflowed

WHOLE_SECONDS = 0.2  # to spend on checking whole samples in mpmath

_PARTS = frozenset({"slice", "concat", "take"})  # movement that changes which values there are


@dataclass(frozen=True)
class Values:
    """One batch in the reference's arithmetic."""

    of: dict[int, Array]
    peaks: dict[int, Array]  # each live node's largest finite magnitude, by evaluation
    rescued: int


class Reference:
    def __init__(self, program: Program, arithmetic: Arithmetic, dps: int = DEFAULT_DPS) -> None:
        self.program, self.arithmetic, self.dps = program, arithmetic, dps
        self._constants = program.constants(self._constant_step)
        self._lowered: dict[int, Array] = {}
        # mpmath's functions change their context's precision as they work, so threads take turns.
        self._turn = Lock() if arithmetic.name == "mpmath" else nullcontext()

    def _constant_step(self, node: Node, args: list[Array]) -> Array:
        if node.role == Role.WEIGHTS:  # laid out once as the kernels read them
            args = [contiguous(args[0], args[0].dtype)]
        return self.arithmetic.step(node, args)

    @cached_property
    def in_mpmath(self) -> "Reference":
        return Reference(self.program, multiprecision(self.dps), self.dps)

    def compute(
        self, feed: Mapping[int, Array], keep: Collection[int] | None = None
    ) -> dict[int, Array]:
        """Every value, or only those to `keep`, in float64 or double-double."""
        arithmetic = self.arithmetic
        given = self._constants | {i: arithmetic.lift(x) for i, x in feed.items()}
        with self._turn:
            values = evaluate(self.program.live, arithmetic.step, given, keep)
        wanted = {i: values[i] for i in (values if keep is None else keep)}
        for index in wanted.keys() & self._constants.keys() - self._lowered.keys():
            self._lowered[index] = arithmetic.lower(wanted[index])
        return {
            i: self._lowered[i] if i in self._constants else arithmetic.lower(x)
            for i, x in wanted.items()
        }

    def run(self, feed: Mapping[int, Array]) -> Values:
        count = len(next(iter(feed.values())))
        values = self.compute(feed)
        largest, lost = self._survey(values, count)
        if self.arithmetic.name == "mpmath" or not lost.any():
            return Values(values, largest, 0)
        rescue = Rescue(self.program.graph, self.arithmetic, multiprecision(self.dps))
        given = self._constants | {i: self.arithmetic.lift(x[lost]) for i, x in feed.items()}
        again = evaluate(self.program.live, rescue.step, given)
        for node in self.program.live:
            if not node.constant:
                values[node.index] = patched = np.array(values[node.index])
                patched[lost] = rescue.lower(again[node.index])
        return Values(values, self._survey(values, count)[0], int(lost.sum()))

    def _survey(self, values: Mapping[int, Array], count: int) -> tuple[dict[int, Array], Array]:
        """Each node's peaks, and the evaluations in which float64's range gave out."""
        largest: dict[int, Array] = {}
        lost = np.zeros(count, bool)
        for node in self.program.live:
            copied = node.op in IDENTITIES or (node.op in MOVEMENT and node.op not in _PARTS)
            if copied and node.args[0] in largest:
                largest[node.index] = largest[node.args[0]]
                continue
            value = values[node.index]
            largest[node.index], finite = peaks(value, 1 if node.constant else count)
            if node.constant or node.integer:
                continue
            if not finite.all():
                born = overflowed(node, value, [values[arg] for arg in node.args])
                lost |= born.reshape(count, -1).any(1)
            if (missed := misses_tiny_values(self.program.graph, node, values)) is not None:
                lost |= missed
        return largest, lost


def mpmath_seconds(program: Program) -> float:
    """Roughly what one evaluation costs in mpmath. A count, not a clock, so results repeat."""
    stored = sum(node.size for node in program.nodes if node.op == "cast" and node.constant)
    return 1e-6 * (0.6 * program.terms + 1.5 * stored + 8 * program.values)
