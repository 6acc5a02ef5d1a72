import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from nnprec.graph.tensor import concat
from nnprec.numerics.arrays import pair
from nnprec.ops.activations import relu, softmax
from nnprec.ops.linear import dense, matmul
from nnprec.ops.norms import layer_norm
from nnprec.ops.windows import conv, max_pool
from nnprec.precision.rules import Accumulate, Round
from tests.engine.by_hand import Arithmetic
from tests.engine.running import chain, simulate, simulation_of
from tests.numerics.oracles import assert_same_bits, by_gfloat

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(7, 11)) / 3
BIAS = RANDOM.normal(size=7).astype(np.float32)
GAIN = RANDOM.normal(size=7)
HIGH = RANDOM.normal(size=(3, 11)) * [[1], [1e-5], [4]]
SAMPLES = pair(HIGH, np.spacing(HIGH) / 3)

MODEL = chain(
    SAMPLES,
    edges=lambda x: concat(
        [-x[:, :4], abs(x[:, 4:7]), x[:, 7:9].apply("rint"), x[:, 9:].apply("floor")], 1
    ),
    fc=lambda x: dense(x, x.builder.parameter("w", WEIGHT), x.builder.parameter("b", BIAS)),
    relu=relu,
    norm=lambda x: layer_norm(x, 0.07) * x.builder.parameter("g", GAIN),
    gate=lambda x: x + (x * Fraction(1, 3)).apply("tanh"),
    softmax=softmax,
)


def _edges(f, x):
    parts = [f.step(operator.neg, x[:4]), f.step(abs, x[4:7])]
    return np.concatenate([*parts, f.whole(round, x[7:9]), f.whole(math.floor, x[9:])])


def _norm(f, x):
    centred = f.sub(x, f.mean(x))
    deviation = f.function("sqrt", f.add(f.mean(f.mul(centred, centred)), f.constant(0.07)))
    return f.mul(f.div(centred, deviation), f.parameter(GAIN))


def _softmax(f, x):
    powers = f.function("exp", f.sub(x, float(np.max(x.astype(float)))))
    return f.div(powers, f.sum(powers))


BY_HAND = {
    "input": lambda f, x: x,
    "edges": _edges,
    "fc": lambda f, x: f.dense(x, WEIGHT, BIAS),
    "relu": lambda f, x: f.step(lambda x: 0 if x < 0 else x, x),
    "norm": _norm,
    "gate": lambda f, x: f.add(x, f.function("tanh", f.mul(x, f.constant(Fraction(1, 3))))),
    "softmax": _softmax,
}

FORMATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"]
FORMATS += ["float6_e2m3fn", "q3.4", "q16.16"]
STEP_FORMATS = ["storage", "storage", "float64", "float32", "float16", "bfloat16", "q16.16"]
CHOICES = {
    "weights": FORMATS,
    "operands": FORMATS,
    "compute": STEP_FORMATS,
    "accumulate": STEP_FORMATS,
    "order": ["sequential", "pairwise", "blocked:3"],
    "fma": [False],
    "rounding": ["nearest_away", "toward_zero", "up", "down"],
    "overflow": ["saturate"],
    "subnormals": ["flush"],
}


def drawn_keys(random):
    keys = {
        key: random.choice(options).item()
        for key, options in CHOICES.items()
        if random.random() < 0.35
    }
    return {"dtype": random.choice(FORMATS).item(), **keys}


def assert_as_by_hand(keys, layers):
    results = simulate(MODEL, keys, layers)
    for number, sample in enumerate(SAMPLES):
        x = np.array([Fraction(z.real) + Fraction(z.imag) for z in sample])
        for name, layer in BY_HAND.items():
            f = Arithmetic(**layers.get(name, keys))
            with np.errstate(all="ignore"):
                x = f.store(layer(f, x if name == "input" else f.read(x)))
            np.testing.assert_array_equal(
                results[name][number], x.astype(float), f"{name}: {keys} {layers}"
            )


@pytest.mark.parametrize("keys", [{}, {"compute": "storage"}], ids=["usual", "every step"])
@pytest.mark.parametrize("dtype", FORMATS)
def test_each_dtype_gives_the_bits_of_a_calculation_by_hand(dtype, keys):
    assert_as_by_hand({"dtype": dtype, **keys}, {})


@pytest.mark.parametrize("seed", range(40))
def test_so_does_any_choice_of_keys(seed):
    assert_as_by_hand(drawn_keys(np.random.default_rng(seed)), {})


@pytest.mark.parametrize("seed", range(40))
def test_so_do_other_keys_in_every_layer(seed):
    random = np.random.default_rng(seed)
    assert_as_by_hand({"dtype": "float32"}, {name: drawn_keys(random) for name in BY_HAND})


@pytest.mark.parametrize(
    ("dtype", "op", "value", "expected"),
    [
        ("q8.0", "neg", -128, 127),
        ("q8.0", "abs", -128, 127),
        ("q4.4", "rint", 7.75, 7.9375),
        ("float6_e2m3fn", "floor", -7.5, -7.5),
        ("e2m5", "rint", 3.75, math.inf),
        ("float8_e4m3fnuz", "neg", 0, 0),
    ],
)
def test_an_exact_step_cannot_leave_the_format(dtype, op, value, expected):
    model = chain(np.array([[value]], float), step=lambda x: x.apply(op))
    assert_same_bits(simulate(model, {"dtype": dtype})["step"], [[expected]])


def test_a_tie_among_the_compute_formats_subnormals_is_rounded_once():
    model = chain(np.array([[2.0**-25, 2.0**-100]]), add=lambda x: x[:, :1] + x[:, 1:])
    assert simulate(model, {"dtype": "bfloat16", "compute": "float16"})["add"] == 2.0**-24


def test_a_parameter_with_more_digits_than_float64_is_rounded():
    model = chain(
        np.ones((1, 1)), w=lambda x: dense(x, x.builder.parameter("w", pair([[1.0]], 2.0**-60)))
    )
    assert_same_bits(simulate(model, {"dtype": "float64"})["w"], [[1.0]])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, -math.inf), ({"clamp_constants": True}, -65504), ({"overflow": "saturate"}, -65504)],
)
def test_constants_are_clamped_only_on_request(keys, expected):
    model = chain(np.zeros((1, 1)), mask=lambda x: x + x.builder.parameter("m", np.array([-1e9])))
    assert simulate(model, {"dtype": "float16", **keys})["mask"] == expected


def test_clamping_constants_hides_no_overflow_of_a_result():
    model = chain(np.full((1, 1), 300.0), square=lambda x: x * x)
    assert simulate(model, {"dtype": "float16", "clamp_constants": True})["square"] == math.inf


def test_tf32_rounds_operands_ties_away_and_results_to_float32():
    model = chain(
        np.array([[1 + 2.0**-11]]),
        fc=lambda x: dense(x, x.builder.parameter("w", np.array([[1 + 2.0**-11]]))),
    )
    assert simulate(model, {"dtype": "tf32"})["fc"] == (1 + 2.0**-10) ** 2


def _convolutional(samples):
    weight = RANDOM.normal(size=(4, 2, 3))
    geometry = {"strides": [1], "pads": [(1, 1)], "dilations": [1], "groups": 2}
    return chain(
        samples,
        conv=lambda x: conv(x, x.builder.parameter("w", weight), **geometry),
        pool=lambda x: max_pool(x, [3], [2], [(1, 1)]),
        norm=lambda x: layer_norm(x, 1e-5),
    )


@pytest.mark.parametrize(
    "keys", [{"dtype": "bfloat16", "compute": "storage"}, {"dtype": "float32"}, {"dtype": "mxfp4"}]
)
def test_stochastic_runs_repeat_whatever_the_batches(keys):
    keys = {**keys, "rounding": "stochastic"}
    for model in (
        chain(
            RANDOM.normal(size=(40, 11)),
            fc=lambda x: dense(x, x.builder.parameter("w", WEIGHT), x.builder.parameter("b", BIAS)),
            softmax=softmax,
        ),
        _convolutional(RANDOM.normal(size=(40, 4, 6))),
    ):
        whole = simulate(model, keys)
        split = simulate(model, keys, batches=[range(1), range(1, 4), range(4, 40)])
        reseeded = simulate(model, keys, seed=1)
        for name in whole:
            assert_same_bits(split[name], whole[name])
            assert (reseeded[name] != whole[name]).any()


def test_the_usual_dtypes_round_nothing_twice_and_take_the_native_kernels():
    model = _convolutional(np.ones((1, 4, 6)))
    for dtype in ("float32", "float16", "bfloat16"):
        rules = simulation_of(model, {"dtype": dtype}).table.rules
        roles = [model.graph.nodes[i].role for i in rules]
        assert "read" not in roles and "operands" not in roles
        assert model.graph.layers[2].results[0] not in rules
        assert all(rule.native for rule in rules.values() if isinstance(rule, Accumulate))
        assert not any(rule.needs_pairs for rule in rules.values() if isinstance(rule, Round))


def test_a_convolution_is_the_rounded_sum_of_its_rounded_operands():
    samples, weight = RANDOM.normal(size=(2, 1, 9)), RANDOM.normal(size=(1, 1, 3))
    geometry = {"strides": [1], "pads": [(1, 1)], "dilations": [1]}
    model = chain(samples, conv=lambda x: conv(x, x.builder.parameter("w", weight), **geometry))
    x, w = by_gfloat(samples, "bfloat16"), by_gfloat(weight, "bfloat16")
    expected = by_gfloat([[np.correlate(row[0], w[0, 0], "same")] for row in x], "bfloat16")
    assert_same_bits(
        simulate(model, {"dtype": "bfloat16", "accumulate": "float64"})["conv"], expected
    )


def test_a_product_of_stored_matrices_may_have_a_bias_that_varies():
    def layer(x):
        a, b = (x.builder.parameter(name, np.full((1, 1), 3.0)) for name in "ab")
        return matmul(a, b, x)

    found = simulate(chain(np.array([[1.0], [2.0]]), gemm=layer), {"dtype": "float16"})
    assert found["gemm"].tolist() == [[10], [11]]
