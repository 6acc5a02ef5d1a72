"""What each layer costs in each dtype, in bytes and in error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.questions.plan.goals import Goal

Choice = tuple[int, ...]  # a dtype's number for each layer


@dataclass(frozen=True)
class Prices:
    """Variances are relative to each goal's own values, and add."""

    goals: list[Goal]
    bytes: Array  # (layers, dtypes)
    variances: Array  # (layers, dtypes, goals)
    # By (writer, reader), as (dtypes, goals): of rounding what a wider layer wrote.
    reads: Mapping[tuple[int, int], Array]
    holds: Array  # (a, b): whether dtype a has all the digits of dtype b
    barred: dict[tuple[int, int], float]  # (layer, dtype) -> the magnitude that rules it out

    def by_unit(self, units: Sequence[int]) -> "Prices":
        """With each layer's rows added to its unit's."""
        bytes, variances = (
            np.zeros((max(units) + 1, *x.shape[1:])) for x in (self.bytes, self.variances)
        )
        np.add.at(bytes, units, self.bytes)
        np.add.at(variances, units, self.variances)
        reads: dict[tuple[int, int], Array] = {}
        for (writer, reader), prices in self.reads.items():
            edge = units[writer], units[reader]
            reads[edge] = reads.get(edge, 0) + prices
        ranked = sorted(self.barred.items(), key=lambda item: item[1])
        barred = {(units[layer], dtype): size for (layer, dtype), size in ranked}
        return replace(self, bytes=bytes, variances=variances, reads=reads, barred=barred)

    def cost(self, choice: Choice) -> float:
        return float(self.bytes[np.arange(len(choice)), choice].sum())

    def variance(self, choice: Choice) -> Array:
        """At each goal."""
        picks, (edges, prices) = np.array(choice), self._read_arrays
        writers, readers = picks[edges.T]
        rounded = ~self.holds[readers, writers]
        own = self.variances[np.arange(len(picks)), picks].sum(0)
        return np.asarray(own + prices[rounded, readers[rounded]].sum(0))

    @property
    def budgeted(self) -> Array:
        """The variance that each goal's digits allow."""
        return np.array([100.0**-goal.digits for goal in self.goals])

    def load(self, choice: Choice) -> float:
        """The variance at the goal that fares worst, as a part of what that allows."""
        return float((self.variance(choice) / self.budgeted).max())

    @cached_property
    def _read_arrays(self) -> tuple[Array, Array]:
        prices = np.reshape([*self.reads.values()], (len(self.reads), *self.variances.shape[1:]))
        return np.array([*self.reads], int).reshape(-1, 2), prices

    def allows(self, choice: Choice) -> bool:
        return self.barred.keys().isdisjoint(enumerate(choice))
