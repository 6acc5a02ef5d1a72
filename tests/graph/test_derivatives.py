"""Every primitive's backward graph, against finite differences."""

import numpy as np
import pytest

from nnprec.engine.evaluate import evaluate
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.noise import Noise
from nnprec.graph.primitives import ACCUMULATIONS, ELEMENTWISE, IDENTITIES, STAIRCASES
from nnprec.graph.tensor import concat
from nnprec.ops.linear import matmul
from nnprec.reference.arithmetic import FLOAT64

EVALUATIONS = 2


def applying(op):
    return lambda x, *others: x.apply(op, *others)


def of_positive(op):
    return lambda x, *others: (x * x + 0.1).apply(op, *others)


def indices(x, values):
    return x.builder.literal(np.array(values), integer=True)


SIGNED = ("exp", "expm1", "tanh", "erf", "sin", "cos", "atan", "neg", "abs")

# A function of tensors, and their shapes.
CASES = {
    **{op: (applying(op), (2, 3)) for op in SIGNED},
    **{op: (of_positive(op), (2, 3)) for op in ("sqrt", "log", "log1p")},
    **{op: (applying(op), (2, 1, 3), (4, 1)) for op in ("add", "sub", "mul", "div", "maximum")},
    "pow": (of_positive("pow"), (2, 3), (3,)),
    "cube": (lambda x: x.apply("pow", 3.0), (5,)),
    "scalars": (lambda x, y: x * y + x, (), (3,)),
    "one operand twice": (lambda x: x * x / (x + x.apply("exp")), (4,)),
    "select": (lambda x, y: (x < y).select(x * y, y), (2, 3), (3,)),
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
}


def differentiated(function, *shapes):
    builder = Builder()
    xs = [builder.input(f"x{i}", shape, noise=Noise(1.0)) for i, shape in enumerate(shapes)]
    with builder.layer("f", "f"):
        y = builder.result(function(*xs))
    seed = builder.input("seed", y.shape)
    leaves = list(builder.inputs.values())
    gradients = backward(builder, {y.node.index: seed}, leaves[:-1])
    return builder.nodes, leaves, y.node.index, gradients


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    nodes, leaves, output, gradients = differentiated(*CASES[name])
    random, step = np.random.default_rng(0), 1e-6
    feed = {i: random.normal(size=(EVALUATIONS, *nodes[i].shape)) for i in leaves}
    values = evaluate(nodes, FLOAT64.step, feed)
    for node in nodes:
        assert values[node.index].shape == (EVALUATIONS,) * (not node.constant) + node.shape

    def loss(leaf, change):
        y = evaluate(nodes[: output + 1], FLOAT64.step, feed | {leaf: feed[leaf] + change})[output]
        return (y * feed[leaves[-1]]).reshape(EVALUATIONS, -1).sum(1)

    for leaf in leaves[:-1]:
        changes = step * np.eye(nodes[leaf].size).reshape(-1, *nodes[leaf].shape)
        slopes = [(loss(leaf, change) - loss(leaf, -change)) / (2 * step) for change in changes]
        expected = np.transpose(slopes).reshape(feed[leaf].shape)
        np.testing.assert_allclose(
            values[gradients[leaf].node.index], expected, rtol=1e-6, atol=1e-8
        )


@pytest.mark.parametrize("op", sorted(STAIRCASES))
def test_a_staircase_has_its_average_slope(op):
    nodes, (x, seed), _, gradients = differentiated(applying(op), (2,))
    values = evaluate(nodes, FLOAT64.step, {x: np.array([0.3, -7.6]), seed: np.array([2.0, 3.0])})
    assert values[gradients[x].node.index].tolist() == [2, 3]


def test_nothing_flows_through_a_comparison():
    *_, gradients = differentiated(lambda x: (x > 0.0).to_float(), (2,))
    assert not gradients


def test_no_primitive_is_left_out():
    forward, every = set(), set()
    for case in CASES.values():
        nodes, _, output, _ = differentiated(*case)
        forward |= {node.op for node in nodes[: output + 1]}
        every |= {node.op for node in nodes}
    only_backward = {"unslice", "scatter_add", "overlap_add"}
    primitives = {*ELEMENTWISE, *MOVEMENT, *ACCUMULATIONS, *IDENTITIES, "max"} - STAIRCASES
    assert primitives - forward == only_backward <= every
