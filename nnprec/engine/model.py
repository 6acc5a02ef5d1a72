"""What the engine runs: a graph, and the samples to feed it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array

OutputKind = Literal["values", "logits", "embedding"]


class Samples(Protocol):
    @property
    def count(self) -> int: ...

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        """Each input's samples along the first axis, in any real type or as double-doubles.

        A sample is the same whatever range it is read in. Several threads may read at once.
        """
        ...


@dataclass(frozen=True)
class StoredSamples:
    arrays: Mapping[str, Array]

    @property
    def count(self) -> int:
        return len(next(iter(self.arrays.values())))

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        return {name: array[start:stop] for name, array in self.arrays.items()}


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    graph: Graph
    samples: Samples
    seed: int = 0
    assumptions: tuple[str, ...] = ()  # sentences for the report: what was drawn, what was folded
    fingerprint: str = ""  # of the samples
    calibration: Samples | None = None  # for static scales, if the user gave any
    output_kinds: Mapping[str, OutputKind] = field(default_factory=dict)  # "values" if not named
    levels: frozenset[str] = frozenset()  # integer outputs that are quantities, such as pixels
    quantised: bool = False  # the file holds quantised weights or activations

    @property
    def evaluations(self) -> int:
        return -(-self.samples.count // self.graph.rows)

    def feed(self, evaluations: range) -> dict[int, Array]:
        """The input nodes' values. The last sample fills what is left of a fixed batch."""
        rows = self.graph.rows
        start, stop = evaluations.start * rows, evaluations.stop * rows
        arrays = self.samples.read(start, min(stop, self.samples.count))
        values = {}
        for name, index in self.graph.inputs.items():
            array = arrays[name]
            if len(array) < stop - start:
                array = array[np.minimum(np.arange(stop - start), len(array) - 1)]
            values[index] = array.reshape(len(evaluations), *self.graph.nodes[index].shape)
        return values
