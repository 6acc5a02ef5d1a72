"""Why an output's value is small, which decides what its error is held against.

Two sizes are carried through the last steps before an output. Both are at least |y|.

    unswitched   What the value would be, had no activation switched it off: |x| for relu(x) and
                 gelu(x), and 1 for a sigmoid or a softmax.
    terms        The same, had the terms of its sums not cancelled either: sqrt(sum of terms^2).

A sigmoid's 1e-9 has the unswitched size 1, so nothing is lost if it becomes 0. A product of small
weights has the size 1e-9 on both counts, so it is lost.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnprec.engine.evaluate import Stage, Walk
from nnprec.engine.model import evaluations_in
from nnprec.engine.program import Program
from nnprec.graph.flow import downstream, moved, values_of
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics.arrays import Array, spread
from nnprec.numerics.float64 import FUNCTIONS, term_sizes
from nnprec.reference.judged import JudgedValues
from nnprec.reference.trace import Trace, as_twin

FEW_VALUES = 16  # so few may all be near zero by chance


class Sizes:
    """For one output."""

    def __init__(self, graph: Graph, output: int) -> None:
        self.graph, self.output = graph, output
        steps = [node for node in graph.ancestors([output]) if not (node.constant or node.integer)]
        # Models spell sigmoids, softmaxes and norms out in many ways, so they are told by form.
        self._exponential = _holding(steps, lambda x: x.op == "exp", "add", "sum", "select")
        self._root = _holding(steps, lambda x: x.op == "sqrt", "add", "maximum", "select")
        self._saturating = _holding(
            steps, lambda x: x.primitive.has(Fact.SATURATES) or self._squashes(x)
        )
        tail = self._last_steps(steps)
        self._tail = {node.index for node in tail}
        switches = (node.index for node in tail if self._switches(node))
        self._switched = downstream(tail, switches, lambda node: True)

    def walks(self, values: Callable[[int], Array]) -> list[Walk[Array]]:
        """For the unswitched size and for the terms' size, over one batch of the reference."""
        return [
            Walk(partial(self._step, values, terms), {}, lambda index: values(index).real)
            for terms in (False, True)
        ]

    def advance(self, walks: Sequence[Walk[Array]], stage: Stage) -> None:
        for walk, steps in zip(walks, (self._switched, self._tail), strict=True):
            own = [node for node in stage.nodes if node.index in steps]
            walk.advance(replace(stage, nodes=own), (), lambda *_: None)

    @property
    def normalised(self) -> bool:
        """Whether the output is a norm's result, perhaps since scaled, shifted or pooled."""
        nodes, todo = self.graph.nodes, [self.output]
        while todo:
            node = nodes[todo.pop()]
            if self._normalises(node):
                return True
            varying = [i for i in node.args if not (nodes[i].constant or nodes[i].integer)]
            scales = node.primitive.copies or node.op == "sum" or node.kind is Kind.PRODUCT
            if node.op != "dot" and (scales or len(varying) < len(node.args)):
                todo += varying[:1]
        return False

    def _squashes(self, node: Node) -> bool:
        """a / (1 + exp x), exp x / sum exp x, or log(1 + exp x)."""
        return node.op in ("div", "log", "log1p") and node.args[-1] in self._exponential

    def _normalises(self, node: Node) -> bool:
        return node.op == "div" and node.args[1] in self._root

    def _switches(self, node: Node) -> bool:
        """A step that can give far less than it was given, by design."""
        operands = values_of(node)
        with_constant = any(self.graph.nodes[arg].constant for arg in operands)
        if node.op in ("add", "sub"):  # 1 + erf x, or 1 - p
            return with_constant and not self._saturating.isdisjoint(operands)
        return self._squashes(node) or (node.op in ("maximum", "select") and with_constant)

    def _last_steps(self, steps: list[Node]) -> list[Node]:
        """Back to a norm, or to the last wide product but one: further ones would cost a pass."""
        products = {self.output: 0}  # between a node and the output
        tail = []
        for node in reversed(steps):
            if node.index not in products or not node.args:
                continue
            behind = products[node.index]
            if node.op == "dot":
                if behind and node.size > FEW_VALUES * self.graph.rows:
                    continue
                behind += 1
            if self._normalises(node) and node.shape[-1] > FEW_VALUES:
                continue
            tail.append(node)
            for arg in node.args:
                products[arg] = min(products.get(arg, behind), behind)
        return tail[::-1]

    def _step(
        self, values: Callable[[int], Array], terms: bool, node: Node, sizes: list[Array]
    ) -> Array:
        if not node.primitive.copies and node.op != "dot":  # which need no copy without the signs
            sizes = [np.abs(size) for size in sizes]
        if node.kind in (Kind.IDENTITY, Kind.SIGN):
            return sizes[0]
        xs = [values(arg).real for arg in node.args]
        if node.kind is Kind.MOVEMENT:
            return moved(node, sizes, xs[-1])
        y = np.asarray(np.abs(values(node.index).real))
        adds = node.kind is Kind.ADDITION or node.primitive.accumulates
        if self._squashes(node):
            whole = node.op != "div" or node.args[0] in self._exponential
            size = np.ones(()) if whole else sizes[0]
        elif adds and (terms or self._switches(node)):
            size = _terms(node, sizes)
        elif adds:  # as far switched off as its terms are, taken together
            full, actual = _terms(node, sizes), _terms(node, xs)
            size = np.where(actual > 0, y * (full / actual), full)
        elif self._switches(node):
            varying = [i for i in values_of(node) if not self.graph.nodes[i].constant]
            fixed_mask = node.op == "select" and self.graph.nodes[node.args[0]].constant
            size = sizes[node.args.index(varying[-1])] if varying and not fixed_mask else y
        else:
            size = _passed_on(node, sizes, xs, terms)
        fits = np.broadcast_shapes(size.shape, y.shape) == y.shape and y.dtype == np.float64
        return np.asarray(np.fmax(size, y, out=y if fits else None))


def _holding(steps: Sequence[Node], is_start: Callable[[Node], bool], *ops: str) -> set[int]:
    """Such steps, and those that hold their results: through copies, and through these ops."""
    starts = [node.index for node in steps if is_start(node)]
    return downstream(steps, starts, lambda node: node.primitive.copies or node.op in ops)


def _terms(node: Node, xs: list[Array]) -> Array:
    if node.op == "dot":
        sizes = term_sizes(xs[0], xs[1])
        return np.asarray(np.sqrt(sizes**2 + xs[2] ** 2)) if len(xs) > 2 else sizes
    squares = [np.square(x, dtype=float) for x in xs]
    return np.asarray(np.sqrt(FUNCTIONS["add" if node.op == "sub" else node.op](*squares)))


def _passed_on(node: Node, sizes: list[Array], xs: list[Array], terms: bool) -> Array:
    """0 where the step passes nothing on."""
    match node.op:
        case "mul" | "per":
            return np.asarray(sizes[0] * sizes[1])
        case "div":
            return np.asarray(sizes[0] / np.abs(xs[1]))
        case "pow":
            return np.where(xs[1] > 0, sizes[0] ** xs[1], 0.0)
        case "sqrt" | "max":
            return FUNCTIONS[node.op](sizes[0])
        case "select":
            return np.where(xs[0] != 0, sizes[1], sizes[2])
        case "maximum":
            return np.where(xs[0] > xs[1], sizes[0], sizes[1])
    if node.primitive.has(Fact.LINEAR_AT_ZERO):
        return np.minimum(sizes[0], 1.0)
    by_chance = terms and node.primitive.has(Fact.CROSSES_ZERO)  # near zero, as a sum may be
    return np.ones(()) if by_chance else np.zeros(())


def sizes_of(graph: Graph, output: int) -> Sizes:
    """A twin has the original's: codes and their zero points would look like terms that cancel."""
    node = graph.nodes[output]
    if graph.original and node.role == Role.TWIN:
        return Sizes(graph.original, node.attrs["original"])
    return Sizes(graph, output)


class SizeWalks:
    """An output whose sizes are the original's is walked at the end, through that model's trace."""

    def __init__(self, program: Program, sizes: Mapping[int, Sizes], trace: Trace) -> None:
        """`sizes` are by the outputs' positions."""
        self._sizes, self._trace, self._tiles = sizes, trace, program.tiles
        self._originals = {
            i: None if x.graph is program.graph else trace.original for i, x in sizes.items()
        }
        self._walks = {i: x.walks(self._originals[i] or trace) for i, x in sizes.items()}

    def advance(self, stage: Stage) -> None:
        for position, sizes in self._sizes.items():
            if not self._originals[position]:
                kept = stage.kept.union(self._tiles.get(sizes.output, ()))  # until they finish
                sizes.advance(self._walks[position], replace(stage, kept=kept))

    def finish(self, position: int, judged: JudgedValues) -> list[Array]:
        """Both sizes, with any sign, of an output's or a tile's values, and 0 if not judged."""
        sizes, walks = self._sizes[position], self._walks[position]
        original = self._originals[position]
        if original:
            for stage in original.stages:
                sizes.advance(walks, stage)
        index = judged.node.index if judged.tile else sizes.output
        found = [walk.values[index] for walk in walks]
        for walk in walks if judged.tile else ():
            walk.values.pop(index, None)
        if original:
            shape, count = original(sizes.output).shape, evaluations_in(self._trace.feed)
            found = [as_twin(judged.node, np.broadcast_to(x, shape), count) for x in found]
        return [judged.live(spread(x, judged.reference.shape)) for x in found]
