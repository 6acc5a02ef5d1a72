"""Scaled formats, against gfloat's blocks and against each recipe written out in NumPy."""

from itertools import product
from statistics import NormalDist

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


def mx(info, up=False):
    def block(values):
        peak = np.abs(values).max() or 1.0
        scale = 2.0 ** (np.floor(np.log2(peak)) - info.etype.emax)
        scale *= 2 if up and peak / scale > info.etype.max else 1
        padded = np.r_[values, np.zeros(32 - len(values))]
        return gfloat.quantize_block(info, padded, lambda *_: scale)[: len(values)]

    return lambda x, peak, weights: by_block(x, 32, block)


def fp8(x, peak, weights):
    scale = float32(peak / 448)
    return by_gfloat(float32(x / scale), "float8_e4m3fn", saturate=True) * scale


def fp8_groups(weight_rows, terms):
    def quantized(x, peak, weights):
        out, rows = np.empty_like(x), weight_rows if weights else 1
        for i, j in product(range(0, len(x), rows), range(0, TERMS, terms)):
            part = x[i : i + rows, j : j + terms]
            out[i : i + rows, j : j + terms] = fp8(part, np.abs(part).max() or 1.0, weights)
        return out

    return quantized


def nvfp4(x, peak, weights):
    outer = float32(peak / (448 * 6))

    def block(values):
        wanted = max(np.abs(values).max() / 6 / outer, 2**-6)
        scale = by_gfloat(wanted, "float8_e4m3fn", saturate=True)
        quotients = float32(values * float32(float32(1 / outer) / scale))
        return by_gfloat(quotients, "float4_e2m1fn") * float32(scale * outer)

    return by_block(x, 16, block)


def over(x, scale):
    """As the libraries divide: by a float32 reciprocal."""
    return float32(x * float32(1 / np.where(scale == 0, 1, scale)))


def int8_parts(x, peak, weights):
    peaks = np.abs(x).max(1, keepdims=True) if weights else peak
    scale = np.where(peaks > 0, float32(peaks / 127), 1)
    return np.clip(np.rint(over(x, scale)), -128, 127).astype(np.int64), scale


def int8_dynamic(x, peak, weights):
    scale = np.maximum(float32(np.abs(x).max(1, keepdims=True) / 127.5), 2**-23)
    return np.clip(np.rint(over(x, scale)), -128, 127) * scale


def weights_only(size, block):
    return lambda x, peak, weights: by_block(x, size, block) if weights else x


def int4(values):
    scale = float(np.float16(np.abs(values).max() / 7))
    return np.clip(np.rint(over(values, scale)), -8, 7) * scale


def nf4(values):
    """The levels are built as QLoRA's paper builds them, and so match only to float32's digits."""
    normal, ends = NormalDist().inv_cdf, (0.9677083, 0.5)
    positive, negative = (np.array([*map(normal, np.linspace(*ends, n))]) for n in (9, 8))
    levels, scale = np.r_[positive, -negative] / positive[0], float32(np.abs(values).max())
    return levels[np.abs(over(values, scale)[:, None] - levels).argmin(1)] * scale


def q8_0(values):
    scale = float32(np.abs(values).max() / 127)
    return np.sign(values) * np.floor(np.abs(over(values, scale)) + 0.5) * float(np.float16(scale))


def q4_0(values):
    scale = float32(values[np.abs(values).argmax()] / -8)
    return (np.minimum(np.trunc(over(values, scale) + 8.5), 15) - 8) * float(np.float16(scale))


RECIPES = {
    "fp8": ("bfloat16", fp8),
    "mxfp8": ("bfloat16", mx(formats.format_info_mxfp8_e4m3, up=True)),
    "mxfp6": ("bfloat16", mx(formats.format_info_mxfp6_e2m3)),
    "mxfp4": ("bfloat16", mx(formats.format_info_mxfp4_e2m1)),
    "nvfp4": ("bfloat16", nvfp4),
    "int8": ("float32", lambda *args: np.multiply(*int8_parts(*args))),
    "w4a16": ("float16", weights_only(128, int4)),
    "fp8-dynamic": ("bfloat16", fp8_groups(1, TERMS)),
    "fp8-block": ("bfloat16", fp8_groups(128, 128)),
    "int8-dynamic": ("float32", int8_dynamic),
    "nf4": ("bfloat16", weights_only(64, nf4)),
    "q8_0": ("float16", weights_only(32, q8_0)),
    "q4_0": ("float16", weights_only(32, q4_0)),
}


def dense_model(samples=X, weight=W, bias=None):
    def layer(x):
        offset = None if bias is None else x.builder.parameter("b", bias)
        return dense(x, x.builder.parameter("w", weight), offset)

    return chain(samples, fc=layer)


def operands_of(model, dtype, **keys):
    simulation = simulation_of(model, {"dtype": dtype, **keys})
    values = simulation.run(model.feed(range(model.evaluations)), 0)
    (dot,) = (node for node in model.graph.nodes if node.op == "dot")
    return values[dot.args[0]][:, 0], values[dot.args[1]].T


@pytest.mark.parametrize("dtype", RECIPES)
def test_operands_are_quantized_as_the_recipe_says(dtype):
    storage, quantized = RECIPES[dtype]
    x, w = operands_of(dense_model(), dtype)
    np.testing.assert_array_equal(
        x, float32(quantized(by_gfloat(X, storage), np.abs(X[: -(-len(X) // 2)]).max(), False))
    )
    expected = float32(quantized(W, np.abs(W).max(), True))
    np.testing.assert_allclose(w, expected, rtol=2e-6 * (dtype == "nf4"))


@pytest.mark.parametrize("dtype", RECIPES)
def test_zeros_stay_zeros_and_a_nan_stays_in_its_sample(dtype):
    samples = np.zeros_like(X)
    samples[2, 7] = np.nan
    result = simulate(dense_model(samples), {"dtype": dtype})["fc"]
    assert np.isnan(result[2]).all() and not result[[0, 1, 3]].any()


@pytest.mark.parametrize("dtype", RECIPES)
def test_the_layout_of_weights_in_memory_changes_nothing(dtype):
    _, by_column = operands_of(dense_model(weight=np.asfortranarray(W)), dtype)
    assert_same_bits(by_column, operands_of(dense_model(), dtype)[1])


def test_mx_scales_round_as_the_key_says():
    model = dense_model(weight=np.full((1, TERMS), 0.99))
    assert operands_of(model, "mxfp8")[1].max() == 1
    assert operands_of(model, "mxfp8", scale_rounding="floor")[1].max() == 0.875
    assert operands_of(model, "mxfp4")[1].max() == 0.75
    assert operands_of(model, "mxfp4", scale_rounding="up")[1].max() == 1


def test_ggufs_ties_go_away_from_zero_in_q8_0_and_up_in_q4_0():
    weight = np.zeros((2, TERMS))
    weight[:, :4] = [127, 2.5, -2.5, -127], [-8, 2.5, -2.5, 8]
    assert operands_of(dense_model(weight=weight), "q8_0")[1][0, :4].tolist() == [127, 3, -3, -127]
    assert operands_of(dense_model(weight=weight), "q4_0")[1][1, :4].tolist() == [-8, 3, -2, 7]


def test_zero_points_span_each_group_or_the_calibrated_range():
    def affine(values, low, high, top):
        low, high = min(low, 0), max(high, 0)
        scale = float32(float32(high - low) / top) or 1.0
        zero = np.rint(-low / scale)
        return float32((np.clip(np.rint(over(values, scale)) + zero, 0, top) - zero) * scale)

    samples = float32(X[::-1] + 1)
    keys = {"weights": "{element: uint4, group: 32}", "operands": "{element: uint8, group: tensor}"}
    x, w = operands_of(dense_model(samples), "float32", **keys)
    np.testing.assert_array_equal(w, by_block(W, 32, lambda v: affine(v, v.min(), v.max(), 15)))
    np.testing.assert_array_equal(x, affine(samples, samples[:2].min(), samples[:2].max(), 255))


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
