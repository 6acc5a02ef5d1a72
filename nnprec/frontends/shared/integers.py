"""Integer types: what a result becomes in one, and which integer values are quantities."""

from nnprec.frontends.shared.dtypes import BOOL, DType, integer_range, is_float
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import COMPARISONS, INDEXED, STAIRCASES
from nnprec.graph.tensor import Tensor
from nnprec.ops.arithmetic import is_nonzero
from nnprec.ops.integers import truncate, wrap


def is_narrow(dtype: DType) -> bool:
    """Pixels and audio have up to 16 bits. Wider types hold indices, which do not overflow."""
    return dtype.itemsize <= 2


def converted(x: Tensor, dtype: DType) -> Tensor:
    """x as a boolean, a whole number or a floating-point one."""
    if is_float(dtype):
        return x.to_float()
    return is_nonzero(x) if dtype == BOOL else truncate(x)


def wrapped(y: Tensor, dtype: DType) -> Tensor:
    """y after overflow: in uint8, 200 + 100 is 44."""
    overflows = y.integer and dtype != BOOL and is_narrow(dtype)
    return wrap(y, *integer_range(dtype)) if overflows else y


def from_rounding(graph: Graph) -> set[int]:
    """The integer nodes that are rounded quantities, and not the outcomes of comparisons."""
    decided: set[int] = set()
    rounded: set[int] = set()
    for node in graph.nodes:
        sources = _varying_values(graph, node)
        rounds = node.op in STAIRCASES and any(not graph.nodes[arg].integer for arg in sources)
        if node.op in COMPARISONS or (sources and decided.issuperset(sources)):
            decided.add(node.index)
        elif rounds or not rounded.isdisjoint(sources):
            rounded.add(node.index)
    return {index for index in rounded if graph.nodes[index].integer}


def _varying_values(graph: Graph, node: Node) -> list[int]:
    """The arguments that vary. A condition or an index is left out, unless it is the only one."""
    varying = [arg for arg in node.args if not graph.nodes[arg].constant]
    chooser = node.args[0] if node.op == "select" else node.args[1] if node.op in INDEXED else None
    return [arg for arg in varying if arg != chooser] or varying
