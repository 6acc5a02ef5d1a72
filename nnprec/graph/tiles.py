"""Cuts a long context's largest tensors into tiles of positions: attention's scores, and logits.

Each position's row of them is computed from no other's. So the steps from the product to its last
reader are repeated for a few rows at a time, and every value is computed as it was before.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from nnprec.graph.flow import readers_of
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import Kind, Reach

MOST_WHOLE = 2**24  # values in a product that stays whole
TILE_VALUES = 2**21  # so that the heap can use a tile's memory again, with no new pages
_WEIGHT_USES = 64  # rows in a head's tile, which outweigh reading its weights again
_TILE = "tile"  # an attribute: its first row, and the size of the whole

_Region = list[Node]  # steps that go row by row, from a product on


def with_tiles(graph: Graph, most: int = MOST_WHOLE, values: int = TILE_VALUES) -> Graph:
    """Some nodes may then reach no output. A layer's result may become one for each tile."""
    large = [node for node in graph.nodes if node.size > most and node.op == "dot"]
    if not large:
        return graph
    readers = readers_of(graph.nodes)
    scores = (_region(node, readers) for node in large if _is_scores(graph, node))
    heads = (_head(graph, index) for index in graph.outputs.values())
    heads = (head for head in heads if head[0] in large and _has_positions(graph, head[-1]))
    regions, taken = [], set[int]()
    for region in (*scores, *heads):
        if taken.isdisjoint(own := {x.index for x in region}) and _is_closed(graph, own):
            regions.append(region)
            taken |= own
    return _Tiling(graph, values).of(regions) if regions else graph


def output_tiles(graph: Graph) -> dict[int, tuple[int, ...]]:
    """The tiles of each output that is joined from some, if no step needs it whole."""
    outputs = (graph.nodes[index] for index in graph.outputs.values())
    joins = {x.index for x in outputs if x.tiles and not x.integer and _has_positions(graph, x)}
    if joins:
        joins -= {arg for node in graph.nodes for arg in node.args}
    return {index: graph.nodes[index].tiles for index in sorted(joins)}


def size_when_whole(graph: Graph, index: int) -> int:
    """A tensor's first tile stands for all of it, since the model itself has no tiles."""
    start, size = _place(graph, index)
    return 0 if start else size


def whole_results(graph: Graph, indices: Iterable[int]) -> list[list[int]]:
    """Each as its tiles, which join along the last axis but one. Most have only one."""
    results: list[list[int]] = []
    for index in indices:
        start, _ = _place(graph, index)
        results.append([*results.pop(), index] if start and results else [index])
    return results


def results_and_joins(graph: Graph) -> set[int]:
    """The layers' results, and the steps that make them whole again, as for an output."""
    results = {index for layer in graph.layers for index in layer.results}
    return results | {x.index for x in graph.nodes if x.tiles and results.issuperset(x.tiles)}


def with_whole_shapes(graph: Graph) -> Graph:
    """Only for following an axis: each tile has its whole's shape, and nothing is cut or joined."""

    def whole(node: Node) -> Node:
        if node.tiles:
            return replace(node, op="reshape", args=node.tiles[:1])
        if (size := _place(graph, node.index)[1]) == node.size:
            return node
        *lead, rows, width = node.shape
        shape = *lead, rows * size // node.size, width
        return replace(node, op="reshape" if node.op == "slice" else node.op, shape=shape)

    return replace(graph, nodes=tuple(map(whole, graph.nodes)))


def _place(graph: Graph, index: int) -> tuple[int, int]:
    """Its first row, and the size of the whole. A twin lies where its operand does."""
    node = graph.nodes[index]
    node = graph.nodes[node.args[0]] if node.role == Role.TWIN else node
    start, size = node.attrs.get(_TILE, (0, node.size))
    return start, size


def _has_positions(graph: Graph, output: Node) -> bool:
    """Each tile needs a part of every sample, so its rows must not be those of a fixed batch."""
    shape = output.shape
    return graph.rows == 1 or (len(shape) > 2 and shape[0] == graph.rows != shape[-2])


def _is_scores(graph: Graph, node: Node) -> bool:
    """A product with no weights, which is larger than its operands."""
    queries, keys = (graph.nodes[arg] for arg in node.args[:2])
    return not (queries.constant or keys.constant) and min(node.shape[-2:]) > queries.shape[-1]


def _region(scores: Node, readers: dict[int, list[Node]]) -> _Region:
    """It ends with the steps that read whole rows of scores, as a sum or a second product does."""
    reached, todo = {scores.index: scores}, [scores]
    while todo:
        node = todo.pop()
        for reader in readers[node.index] if node is scores or node.op != "dot" else ():
            if reader.index not in reached and _goes_by_rows(reader, node):
                reached[reader.index] = reader
                todo.append(reader)
    wide = {index for index, node in reached.items() if node.shape[-1] == scores.shape[-1]}
    needed = {scores.index} | {i for i, node in reached.items() if not wide.isdisjoint(node.args)}
    for index in sorted(reached, reverse=True):
        if index in needed:
            needed.update(reached.keys() & set(reached[index].args))
    return [reached[index] for index in sorted(needed)]


def _head(graph: Graph, output: int) -> _Region:
    """The steps that lead to an output row by row, as far back as a product."""
    steps = [graph.nodes[output]]
    for node, operand in pairwise(graph.lineage(output, lambda node: node.op != "dot")):
        if not _goes_by_rows(node, operand):
            break
        steps.append(operand)
    return steps[::-1]


def _goes_by_rows(node: Node, operand: Node) -> bool:
    """Whether each row of the step's result is made from the same row of this operand."""
    if len(node.shape) < 2 or len(operand.shape) < 2 or node.shape[-2] != operand.shape[-2]:
        return False
    if node.op == "dot":
        return node.args[1] != operand.index
    if node.kind is Kind.MOVEMENT:
        return node.op == "broadcast" or (
            node.op == "reshape" and node.shape[-1] == operand.shape[-1]
        )
    return node.primitive.reach is not Reach.MOVED


def _is_closed(graph: Graph, region: set[int]) -> bool:
    """Whether its steps take one another's rows, and nothing else that is made from them."""
    outside: set[int] = set()
    for node in graph.nodes[min(region) : max(region) + 1]:
        own = [graph.nodes[arg] for arg in region.intersection(node.args)]
        if node.index not in region:
            if own or not outside.isdisjoint(node.args):
                outside.add(node.index)
        elif not (outside.isdisjoint(node.args) and all(_goes_by_rows(node, x) for x in own)):
            return False
    return True


class _Tiling:
    """Writes the graph anew. `_new` has the place of each old node, once it has one."""

    def __init__(self, graph: Graph, values: int) -> None:
        self._graph, self._values = graph, values
        self._nodes: list[Node] = []
        self._new: dict[int, int] = {}
        self._parts: dict[int, list[int]] = defaultdict(list)

    def of(self, regions: list[_Region]) -> Graph:
        graph, ending = self._graph, {region[-1].index: region for region in regions}
        tiled, waiting = {node.index for region in regions for node in region}, list[Node]()
        for node in graph.nodes:
            if node.index in ending:
                self._add_tiles(ending[node.index])
            if node.index not in tiled:
                waiting.append(node)
            waiting = [x for x in waiting if not self._copied(x)]
        layers = [
            replace(layer, results=[i for old in layer.results for i in self._results(old)])
            for layer in graph.layers
        ]
        return graph.renumbered(self._nodes, layers, self._new)

    def _results(self, old: int) -> list[int]:
        """Scores and logits that are a layer's result are not joined for that."""
        is_large = old in self._parts and self._graph.nodes[old].size > self._values
        return self._parts[old] if is_large else [self._new[old]]

    def _copied(self, node: Node) -> bool:
        """Not if it reads a region that is still to come."""
        if not all(arg in self._new for arg in node.args):
            return False
        self._new[node.index] = self._add(node, [self._new[arg] for arg in node.args])
        return True

    def _add_tiles(self, region: _Region) -> None:
        length, right = region[0].shape[-2], self._graph.nodes[region[0].args[1]]
        fewest = min(_WEIGHT_USES, right.shape[-2]) if right.constant else 1
        count = min(math.ceil(region[0].size / self._values), max(length // fewest, 1))
        for number in range(count):
            rows = range(length * number // count, length * (number + 1) // count)
            made: dict[int, int] = {}
            for node in region:
                self._parts[node.index].append(self._repeated(node, rows, made))
            last = self._nodes[-1]
            self._nodes[-1] = replace(last, traits=last.traits | Trait.ENDS_TILE)
        for node in region:
            axis, rank = len(node.shape) - 2, len(node.shape)
            joined = self._moved(node, "concat", axis=axis, rank=rank, joins_tiles=True)
            self._new[node.index] = self._add(joined, self._parts[node.index])

    def _repeated(self, node: Node, rows: range, made: dict[int, int]) -> int:
        """The step itself, for these rows. `made` has what this tile has computed so far."""
        operands = (self._graph.nodes[arg] for arg in node.args)
        args = [
            self._rows_of(x, rows, made, node.layer)
            if _goes_by_rows(node, x)
            else self._new[x.index]
            for x in operands
        ]
        made[node.index] = self._add(node, args, rows)
        return made[node.index]

    def _rows_of(self, node: Node, rows: range, made: dict[int, int], layer: int) -> int:
        """A mask is computed again for each tile, from the positions, and so is never a square."""
        if node.index not in made:
            operands = [self._graph.nodes[arg] for arg in node.args]
            is_rule = node.primitive.elementwise or any(_goes_by_rows(node, x) for x in operands)
            if node.integer and is_rule and node.shape[-1] > 1:
                return self._repeated(replace(node, layer=layer), rows, made)
            lead = [slice(None)] * (len(node.shape) - 2)
            slices = *lead, slice(rows.start, rows.stop), slice(None)
            part = self._moved(replace(node, layer=layer), "slice", slices=slices, rank=len(slices))
            made[node.index] = self._add(part, [self._new[node.index]], rows)
        return made[node.index]

    @staticmethod
    def _moved(node: Node, op: str, **attrs: Any) -> Node:
        return replace(node, op=op, attrs=attrs, role=None, traits=Trait.NONE)

    def _add(self, node: Node, args: list[int], rows: range | None = None) -> int:
        if rows is not None:
            attrs = {**node.attrs, _TILE: (rows.start, node.size)}
            node = replace(node, shape=(*node.shape[:-2], len(rows), node.shape[-1]), attrs=attrs)
        self._nodes.append(replace(node, index=len(self._nodes), args=tuple(args)))
        return len(self._nodes) - 1
