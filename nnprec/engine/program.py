"""A graph in two parts: constants, and the steps that run for each batch, in stages."""

import math
from collections import Counter
from functools import cached_property, partial
from typing import Any

from nnprec.engine.constants import Cache
from nnprec.engine.evaluate import Stage, cut
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Fact
from nnprec.graph.tiles import output_tiles

SMALL_CONSTANT = 2**16  # one that is computed runs with each batch, and so gets its own share
STAGE_VALUES = 2**23  # 64 MB in float64, after which a stage ends at its next narrow place
_BATCH_VALUES = 2**24  # in memory at once, unless a single evaluation takes more
_MOST_BATCH_VALUES = 2**27  # for a model with more weights than that, which each batch reads again
_NODE_VALUES = 2**8  # take about as much memory as Python's objects for a step do anyway
_STEP_VALUES = 2**14  # in one step, to outweigh Python's cost for it
_CACHED_WEIGHTS = 2**22  # more must come from memory, or from their file, for every batch
_STREAMED_VALUES = 4  # computed for each such weight, to outweigh reading it
_MOST_EVALUATIONS = 2048  # in a batch
_WORTH_A_THREAD = 2e7  # the work, about 2 ms, above which batches come in even numbers
_VALUE_WORK = 30  # of one elementwise value, in terms of a dot product
NODE_WORK = 3e5  # and what Python spends on a step


class Program:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.original: Program | None = Program(graph.original) if graph.original else None
        self.results = {index for layer in graph.layers for index in layer.results}
        self.nodes = graph.ancestors(self.results | set(graph.outputs.values()))
        self.tiles = output_tiles(graph)  # which stand for their output, unless it is wanted whole
        # Held until the last stage. Tiles are not, nor gradients, which are as many as the weights.
        self.ends = {i for i in graph.outputs.values() if not graph.nodes[i].is_gradient}
        self.ends -= self.tiles.keys()
        # A backward pass reads most of the forward one's values again, so no place is narrow.
        self._cut = partial(cut, anywhere=any(layer.backward for layer in graph.layers))
        large = (node.index for node in self.nodes if node.constant and node.size > SMALL_CONSTANT)
        self.frozen = {node.index for node in graph.ancestors(large)}
        for node in self.nodes:
            simple = node.integer or node.primitive.copies or not node.args
            if node.constant and simple and self.frozen.issuperset(node.args):
                self.frozen.add(node.index)
        self.live = [node for node in self.nodes if node.index not in self.frozen]
        self._unjoined = [node for node in self.live if node.index not in self.tiles]
        self.weights = sum(self._weights(node) for node in self.live)
        self.cache = Cache(self.weights)
        self._stages: dict[tuple[int, bool], list[Stage]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.graph,)

    @cached_property
    def constants(self) -> list[Node]:
        """The frozen steps, with each stored tensor just before its first use."""
        steps = [node for node in self.nodes if node.index in self.frozen]
        leaves = {node.index: node for node in steps if not node.args}
        ordered = []
        for node in (node for node in steps if node.args):
            ordered += [*(leaves.pop(arg) for arg in node.args if arg in leaves), node]
        return [*ordered, *leaves.values()]

    @cached_property
    def reread(self) -> set[int]:
        """The constants that several steps read."""
        reads = Counter(arg for node in self.live for arg in node.args if arg in self.frozen)
        return {index for index, count in reads.items() if count > 1}

    def parts_of(self, output: int) -> tuple[int, ...]:
        """The nodes that stand for an output: its tiles, or else itself."""
        return self.tiles.get(output, (output,))

    def fan_in(self, node: Node) -> int:
        return self.graph.nodes[node.args[0]].shape[-1]

    @cached_property
    def values(self) -> int:
        """How many one evaluation computes."""
        return max(1, sum(map(self._per_evaluation, self.live)))

    @cached_property
    def shared_values(self) -> int:
        """How many a batch computes only once, as small constants."""
        return sum(self._copied(node) for node in self.live if node.constant)

    @cached_property
    def width(self) -> int:
        """How many of them must be in memory at once, in a batch that dwarfs the constants."""
        rows = _MOST_EVALUATIONS
        stages = self._cut(
            self._unjoined, self.ends, lambda x: rows * self._per_evaluation(x), rows, 0
        )
        return max(1, *(stage.values // rows for stage in stages))

    @cached_property
    def largest(self) -> int:
        """The most values that one step computes."""
        return max(1, *map(self._copied, self._unjoined))

    @cached_property
    def terms(self) -> int:
        """Of all the dot products in one evaluation."""
        return sum(node.size * self.fan_in(node) for node in self.live if node.op == "dot")

    @property
    def batch_values(self) -> int:
        """How many a batch of several evaluations may hold at once."""
        wanted = max(_BATCH_VALUES, self.weights, _NODE_VALUES * len(self.live))
        return min(wanted, _MOST_BATCH_VALUES)

    @property
    def work(self) -> int:
        """Of one evaluation, in terms of a dot product."""
        return self.terms + _VALUE_WORK * self.values

    def batch_work(self, evaluations: float) -> float:
        return (
            self.work * evaluations + _VALUE_WORK * self.shared_values + NODE_WORK * len(self.live)
        )

    def stages(self, evaluations: int, whole: bool = False) -> list[Stage]:
        """Only if `whole` are an output's tiles joined."""

        def held(node: Node) -> int:
            return self._copied(node) * (1 if node.constant else evaluations) + self._weights(node)

        joins = bool(whole and self.tiles)
        if (evaluations, joins) not in self._stages:
            nodes = self.live if joins else self._unjoined
            ends = {*self.ends, *self.tiles} if joins else self.ends
            self._stages[evaluations, joins] = self._cut(
                nodes, ends, held, evaluations, STAGE_VALUES
            )
        return self._stages[evaluations, joins]

    def batches(self, evaluations: int, held: int = 0) -> list[range]:
        """Even batches that do not depend on the executor, and so neither does any result.

        They are as small as is efficient, to stay in the CPU's cache. `held` is the values that
        the job keeps for each evaluation, besides a stage's.
        """
        weights = self.weights * (_STREAMED_VALUES if self.weights > _CACHED_WEIGHTS else 1)
        efficient = max(_STEP_VALUES * len(self.live), weights) // self.values + 1
        most = min(efficient, max(self.batch_values // (self.width + held), 1), _MOST_EVALUATIONS)
        count = math.ceil(evaluations / most)
        if self.work * evaluations > max(_WORTH_A_THREAD, self.batch_work(0)):
            count = min(count + count % 2, evaluations)
        return [
            range(evaluations * i // count, evaluations * (i + 1) // count) for i in range(count)
        ]

    def _copied(self, node: Node) -> int:
        """The values that a step writes for one evaluation. A view writes none."""
        if node.op == "reshape":
            return node.size if self.graph.nodes[node.args[0]].primitive.has(Fact.REORDERS) else 0
        return 0 if node.primitive.has(Fact.VIEW) else node.size

    def _per_evaluation(self, node: Node) -> int:
        return 0 if node.constant else self._copied(node)

    def _weights(self, node: Node) -> int:
        """The constants that a step reads whole. A lookup reads only some rows of its table."""
        whole = self.frozen.intersection(node.args[1:] if node.op == "take" else node.args)
        return sum(self.graph.nodes[arg].size for arg in whole)
