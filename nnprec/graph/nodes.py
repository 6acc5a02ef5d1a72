"""The graph as data.

A node's `shape` is what one evaluation of the network sees, batch axis included (`Graph.rows`,
usually 1). The engine stacks many evaluations along extra leading axes, so a value's shape only
ends with its node's, and primitives count their axes from the right.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath
from typing import Any

import numpy as np

from nnprec.graph.primitives import PRIMITIVES, Kind, Primitive
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import Format
from nnprec.numerics.rules import KernelArithmetic

INPUT_LAYER = "input"
# Two types of layer: one that only gives a tensor another shape, and one that gives out a gradient.
VIEW, GRADIENT_LAYER = "tensor_view", "gradient"


class Role(StrEnum):
    """Why a `cast` is there. The reference does not round, and a table says what else does."""

    INPUT = auto()
    READ = auto()  # a layer loads another's result
    PARAMETER = auto()  # a stored tensor, such as a bias
    CONSTANT = auto()  # a layer's own number, such as eps
    WEIGHTS = auto()  # a product's constant operand
    OPERANDS = auto()  # and one that varies
    RESULT = auto()
    CACHE = auto()  # an attention's keys or values, as its `part` says
    CODES = auto()  # a quantised file rounds these to its own `format`
    MODE = auto()  # 0, but 1 where a PyTorch module runs in one of its `modes`
    TWIN = auto()  # the reference is not this value, but that of a node of `Graph.original`


class Trait(Flag):
    """What `ops/` knows of a value and its steps do not show. Analyses ask this, never a name."""

    NONE = 0
    PROBABILITY = auto()
    VIA_ONE = auto()  # kernels get it by adding or subtracting 1, so it is no finer than 1 is
    SEAMLESS = auto()  # a floor that picks among pieces which meet, and so decides nothing
    NAIVE = auto()  # the layer has a stable form
    ONE_PASS = auto()  # a variance as mean(x^2) - mean(x)^2
    RESTORED = auto()  # from a quantised file's codes
    IN_REGISTERS = auto()  # a sum or product that is wide, though its kernel stores other totals
    STORED_TOTAL = auto()  # a rounding of a sum, or of its function, that only some kernels have
    ENDS_TILE = auto()  # a stage may end after it, though its layer goes on
    UPSTREAM = auto()  # an input that is the gradient of a kernel's result
    GRADIENT = auto()  # a parameter's, as a training step gives it


class LazyArray(ABC):
    """A parameter whose values are read, or drawn, anew for each use. It can be pickled."""

    shape: Shape
    dtype: np.dtype[Any]  # of what `read` gives: float32 or float64

    @abstractmethod
    def read(self) -> Array: ...


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    index: int
    op: str
    args: tuple[int, ...]
    shape: Shape
    layer: int
    integer: bool  # indices, counts and booleans: never rounded
    constant: bool  # the same for every sample
    attrs: Mapping[str, Any]
    role: Role | None = None
    traits: Trait = Trait.NONE

    @property
    def primitive(self) -> Primitive:
        return PRIMITIVES[self.op]

    @property
    def kind(self) -> Kind:
        return PRIMITIVES[self.op].kind

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def owner(self) -> int:
        """The layer that answers for it. A cache may lie before its attention's own layer."""
        return int(self.attrs["attention"]) if self.role == Role.CACHE else self.layer

    @property
    def value(self) -> Any:
        """Of a `constant`: an array, a float or a Fraction."""
        value = self.attrs["value"]
        return value.read() if isinstance(value, LazyArray) else value

    @property
    def is_gradient(self) -> bool:
        return Trait.GRADIENT in self.traits

    @property
    def tiles(self) -> tuple[int, ...]:
        """Those that it joins, if it was computed a few rows at a time."""
        return self.args if "joins_tiles" in self.attrs else ()

    @property
    def is_parameter(self) -> bool:
        """A stored tensor. A layer's own constants have names too, but are plain numbers."""
        array = isinstance(self.attrs.get("value"), np.ndarray | LazyArray)
        return array and bool(self.attrs["name"])


@dataclass(frozen=True)
class Lookup:
    """A table of an activation's values at low, low + step, and so on up to high - step."""

    entries: int
    low: float
    high: float

    @property
    def step(self) -> float:
        return (self.high - self.low) / self.entries


def unused_name(wanted: str, taken: Container[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


@dataclass
class Layer:
    name: str
    type: str
    module: str = ""  # the user's dotted name for the part of the model that holds this layer
    declared: Format | None = None  # the type that the model's own file gives it
    formats: Mapping[str, Format] = field(default_factory=dict)  # a PyTorch module's, by mode
    results: list[int] = field(default_factory=list)  # floating-point ones only
    lookup: Lookup | None = None  # a simulation reads this table, and the reference never does
    part_of: str = ""  # the layer that takes its share, if it has no result to report
    kernels: Mapping[str, KernelArithmetic] = field(default_factory=dict)  # PyTorch's, by target
    line: str = (
        ""  # of the user's code; in a backward pass, that of the step that it differentiates
    )
    backward: bool = False  # its results are gradients

    @property
    def short_line(self) -> str:
        """Without the file's folders."""
        return _without_folders(self.line)


@lru_cache(maxsize=4096)
def _without_folders(line: str) -> str:
    """Every table asks for every layer's."""
    return PurePath(line).name


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    layers: tuple[Layer, ...]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    rows: int = 1  # samples in one evaluation
    module_outputs: Mapping[str, int] = field(default_factory=dict)  # only if they were asked for
    original: "Graph | None" = None  # that this one was converted from, with the same inputs

    @property
    def modules(self) -> dict[str, str]:
        """Each layer's module, by the layer's name."""
        return {layer.name: layer.module for layer in self.layers}

    @property
    def is_step(self) -> bool:
        """Whether it is a training step, with a backward pass."""
        return any(layer.backward for layer in reversed(self.layers))

    def lineage(self, index: int, passes: Callable[[Node], bool]) -> Iterator[Node]:
        """A node, and then each one's only varying argument, for as long as the step passes.

        Tiles are all made alike, so the first stands for the rest.
        """
        yield (node := self.nodes[index])
        while node.tiles or passes(node):
            args = node.tiles[:1] or node.args
            varying = [self.nodes[arg] for arg in args if not self.nodes[arg].constant]
            if len(varying) != 1:
                return
            yield (node := varying[0])

    def traits_of_result(self, index: int) -> Trait:
        """Those of the step that made a value, which its layer may since have moved or scaled."""
        steps = self.lineage(index, lambda node: node.op in ("cast", "reshape", "transpose", "mul"))
        own = takewhile(lambda node: node.layer == self.nodes[index].layer, steps)
        return next((node.traits for node in own if node.traits), Trait.NONE)

    @property
    def parameters(self) -> dict[str, Node]:
        """The stored tensors, by name."""
        return {node.attrs["name"]: node for node in self.nodes if node.is_parameter}

    def renumbered(
        self, nodes: Iterable[Node], layers: Iterable[Layer], new: Mapping[int, int]
    ) -> "Graph":
        """With these in place of its own. `new` has the index of each old node that remains."""
        inputs, outputs, inner = (
            {name: new[index] for name, index in ports.items() if index in new}
            for ports in (self.inputs, self.outputs, self.module_outputs)
        )
        return Graph((*nodes,), (*layers,), inputs, outputs, self.rows, inner, self.original)

    def ancestors(self, targets: Iterable[int], given: Container[int] = ()) -> list[Node]:
        """The targets and every node that they depend on, in order, as far back as those given."""
        needed = set(targets)
        for node in reversed(self.nodes):
            if node.index in needed and node.index not in given:
                needed.update(node.args)
        return [node for node in self.nodes if node.index in needed]

    def __str__(self) -> str:
        return "\n".join(
            f"{self.layers[node.layer].name}: %{node.index} = {node.op}"
            f"({', '.join(f'%{arg}' for arg in node.args)}) {list(node.shape)} "
            f"{node.role or ''}".rstrip()
            for node in self.nodes
        )
