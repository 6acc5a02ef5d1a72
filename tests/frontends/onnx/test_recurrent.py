"""LSTM, GRU and RNN against ONNX Runtime, and their rounding against a loop in NumPy."""

import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.precision.keys import Precision
from tests.frontends.onnx.building import (
    agreeing,
    ints,
    layer_names,
    load,
    normal,
    parse,
    save,
    single,
)
from tests.frontends.onnx.exporting import exported, simulated

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X = normal(5, 3, 2)


def weights(operator, directions=1):
    rows = 4 * GATES[operator]
    return [[normal(directions, *shape) / 2] for shape in ((rows, 2), (rows, 4), (2 * rows,))]


def outputs(operator):
    return "y,h,c" if operator == "LSTM" else "y,h"


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [ints(5, 2, 0)]])
def test_directions_lengths_and_first_states(tmp_path, operator, direction, lengths):
    count = 1 + (direction == "bidirectional")
    first = [[normal(count, 3, 4, seed=seed)] for seed in range(1 + (operator == "LSTM"))]
    inputs = [X, *weights(operator, count), lengths, *first]
    proto, data = single(operator, inputs, outputs(operator), direction=direction, hidden_size=4)
    assert layer_names(agreeing(tmp_path, proto, **data)) == ["input", "node"]


@pytest.mark.parametrize(
    ("operator", "more", "attributes"),
    [
        ("RNN", [], {"activations": ["Relu"], "clip": 0.5}),
        (
            "RNN",
            [],
            {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.5]},
        ),
        ("GRU", [], {"linear_before_reset": 1}),
        ("GRU", [], {"linear_before_reset": 1, "clip": 0.5}),
        (
            "GRU",
            [],
            {
                "activations": ["HardSigmoid", "Softsign"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        ("LSTM", [], {"clip": 0.3}),
        ("LSTM", [], {"input_forget": 1}),
        (
            "LSTM",
            [],
            {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.2, 0.7]},
        ),
        ("LSTM", [None, None, None, [normal(1, 12)]], {}),
        ("LSTM", [None, None, None, [normal(1, 12)]], {"clip": 0.5}),
    ],
)
def test_variants_of_the_cells(tmp_path, operator, more, attributes):
    inputs = [X, *weights(operator), *more]
    proto, data = single(operator, inputs, outputs(operator), hidden_size=4, **attributes)
    agreeing(tmp_path, proto, **data)


def batch_first(operator):
    text = f"""(float[N,6,2] x, int32[N] lengths) => (float[6,1,N,4] y) {{
        t = Transpose<perm = [1, 0, 2]>(x)
        y = {operator}<hidden_size = 4>(t, w, r, b, lengths) }}"""
    return parse(text, **{k: v for k, (v,) in zip("wrb", weights(operator), strict=True)})


DATA = {"x": normal(3, 6, 2), "lengths": ints(6, 2, 4)}


def test_only_the_state_is_stored_at_each_step(tmp_path):
    model = load(save(tmp_path, batch_first("RNN")), DATA)
    assert model.graph.rows == 1
    wide = {"compute": "float64", "accumulate": "float64"}
    got = simulated(model, Precision({"dtype": "float16", **wide}))["y"]

    def half(x):
        return x.astype(np.float16).astype(float)

    w, r, b = (half(each[0][0]) for each in weights("RNN"))
    h, expected = np.zeros(4), []
    for x in half(DATA["x"][0]):
        h = half(np.tanh(w @ x + b[:4] + r @ h + b[4:]))
        expected.append(h)
    np.testing.assert_array_equal(got[0].reshape(6, 4), expected)


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_plan_is_exported(tmp_path, operator, dtype):
    dtypes = {"input": "float32", "t": "float32", "y": dtype}
    exported(save(tmp_path, batch_first(operator)), tmp_path / "mixed.onnx", DATA, dtypes)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"direction": "bidirectional"}, "do not fit a bidirectional network"),
        ({"direction": "up"}, "direction 'up' is not supported"),
        ({"activations": ["Tanh"]}, "needs 2 activations"),
        ({"activations": ["Tanh", "Mine"]}, "'mine' is not supported"),
    ],
)
def test_attributes_that_make_no_sense(tmp_path, attributes, cause):
    proto, data = single("GRU", [X, *weights("GRU")], **attributes)
    with pytest.raises(UserError, match=cause):
        load(save(tmp_path, proto), data)
