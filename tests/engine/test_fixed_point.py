import math
import random

import numpy as np
import pytest
from apytypes import APyFixedArray, OverflowMode, QuantizationMode

import nnprec
from nnprec.errors import UserError
from nnprec.numerics.formats import parse_format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import parse_dtype
from tests.engine import integers
from tests.engine.integers import MODES, Keys
from tests.networks import dense, mlp

APY_MODES = {
    "down": "TRN",
    "toward_zero": "TRN_ZERO",
    "up": "TRN_INF",
    "nearest_up": "RND",
    "nearest_down": "RND_MIN_INF",
    "nearest_zero": "RND_ZERO",
    "nearest_away": "RND_INF",
    "nearest_even": "RND_CONV",
}


@pytest.fixture
def simulated(tmp_path):
    def values(model, **options):
        nnprec.analyze(model, dump=tmp_path / "dump.npz", measure=False, **options)
        return {
            key.partition("/")[2]: x
            for key, x in np.load(tmp_path / "dump.npz").items()
            if key[0] == "s"
        }

    return values


@pytest.mark.parametrize("mode", APY_MODES)
@pytest.mark.parametrize("wrap", [False, True])
def test_rounding_is_apytypes(mode, wrap):
    x = np.arange(-2000, 2000) / 64
    theirs = APyFixedArray.from_float(x, int_bits=8, frac_bits=6).cast(
        int_bits=4,
        frac_bits=3,
        quantization=getattr(QuantizationMode, APY_MODES[mode]),
        overflow=OverflowMode.WRAP if wrap else OverflowMode.SAT,
    )
    ours = round_array(x, Rounding(parse_format("q4.3"), mode, wrap=wrap))
    assert ours.tolist() == theirs.to_numpy().tolist()


def drawn_keys(draw):
    def format():
        bits = draw.choice([6, 8, 12, 16, 24, 32])
        whole = draw.randint(1, 4)
        return f"{'u' * (draw.random() < 0.15)}q{whole}.{bits - whole}"

    choices = {
        "weights": format,
        "operands": format,
        "accumulate": format,
        "fma": lambda: draw.random() < 0.5,
        "bias_first": lambda: draw.random() < 0.5,
        "rounding": lambda: draw.choice([*MODES]),
        "weight_rounding": lambda: draw.choice([*MODES]),
        "overflow": lambda: draw.choice(["wrap", "saturate"]),
    }
    return {"dtype": format(), **{k: x() for k, x in choices.items() if draw.random() < 0.4}}


@pytest.mark.parametrize("seed", range(60))
def test_bits_are_an_integer_implementation_s(simulated, seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    x, w1, w2 = (
        numbers.normal(size=(6, 5)),
        numbers.normal(size=(5, 5)),
        numbers.normal(size=(3, 5)),
    )
    b1, b2 = numbers.normal(size=5), numbers.normal(size=3)
    layers = [
        dense(5, name="a", weight=w1, bias=b1),
        {"type": "relu", "name": "cut"},
        {"type": "add", "name": "skip", "inputs": ["input", "cut"]},
        {"type": "tanh", "name": "table", "variant": "table", "entries": 64, "range": 2},
        dense(3, name="b", weight=w2, bias=b2),
    ]
    rules = {name: drawn_keys(draw) for name in ("input", "a", "cut", "skip", "table", "b")}
    found = simulated({"layers": layers}, data=x, precision={"dtype": "q8.8", "layers": rules})
    keys = {name: Keys(**rule) for name, rule in rules.items()}
    for sample, row in enumerate(x):
        own = {"input": [keys["input"].put(value) for value in row]}
        own["a"] = integers.dense(own["input"], w1, b1, keys["a"])
        own["cut"] = integers.relu(own["a"], keys["cut"])
        own["skip"] = integers.added(own["input"], own["cut"], keys["skip"])
        own["table"] = integers.looked_up(own["skip"], math.tanh, 64, 2, keys["table"])
        own["b"] = integers.dense(own["table"], w2, b2, keys["b"])
        for name, values in own.items():
            assert found[name][sample].tolist() == values, (name, rules[name])


def test_sums_of_32_bit_products_are_exact(simulated):
    """The products cancel but for their last bits, which decide which way the sum is floored."""
    numbers, unit = np.random.default_rng(0), 2.0**-31
    x = numbers.integers(2**30, 2**31 - 9, (50, 1)) * unit + [0, unit]
    w = np.array([[2**30 + 1, -(2**30), 0]]) * unit
    x = np.column_stack([x, x[:, 0]])
    model = {"layers": [dense(1, name="a", weight=w, bias=[0])]}
    found = simulated(model, data=x, dtype="q31", set="rounding=down")["a"]
    assert found.tolist() == [integers.dense(row, w, [0], Keys("q1.31", "down")) for row in x]


def test_a_layer_reads_its_input_as_it_was_written(simulated):
    model = {"layers": [{"type": "tanh", "name": "y"}]}
    found = simulated(model, data=[[3, -2, 0.5]], dtype="q15", set="layers.input=q4.12")
    assert found["y"][0] == pytest.approx(np.tanh([3, -2, 0.5]), abs=2**-16)


def test_weights_are_rounded_offline():
    model = {"input": {"shape": 64}, "layers": mlp(32, 4)}
    digits = [
        nnprec.analyze(model, dtype="q7.9", set=["rounding=down", *more]).runs[0].output.digits
        for more in ([], ["weight_rounding=down"])
    ]
    assert digits[0] > digits[1] + 0.2


def test_format_digits_are_what_one_rounding_of_the_output_leaves():
    x = np.random.default_rng(0).normal(size=(500, 8)) / 100
    run = nnprec.analyze({"layers": ["identity"]}, data=x, dtype="q8.24").runs[0]
    error = np.rint(x * 2**24) / 2**24 - x
    assert run.format_digits == pytest.approx(np.log10(x.std() / error.std()), abs=0.01)
    assert run.output.lost_digits < 0.02


@pytest.mark.parametrize(
    "precision",
    [
        ["q5.11"],
        ["q5.11", "rounding=down"],
        ["q5.11", "rounding=toward_zero", "layers.*.relu=uq4.10"],
        ["q5.11", "rounding=nearest_up", "layers.*.relu=q5.10"],
        ["q5.11", "accumulate=q8.14", "rounding=down"],
        ["ap_fixed<18,6>"],
        ["ap_fixed<16,6,AP_RND,AP_SAT>"],
        ["ap_fixed<16,6,AP_TRN_ZERO>"],
    ],
)
def test_the_prediction_covers_truncation_and_tables(precision):
    table = {"type": "sigmoid", "variant": "table", "entries": 256}
    model = {
        "input": {"shape": 32},
        "layers": [dense(32, "relu"), dense(16, table), *mlp(8, 4, activation="tanh")],
    }
    run = nnprec.analyze(model, dtype=precision[0], set=precision[1:]).runs[0]
    gaps = {layer.name: abs(layer.predicted_digits - layer.digits) for layer in run.layers}
    assert max(gaps.values()) < 0.08, gaps


def test_names():
    assert [parse_dtype(x) for x in ("Q15", "q7", "uq0.8")] == ["q1.15", "q1.7", "uq0.8"]
    assert parse_dtype("AP_FIXED< 16, 6, AP_TRN, AP_WRAP >") == "ap_fixed<16,6>"
    model = {"input": {"shape": 2}, "layers": ["relu"]}
    runs = nnprec.analyze(model, dtype="ap_ufixed<8,-1,RND,SAT>,q7").runs
    assert [run.dtype for run in runs] == ["ap_ufixed<8,-1,AP_RND,AP_SAT>", "q1.7"]
    assert runs[0].precision["storage"] == "ufixed<8,-1>"
    for bad in ("q0.15", "ap_fixed<16>", "ap_fixed<16,6,AP_SAT>", "ap_fixed<64,6>"):
        with pytest.raises(UserError):
            parse_dtype(bad)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"entries": 64}, "only a table"),
        ({"variant": "table", "range": [2, 1]}, "empty"),
        ({"variant": "table", "entries": 5}, "multiple of its step"),
    ],
)
def test_mistakes_in_a_table(keys, message):
    with pytest.raises(UserError, match=message):
        nnprec.analyze({"input": {"shape": 2}, "layers": [{"type": "tanh", **keys}]})


def test_ap_fixed_adds_a_flattened_image_with_its_channels_last(simulated):
    """A saturating sum shows its order: 20 - 20 + 20 - 20 is 0, and 20 + 20 - 20 - 20 is not."""
    model = {"layers": ["flatten", dense(1, name="a", weight=[[1] * 4], bias=[0])]}
    found = simulated(model, data=[[[20, 20], [-20, -20]]], dtype="ap_fixed<16,6,AP_TRN,AP_SAT>")
    assert found["a"].tolist() == [[0]]
