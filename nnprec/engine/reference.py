"""The reference run. Samples that leave float64's range are computed again in mpmath."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.engine.arithmetic import Arithmetic, multiprecision
from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import IDENTITIES
from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.norms import peaks

DEFAULT_DPS = 50

_TINY = 1e-290  # below this, a double-double's low part underflows
_GROWING = frozenset({"exp", "expm1", "pow", "mul", "div", "add", "sub", "sum", "dot"})
_RESCUE_SECONDS = 5.0  # for one sample; a larger network keeps its infinities, and is told so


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
        self.constants = {i: arithmetic.lower(x) for i, x in self._constants.items()}

    def _constant_step(self, node: Node, args: list[Array]) -> Array:
        if node.attrs.get("role") == "weights":  # laid out once as the kernels read them
            args = [contiguous(args[0], args[0].dtype)]
        return self.arithmetic.step(node, args)

    @cached_property
    def in_mpmath(self) -> "Reference":
        return Reference(self.program, multiprecision(self.dps), self.dps)

    def compute(
        self, feed: Mapping[int, Array], keep: Collection[int] | None = None
    ) -> dict[int, Array]:
        arithmetic = self.arithmetic
        given = self._constants | {i: arithmetic.lift(x) for i, x in feed.items()}
        values = evaluate(self.program.live, arithmetic.step, given, keep)
        lowered = {id(x): x for i, x in values.items() if i not in self.constants}
        lowered = {key: arithmetic.lower(x) for key, x in lowered.items()}
        return {i: lowered.get(id(x), x) for i, x in values.items()} | self.constants

    def run(self, feed: Mapping[int, Array]) -> Values:
        count = len(next(iter(feed.values())))
        values = self.compute(feed)
        largest, lost = self._survey(values, count)
        affordable = mpmath_seconds(self.program) <= _RESCUE_SECONDS
        if self.arithmetic.name == "mpmath" or not affordable or not lost.any():
            return Values(values, largest, 0)
        again = self.in_mpmath.compute({i: x[lost] for i, x in feed.items()})
        for node in self.program.live:
            if not node.constant and np.iscomplexobj(again[node.index]):
                values[node.index] = patched = np.array(values[node.index])
                patched[lost] = self.arithmetic.lift(again[node.index])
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
            largest[node.index], finite = peaks(values[node.index], 1 if node.constant else count)
            if node.constant or node.integer:
                continue
            args = [values[arg].real for arg in node.args]
            if node.op in _GROWING and not finite.all():
                born = np.isinf(values[node.index].real)
                if node.op not in ("sum", "dot"):
                    born &= np.isfinite(args[0]) & np.isfinite(args[-1])
                lost |= born.reshape(count, -1).any(1)
            if node.op in ("div", "log") and not self.program.graph.nodes[node.args[-1]].constant:
                lost |= (np.abs(args[-1]) < _TINY).reshape(count, -1).any(1)
        return largest, lost


_PARTS = frozenset({"slice", "concat", "take"})  # movement that changes which values there are


def mpmath_seconds(program: Program) -> float:
    """Roughly what one evaluation costs in mpmath. A count, not a clock, so results repeat."""
    stored = sum(node.size for node in program.nodes if node.op == "cast" and node.constant)
    return 1e-6 * (0.6 * program.terms + 1.5 * stored + 8 * program.values)
