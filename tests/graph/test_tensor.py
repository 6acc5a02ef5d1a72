"""Tensors mean what NumPy's arrays do, however many evaluations are stacked."""

import numpy as np
import pytest

from nnprec.engine.evaluate import evaluate
from nnprec.graph.builder import Builder
from nnprec.graph.tensor import concat, dot
from nnprec.ops.linear import dense, matmul
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64, multiprecision

TABLE = np.arange(8.0).reshape(4, 2)
PICKS = np.array([[2, -1], [0, 0]])

# On a tensor of shape (2, 3, 4), and on an array.
CASES = {
    "operators": (lambda x: 1 / (2 - abs(-x)) * 3 + x, None),
    "comparisons": (lambda x: (x < 0.5) * 2 - (x > x[:1]), None),
    "reshape": (lambda x: x.mT.reshape(-1, 6)[::-1, 1:5:2], None),
    "moveaxis": (lambda x: x.moveaxis(0, -1), lambda x: np.moveaxis(x, 0, -1)),
    "sum": (lambda x: x.sum((2, 0), keepdims=False), None),
    "empty sum": (lambda x: x[:, :0].sum(1, keepdims=True), None),
    "mean": (lambda x: x.mean(1, keepdims=True), None),
    "max": (lambda x: x.max((0, 1), keepdims=True), None),
    "broadcast": (
        lambda x: x[:, :1].broadcast_to((5, 2, 3, 4)),
        lambda x: np.broadcast_to(x[:, :1], (5, 2, 3, 4)),
    ),
    "concat": (
        lambda x: concat([x.reshape(12, 2), x.builder.parameter("t", TABLE)], 0),
        lambda x: np.concatenate([x.reshape(12, 2), TABLE]),
    ),
    "take": (
        lambda x: x.take(x.builder.literal(PICKS, integer=True), 1),
        lambda x: x.take(PICKS, 1),
    ),
    "lookup": (
        lambda x: x.builder.parameter("t", TABLE).take((x > 0.0) * 3),
        lambda x: TABLE[(x > 0) * 3],
    ),
    "windows": (
        lambda x: x.mT.windows((2,), (1,), (2,)),
        lambda x: np.stack([x.mT[:, :2], x.mT[:, 2:]], -1),
    ),
    "matmul": (lambda x: matmul(x, x.builder.parameter("t", TABLE)), lambda x: x @ TABLE),
    "constant on the left": (
        lambda x: matmul(x.builder.parameter("t", TABLE.T), x.mT),
        lambda x: TABLE.T @ x.mT,
    ),
}


@pytest.mark.parametrize(
    "arithmetic", [FLOAT64, DOUBLE_DOUBLE, multiprecision(30)], ids=lambda a: a.name
)
@pytest.mark.parametrize("name", CASES)
def test_tensors_follow_numpy(name, arithmetic):
    function, in_numpy = CASES[name]
    samples, builder = np.random.default_rng(0).normal(size=(3, 2, 3, 4)), Builder()
    y = function(builder.input("x", (2, 3, 4)))
    values = evaluate(builder.nodes, arithmetic.step, {0: arithmetic.lift(samples)})
    expected = np.array([(in_numpy or function)(sample) for sample in samples])
    assert y.shape == expected.shape[1:]
    np.testing.assert_allclose(arithmetic.lower(values[y.node.index]).real, expected, rtol=1e-13)


@pytest.mark.parametrize(
    "misfit",
    [
        lambda x: x + x.mT,
        lambda x: x.reshape(5),
        lambda x: x.sum(2),
        lambda x: x[:0].mean(0),
        lambda x: x.broadcast_to((4, 3)),
        lambda x: x.windows((3,), (1,), (1,)),
        lambda x: concat([x, x.mT], 0),
        lambda x: dot(x, x),
        lambda x: dot(x, x.mT, x),
    ],
)
def test_shapes_that_do_not_fit_raise(misfit):
    with pytest.raises(ValueError):
        misfit(Builder().input("x", (2, 3)))


def test_a_layer_casts_where_a_kernel_loads_and_stores():
    builder = Builder()
    x = builder.input("x", (1, 2))
    with builder.layer("fc", "dense"):
        y = dense(x, builder.parameter("w", TABLE), builder.parameter("b", np.ones(4)))
        builder.result(y * 0.1 + x.sum())
    roles = [node.role for node in builder.nodes if node.op == "cast"]
    assert roles == ["input", "read", "operands", "weights", "parameter", "constant", "result"]
