"""Converts each layer's node to its dtype, so that the file computes what nnprec simulates.

A constant can have two forms: the exact one, which shape arithmetic reads, and the one that its
layer rounds. Both are recorded, and the draft drops any that nothing reads.
"""

from collections.abc import Mapping
from copy import deepcopy

from onnx import NodeProto, TensorProto, helper

from nnprec.frontends.onnx.export.draft import Draft
from nnprec.frontends.onnx.export.inference import element_types
from nnprec.frontends.onnx.export.schemas import allows, retype, round_attributes
from nnprec.frontends.onnx.export.values import Recorder, Value
from nnprec.frontends.onnx.export.weights import FORMAT_OF, Weight
from nnprec.frontends.onnx.nodes import reads, rename
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import qualified
from nnprec.frontends.onnx.tensors import element_type
from nnprec.frontends.shared.dtypes import is_float
from nnprec.graph.nodes import INPUT_LAYER

_SHAPE_READERS = ("Shape", "Size")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_TAKE_INTEGERS_AS_FLOATS = ("Scaler", "Normalizer", "LinearRegressor", "LinearClassifier")
# Their results are among their operands, so there is nothing new to clamp.
_COPYING = frozenset(
    {"Cast", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)


def rewritten(original: Draft, layers: Mapping[str, int], opset: int, clamp: bool) -> Draft:
    """`layers` has each layer's element type, and `opset` is the one that the file will have."""
    return _Rewriting(original, layers, {**original.opsets, "": opset}, clamp).draft()


class _Rewriting:
    def __init__(
        self, original: Draft, layers: Mapping[str, int], opsets: Mapping[str, int], clamp: bool
    ) -> None:
        self._original, self._layers, self._opsets, self._clamp = original, layers, opsets, clamp
        self._declared = element_types(original.outline())
        self._new = Recorder(original)
        self._exact = {name: Value(name, w.type) for name, w in original.weights.items()}
        self._rounded: dict[str, Value] = {}  # what varies, and the results of layers
        self._factors = {
            x for node in original.nodes if node.op_type == "MatMul" for x in node.input
        }

    def draft(self) -> Draft:
        for value in self._original.inputs:
            x, type = Value(value.name, self._declared[value.name]), self._layers[INPUT_LAYER]
            narrows = x.type in FORMAT_OF and not FORMAT_OF[type].holds(FORMAT_OF[x.type])
            self._rounded[x.name] = self._new.cast(x, type) if narrows else x
        for node in self._original.nodes:
            self._add(self._plain(node))
        self._name_outputs()
        for node in self._new.nodes:  # Shape reads the converted weight, so the original can go
            if node.op_type in _SHAPE_READERS and (copy := self._new.copies.get(node.input[0])):
                node.input[0] = copy.name
        return self._original.holding(self._new.nodes, self._new.weights)

    def _plain(self, node: NodeProto) -> NodeProto:
        """A copy that takes no type from a neighbour, and needs no external data."""
        node, given = deepcopy(node), {attribute.name for attribute in node.attribute}
        if node.op_type == "CastLike":
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", self._declared[node.input.pop()]))
        if node.op_type == "EyeLike" and "dtype" not in given:
            node.attribute.append(helper.make_attribute("dtype", self._declared[node.output[0]]))
        for tensor in (each.t for each in node.attribute if each.t.external_data):
            tensor.CopyFrom(Weight(tensor, self._original.reader, tensor.data_type).tensor(""))
        return node

    def _add(self, node: NodeProto) -> None:
        if not all(name in self._declared for name in node.output if name):
            raise ValueError(f"ONNX cannot tell the type of the node '{node.name}'")
        names = [name for name in reads(node) if name]
        constant = node.op_type in _SHAPE_READERS or all(name in self._exact for name in names)
        source = self._exact.get(names[0]) if node.op_type == "Identity" else None
        if source and source.name in self._new.weights:  # how exporters share a weight
            self._exact[node.output[0]] = source
            return
        layer = node.name in self._layers
        if constant or not layer:
            self._add_unchanged(deepcopy(node), constant, twin=layer)
        if layer:
            self._add_layer(node, self._layers[node.name], constant)

    def _add_unchanged(self, node: NodeProto, constant: bool, twin: bool) -> None:
        read = self._latest if node.op_type in _SHAPE_READERS else self._as_declared
        rename(node, {name: read(name).name for name in reads(node) if name})
        if twin:
            node.name = self._new.fresh(f"{node.name}_exact")
        for position, name in enumerate(node.output):
            if name:
                node.output[position] = self._own_name(name, "exact", renamed=twin)
                value = Value(node.output[position], self._declared[name])
                (self._exact if constant else self._rounded)[name] = value
        self._new.nodes.append(node)

    def _add_layer(self, node: NodeProto, type: int, constant: bool) -> None:
        self._check_results(node)
        operands = [i for i, name in enumerate(node.input) if self._is_operand(node, i, name)]
        results = [i for i, name in enumerate(node.output) if self._declared.get(name) in FORMAT_OF]
        statistics = results[1:] if node.op_type == "LayerNormalization" else []  # of `stash_type`
        carried = [position for position in results if position not in statistics]
        clamp = self._clamp and constant and node.op_type not in _COPYING
        carrier = self._carrier(node, type, operands, carried, clamp)

        inputs = [
            self._operand(node, name, type, carrier).name
            if position in operands
            else name and self._other_input(node, name, carrier).name
            for position, name in enumerate(node.input)
        ]
        captured = reads(node)[len(inputs) :]
        rename(node, {name: self._operand(node, name, type, carrier).name for name in captured})
        node.input[:] = inputs
        if results:
            retype(node, carrier)
            round_attributes(node, self._original.reader, type, carrier, self._clamp)
        self._new.nodes.append(node)
        for position, name in enumerate(node.output):
            if name:
                node.output[position] = self._own_name(name, FORMAT_OF[carrier].name)
                y = Value(
                    node.output[position], carrier if position in carried else self._declared[name]
                )
                self._rounded[name] = (
                    self._new.converted(y, type, clamp) if position in results else y
                )

    def _carrier(
        self, node: NodeProto, type: int, operands: list[int], results: list[int], clamp: bool
    ) -> int:
        """The type that the node computes in: its layer's own, wherever that is possible."""
        if node.op_type == "Range":  # its limits are shape arithmetic
            return self._declared[node.output[0]]
        if type == TensorProto.FLOAT16 and self._crashes_runtime(node):
            return TensorProto.FLOAT
        if not allows(node, self._opsets, operands, results, type):
            if type == TensorProto.DOUBLE:
                raise ValueError(f"node '{node.name}': ONNX has no {node.op_type} in float64")
            return TensorProto.FLOAT
        other_scale = node.op_type in _QUANTISERS and self._declared[node.input[1]] != type
        return TensorProto.FLOAT if (clamp or other_scale) and type != TensorProto.DOUBLE else type

    def _crashes_runtime(self, node: NodeProto) -> bool:
        """ONNX Runtime 1.32 dies on a MatMul after a float16 Transpose of the batch axis."""
        perm = next((list(each.ints) for each in node.attribute if each.name == "perm"), [])
        moves_batch = len(perm) > 2 and perm[:-2] == list(range(1, len(perm) - 1))
        return moves_batch and node.output[0] in self._factors

    def _is_operand(self, node: NodeProto, position: int, name: str) -> bool:
        """Whether the layer rounds this input."""
        operator = OPERATORS.get(qualified(node.domain, node.op_type))
        if not name or (operator and position in operator.static):
            return False
        if node.op_type in _QUANTISERS and position == 1:
            return self._latest(name).name not in self._new.weights
        return self._declared[name] in FORMAT_OF or node.op_type in _TAKE_INTEGERS_AS_FLOATS

    def _operand(self, node: NodeProto, name: str, type: int, carrier: int) -> Value:
        """Rounded to the layer's type, and then widened to the one that it computes in."""
        x, clamp = self._latest(name), self._clamp and name in self._exact
        if x.type not in FORMAT_OF and node.op_type not in _TAKE_INTEGERS_AS_FLOATS:
            return x
        if name in self._rounded and x.type in FORMAT_OF:
            clamp = clamp and FORMAT_OF[x.type].largest > FORMAT_OF[type].largest
            if node.op_type == "Cast" and self._declared[node.output[0]] in FORMAT_OF and not clamp:
                return x  # it does its own rounding
        return self._new.cast(self._new.converted(x, type, clamp), carrier)

    def _other_input(self, node: NodeProto, name: str, carrier: int) -> Value:
        x = self._as_declared(name)
        scale = node.op_type in _QUANTISERS and x.type in FORMAT_OF
        return self._new.converted(x, carrier) if scale else x

    def _check_results(self, node: NodeProto) -> None:
        for type in {self._declared[name] for name in node.output if name} - FORMAT_OF.keys():
            if type != TensorProto.STRING and is_float(dtype := element_type(type)):
                raise ValueError(f"node '{node.name}' rounds to {dtype}, which its dtype replaces")

    def _latest(self, name: str) -> Value:
        return self._rounded.get(name) or self._exact[name]

    def _as_declared(self, name: str) -> Value:
        return self._exact.get(name) or self._new.cast(self._rounded[name], self._declared[name])

    def _own_name(self, name: str, suffix: str, renamed: bool = False) -> str:
        """An output's name is kept for the tensor that has the output's type."""
        renamed = renamed or name in self._original.outputs
        return self._new.fresh(f"{name}_{suffix}") if renamed else name

    def _name_outputs(self) -> None:
        final = {name: self._output(name) for name in self._original.outputs}
        computed = {name for node in self._new.nodes for name in node.output}
        names: dict[str, str] = {}
        for name, y in final.items():
            if y.name == name:
                continue
            if name in self._new.weights or name in computed:
                names[name] = self._new.fresh(f"{name}_exact")
            if y.name not in computed or y.name in names:
                y = Value(self._new.add("Identity", [y.name], f"{name}_copy"), y.type)
            names[y.name] = name
        for node in self._new.nodes:
            rename(node, names)
        self._new.weights = {names.get(name, name): w for name, w in self._new.weights.items()}

    def _output(self, name: str) -> Value:
        y, layer = self._latest(name), name
        if name not in self._rounded and y.type in FORMAT_OF:  # a layer of its own rounds it
            while layer in {node.name for node in self._new.nodes}:
                layer += "_"
            y = self._new.converted(y, self._layers.get(layer, y.type), self._clamp)
        return (
            self._new.cast(y, self._declared[name])
            if y.type in FORMAT_OF
            else self._as_declared(name)
        )
