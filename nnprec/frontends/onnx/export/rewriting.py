"""Converts each layer's node to its dtype, so that the file computes what nnprec simulates.

A constant can have two forms: the exact one, which shape arithmetic reads, and the one that its
layer rounds. Both are recorded, and the draft drops any that nothing reads.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

from nnprec.frontends.onnx.export.draft import FORMAT_OF, Draft, Weight, converted
from nnprec.frontends.onnx.network import SHAPE_READERS, TYPE_ATTRIBUTES
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import plain_domain, qualified
from nnprec.frontends.onnx.reading import nested, reads, rename
from nnprec.frontends.onnx.tensors import TensorReader, element_type
from nnprec.frontends.shared.dtypes import is_float
from nnprec.graph.nodes import INPUT_LAYER, unused_name
from nnprec.numerics.arrays import Array

_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_TAKE_INTEGERS_AS_FLOATS = ("Scaler", "Normalizer", "LinearRegressor", "LinearClassifier")
# Their results are among their operands, so there is nothing new to clamp.
_COPYING = frozenset(
    {"Cast", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)

_ML_PARAMETERS = frozenset(
    {"offset", "scale", "imputed_value_floats", "coefficients", "intercepts"}
)


@dataclass(frozen=True)
class _Typed:
    """A tensor of the new model."""

    name: str
    type: int


def rewritten(original: Draft, layers: Mapping[str, int], opset: int, clamp: bool) -> Draft:
    """`layers` has each layer's element type, and `opset` is the one that the file will have."""
    return _Rewriting(original, layers, {**original.opsets, "": opset}, clamp).draft()


class _Rewriting:
    def __init__(
        self, original: Draft, layers: Mapping[str, int], opsets: Mapping[str, int], clamp: bool
    ) -> None:
        self._original, self._layers, self._opsets, self._clamp = original, layers, opsets, clamp
        self._declared = _element_types(original.outline())
        self._new = _NewModel(original)
        self._exact = {name: _Typed(name, w.type) for name, w in original.weights.items()}
        self._rounded: dict[str, _Typed] = {}  # what varies, and the results of layers
        self._factors = {
            x for node in original.nodes if node.op_type == "MatMul" for x in node.input
        }

    def draft(self) -> Draft:
        for value in self._original.inputs:
            x, type = _Typed(value.name, self._declared[value.name]), self._layers[INPUT_LAYER]
            narrows = x.type in FORMAT_OF and not FORMAT_OF[type].holds(FORMAT_OF[x.type])
            self._rounded[x.name] = self._new.cast(x, type) if narrows else x
        for node in self._original.nodes:
            self._add(self._plain(node))
        self._name_outputs()
        for node in self._new.nodes:  # Shape reads the converted weight, so the original can go
            if node.op_type in SHAPE_READERS and (copy := self._new.copies.get(node.input[0])):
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
        constant = node.op_type in SHAPE_READERS or all(name in self._exact for name in names)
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
        read = self._latest if node.op_type in SHAPE_READERS else self._as_declared
        rename(node, {name: read(name).name for name in reads(node) if name})
        if twin:
            node.name = self._new.fresh(f"{node.name}_exact")
        for position, name in enumerate(node.output):
            if name:
                node.output[position] = self._own_name(name, "exact", renamed=twin)
                value = _Typed(node.output[position], self._declared[name])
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
            _retype(node, carrier)
            _round_attributes(node, self._original.reader, type, carrier, self._clamp)
        self._new.nodes.append(node)
        for position, name in enumerate(node.output):
            if name:
                node.output[position] = self._own_name(name, FORMAT_OF[carrier].name)
                y = _Typed(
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
        if not _allows(node, self._opsets, operands, results, type):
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

    def _operand(self, node: NodeProto, name: str, type: int, carrier: int) -> _Typed:
        """Rounded to the layer's type, and then widened to the one that it computes in."""
        x, clamp = self._latest(name), self._clamp and name in self._exact
        if x.type not in FORMAT_OF and node.op_type not in _TAKE_INTEGERS_AS_FLOATS:
            return x
        if name in self._rounded and x.type in FORMAT_OF:
            clamp = clamp and FORMAT_OF[x.type].largest > FORMAT_OF[type].largest
            if node.op_type == "Cast" and self._declared[node.output[0]] in FORMAT_OF and not clamp:
                return x  # it does its own rounding
        return self._new.cast(self._new.converted(x, type, clamp), carrier)

    def _other_input(self, node: NodeProto, name: str, carrier: int) -> _Typed:
        x = self._as_declared(name)
        scale = node.op_type in _QUANTISERS and x.type in FORMAT_OF
        return self._new.converted(x, carrier) if scale else x

    def _check_results(self, node: NodeProto) -> None:
        for type in {self._declared[name] for name in node.output if name} - FORMAT_OF.keys():
            if type != TensorProto.STRING and is_float(dtype := element_type(type)):
                raise ValueError(f"node '{node.name}' rounds to {dtype}, which its dtype replaces")

    def _latest(self, name: str) -> _Typed:
        return self._rounded.get(name) or self._exact[name]

    def _as_declared(self, name: str) -> _Typed:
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
                y = _Typed(self._new.add("Identity", [y.name], f"{name}_copy"), y.type)
            names[y.name] = name
        for node in self._new.nodes:
            rename(node, names)
        self._new.weights = {names.get(name, name): w for name, w in self._new.weights.items()}

    def _output(self, name: str) -> _Typed:
        y = self._latest(name)
        if name not in self._rounded and y.type in FORMAT_OF:  # a layer of its own rounds it
            layer = unused_name(name, {node.name for node in self._new.nodes})
            y = self._new.converted(y, self._layers.get(layer, y.type), self._clamp)
        return (
            self._new.cast(y, self._declared[name])
            if y.type in FORMAT_OF
            else self._as_declared(name)
        )


class _NewModel:
    """Collects the new model's nodes and weights. Asking twice for a conversion makes it once."""

    def __init__(self, original: Draft) -> None:
        self.nodes: list[NodeProto] = []
        self.weights = dict(original.weights)
        self.copies: dict[str, _Typed] = {}  # a converted one, for each weight that has any
        self._reader = original.reader
        self._made: dict[tuple[_Typed, int, bool], _Typed] = {}
        self._taken = {*original.weights, *(value.name for value in original.inputs)}
        for node in nested(original.nodes):
            self._taken.update((node.name, *node.output))

    def fresh(self, wanted: str) -> str:
        """A name that no node or value has."""
        self._taken.add(name := unused_name(wanted, self._taken))
        return name

    def converted(self, x: _Typed, type: int, clamp: bool = False) -> _Typed:
        """x rounded to the type. A weight is stored so, and anything else is cast."""
        if x.name not in self.weights:
            return self.cast(self._clamped(x, type) if clamp else x, type)
        if x.type == type and not clamp:
            return x
        if (x, type, clamp) not in self._made:
            copy = _Typed(self.fresh(f"{x.name}_{FORMAT_OF[type].name}"), type)
            self.weights[copy.name] = replace(self.weights[x.name], type=type, clamp=clamp)
            self._made[x, type, clamp] = self.copies[x.name] = copy
        return self._made[x, type, clamp]

    def cast(self, x: _Typed, type: int) -> _Typed:
        if x.type == type:
            return x
        if (x, type, False) not in self._made:
            name = f"{x.name}_to_{FORMAT_OF[type].name}"
            self._made[x, type, False] = _Typed(self.add("Cast", [x.name], name, to=type), type)
        return self._made[x, type, False]

    def add(self, operator: str, inputs: Iterable[str], wanted: str, **attributes: int) -> str:
        name = self.fresh(wanted)
        node = helper.make_node(operator, list(inputs), [name], name)
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
        self.nodes.append(node)
        return name

    def _clamped(self, x: _Typed, type: int) -> _Typed:
        if (x, type, True) not in self._made:
            double = TensorProto.DOUBLE in (x.type, type)
            wide = self.cast(x, TensorProto.DOUBLE if double else TensorProto.FLOAT)
            largest: Array = np.array(FORMAT_OF[type].largest, np.float64 if double else np.float32)
            name = self.add("Min", [wide.name, self._number(largest, x)], f"{x.name}_capped")
            name = self.add("Max", [name, self._number(-largest, x)], f"{x.name}_clamped")
            self._made[x, type, True] = _Typed(name, wide.type)
        return self._made[x, type, True]

    def _number(self, number: Array, owner: _Typed) -> str:
        name, tensor = self.fresh(f"{owner.name}_limit"), numpy_helper.from_array(np.array(number))
        self.weights[name] = Weight(tensor, self._reader, tensor.data_type)
        return name


def _allows(
    node: NodeProto, opsets: Mapping[str, int], inputs: list[int], outputs: list[int], type: int
) -> bool:
    """Whether the inputs and outputs at these positions may have the type."""
    domain = plain_domain(node.domain)
    schema = defs.get_schema(node.op_type, opsets[domain], domain)
    formal = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in inputs]
    formal += [schema.outputs[min(i, len(schema.outputs) - 1)] for i in outputs]
    return all(f"tensor({TensorProto.DataType.Name(type).lower()})" in x.types for x in formal)


def _retype(node: NodeProto, type: int) -> None:
    """Makes whatever names the type of the node's floating-point result name this one."""
    for attribute in node.attribute:
        if attribute.name in TYPE_ATTRIBUTES:
            attribute.i = type
        for output in attribute.g.output:
            del attribute.g.value_info[:]
            output.type.tensor_type.elem_type = type


def _round_attributes(
    node: NodeProto, reader: TensorReader, type: int, carrier: int, clamp: bool
) -> None:
    """Rounds the weights that the node keeps in its attributes."""

    def rounded(floats: Sequence[float]) -> Array:
        return converted(np.array(floats, np.float32), type, clamp).astype(float)

    if node.op_type == "ConstantOfShape":
        value = reader.array(node.attribute.pop().t) if node.attribute else np.zeros(1)
        value = converted(value, type, clamp).astype(element_type(carrier))
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(value)))
    for attribute in node.attribute:
        if node.domain == "ai.onnx.ml" and attribute.name in _ML_PARAMETERS:
            attribute.floats[:] = rounded(attribute.floats)
        elif node.op_type == "Pad" and attribute.name == "value":
            (attribute.f,) = rounded([attribute.f])


def _element_types(model: ModelProto) -> dict[str, int]:
    """UNDEFINED for a value that is no tensor. One that cannot be inferred is left out."""
    while True:
        model = shape_inference.infer_shapes(model)
        graph = model.graph
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {x.name: x.type.tensor_type.elem_type for x in values if x.type.ByteSize()}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        missed = [value for node in graph.node if (value := _missed(node, types))]
        if not missed:
            return types
        graph.value_info.extend(missed)


def _missed(node: NodeProto, types: Mapping[str, int]) -> ValueInfoProto | None:
    """ONNX has no rule for several of scikit-learn's operators."""
    operator = OPERATORS.get(qualified(node.domain, node.op_type))
    if not (operator and operator.namespace):
        return None
    if node.output[0] in types or node.input[0] not in types:
        return None
    if isinstance(operator.returns, int):
        code = types[node.input[0]]
    else:
        code = helper.np_dtype_to_tensor_dtype(operator.returns)
    return helper.make_tensor_value_info(node.output[0], code, None)
