"""The places at which a model is measured. Every array "by point" has them in this order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nnprec.engine.model import Model, OutputKind, vector_kind
from nnprec.graph.tiles import output_tiles
from nnprec.numerics.arrays import Array

T = TypeVar("T")


@dataclass(frozen=True)
class Point:
    """A layer's results, or one of the model's outputs."""

    layer: int
    nodes: tuple[int, ...]  # an output has only one, unless it comes in tiles
    size: int  # its values in one evaluation
    width: float  # in one sample
    values: float  # and in all the samples
    tensor: str = ""  # an output's name
    kind: OutputKind = "values"  # as it was declared
    vectors: OutputKind = "values"  # that, if each sample has whole vectors of it
    is_gradient: bool = False  # it is judged whole, and has no features
    node: int = -1  # of the whole output


class Points:
    """The layers, and then the floating-point outputs. Integer outputs are measured apart."""

    def __init__(self, model: Model) -> None:
        graph = model.graph
        self.layers = [
            _point(model, number, layer.results)
            for number, layer in enumerate(graph.layers)
            if layer.results or number == 0
        ]
        self.outputs: list[Point] = []
        self.integer_outputs: list[Point] = []
        tiles = output_tiles(graph)
        for tensor, index in graph.outputs.items():
            node = graph.nodes[index]
            if node.size and not node.integer:
                self.outputs.append(_point(model, node.layer, tiles.get(index, [index]), tensor))
            elif node.size and not node.constant:
                self.integer_outputs.append(_point(model, node.layer, [index], tensor))
        self._all = self.layers + self.outputs
        self.at_outputs = slice(len(self.layers), None)  # of an array by point
        self._positions: dict[int, list[int]] = {}  # one node may be several outputs
        for position, point in enumerate(self.outputs):
            for index in point.nodes:
                self._positions.setdefault(index, []).append(position)
        self.output_nodes = set(self._positions)
        self.all_output_nodes = self.output_nodes | {point.node for point in self.integer_outputs}
        self.nodes = {index for point in self.layers for index in point.nodes}
        self.nodes |= self.all_output_nodes

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Point]:
        return iter(self._all)

    def __getitem__(self, position: int) -> Point:
        return self._all[position]

    @property
    def logits(self) -> list[int]:
        """The positions, among the outputs, of those that have a KL divergence."""
        return [i for i, point in enumerate(self.outputs) if point.vectors == "logits"]

    def positions_of(self, index: int) -> Sequence[int]:
        """Of the outputs that this node is, or is a tile of."""
        return self._positions.get(index, ())

    def by_output(self, figures: Mapping[int, T]) -> dict[int, T]:
        """Some nodes' figures, by the positions of the outputs that they are."""
        return {i: figures[x.node] for i, x in enumerate(self.outputs) if x.node in figures}

    def by_point(self, norms: Mapping[int, Array], samples: int) -> Array:
        """Nodes' norms as (points, ..., samples)."""
        lead = next(iter(norms.values())).shape[:-1]
        table = np.zeros((len(self), *lead, samples))
        for row, point in zip(table, self, strict=True):
            for position, index in enumerate(point.nodes):
                own = norms[index][..., :samples]
                row[:] = np.hypot(row, own) if position else own
        return table


def _point(model: Model, layer: int, nodes: Sequence[int], output: str | None = None) -> Point:
    size = sum(model.graph.nodes[index].size for index in nodes)
    width = size / model.graph.rows
    counts = size, width, width * model.samples.count
    if output is None:
        return Point(layer, tuple(nodes), *counts)
    kind = model.output_kinds.get(output, "values")
    node, vectors = model.graph.nodes[model.graph.outputs[output]], vector_kind(model, output)
    return Point(layer, tuple(nodes), *counts, output, kind, vectors, node.is_gradient, node.index)
