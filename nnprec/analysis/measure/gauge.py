"""Compares one node's values with the reference, sample by sample."""

import math
from dataclasses import dataclass, field, replace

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
    order: Array | slice | None  # of one evaluation's flat values by sample, if there is one
    hidden: Array | None = None  # the masked and the infinite values
    norms: Array = field(default_factory=lambda: np.zeros(0))  # of each sample's reference

    def leaving_out(self, maskable: bool, output: bool) -> "Gauge":
        """The gauge, ready for use. An output with nothing left to measure cannot pass."""
        reference = self.reference
        hidden = reference.real < MASKED_BELOW if maskable else None
        if hidden is not None and (not hidden.any() or (output and hidden.all())):
            hidden = None
        sizes = self.sample_norms(reference if hidden is None else np.where(hidden, 0.0, reference))
        if np.isinf(sizes).any():
            hidden = ~np.isfinite(reference) if hidden is None else hidden | ~np.isfinite(reference)
            sizes = self.sample_norms(np.where(hidden, 0.0, reference))
            if output and not sizes.any() and np.isinf(reference).all():
                reference = np.full_like(reference, np.nan)
        return replace(self, reference=reference, hidden=hidden, norms=sizes)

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

    def by_sample(self, values: Array) -> Array:
        """A row for each sample or, where they cannot be told apart, for each evaluation.

        A constant has a single row. Any probes come first.
        """
        lead = values.shape[: values.ndim - len(self.node.shape)]
        rows = values.reshape(math.prod(lead), self.node.size)
        if not lead or self.order is None:
            return rows
        parts = self.samples // lead[-1]
        return rows[:, self.order].reshape(len(rows) * parts, self.node.size // parts)

    def sample_norms(self, error: Array | None) -> Array:
        """With several probes along a first axis, their root mean square."""
        if error is None:
            return np.zeros(self.samples)
        rows = self.by_sample(error)
        sizes = norms(rows, len(rows))
        if error.ndim > len(self.node.shape) + 1:
            by_probe = sizes.reshape(len(error), -1)
            sizes = norms(by_probe.T, by_probe.shape[1]) / math.sqrt(len(error))
        share = self.samples // len(sizes)
        if share == 1 or self.node.constant:
            return np.repeat(sizes, share) if share > 1 else sizes
        return np.repeat(sizes / math.sqrt(share), share)
