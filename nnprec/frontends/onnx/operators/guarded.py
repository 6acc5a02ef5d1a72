"""The one `If` that is no control flow.

PyTorch's TorchScript exporter writes `x.squeeze(axis)` as "if that axis has length 1, Squeeze, and
otherwise Identity" wherever it does not know the length.
"""

from onnx import NodeProto, helper, numpy_helper

from nnprec.frontends.onnx.operators import movement
from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.registry import Ints
from nnprec.graph.tensor import Tensor

DOMAIN = "guarded"


@operator(namespace=DOMAIN)
def Squeeze(x: Tensor, condition: Ints, *, axes: Ints) -> Tensor:
    return movement.Squeeze(x, axes) if all(condition) else x


def guarded_squeeze(node: NodeProto) -> NodeProto | None:
    """The node above, if this one is such an `If`."""
    branches = {attribute.name: attribute.g.node for attribute in node.attribute}
    then, otherwise = branches.get("then_branch", ()), branches.get("else_branch", ())
    match node.op_type, [inner.op_type for inner in (*then, *otherwise)], len(otherwise):
        case "If", ["Squeeze", "Identity"], 1:
            axes = [axis for attribute in then[0].attribute for axis in attribute.ints]
        case "If", ["Constant", "Squeeze", "Identity"], 1 if then[0].output == then[1].input[1:]:
            axes = [int(n) for a in then[0].attribute for n in numpy_helper.to_array(a.t).flat]
        case _:
            return None
    sources = otherwise[0].input
    if not axes or then[-1].input[:1] != list(sources):
        return None
    inputs = [*sources, *node.input]
    return helper.make_node("Squeeze", inputs, node.output, node.name, domain=DOMAIN, axes=axes)
