"""Scaled formats, against gfloat's blocks and against each recipe written out in NumPy."""

import gfloat
import numpy as np
import pytest
from gfloat import formats

from nnprec.engine.model import Model, StoredSamples
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.ops.linear import dense, matmul
from tests.engine.running import chain, simulate, simulation_of
from tests.numerics.oracles import assert_same_bits, by_gfloat

RANDOM = np.random.default_rng(0)
TERMS = 150  # the last block of every format is short
X = RANDOM.normal(size=(4, TERMS)) * 2 ** RANDOM.normal(0, 3, (4, 1))
W = RANDOM.normal(size=(5, TERMS)) * 2 ** RANDOM.normal(0, 3, (5, 1))
X[0, :32] = W[1] = 0
X[1, 40], W[2, 3] = 31.9 * 2.0 ** np.ceil(np.log2(np.abs(X[1]).max())), -64


def float32(x):
    return np.float64(np.float32(x))


def by_block(x, size, function):
    return np.array(
        [np.concatenate([function(row[i : i + size]) for i in range(0, TERMS, size)]) for row in x]
    )


def mx(info):
    def block(values):
        peak = np.abs(values).max() or 1.0
        scale = 2.0 ** (np.floor(np.log2(peak)) - info.etype.emax)
        padded = np.r_[values, np.zeros(32 - len(values))]
        return gfloat.quantize_block(info, padded, lambda *_: scale)[: len(values)]

    return lambda x, peak, weights: by_block(x, 32, block)


def fp8(x, peak, weights):
    scale = float32(peak / 448)
    return by_gfloat(x / scale, "float8_e4m3fn", saturate=True) * scale


def nvfp4(x, peak, weights):
    outer = float32(peak / (448 * 6))

    def block(values):
        scale = by_gfloat(np.abs(values).max() / 6 / outer, "float8_e4m3fn", saturate=True) * outer
        return by_gfloat(values / scale, "float4_e2m1fn") * scale if scale else values * 0

    return by_block(x, 16, block)


def int8_parts(x, peak, weights):
    peaks = np.abs(x).max(1, keepdims=True) if weights else peak
    scale = np.where(peaks > 0, float32(peaks / 127), 1)
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int64), scale


def int4(x, peak, weights):
    def block(values):
        scale = float(np.float16(np.abs(values).max() / 7))
        return np.clip(np.rint(values / scale), -8, 7) * scale if scale else values * 0

    return by_block(x, 128, block) if weights else x


RECIPES = {
    "fp8": ("bfloat16", fp8),
    "mxfp8": ("bfloat16", mx(formats.format_info_mxfp8_e4m3)),
    "mxfp6": ("bfloat16", mx(formats.format_info_mxfp6_e2m3)),
    "mxfp4": ("bfloat16", mx(formats.format_info_mxfp4_e2m1)),
    "nvfp4": ("bfloat16", nvfp4),
    "int8": ("float32", lambda *args: np.multiply(*int8_parts(*args))),
    "w4a16": ("float16", int4),
}


def dense_model(samples=X, weight=W, bias=None):
    def layer(x):
        offset = None if bias is None else x.builder.parameter("b", bias)
        return dense(x, x.builder.parameter("w", weight), offset)

    return chain(samples, fc=layer)


def operands_of(model, dtype):
    values = simulation_of(model, {"dtype": dtype}).run(model.feed(range(model.evaluations)), 0)
    (product,) = (node for node in model.graph.nodes if node.op == "dot")
    return values[product.args[0]][:, 0], values[product.args[1]].T


@pytest.mark.parametrize("dtype", RECIPES)
def test_operands_are_quantized_as_the_recipe_says(dtype):
    storage, quantized = RECIPES[dtype]
    x, w = operands_of(dense_model(), dtype)
    np.testing.assert_array_equal(
        x, float32(quantized(by_gfloat(X, storage), np.abs(X[: -(-len(X) // 2)]).max(), False))
    )
    np.testing.assert_array_equal(w, float32(quantized(W, np.abs(W).max(), True)))


@pytest.mark.parametrize("dtype", RECIPES)
def test_zeros_stay_zeros_and_a_nan_stays_in_its_sample(dtype):
    samples = np.zeros_like(X)
    samples[2, 7] = np.nan
    result = simulate(dense_model(samples), {"dtype": dtype})["fc"]
    assert np.isnan(result[2]).all() and not result[[0, 1, 3]].any()


def test_an_infinity_spoils_its_mx_block_but_saturates_under_a_tensor_scale():
    samples = np.ones((1, TERMS))
    samples[0, 33] = np.inf
    x, _ = operands_of(dense_model(samples), "mxfp8")
    assert np.flatnonzero(np.isnan(x)).tolist() == list(range(32, 64))
    assert operands_of(dense_model(samples), "fp8")[0] == pytest.approx(np.ones((1, TERMS)))


def test_int8_sums_are_exact_past_float32s_24_bits():
    samples, weight = RANDOM.uniform(0.5, 1, (3, 9000)), RANDOM.uniform(0.5, 1, (2, 9000))
    x, x_scale = int8_parts(float32(samples), samples.max(), False)
    w, w_scales = int8_parts(weight, None, True)
    sums = (x @ w.T) * (x_scale * w_scales.T)
    bias = -float32(sums[0])  # cancels the leading digits, and so shows the last ones
    assert (x @ w.T).min() > 2**26
    assert_same_bits(
        simulate(dense_model(samples, weight, bias), {"dtype": "int8"})["fc"], float32(sums + bias)
    )


def test_int8_weights_on_the_left_are_scaled_by_row():
    left = chain(X[:, :, None], fc=lambda x: matmul(x.builder.parameter("w", W), x))
    keys = {"dtype": "int8"}
    assert_same_bits(simulate(left, keys)["fc"][..., 0], simulate(dense_model(), keys)["fc"])


@pytest.mark.parametrize("outputs", [3, 5])
def test_int8_gradients_sum_across_the_channels_scales(outputs):
    builder, weight = Builder(), W[:outputs, :5] + 1
    x = builder.input("x", (1, 5))
    with builder.layer("fc", "dense"):
        y = builder.result(dense(x, builder.parameter("w", weight)))
    gradient = backward(builder, {y.node.index: y}, [x.node.index])[x.node.index]
    model = Model("", builder.finish({"gradient": gradient}), StoredSamples({"x": X[:, 40:45]}))
    values = simulation_of(model, {"dtype": "int8"}).run(model.feed(range(4)), 0)
    left, right = (values[i] for i in [n for n in model.graph.nodes if n.op == "dot"][1].args)
    expected = left @ right.astype(float)
    np.testing.assert_allclose(
        values[gradient.node.index], expected, atol=1e-6 * np.abs(expected).max()
    )
