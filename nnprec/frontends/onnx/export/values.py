"""The tensors that stand for each of the original's values, and the casts between them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from nnprec.frontends.onnx.export.draft import Draft
from nnprec.frontends.onnx.export.weights import FORMAT_OF, Weight
from nnprec.frontends.onnx.nodes import nested
from nnprec.numerics.arrays import Array


@dataclass(frozen=True)
class Value:
    name: str
    type: int


class Recorder:
    """Collects the new model's nodes and weights. Asking twice for a conversion makes it once."""

    def __init__(self, original: Draft) -> None:
        self.nodes: list[NodeProto] = []
        self.weights = dict(original.weights)
        self.copies: dict[str, Value] = {}  # a converted one, for each weight that has any
        self._reader = original.reader
        self._made: dict[tuple[Value, int, bool], Value] = {}
        self._taken = {*original.weights, *(value.name for value in original.inputs)}
        for node in nested(original.nodes):
            self._taken.update((node.name, *node.output))

    def fresh(self, wanted: str) -> str:
        """A name that no node or value has."""
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    def converted(self, x: Value, type: int, clamp: bool = False) -> Value:
        """x rounded to the type. A weight is stored so, and anything else is cast."""
        if x.name not in self.weights:
            return self.cast(self._clamped(x, type) if clamp else x, type)
        if x.type == type and not clamp:
            return x
        if (x, type, clamp) not in self._made:
            copy = Value(self.fresh(f"{x.name}_{FORMAT_OF[type].name}"), type)
            self.weights[copy.name] = replace(self.weights[x.name], type=type, clamp=clamp)
            self._made[x, type, clamp] = self.copies[x.name] = copy
        return self._made[x, type, clamp]

    def cast(self, x: Value, type: int) -> Value:
        if x.type == type:
            return x
        if (x, type, False) not in self._made:
            name = f"{x.name}_to_{FORMAT_OF[type].name}"
            self._made[x, type, False] = Value(self.add("Cast", [x.name], name, to=type), type)
        return self._made[x, type, False]

    def add(self, operator: str, inputs: Iterable[str], wanted: str, **attributes: int) -> str:
        name = self.fresh(wanted)
        node = helper.make_node(operator, list(inputs), [name], name)
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
        self.nodes.append(node)
        return name

    def _clamped(self, x: Value, type: int) -> Value:
        if (x, type, True) not in self._made:
            double = TensorProto.DOUBLE in (x.type, type)
            wide = self.cast(x, TensorProto.DOUBLE if double else TensorProto.FLOAT)
            largest: Array = np.array(FORMAT_OF[type].largest, np.float64 if double else np.float32)
            name = self.add("Min", [wide.name, self._number(largest, x)], f"{x.name}_capped")
            name = self.add("Max", [name, self._number(-largest, x)], f"{x.name}_clamped")
            self._made[x, type, True] = Value(name, wide.type)
        return self._made[x, type, True]

    def _number(self, number: Array, owner: Value) -> str:
        name, tensor = self.fresh(f"{owner.name}_limit"), numpy_helper.from_array(np.array(number))
        self.weights[name] = Weight(tensor, self._reader, tensor.data_type)
        return name
