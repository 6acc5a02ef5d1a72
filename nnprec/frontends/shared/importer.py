"""Records a model whose values have names and element types. A front end adds the operators."""

import math
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import (
    Constant,
    DType,
    code_bits,
    declared_format,
    is_float,
    is_narrow,
)
from nnprec.graph.builder import Builder
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Node, Role, unused_name
from nnprec.graph.noise import Noise
from nnprec.graph.primitives import Kind
from nnprec.graph.tensor import Tensor
from nnprec.graph.tiles import with_tiles
from nnprec.limits import MAX_TENSOR_VALUES
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import FLOAT32, Format
from nnprec.ops.indexing import check_foldable
from nnprec.reference.arithmetic import FLOAT64

# What operators, and NumPy under them, raise on operands and attributes that make no sense.
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)
_MOST_AT_IMPORT = 2**20  # values
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


@contextmanager
def blaming(mistake: Callable[[str], UserError]) -> Iterator[None]:
    """Reports an operator's objection as a mistake in the user's model."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _MISFITS as error:
        raise mistake(_cause(error)) from error


def _cause(error: Exception) -> str:
    """Python's own words, such as "tuple index out of range", mean little by themselves."""
    if isinstance(error, MemoryError):
        return "it needs too much memory"
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = last.filename.startswith(_PACKAGE) and (last.line or "").startswith("raise ")
    return str(error) if is_ours else f"its inputs and attributes do not fit together: {error}"


@dataclass(frozen=True)
class TypedTensor:
    tensor: Tensor
    dtype: DType


class Importer:
    def __init__(self, rows: int, *, sketches: bool = False) -> None:
        self.builder = _BoundedBuilder(rows, sketches=sketches)
        self.known = _ConstantFolder(self.builder).known
        self.values: dict[str, TypedTensor] = {}

    def add_input(
        self,
        name: str,
        shape: Shape,
        dtype: DType,
        noise: Noise | None,
        formats: Mapping[str, Format] | None = None,
    ) -> None:
        """Integers that err, such as pixels, have true values between whole numbers."""
        integer, declared = not (is_float(dtype) or noise), declared_format(dtype)
        x = self.builder.input(
            name, shape, integer=integer, noise=noise, declared=declared, formats=formats
        )
        self.values[name] = TypedTensor(x, dtype)

    def add_constant(self, name: str, constant: Constant) -> None:
        values = constant.values
        if is_float(constant.dtype):
            x = self.builder.parameter(name, values, constant.extreme, constant.format)
        else:
            own: dict[str, Any] = {"value": values, "name": "", "bits": code_bits(constant)}
            x = self.builder.emit("constant", (), values.shape, integer=True, **own)
        self.values[name] = TypedTensor(x, constant.dtype)

    def add_result(self, name: str, y: Tensor, dtype: DType) -> None:
        """Integer constants are computed now, so shape arithmetic leaves no layer.

        A large one is a mask, whose rule takes less memory than its values.
        """
        if y.integer and y.constant and y.node.size <= _MOST_AT_IMPORT:
            # Models do cast an infinity and then discard it. On x86 it becomes -2^63.
            values = self.known(y)
            values = np.where(np.isfinite(values), values, -(2.0**63))
            self.add_constant(name, Constant(values, dtype))
        else:
            self.values[name] = TypedTensor(y, dtype)

    def finish(
        self, outputs: Mapping[str, str], module_outputs: Mapping[str, Tensor] | None = None
    ) -> tuple[Graph, frozenset[str]]:
        """From each output's value: the graph, and its outputs that `Model.levels` names."""
        typed = {name: self.values[value] for name, value in outputs.items()}
        # Digits need a floating-point output. If there is none, quantised codes stand in for one.
        has_floats = any(is_float(y.dtype) for y in typed.values())
        tensors = {
            name: self._as_integers(y.tensor)
            if has_floats and not is_float(y.dtype)
            else self._rounded(name, y)
            for name, y in typed.items()
        }
        inner = {name: y.node.index for name, y in (module_outputs or {}).items()}
        graph = _pruned(replace(self.builder.finish(tensors), module_outputs=inner))
        if not graph.is_step and (tiled := with_tiles(graph)) is not graph:
            graph = _pruned(tiled)
        whole = {name: index for name, index in graph.outputs.items() if graph.nodes[index].integer}
        narrow = {name: index for name, index in whole.items() if is_narrow(typed[name].dtype)}
        rounded = _from_rounding(graph) if narrow else set()
        return graph, frozenset(name for name, index in narrow.items() if index in rounded)

    def _rounded(self, name: str, y: TypedTensor) -> Tensor:
        """A constant that is an output needs a layer to round it."""
        if y.tensor.integer or y.tensor.node.op != "constant":
            return y.tensor
        name = unused_name(name, {layer.name for layer in self.builder.layers})
        with self.builder.layer(name, "Constant", declared=declared_format(y.dtype)):
            return self.builder.result(y.tensor)

    def _as_integers(self, y: Tensor) -> Tensor:
        """The graph holds codes as floating-point values if the model also dequantises them."""
        self.builder.current = y.node.layer
        whole = y.to_integer()
        self.builder.current = 0
        return whole


class _BoundedBuilder(Builder):
    def emit(self, op: str, args: Sequence[Tensor], shape: Shape, **attrs: Any) -> Tensor:
        if math.prod(filter(None, shape)) > MAX_TENSOR_VALUES:
            raise ValueError(f"a tensor of shape {list(shape)} is past the limit of 2^31 values")
        return super().emit(op, args, shape, **attrs)


class _ConstantFolder:
    """Computes constant tensors at import."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[int, Array] = {}

    def known(self, x: Tensor) -> Array:
        if not x.constant:
            raise ValueError("it needs a constant where the model has a computed value")
        nodes, todo, given = {}, [x.node.index], {}
        while todo:
            index = todo.pop()
            if index in self._values:
                given[index] = self._values[index]
            elif index not in nodes:
                nodes[index] = self._builder.nodes[index]
                todo += nodes[index].args
        values = evaluate([nodes[index] for index in sorted(nodes)], self._step, given)
        self._values.update(values)
        return values[x.node.index]

    def _step(self, node: Node, args: list[Array]) -> Array:
        check_foldable(*node.shape)
        value = FLOAT64.step(node, args)
        # A length such as floor(10 * 0.7) must come out as it does in the model's own float32.
        layer = self._builder.layers[node.layer]
        own = next(iter(layer.formats.values()), layer.declared)
        if node.role in (Role.RESULT, Role.CONSTANT) and own == FLOAT32:
            return value.astype(np.float32).astype(np.float64)
        return value


def _pruned(graph: Graph) -> Graph:
    """Without the nodes and layers that reach no output."""
    live = graph.ancestors(
        [*graph.outputs.values(), *graph.inputs.values(), *graph.layers[0].results]
    )
    new_node = {node.index: position for position, node in enumerate(live)}
    new_layer = {old: new for new, old in enumerate(sorted({0, *(node.layer for node in live)}))}
    nodes = tuple(
        # `replace` would take three times as long.
        Node(
            index,
            x.op,
            tuple([new_node[arg] for arg in x.args]),
            x.shape,
            new_layer[x.layer],
            x.integer,
            x.constant,
            x.attrs,
            x.role,
            x.traits,
        )
        for index, x in enumerate(live)
    )
    layers = tuple(
        replace(layer, results=[new_node[index] for index in layer.results if index in new_node])
        for layer in (graph.layers[old] for old in new_layer)
    )
    return graph.renumbered(nodes, layers, new_node)


def _from_rounding(graph: Graph) -> set[int]:
    """The integer nodes that are rounded quantities, and not the outcomes of comparisons."""
    decided: set[int] = set()
    rounded: set[int] = set()
    for node in graph.nodes:
        varying = [arg for arg in node.args if not graph.nodes[arg].constant]
        # A condition or an index counts only if nothing else varies.
        sources = [arg for arg in values_of(node) if arg in varying] or varying
        from_floats = any(not graph.nodes[arg].integer for arg in sources)
        if node.kind is Kind.COMPARISON or (sources and decided.issuperset(sources)):
            decided.add(node.index)
        elif (node.kind is Kind.STAIRCASE and from_floats) or not rounded.isdisjoint(sources):
            rounded.add(node.index)
    return {index for index in rounded if graph.nodes[index].integer}
