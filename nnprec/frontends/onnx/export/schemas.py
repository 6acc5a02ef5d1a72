"""What ONNX lets each operator do in a given type."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper

from nnprec.frontends.onnx.export.weights import converted
from nnprec.frontends.onnx.tensors import TensorReader, element_type
from nnprec.numerics.arrays import Array

_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype"})
_ML_PARAMETERS = frozenset(
    {"offset", "scale", "imputed_value_floats", "coefficients", "intercepts"}
)


def allows(
    node: NodeProto, opsets: Mapping[str, int], inputs: list[int], outputs: list[int], type: int
) -> bool:
    """Whether the inputs and outputs at these positions may have the type."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    schema = defs.get_schema(node.op_type, opsets[domain], domain)
    formal = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in inputs]
    formal += [schema.outputs[min(i, len(schema.outputs) - 1)] for i in outputs]
    return all(f"tensor({TensorProto.DataType.Name(type).lower()})" in x.types for x in formal)


def retype(node: NodeProto, type: int) -> None:
    """Makes whatever names the type of the node's floating-point result name this one."""
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES:
            attribute.i = type
        for output in attribute.g.output:
            del attribute.g.value_info[:]
            output.type.tensor_type.elem_type = type


def round_attributes(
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
