"""Finds the positions of each output that only pad a sequence, where `attention_mask` is 0.
A decoder's own sequence has `decoder_attention_mask`.

Shapes cannot tell: an embedding may be as wide as the sequence is long. So the sequence's axis is
followed through the graph. It is kept as a stride s, which no reshape changes: the value with the
flat index i lies at the position (i // s) % length.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from nnprec.engine.model import Model
from nnprec.engine.vector_outputs import token_inputs
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics.arrays import Array, Shape

MASK_INPUT, DECODER_MASK_INPUT = "attention_mask", "decoder_attention_mask"


class Padding:
    def __init__(self, model: Model) -> None:
        self._graph = graph = model.graph
        names = (name for name in (MASK_INPUT, DECODER_MASK_INPUT) if name in graph.inputs)
        self._masks = [
            (mask, _output_strides(model, mask))
            for mask in (graph.nodes[graph.inputs[name]] for name in names)
            if mask.size and mask.shape and mask.size == graph.rows * mask.shape[-1]
        ]

    def find(self, feed: Mapping[int, Array]) -> dict[int, Array]:
        """By output node, for one batch."""
        found: dict[int, Array] = {}
        for mask, strides in self._masks:
            for index, where in self._padded(feed[mask.index].real, mask.shape[-1], strides):
                found[index] = found[index] | where if index in found else where
        return found

    def _padded(
        self, mask: Array, length: int, strides: Mapping[int, int]
    ) -> Iterator[tuple[int, Array]]:
        rows = self._graph.rows
        mask = mask.reshape(-1, rows, 1, length, 1)
        # In an additive mask, of 0 and -1e9, the zeros are the real tokens.
        padded = (mask == 0) & (mask > 0).any(-2, keepdims=True)
        for index, stride in strides.items() if padded.any() else ():
            node = self._graph.nodes[index]
            shape = (len(mask), rows, node.size // (rows * length * stride), length, stride)
            yield index, np.broadcast_to(padded, shape).reshape(-1, *node.shape)


def _output_strides(model: Model, mask: Node) -> dict[int, int]:
    graph, length = model.graph, mask.shape[-1]
    inputs = (graph.nodes[index] for index in graph.inputs.values())
    aligned = {x.index for x in inputs if x.size and x.shape[: len(mask.shape)] == mask.shape}
    paths = {index: _strides(graph, {index}, mask.shape) for index in aligned}
    # A decoder's tokens may be as many as the encoder's, but the mask never lies along them.
    meeting = {i for i in aligned if any(map(set.intersection, paths[i], paths[mask.index]))}
    padded = meeting if len(meeting) > 1 else aligned
    strides = _strides(graph, padded, mask.shape)
    # A recurrence takes the axis apart, but a language model's logits show where it lies.
    for name, index in graph.outputs.items():
        if not strides[index] and padded.intersection(token_inputs(model, name)):
            strides[index] = {graph.nodes[index].shape[-1]}
    # Of an attention map's two axes, the queries' comes first. The batch must lie outside it.
    ports = (*graph.outputs.values(), *graph.module_outputs.values())
    found = {index: max(strides[index]) for index in ports if strides[index]}
    return {
        index: stride
        for index, stride in found.items()
        if (node := graph.nodes[index]).size
        and node.size % (graph.rows * length * stride) == 0
        and (graph.rows == 1 or node.shape[0] % graph.rows == 0 < stride * length < node.size)
    }


def _strides(graph: Graph, inputs: set[int], mask: Shape) -> list[set[int]]:
    """For each node, where the sequence's axis of these inputs lies in it."""
    strides: list[set[int]] = []
    for node in graph.nodes:
        if node.index in inputs:
            strides.append({math.prod(node.shape[len(mask) :])})
        elif node.op == "reshape":
            strides.append(strides[node.args[0]])
        else:
            operands = ((place, s) for place, arg in enumerate(node.args) for s in strides[arg])
            strides.append({x for each in operands for x in _moved(graph, node, *each, mask[-1])})
    return strides


def _moved(graph: Graph, node: Node, place: int, stride: int, length: int) -> Iterator[int]:
    """The stride in a step's result, if the sequence's axis in one operand survives the step."""
    shape = graph.nodes[node.args[place]].shape
    for axis in range(-len(shape), 0):
        inner, rest = divmod(stride, _stride(shape, axis) or 1)
        if rest or not inner or shape[axis] % (inner * length):
            continue
        target = _target_axis(node, place, axis)
        if target is not None and node.shape[target] == shape[axis]:
            yield _stride(node.shape, target) * inner


def _target_axis(node: Node, place: int, axis: int) -> int | None:
    """Axes count from the right."""
    match node.op, place, axis:
        case "transpose", _, _:
            rank = len(node.shape)
            return int(node.attrs["axes"].index(axis + rank)) - rank
        case "take", 1, _:
            return -2
        case ("dot", 0, -1) | ("dot", 1, -2) | ("take", 0, -2) | ("windows", _, _):
            return None
        case "slice", _, _ if (node.attrs["slices"][axis].step or 1) < 0:
            return None
    return axis


def _stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[len(shape) + axis + 1 :])
