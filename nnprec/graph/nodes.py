"""The graph as data.

A node's `shape` is what one evaluation of the network sees, batch axis included (`Graph.rows`,
usually 1). The engine stacks many evaluations along extra leading axes, so a value's shape only
ends with its node's, and primitives count their axes from the right.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import Format

INPUT_LAYER = "input"

# Why a `cast` node is there. Casts change nothing in the reference; a precision table says
# what each rounds to, but for "codes", which a quantised file rounds to its own `format`.
Role = Literal["input", "read", "parameter", "constant", "weights", "operands", "result", "codes"]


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

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Layer:
    name: str
    type: str
    module: str = ""  # the user's dotted name for the part of the model that holds this layer
    declared: Format | None = None  # the type that the model's own file gives it
    results: list[int] = field(default_factory=list)  # floating-point ones only


@dataclass(frozen=True)
class Noise:
    """Gaussian measurement noise, with the variance std^2 + (relative * value)^2."""

    std: float = 0.0
    relative: float = 0.0

    def std_at(self, clean: Array) -> Array:
        std: Array = np.hypot(self.std, self.relative * clean.real)
        return std


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    layers: tuple[Layer, ...]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    rows: int = 1  # samples in one evaluation

    @property
    def modules(self) -> dict[str, str]:
        """Each layer's module, by the layer's name."""
        return {layer.name: layer.module for layer in self.layers}

    def ancestors(self, targets: Iterable[int]) -> list[Node]:
        """The targets and every node that they depend on, in order."""
        needed = set(targets)
        for node in reversed(self.nodes):
            if node.index in needed:
                needed.update(node.args)
        return [node for node in self.nodes if node.index in needed]

    def __str__(self) -> str:
        return "\n".join(
            f"{self.layers[node.layer].name}: %{node.index} = {node.op}"
            f"({', '.join(f'%{arg}' for arg in node.args)}) {list(node.shape)} "
            f"{node.attrs.get('role', '')}".rstrip()
            for node in self.nodes
        )
