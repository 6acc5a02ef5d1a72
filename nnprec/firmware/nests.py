"""Nested loops that walk several arrays at once, each in an order of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nnprec.firmware.integers import Memory, constants
from nnprec.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Nest:
    """Each array's place is its start plus multiples of the counters. An array whose places are
    not so regular has a table of them, and that sum is then a place in the table.
    """

    loops: list[tuple[int, Array]]  # as `_strides` gives them
    starts: list[int]
    tables: dict[int, Memory]  # by the array's number

    @classmethod
    def over(cls, places: Sequence[Array]) -> Self:
        rows, tables = [x.ravel() for x in places], {}
        if _strides(rows) is None:
            for i in range(len(rows)):
                if _strides(rows[: i + 1]) is None:
                    tables[i] = constants("places", rows[i])
                    rows[i] = np.arange(len(rows[i]))
        return cls(_strides(rows) or [], [int(row[0]) for row in rows], tables)


def _strides(rows: Sequence[Array]) -> list[tuple[int, Array]] | None:
    """From the outermost loop in: its count, and what each of its turns adds to each row."""
    places, loops = np.array(rows), []
    while places.shape[1] > 1:
        changes = np.diff(places)
        jumps = np.flatnonzero((changes != changes[:, :1]).any(0)) + 1
        if (count := math.gcd(places.shape[1], *jumps.tolist())) == 1:
            return None
        loops.append((count, changes[:, 0]))
        places = places[:, ::count]
    return loops[::-1]
