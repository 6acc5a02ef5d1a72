"""Codes that store a value are a rounding, and codes that are results are integers."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime import quantization

import nnprec
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table
from tests.frontends.onnx.building import load, normal, parse, reference, runtime, save
from tests.frontends.onnx.exporting import simulated
from tests.frontends.onnx.quantising import Batches

PAIR = """(float[N,8] x) => (float[N,8] y) {
    q = QuantizeLinear(x, scale, zero)  moved = Flatten(q)  y = DequantizeLinear(moved, scale, zero)
}"""


def test_a_statically_quantised_model_is_not_exact(tmp_path):
    text = """(float[N,16] x) => (float[N,4] y) {
        h = MatMul(x, first)  a = Relu(h)  y = MatMul(a, second)
    }"""
    x, target = normal(64, 16), tmp_path / "qdq.onnx"
    source = save(tmp_path, parse(text, first=normal(16, 32), second=normal(32, 4)))
    quantization.quantize_static(source, target, Batches(x))
    model = load(target, x)
    assert model.quantised
    assert not load(source, x).quantised

    exact, got = reference(model)["y"].reshape(64, 4), runtime(target, {"x": x})["y"]
    digits = -np.log10(np.linalg.norm(got - exact) / np.linalg.norm(exact))
    (run,) = nnprec.analyze(target, data=x, dtype="declared").runs
    assert digits < 2.5
    assert run.outputs[0].digits == pytest.approx(digits, abs=0.05)
    assert run.outputs[0].predicted_digits == pytest.approx(digits, abs=0.15)
    for y, outcome in ((got, "ok"), (got * np.float32(1.2), "too_large")):
        (found,) = nnprec.verify(target, data=x, dtype="declared", outputs={"y": y}).arrays
        assert found.outcome == outcome


@pytest.mark.parametrize("keys", [{"dtype": "declared"}, {"dtype": "float64", "rounding": "up"}])
@pytest.mark.parametrize(
    ("zero", "format"),
    [(np.int8(0), "q8.0"), (np.uint8(0), "q9.0"), (np.uint8(128), "q8.0"), (np.int8(-3), "q9.0")],
)
def test_every_precision_rounds_codes_as_the_runtime_does(tmp_path, zero, format, keys):
    x = np.arange(-600, 600, dtype=np.float32).reshape(-1, 8) / 8  # with ties, and past both ends
    path = save(tmp_path, parse(PAIR, 19, scale=np.float32(0.25), zero=zero))
    model, wanted = load(path, x), runtime(path, {"x": x})["y"]
    np.testing.assert_array_equal(simulated(model, Precision(keys))["y"].reshape(-1, 8), wanted)
    clipped = np.clip(x, wanted.min(), wanted.max())
    np.testing.assert_array_equal(reference(model)["y"].reshape(-1, 8), clipped)
    assert format in {each.name for each in build_table(model.graph, Precision(keys)).formats}


@pytest.mark.parametrize("dtype", ["declared", "float32", "float16"])
def test_float8_codes_round_too(tmp_path, dtype):
    x = normal(16, 8).astype(np.float16).astype(np.float32)
    zero = np.zeros((), ml_dtypes.float8_e4m3fn)
    model = load(save(tmp_path, parse(PAIR, 19, scale=np.float32(0.25), zero=zero)), x)
    wanted = (x * 4).astype(zero.dtype).astype(np.float32) / 4
    got = simulated(model, Precision({"dtype": dtype}))["y"]
    np.testing.assert_array_equal(got.reshape(16, 8), wanted)
    np.testing.assert_array_equal(reference(model)["y"].reshape(16, 8), x)


@pytest.mark.parametrize(
    ("body", "quantised"),
    [
        ("w = DequantizeLinear(codes, scale) y = MatMul(x, w)", True),
        ("q = QuantizeLinear(real, scale) w = DequantizeLinear(q, scale) y = MatMul(x, w)", True),
        ("c = Cast<to=1>(codes) d = Sub(c, scale) w = Mul(d, scale) y = MatMul(x, w)", True),
        ("c = Cast<to=1>(mask) w = Mul(c, scale) y = MatMul(x, w)", False),
        ("d = DequantizeLinear(pixels, scale) y = Add(x, d)", False),
    ],
)
def test_which_files_are_quantised(tmp_path, body, quantised):
    weights = {"codes": np.int8([[3, -7], [90, 1]]), "mask": np.uint8([[1, 0], [1, 1]])}
    text = f"(float[N,2] x, uint8[N,2] pixels) => (float[N,2] y) {{ {body} }}"
    proto = parse(text, scale=np.float32(0.1), real=normal(2, 2), **weights)
    assert load(save(tmp_path, proto)).quantised == quantised


def test_which_integer_outputs_are_levels(tmp_path):
    levels = ["image", "flipped", "codes", "shared"]
    others = ["mask", "label", "via_float", "top", "bin"]
    outputs = ", ".join(f"uint8[] {name}" for name in [*levels, *others[:-1]])
    text = f"""(float[N,4] x) => (float[N,4] y, int64[N,4] bin, {outputs}) {{
        bright = Mul(x, hundred)  clipped = Clip(bright, scale, hundred)
        image = Cast<to=2>(clipped)  flipped = Transpose<perm=[0,1]>(image)
        codes = QuantizeLinear(x, scale)
        shared = QuantizeLinear(x, scale)  y = DequantizeLinear(shared, scale)
        above = Greater(x, scale)  white = Where(above, hundred, scale)  mask = Cast<to=2>(white)
        best = ArgMax<axis=1>(image)  label = Cast<to=2>(best)
        real = Cast<to=1>(best)  via_float = Cast<to=2>(real)
        values, places = TopK(x, two)  top = Cast<to=2>(places)
        bin = Cast<to=7>(bright)
    }}"""
    x = normal(5, 4)
    path = save(tmp_path, parse(text, hundred=np.float32(100), scale=np.float32(0.125), two=[2]))
    model = load(path, x)
    assert model.levels == set(levels)
    assert all(model.graph.nodes[model.graph.outputs[name]].integer for name in levels + others)
    for name in ("codes", "shared"):
        wanted = np.clip(np.rint(x * 8), 0, 255)
        np.testing.assert_array_equal(reference(model)[name].reshape(5, 4), wanted)
