"""A feature is one position on any axis but the batch's: a column, a channel, a pixel's row.

Huge values, such as a mask's, may also move from sample to sample. So the values that are dwarfed
by others in their own sample count as one more feature, which comes last.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array, where
from nnprec.numerics.norms import axis_norms, norms
from nnprec.reference.judged import JudgedValues


@dataclass(frozen=True)
class FeatureAxis:
    axis: int | None  # None for the dwarfed values
    length: int
    last: bool
    part: slice  # of an array with a figure for every feature, axis after axis

    def name(self, position: int) -> str:
        if self.axis is None:
            return "the part that far larger values dwarf"
        return f"feature {position}" if self.last else f"position {position} of axis {self.axis}"


def feature_axes(node: Node, rows: int) -> list[FeatureAxis]:
    """Those that have several positions, less a leading one for the batch."""

    def axes() -> Iterator[FeatureAxis]:
        stop = 0
        for axis, length in enumerate(node.shape):
            if length > 1 and (axis, length) != (0, rows):
                stop += length
                last = axis == len(node.shape) - 1
                yield FeatureAxis(axis, length, last, slice(stop - length, stop))

    return list(axes())


DWARFED = FeatureAxis(None, 1, False, slice(-1, None))


def feature_norms(truth: JudgedValues, values: Array, rows: int, count: int) -> Array:
    """Over the first `count` samples, since any others only fill a fixed batch size."""
    node = truth.node
    if count < truth.samples and truth.order is not None and not node.constant:
        filling = truth.by_sample(np.arange(values.size).reshape(values.shape))[count:]
        values = values.copy()
        values.flat[filling] = 0.0
    found = [
        axis_norms(values, each.axis - len(node.shape))
        for each in feature_axes(node, rows)
        if each.axis is not None
    ]
    return np.concatenate([*found, norms(where(truth.dwarfing > 0, values, np.zeros(())))])
