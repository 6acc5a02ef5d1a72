"""Builds a small network node by node, and writes it as ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.differential.evaluator import INPUT, Arrays, Node, run


class Part(NamedTuple):
    """The samples (axis 0) or features of an output that a hazard was aimed at."""

    output: str
    axis: int
    indices: np.ndarray


def in_file(values) -> np.ndarray:
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


class Network:
    def __init__(self) -> None:
        self.inputs: Arrays = {}
        self.constants: Arrays = {}
        self.nodes: list[Node] = []
        self.outputs: list[str] = []
        self.output_kinds: dict[str, str] = {}
        self.parts: list[Part] = []
        self.planted = {INPUT}  # the layers that hold the hazard, which may lie in the data
        self.exact: Arrays = {}  # every value so far, so that the next layer can be sized to it
        self.path = ""
        self.modules = 0

    @contextmanager
    def module(self, kind: str, *, planted: bool = False) -> Iterator[None]:
        """Nodes are named as PyTorch's exporter names them: /block1/fc2/Gemm_3."""
        self.modules += 1
        outer, first = self.path, len(self.nodes)
        self.path = f"{outer}/{kind}{self.modules}"
        yield
        self.path = outer
        if planted:
            self.planted |= {node.name for node in self.nodes[first:]}

    def input(self, name: str, samples: np.ndarray) -> str:
        self.inputs[name] = self.exact[name] = in_file(samples)
        return name

    def constant(self, values) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = in_file(values)
        return name

    def add(self, op: str, *operands, **attributes) -> str:
        """An operand is a value's name, or else a constant. Returns the node's last result."""
        name = f"{self.path}/{op}_{len(self.nodes)}"
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        outputs = [f"{name}_output_{i}" for i in range(2 if op == "TopK" else 1)]
        self.nodes.append(Node(name, op, inputs, outputs, attributes))
        self.exact |= run(self.nodes[-1], self.exact, self.constants, "float64")
        return outputs[-1]

    def output(self, value: str) -> str:
        self.outputs.append(value)
        return value

    def shape(self, value: str) -> tuple[int, ...]:
        return self.exact[value].shape

    def to_onnx(self) -> onnx.ModelProto:
        def code(dtype) -> int:
            return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

        def declared(name: str) -> onnx.ValueInfoProto:
            kind = code(in_file(self.exact[name][:0]).dtype)
            return helper.make_tensor_value_info(name, kind, ["batch", *self.shape(name)[1:]])

        def written(node: Node) -> onnx.NodeProto:
            attributes = {key: code(x) if key == "to" else x for key, x in node.attributes.items()}
            return helper.make_node(node.op, node.inputs, node.outputs, node.name, **attributes)

        graph = helper.make_graph(
            [*map(written, self.nodes)],
            "case",
            [*map(declared, self.inputs)],
            [*map(declared, self.outputs)],
            [numpy_helper.from_array(x, name) for name, x in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
