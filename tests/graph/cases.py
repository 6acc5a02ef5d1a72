"""A small function for each primitive. An elementwise one gets its case from its record."""

import numpy as np

from nnprec.graph.backward import adjoint
from nnprec.graph.primitives import PRIMITIVES, Fact
from nnprec.graph.tensor import concat
from nnprec.ops.indexing import added_rows
from nnprec.ops.linear import matmul


def elementwise(op):
    primitive = PRIMITIVES[op]

    def function(x, *others):
        return (x * x + 0.1 if primitive.has(Fact.PARTIAL) else x).apply(op, *others)

    return function, *[(2, 1, 3), (4, 1)][: len(primitive.slopes)]


def indices(x, values):
    return x.builder.literal(np.array(values), integer=True)


# A function of tensors, and their shapes.
CASES = {
    **{op: elementwise(op) for op, x in PRIMITIVES.items() if x.elementwise and not x.values},
    "cube": (lambda x: x.apply("pow", 3.0), (5,)),
    "scalars": (lambda x, y: x * y + x, (), (3,)),
    "one operand twice": (lambda x: x * x / (x + x.apply("exp")), (4,)),
    "select": (lambda x, y: (x < y).select(x * y, y), (2, 3), (3,)),
    "less": (lambda x, y: x * (x < y), (2, 3), (3,)),
    "equal": (lambda x: x * x.apply("equal", x), (3,)),
    "sum": (lambda x: x.sum((0, 2), keepdims=False), (2, 3, 4)),
    "cumsum": (lambda x: x.cumsum(), (2, 5)),
    "mean": (lambda x: x.mean(1), (2, 3, 4)),
    "max": (lambda x: x.max(0), (3, 4)),
    "tied max": (lambda x: concat([x, x], 0).max(), (3,)),
    "dense": (matmul, (2, 3, 4), (4, 5), (5,)),
    "stacked dot": (matmul, (2, 1, 3, 4), (5, 4, 2)),
    "vectors": (matmul, (4,), (4,)),
    "transpose": (lambda x: x.transpose(1, 2, 0).reshape(4, -1), (2, 3, 4)),
    "broadcast": (lambda x: x.broadcast_to((2, 3, 4)), (3, 1)),
    "slice": (lambda x: x[::-2, 1:3], (5, 4)),
    "concat": (lambda x, y: concat([x, y, x], 1), (2, 3), (2, 1)),
    "take": (lambda x: x.take(indices(x, [[0, -1], [2, 2]]), 1), (2, 3, 2)),
    "take by data": (lambda x: x.take((x > 0.0) * 2), (4,)),
    "windows": (lambda x: x.windows((2, 3), (2, 1), (1, 2)), (1, 5, 6, 2)),
    "unslice": (lambda x: adjoint(lambda y: y[::-2, 1:3], (5, 4), x), (3, 2)),
    "scatter_add": (lambda x: added_rows(x, indices(x, [2, 0, -1, 2]), 3), (4, 2)),
    "scatter_add by data": (lambda x: added_rows(x, (x > 0.0) * 2, 3), (5, 1)),
    "overlap_add": (lambda x: adjoint(lambda y: y.windows((3,), (2,), (1,)), (7, 2), x), (3, 2, 3)),
}
