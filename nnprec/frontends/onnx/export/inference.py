"""The element type of each of a model's values."""

from collections.abc import Mapping

from onnx import ModelProto, NodeProto, ValueInfoProto, helper, shape_inference

from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import qualified


def element_types(model: ModelProto) -> dict[str, int]:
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
    if (
        not (operator and operator.namespace)
        or node.output[0] in types
        or node.input[0] not in types
    ):
        return None
    if isinstance(operator.returns, int):
        code = types[node.input[0]]
    else:
        code = helper.np_dtype_to_tensor_dtype(operator.returns)
    return helper.make_tensor_value_info(node.output[0], code, None)
