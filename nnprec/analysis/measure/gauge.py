"""Compares one node's values with the reference, sample by sample."""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.analysis.measure.masks import MASKED_BELOW
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array, difference
from nnprec.numerics.norms import norms


def deviation(value: Array, reference: Array) -> Array:
    """value - reference, which is 0 where both are the same infinity."""
    error = difference(value.real, reference)
    if np.iscomplexobj(value):
        error = error + value.imag
    if math.isnan(error.sum()):
        return np.where(value.real == reference.real, 0.0, error)
    return np.asarray(error)


@dataclass(frozen=True)
class Gauge:
    node: Node
    reference: Array
    samples: int  # in the batch, with those that pad a fixed batch size
    hidden: Array | None  # the masked and the infinite values
    norms: Array  # of each sample's reference

    @classmethod
    def of(
        cls, node: Node, reference: Array, samples: int, maskable: bool, output: bool = False
    ) -> "Gauge":
        hidden = reference.real < MASKED_BELOW if maskable else None
        if hidden is not None and (not hidden.any() or (output and hidden.all())):
            hidden = None
        live = reference if hidden is None else np.where(hidden, 0.0, reference)
        sizes = _sample_norms(node, live, samples)
        if np.isinf(sizes).any():
            hidden = ~np.isfinite(reference) if hidden is None else hidden | ~np.isfinite(reference)
            sizes = _sample_norms(node, np.where(hidden, 0.0, reference), samples)
        return cls(node, reference, samples, hidden, sizes)

    @property
    def live_reference(self) -> Array:
        real: Array = self.reference.real
        return real if self.hidden is None else np.where(self.hidden, 0.0, real)

    def error(self, value: Array) -> Array:
        return self.without_masked(deviation(value, self.reference), value)

    def without_masked(self, error: Array, value: Array | None = None) -> Array:
        """A masked value has no error for as long as it stays masked."""
        if self.hidden is None:
            return error
        if value is None:  # a predicted error: near a huge mask it is no finer than this
            value = self.reference.real + error * (1 - 1e-9)
        return np.where(self.hidden & (value.real < MASKED_BELOW), 0.0, error)

    def sample_norms(self, error: Array | None) -> Array:
        """With several probes along a first axis, their root mean square."""
        if error is None:
            return np.zeros(self.samples)
        return _sample_norms(self.node, error, self.samples)


def _sample_norms(node: Node, values: Array, samples: int) -> Array:
    lead = values.shape[: values.ndim - len(node.shape)]
    if not lead:
        return np.full(samples, norms(values)[0])
    probes, evaluations = math.prod(lead[:-1]), lead[-1]
    rows = samples // evaluations
    parts = rows if node.size % rows == 0 else 1
    sizes = norms(values, probes * evaluations * parts).reshape(probes, -1)
    merged: Array = sizes[0] if probes == 1 else norms(sizes.T, sizes.shape[1]) / math.sqrt(probes)
    return merged if parts == rows else np.repeat(merged, rows) / math.sqrt(rows)
