"""The element type of each of a model's values."""

from onnx import ModelProto, helper, shape_inference

from nnprec.io.onnx.operators import OPERATORS
from nnprec.io.onnx.operators.registry import qualified


def element_types(model: ModelProto) -> dict[str, int]:
    """UNDEFINED for a value that is no tensor. One that cannot be inferred is left out."""
    while True:
        model = shape_inference.infer_shapes(model)
        graph = model.graph
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {x.name: x.type.tensor_type.elem_type for x in values if x.type.ByteSize()}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        found = len(graph.value_info)
        for node in graph.node:  # ONNX has no rule for several of scikit-learn's operators
            operator = OPERATORS.get(qualified(node.domain, node.op_type))
            if (
                operator
                and operator.domain
                and node.output[0] not in types
                and types.keys() >= {*node.input}
            ):
                code = (
                    types[node.input[operator.returns]]
                    if isinstance(operator.returns, int)
                    else helper.np_dtype_to_tensor_dtype(operator.returns)
                )
                graph.value_info.append(helper.make_tensor_value_info(node.output[0], code, None))
        if len(graph.value_info) == found:
            return types
