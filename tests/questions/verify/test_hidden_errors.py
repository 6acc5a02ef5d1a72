"""Mistakes that hardly move an array's digits, and the correct runs that resemble them."""

import math

import numpy as np
import pytest

import nnprec
from tests.frontends.onnx.building import normal, parse, runtime, save
from tests.networks import dense, run_of, write
from tests.questions.verify.runtimes import Network, Runtime


def linear(x, w, *after):
    layers = [dense(len(w), name="fc"), *({"type": type, "name": type} for type in after)]
    return Network(layers, {"fc.weight": w, "fc.bias": np.zeros(len(w))}, x)


def judged(folder, net, y, dtype):
    return nnprec.verify(net.save(folder), dtype=dtype, outputs=y).arrays[-1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("samples", [4, 256])
@pytest.mark.parametrize("scales", [[5000, 1, 1], [5000, 5000, 5000, 1, 1]], ids=str)
def test_small_features_beside_large_ones(tmp_path, dtype, samples, scales):
    net = linear(normal(samples, 32), normal(len(scales), 32) / 6 * np.array(scales)[:, None])
    y = Runtime(dtype)(net)
    assert judged(tmp_path, net, y, dtype).outcome == "ok"
    zeroed, swapped = y.copy(), y.copy()
    zeroed[:, -1], swapped[:, -2:] = 0, y[:, :-3:-1]
    array = judged(tmp_path, net, zeroed, dtype)
    assert (array.outcome, f"in feature {len(scales) - 1}" in array.message) == (
        "bad_feature",
        True,
    )
    assert judged(tmp_path, net, swapped, dtype).outcome == "bad_feature"


def test_a_small_channel_beside_large_ones(tmp_path):
    x = normal(10, 3, 8) * np.float32([[3000], [1], [3000]])
    model = parse("(float[4, 3, 8] x) => (float[4, 3, 8] y) { y = Mul(x, w) }", w=normal(8))
    path, y = save(tmp_path, model), x.astype("f2") * normal(8).astype("f2")
    assert nnprec.verify(path, dtype="float16", data=x, outputs=y).passed
    y[:, 1] = 0
    assert "position 1 of axis 1" in nnprec.verify(path, dtype="float16", data=x, outputs=y).reason


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("after", [(), ("relu",), ("gelu",)], ids=str)
def test_a_quiet_sample_among_loud_ones(tmp_path, dtype, after):
    x = normal(256, 32)
    x[5] *= 1e-7 if dtype == "float32" else 1e-3
    net = linear(x, normal(6, 32) / 6, *after)
    y = Runtime(dtype)(net)
    assert judged(tmp_path, net, y, dtype).outcome == "ok"
    y[5] = 0
    array = judged(tmp_path, net, y, dtype)
    assert (array.outcome, array.sample) == ("bad_sample", 5)


@pytest.mark.parametrize("head", ["sigmoid", "softmax", "log_softmax", "gelu", "elu", "relu"])
@pytest.mark.parametrize("shape", [(1, 200), (2000, 2)], ids=str)
def test_a_saturated_value_is_not_a_small_one(tmp_path, head, shape):
    net = linear(normal(shape[0], 16), normal(shape[1], 16) * 2, head)
    y = Runtime("float16", rounds="steps")(net)
    assert judged(tmp_path, net, y, "float16").outcome == "ok"


@pytest.mark.parametrize(("gain", "bias"), [(3, 0), (1, -6), (30, 0)])
def test_onnx_runtimes_sigmoid_passes(tmp_path, gain, bias):
    text = "(float[N, 16] x) => (float[N, 4] y) { h = Gemm(x, w, b) y = Sigmoid(h) }"
    path = save(tmp_path, parse(text, w=normal(16, 4) * gain / 4, b=np.full(4, bias, "f4")))
    data = {"x": normal(128, 16)}
    nnprec.verify(path, dtype="float32", data=data, outputs=runtime(path, data)).assert_passed()


@pytest.mark.parametrize(("gain", "steps"), [(3, 1), (10, 12), (300, 1), (300, 12)])
def test_onnx_runtimes_saturated_gru_passes(tmp_path, gain, steps):
    text = f"(float[{steps}, 32, 8] x) => (float[] y) {{ y = GRU<hidden_size = 16>(x, w, r) }}"
    path = save(tmp_path, parse(text, w=normal(1, 48, 8) * gain, r=normal(1, 48, 16) / 4))
    x = normal(steps, 32, 8)
    y = runtime(path, {"x": x})["y"]
    nnprec.verify(path, dtype="float32", data=x, outputs=y).assert_passed()
    assert not nnprec.verify(path, dtype="float32", data=x, outputs=y.astype("f2")).passed


def test_a_long_recurrence_does_not_hide_a_small_feature(tmp_path):
    text = """(float[60, 8, 4] x) => (float[] y) {
        all, h = GRU<hidden_size = 16>(x, w, r, b)
        y = MatMul(h, head)
    }"""
    remembering = np.float32(np.arange(96) < 16)[None] * 3
    head = normal(16, 3) * np.float32([5000, 1, 1])
    weights = {"w": normal(1, 48, 4), "r": normal(1, 48, 16) / 2, "b": remembering, "head": head}
    path, x = save(tmp_path, parse(text, **weights)), normal(60, 8, 4)
    y = runtime(path, {"x": x})["y"]
    nnprec.verify(path, dtype="float32", data=x, outputs=y).assert_passed()
    y[..., 2] *= 1.0002
    assert not nnprec.verify(path, dtype="float32", data=x, outputs=y).passed


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_value_is_held_to_its_own_place(tmp_path, dtype):
    net = linear(normal(64, 32), normal(48, 32) / 6, "relu")
    layers = Runtime(dtype).layers(net)
    h, y = layers["fc"], layers["relu"]
    assert judged(tmp_path, net, y, dtype).outcome == "ok"
    assert judged(tmp_path, net, np.maximum(h, h * 1e-8), dtype).outcome != "ok"
    y[40, h[40].argmin()] = 1e-7
    array = judged(tmp_path, net, y, dtype)
    assert (array.outcome, array.sample) == ("bad_sample", 40)
    assert "where a correct implementation is exact" in array.message


CLASSIFIER = """(float[{0}, 32] x) => (float[{0}, 5] y, int64[{0}] label, bool[{0}, 5] above) {{
    y = MatMul(x, w)
    label = ArgMax<axis = 1, keepdims = 0>(y)
    above = Greater(y, threshold)
}}"""


@pytest.mark.parametrize("rows", ["N", 7])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_integer_outputs_may_differ_only_near_a_tie(tmp_path, rows, dtype):
    x, w = normal(3000, 32), normal(32, 5)
    path = save(tmp_path, parse(CLASSIFIER.format(rows), w=w, threshold=np.float32(0.3)))
    y, truth = Runtime(dtype)(linear(x, w.T)), x.astype(float) @ w
    label, above = y.argmax(1), y > Runtime(dtype).stored(np.float32(0.3))
    assert (label != truth.argmax(1)).any() == (dtype == "bfloat16")

    def outcomes(**integers):
        report = nnprec.verify(path, dtype=dtype, data=x, outputs={"y": y, **integers})
        assert report.passed == ("wrong integers" not in str(report))
        return [(array.outcome, array.sample) for array in report.arrays[1:]]

    assert outcomes(label=label, above=above) == [("ok", None)] * 2
    assert outcomes(label=y.argmin(1))[0][0] == outcomes(above=~above)[0][0] == "wrong_integers"
    if dtype == "float32":
        label[2999] = y[2999].argmin()
        assert outcomes(label=label) == [("wrong_integers", 2999)]


def test_labels_given_as_words_are_not_judged(tmp_path):
    x, w = normal(8, 32), normal(32, 5)
    path = save(tmp_path, parse(CLASSIFIER.format("N"), w=w, threshold=np.float32(0)))
    outputs = {"y": x @ w, "label": np.array(["cat"] * 8)}
    assert nnprec.verify(path, dtype="float32", data=x, outputs=outputs).not_judged == ["label"]


def polynomial_gelu(x):
    """In float32, with formula 7.1.26 of Abramowitz and Stegun for erf, as vector kernels have."""
    z = abs(x) * np.float32(math.sqrt(0.5))
    t = 1 / (1 + 0.3275911 * z)
    terms = np.float32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0])
    return 0.5 * x * (1 + np.sign(x) * (1 - np.polyval(terms, t) * np.exp(-z * z)))


@pytest.mark.parametrize("after", [[], ["flatten"]], ids=str)
@pytest.mark.parametrize(("samples", "mean"), [(256, 0), (8, -3)])
def test_the_tolerance_allows_an_absolute_error_in_erf(tmp_path, after, samples, mean):
    x = normal(samples, 16) + mean
    path = write(tmp_path, ["gelu", *after], data=x)
    truth = 0.5 * x.astype(float) * (1 + np.vectorize(math.erf)(x.astype(float) / math.sqrt(2)))
    tolerance, y = run_of(path, "float32").output.tolerance, polynomial_gelu(x)
    assert (abs(y - truth) <= np.maximum(tolerance.atol, tolerance.rtol * abs(truth))).all()
    assert tolerance.atol < 1e-5
    nnprec.verify(path, dtype="float32", outputs=y).assert_passed()
