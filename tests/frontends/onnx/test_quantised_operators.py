"""ONNX Runtime's own quantised operators, for which ONNX has no test cases."""

import ml_dtypes
import numpy as np
import pytest

from nnprec.precision.keys import Precision
from tests.frontends.onnx.building import load, normal, parse, runtime, save
from tests.frontends.onnx.exporting import simulated
from tests.frontends.onnx.quantising import digits, dynamic, mlp, named

RANDOM = np.random.default_rng(0)


def codes(*shape):
    return RANDOM.integers(0, 256, shape, dtype=np.uint8)


def scales(*shape):
    return RANDOM.uniform(0.005, 0.02, shape).astype(np.float32)


def assert_agrees(folder, text, data, least=5.0, **weights):
    path = save(folder, parse(text, 21, **weights))
    wanted = runtime(path, data)["y"]
    found = simulated(load(path, data), Precision({"dtype": "declared"}))["y"]
    assert digits(found.reshape(wanted.shape), wanted) > least


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero", ["", "packed", "real"])
@pytest.mark.parametrize("length", [96, 70])
def test_packed_weights(tmp_path, bits, zero, length):
    if bits == 8 and zero == "real":
        pytest.skip("ONNX Runtime has no such kernel")
    zeros = {"packed": codes(5, -(-3 * bits // 8)), "real": normal(5, 3) + 2}
    text = f"""(float[N,{length}] x) => (float[N,5] y) {{
        y = com.microsoft.MatMulNBits<K={length}, N=5, bits={bits}, block_size=32>(
            x, w, s, {zero or '""'}, "", bias)
    }}"""
    weights = {"w": codes(5, 3, 4 * bits), "s": scales(5, 3), "bias": normal(5)}
    used = {zero: zeros[zero]} if zero else {}
    assert_agrees(tmp_path, text, {"x": normal(6, length)}, **weights, **used)


def test_packed_weights_with_int8_activations(tmp_path):
    text = """(float[N,64] x) => (float[N,16] y) {
        y = com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32, accuracy_level=4>(x, w, s)
    }"""
    assert_agrees(tmp_path, text, {"x": normal(6, 64)}, 4, w=codes(16, 2, 16), s=scales(16, 2))


@pytest.mark.parametrize("bits", [2, 4])
def test_real_zero_points_leave_the_activations_alone(tmp_path, bits):
    text = f"""(float[N,64] x) => (float[N,16] y) {{
        y = com.microsoft.MatMulNBits<K=64, N=16, bits={bits}, block_size=32, accuracy_level=4>(
            x, w, s, z)
    }}"""
    weights = {"w": codes(16, 2, 4 * bits), "s": scales(16, 2), "z": normal(16, 2) + 2}
    assert_agrees(tmp_path, text, {"x": normal(6, 64)}, 6, **weights)


@pytest.mark.parametrize("packed", [False, True])
def test_a_table_in_blocks(tmp_path, packed):
    text = """(int64[N,3] x) => (float[N,3,32] y) {
        y = com.microsoft.GatherBlockQuantized<block_size=16>(table, x, s)
    }"""
    table = codes(9, 16) if packed else (codes(9, 32) // 16 - 8.0).astype(ml_dtypes.int4)
    assert_agrees(tmp_path, text, {"x": RANDOM.integers(0, 9, (4, 3))}, table=table, s=scales(9, 2))


def test_attention_and_embeddings_of_codes(tmp_path):
    text = """(int32[N,5] ids, int32[N,5] mask) => (float[N,5,8] y) {
        e, lengths = com.microsoft.QEmbedLayerNormalization(
            ids, "", words, places, "", gain, gain, mask, s, s, "", s, s, z, z, "", z, z)
        q, scale, zero = DynamicQuantizeLinear(e)
        y = com.microsoft.QAttention<num_heads=2>(q, w, bias, scale, s, lengths, zero, z)
    }"""
    weights = {"words": codes(11, 8), "places": codes(5, 8), "gain": codes(8), "w": codes(8, 24)}
    data = {"ids": RANDOM.integers(0, 11, (3, 5)), "mask": np.arange(5) < [[5], [3], [4]]}
    data = {name: x.astype(np.int32) for name, x in data.items()}
    assert_agrees(tmp_path, text, data, s=scales(), z=np.uint8(120), bias=normal(24), **weights)


def test_a_choice_between_codes(tmp_path):
    text = """(float[N,8] x) => (float[N,8] y) {
        q = com.microsoft.QuantizeLinear(x, s, z)
        w = com.microsoft.QLinearWhere(keep, q, s, z, other, t, z, t, z)
        y = com.microsoft.DequantizeLinear(w, t, z)
    }"""
    weights = {"s": scales(), "t": scales(), "z": np.uint8(128), "other": codes(8)}
    assert_agrees(tmp_path, text, {"x": normal(6, 8)}, keep=np.arange(8) % 3 > 0, **weights)


def test_a_dynamically_quantised_lstm(tmp_path):
    text = """(float[N,6,8] x) => (float[N,6,1,16] y) {
        steps = Transpose<perm=[1,0,2]>(x)
        h = LSTM<hidden_size=16>(steps, w, r, b)
        y = Transpose<perm=[2,0,1,3]>(h)
    }"""
    weights = {"w": normal(1, 64, 8) / 3, "r": normal(1, 64, 16) / 4, "b": normal(1, 128) / 4}
    # Its weights are always int8, whose full range a processor without VNNI would clip.
    path, x = dynamic(named(tmp_path, "lstm", text, **weights), reduce_range=True), normal(5, 6, 8)
    model, wanted = load(path, x), runtime(path, {"x": x})["y"]
    assert "DynamicQuantizeLSTM" in {layer.type for layer in model.graph.layers}
    assert digits(simulated(model, Precision({"dtype": "declared"}))["y"][0], wanted) > 4


def test_integer_sums_do_not_overflow_in_float16(tmp_path):
    path, x = dynamic(mlp(tmp_path)), normal(8, 32)
    model = load(path, x)
    names = {layer.name for layer in model.graph.layers if layer.type in ("Cast", "Mul")}
    precision = Precision({"dtype": "float16"}, {name: {"dtype": "float32"} for name in names})
    assert digits(simulated(model, precision)["y"].reshape(8, 8), runtime(path, {"x": x})["y"]) > 2
