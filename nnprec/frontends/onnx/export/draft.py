"""A model whose weights are kept apart, so that ONNX's tools take it whatever its size."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    checker,
    helper,
    version_converter,
)
from onnx.shape_inference import InferenceError

from nnprec.frontends.onnx.export.weights import Weight
from nnprec.frontends.onnx.names import layer_names
from nnprec.frontends.onnx.nodes import live_nodes
from nnprec.frontends.onnx.reading import read_opsets
from nnprec.frontends.onnx.tensors import TensorReader, constant_tensor

_HEADER = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_LEAST_IR_VERSION = 4  # from which initializers need not be inputs


@dataclass(frozen=True, eq=False)
class Draft:
    source: ModelProto
    reader: TensorReader
    opsets: Mapping[str, int]
    nodes: Sequence[NodeProto]
    weights: Mapping[str, Weight]

    @classmethod
    def of(cls, model: ModelProto, reader: TensorReader) -> Self:
        """Nodes are named as their layers, and Constant nodes become weights."""
        tensors, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
        for name, node in zip(layer_names(model.graph.node), model.graph.node, strict=True):
            node.name = name
            if node.op_type == "Constant" and (tensor := constant_tensor(node)):
                tensors[node.output[0]] = tensor
            else:
                nodes.append(node)
        weights = {name: Weight(x, reader, x.data_type) for name, x in tensors.items()}
        return cls(model, reader, read_opsets(model), (), {}).holding(nodes, weights)

    def holding(self, nodes: Sequence[NodeProto], weights: Mapping[str, Weight]) -> Self:
        """The same model with other contents, less whatever reaches no output."""
        live, needed = live_nodes(nodes, self.outputs)
        used = {name: weight for name, weight in weights.items() if name in needed}
        return replace(self, nodes=[nodes[position] for position in live], weights=used)

    @property
    def inputs(self) -> list[ValueInfoProto]:
        stored = {tensor.name for tensor in self.source.graph.initializer}
        return [value for value in self.source.graph.input if value.name not in stored]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.source.graph.output]

    @property
    def files(self) -> list[Path]:
        """The model's own, and those of its external data."""
        tensors = [*self.source.graph.initializer]
        tensors += [each.t for node in self.source.graph.node for each in node.attribute]
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        own = self.reader.files[0]
        return [own, *{own.parent / entry.value for entry in entries if entry.key == "location"}]

    def model(self, initializers: Iterable[TensorProto]) -> ModelProto:
        source = self.source
        model = helper.make_model(
            helper.make_graph(
                self.nodes, source.graph.name or "main", self.inputs, source.graph.output
            ),
            opset_imports=[helper.make_opsetid(*each) for each in self.opsets.items()],
            ir_version=max(source.ir_version, _LEAST_IR_VERSION),
            **{field: getattr(source, field) for field in _HEADER},
        )
        model.metadata_props.extend(source.metadata_props)
        for tensor in initializers:
            model.graph.initializer.add().CopyFrom(tensor)
        return model

    def check(self) -> None:
        try:
            checker.check_model(self.outline(), full_check=True)
        except (checker.ValidationError, InferenceError) as error:
            raise ValueError(f"it fails ONNX's checker: {error}") from error

    def at_opset(self, opset: int) -> Self:
        if opset == self.opsets[""]:
            return self
        graph = version_converter.convert_version(self.outline(), opset).graph
        added = {x.name: Weight(x, self.reader, x.data_type) for x in graph.initializer}
        upgraded = replace(self, opsets={**self.opsets, "": opset})
        return upgraded.holding(graph.node, {**added, **self.weights})

    def outline(self) -> ModelProto:
        """With inputs in place of the large weights."""
        model = self.model(w.tensor(name) for name, w in self.weights.items() if not w.large)
        model.graph.input.extend(
            helper.make_tensor_value_info(name, weight.type, weight.source.dims)
            for name, weight in self.weights.items()
            if weight.large
        )
        return model
