"""A model whose weights are kept apart, so that ONNX's tools take it whatever its size.

Each weight is read and converted only when it is written.
"""

import io
import math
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
    numpy_helper,
    version_converter,
)
from onnx.external_data_helper import set_external_data
from onnx.shape_inference import InferenceError

from nnprec.files import check_writable, write_atomically
from nnprec.frontends.onnx.reading import layer_names, live_nodes, read_opsets
from nnprec.frontends.onnx.tensors import TensorReader, constant_tensor, element_type
from nnprec.numerics.arrays import Array, extreme_in, with_extremes_of
from nnprec.numerics.formats import FORMATS
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding

TYPES: dict[str, int] = {
    "float64": TensorProto.DOUBLE,
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
}
FORMAT_OF = {code: FORMATS[name] for name, code in TYPES.items()}

_SMALL = 1024  # values; shapes and axes are never larger

_HEADER = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_LEAST_IR_VERSION = 4  # from which initializers need not be inputs

MAX_INLINE_BYTES = 2**31 - 2**28  # the rest is room for the nodes

_ALIGNMENT = 4096  # so that runtimes can map the weights


@dataclass(frozen=True, eq=False)
class Weight:
    source: TensorProto
    reader: TensorReader
    type: int
    clamp: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.source.dims)

    @property
    def large(self) -> bool:
        return self.size > _SMALL and self.type != TensorProto.STRING

    def tensor(self, name: str) -> TensorProto:
        if self.type == TensorProto.STRING:
            tensor = TensorProto(name=name, data_type=self.type, dims=self.source.dims)
            tensor.string_data.extend(self.source.string_data)
            return tensor
        values = self.reader.array(self.source)
        if self.clamp or self.type != self.source.data_type:
            values = converted(values, self.type, self.clamp)
        return numpy_helper.from_array(values, name)


def converted(values: Array, type: int, clamp: bool) -> Array:
    """Rounded once: NumPy's own conversions may go through float32."""
    format, extreme = FORMAT_OF[type], extreme_in(values, values.dtype)
    fitting = with_extremes_of(format, values.astype(float), extreme)
    rounded = round_array(fitting, Rounding(format, saturate=clamp))
    return rounded.astype(element_type(type))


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


def save(draft: Draft, target: Path, protected: Sequence[Path]) -> None:
    """As one file or, past protobuf's limit, with the weights in a second."""
    check_writable(target, protected)
    large = [weight for weight in draft.weights.values() if weight.large]
    apart = sum(w.size * element_type(w.type).itemsize for w in large) > MAX_INLINE_BYTES
    real = target.resolve()
    data_file, data = real.with_name(f"{real.name}.data"), io.BytesIO()

    def stored(name: str) -> TensorProto:
        tensor = draft.weights[name].tensor(name)
        if apart and draft.weights[name].large:
            data.write(bytes(-data.tell() % _ALIGNMENT))
            start = data.tell()
            set_external_data(tensor, data_file.name, start, data.write(tensor.raw_data))
            tensor.ClearField("raw_data")
        return tensor

    content = draft.model(map(stored, draft.weights)).SerializeToString()
    if apart:
        write_atomically(data_file, data.getvalue(), protected)
    write_atomically(target, content, protected)
