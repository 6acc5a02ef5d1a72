"""Records steps into a graph, with a cast wherever a real kernel would load or store a value."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from nnprec.graph.nodes import INPUT_LAYER, VIEW, Graph, Layer, LazyArray, Node, Role, Trait
from nnprec.graph.noise import Noise
from nnprec.graph.primitives import PRIMITIVES, Fact, Kind
from nnprec.graph.tensor import Operand, Tensor, broadcast_shapes
from nnprec.numerics.arrays import Array, Shape, extreme_in
from nnprec.numerics.formats import FLOAT32, Format


class Builder:
    """
    builder = Builder()
    x = builder.input("x", (1, 64))
    with builder.layer("fc", "dense"):
        y = builder.result(dense(x, builder.parameter("fc.weight", weight)))
    graph = builder.finish({"y": y})
    """

    def __init__(self, rows: int = 1, *, sketches: bool = False) -> None:
        """A sketch shows shapes, weights and what depends on which sample, but is never run."""
        self.rows, self.sketches = rows, sketches
        self.recurrent_steps = 0
        self.nodes: list[Node] = []
        self.layers = [Layer(INPUT_LAYER, "input")]
        self.inputs: dict[str, int] = {}
        self.current = 0
        self._loaded: dict[tuple[int, int], Tensor] = {}
        # Parameters are rounded where they are first used, once it is known what they are for.
        self._unrounded: set[int] = set()
        self._numbers: dict[tuple[float | Fraction, bool], Tensor] | None = None

    @classmethod
    def extending(cls, graph: Graph) -> "Builder":
        builder = cls(graph.rows)
        builder.nodes, builder.layers = list(graph.nodes), list(graph.layers)
        builder.inputs = dict(graph.inputs)
        return builder

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        indices = {name: tensor.node.index for name, tensor in outputs.items()}
        return Graph(tuple(self.nodes), tuple(self.layers), self.inputs, indices, self.rows)

    def tensor(self, index: int) -> Tensor:
        return Tensor(self, self.nodes[index])

    @contextmanager
    def layer(self, name: str, type: str, **fields: Any) -> Iterator[None]:
        """The `fields` are the other ones of a `Layer`."""
        self.layers.append(Layer(name, type, **fields))
        self.current = len(self.layers) - 1
        try:
            yield
        finally:
            self.current = 0

    @contextmanager
    def sharing_numbers(self) -> Iterator[None]:
        """For a loop within a layer, whose steps would each have a 0 and a 1 of their own."""
        self._numbers = {}
        try:
            yield
        finally:
            self._numbers = None

    def result(self, x: Tensor, **attrs: Any) -> Tensor:
        """Stores a result of the current layer."""
        if x.integer:
            return x
        stored = self.cast(self.load(x), Role.RESULT, **attrs)
        self.layers[self.current].results.append(stored.node.index)
        return stored

    def input(
        self,
        name: str,
        shape: Shape,
        *,
        integer: bool = False,
        noise: Noise | None = None,
        declared: Format | None = None,
        formats: Mapping[str, Format] | None = None,
    ) -> Tensor:
        """Each input has its own `declared` and `formats`, which are as for a `Layer`."""
        x = self.emit("input", (), shape, integer=integer)
        self.inputs[name] = x.node.index
        if integer:
            return x
        if noise:
            x = self.emit("noise", (x,), shape, noise=noise)
        types: dict[str, Any] = {"declared": declared, "formats": formats or {}}
        stored = self.emit("cast", (x,), shape, role=Role.INPUT, **types)
        self.layers[0].results.append(stored.node.index)
        return stored

    def given(self, name: str, shape: Shape, *, integer: bool = False) -> Tensor:
        """An input that is no part of a sample, such as a loss's targets. Nothing rounds it yet."""
        x = self.emit("input", (), shape, integer=integer, name=name)
        self.inputs[name] = x.node.index
        return x

    def parameter(
        self,
        name: str,
        value: Array | LazyArray,
        extreme: float | None = None,
        format: Format | None = None,
    ) -> Tensor:
        """Weights or any other stored floating-point tensor, exact as given.

        `extreme` is what `extreme_in` gives for the file's type, by default the array's own.
        `format` is known to hold all the values, so that storing them in it takes no work.
        """
        if extreme is None:
            extreme = extreme_in(
                value.read() if isinstance(value, LazyArray) else value, value.dtype
            )
        leaf = self.emit(
            "constant", (), value.shape, value=value, name=name, extreme=extreme, format=format
        )
        self._unrounded.add(leaf.node.index)
        return leaf

    def scalar(self, value: float | Fraction, name: str = "") -> Tensor:
        """One of a layer's own constants, such as eps. The reference takes a Fraction exactly."""
        extreme = _attribute_extreme(value)
        leaf = self.emit("constant", (), (), value=value, name=name, extreme=extreme)
        return self.cast(leaf, Role.CONSTANT)

    def literal(self, value: Array | float, *, integer: bool = False) -> Tensor:
        """A constant that no format rounds: indices, booleans, or the filling of a padded edge."""
        extreme = _attribute_extreme(value) if isinstance(value, float) else 0.0
        value = np.asarray(value, np.float64)
        return self.emit(
            "constant", (), value.shape, integer=integer, value=value, name="", extreme=extreme
        )

    def cast(self, x: Tensor, role: Role, **attrs: Any) -> Tensor:
        return self.emit("cast", (x,), x.shape, role=role, **attrs)

    def mark(self, x: Tensor, traits: Trait) -> Tensor:
        self.nodes[x.node.index] = replace(x.node, traits=x.node.traits | traits)
        return self.tensor(x.node.index)

    def load(self, x: Tensor) -> Tensor:
        """x as the current layer sees it: in its own storage format, if x comes from outside."""
        unrounded = x.node.index in self._unrounded
        if x.integer or (x.node.layer == self.current and not unrounded):
            return x
        key = (self.current, x.node.index)
        if key not in self._loaded:
            self._loaded[key] = self.cast(x, Role.PARAMETER if unrounded else Role.READ)
        return self._loaded[key]

    def operand(self, x: Tensor, summed_axis: int) -> Tensor:
        """x as a dot product takes it. Scales are shared along the (negative) summed axis."""
        if x.integer:
            return x
        x = x if x.constant and x.node.index in self._unrounded else self.load(x)
        return self.cast(x, Role.WEIGHTS if x.constant else Role.OPERANDS, axis=summed_axis)

    def elementwise(self, op: str, *operands: Operand) -> Tensor:
        primitive = PRIMITIVES[op]
        numbers = [operands[place] for place in primitive.values or range(len(operands))]
        whole = all(x.integer if isinstance(x, Tensor) else isinstance(x, int) for x in numbers)
        args = [self.load(x) if isinstance(x, Tensor) else self._number(x, whole) for x in operands]
        shape = broadcast_shapes(*[x.shape for x in args])
        # Equal ranks keep the engine's leading axes in line.
        args = [x if _is_number(x.node) else x.with_rank(len(shape)) for x in args]
        integer = primitive.kind is Kind.COMPARISON or (whole and primitive.has(Fact.WHOLE))
        return self.emit(op, args, shape, integer=integer)

    def move(self, op: str, args: Sequence[Tensor], shape: Shape, **attrs: Any) -> Tensor:
        values = args[:1] if PRIMITIVES[op].indexed else args
        unrounded = all(x.node.index in self._unrounded for x in values)
        is_view = self.layers[self.current].type == VIEW  # which has no storage to load into
        args = args if unrounded or is_view else [self.load(x) for x in args]
        integer = all(x.integer for x in values)
        moved = self.emit(op, args, shape, integer=integer, rank=args[0].ndim, **attrs)
        if unrounded:
            self._unrounded.add(moved.node.index)
        return moved

    def emit(
        self,
        op: str,
        args: Sequence[Tensor],
        shape: Shape,
        *,
        integer: bool = False,
        role: Role | None = None,
        **attrs: Any,
    ) -> Tensor:
        """Appends one node as given, with no casts."""
        constant = op != "input" and all(x.node.constant for x in args)
        indices = tuple([x.node.index for x in args])
        shape = tuple(map(int, shape))
        node = Node(
            len(self.nodes), op, indices, shape, self.current, integer, constant, attrs, role
        )
        self.nodes.append(node)
        return Tensor(self, node)

    def _number(self, value: float | Fraction, integer: bool) -> Tensor:
        if self._numbers is None or value not in (0, 1):
            return self._new_number(value, integer)
        if (value, integer) not in self._numbers:
            self._numbers[value, integer] = self._new_number(value, integer)
        return self._numbers[value, integer]

    def _new_number(self, value: float | Fraction, integer: bool) -> Tensor:
        if integer or value == 0:
            return self.literal(float(value), integer=integer)
        return self.scalar(value)


def _attribute_extreme(value: float | Fraction) -> float:
    """A number among a layer's attributes is a float32 in the file."""
    return FLOAT32.largest if abs(value) == FLOAT32.largest else 0.0


def _is_number(node: Node) -> bool:
    return node.shape == () and (node.op == "constant" or node.role == Role.CONSTANT)
