"""Computes constant tensors at import, and drops the steps that this makes needless."""

from dataclasses import replace

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32
from nnprec.ops.positions import check_foldable
from nnprec.reference.arithmetic import FLOAT64


class ConstantFolder:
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


def pruned(graph: Graph) -> Graph:
    """Without the nodes and layers that reach no output."""
    live = graph.ancestors(
        [*graph.outputs.values(), *graph.inputs.values(), *graph.layers[0].results]
    )
    new_node = {node.index: position for position, node in enumerate(live)}
    new_layer = {old: new for new, old in enumerate(sorted({0, *(node.layer for node in live)}))}
    nodes = tuple(
        replace(
            node,
            index=new_node[node.index],
            args=tuple(new_node[arg] for arg in node.args),
            layer=new_layer[node.layer],
        )
        for node in live
    )
    layers = tuple(
        replace(layer, results=[new_node[index] for index in layer.results if index in new_node])
        for layer in (graph.layers[old] for old in new_layer)
    )
    inputs, outputs, inner = (
        {name: new_node[index] for name, index in ports.items() if index in new_node}
        for ports in (graph.inputs, graph.outputs, graph.module_outputs)
    )
    return Graph(nodes, layers, inputs, outputs, graph.rows, inner)
