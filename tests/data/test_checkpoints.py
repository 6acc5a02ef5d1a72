"""Weights as other tools save them: quantised, numbered, or with a type's lowest value."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import nnprec
from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from nnprec.report.assumptions import in_words
from tests.loading import output

FP8 = ml_dtypes.float8_e4m3fn
CODES = np.array([[112.0, -3, 0, 20], [1, 64, -96, 7]])
ROWS = np.array([0.5, 0.001], np.float32)
ONE = np.float32(0.01)
FC = {"input": 4, "layers": [{"type": "dense", "name": "fc", "units": 2, "bias": False}]}


def matrix(**tensors):
    weights = {f"fc.{name}": np.asarray(x) for name, x in tensors.items()}
    model = load_job(FC, weights=weights, data=np.eye(4)).model
    return output(model).T, " ".join(map(in_words, model.assumptions))


@pytest.mark.parametrize(
    ("dtype", "others", "expected"),
    [
        (FP8, {"weight_scale": ONE}, CODES * float(ONE)),
        (FP8, {"weight_scale_inv": [[ONE]]}, CODES * float(ONE)),
        (FP8, {"weight_scale": ROWS[:, None], "input_scale": ONE}, CODES * ROWS[:, None]),
        (np.int8, {"weight_scale": ROWS}, CODES * ROWS[:, None]),
        (
            np.int8,
            {"weight_scale": ROWS, "weight_zero_point": np.int8([-128, 3])},
            (CODES - [[-128], [3]]) * ROWS[:, None],
        ),
    ],
)
def test_codes_are_scaled(dtype, others, expected):
    found, said = matrix(weight=CODES.astype(dtype), **others)
    assert np.array_equal(found, expected)
    assert "multiplied by their scales" in said
    assert "uses fc.weight" not in said


@pytest.mark.parametrize(
    ("weight", "others", "cause"),
    [
        (CODES.astype(np.int8), {}, "int8 codes, but there is no 'fc.weight_scale'"),
        ((CODES * 4).astype(FP8), {}, "float8_e4m3fn codes, but there is no"),
        (CODES.astype(FP8), {"weight_scale_inv": np.ones((1, 2))}, "one for each output channel"),
        (CODES.astype(FP8), {"weight_scale": np.ones((2, 2))}, "one for each output channel"),
        (CODES.astype(FP8), {"weight_scale": np.uint8([127, 120])}, "how 'fc.weight_scale'"),
        (CODES.astype(FP8), {"scale_weight": ONE}, "how 'fc.scale_weight'"),
        (CODES.astype(FP8), {"weight_scale": ONE, "weight_scale_2": ONE}, "weight_scale_2"),
        (CODES.astype(np.int8), {"SCB": ROWS}, "how 'fc.SCB'"),
        (CODES.astype(np.int32), {"scale": ONE, "zero_point": 0}, "how 'fc.scale'"),
        (CODES.astype(np.float32), {"weight_scale": ONE}, "how 'fc.weight_scale'"),
        (CODES.astype(FP8), {"weight_scale": np.nan}, "must be finite"),
    ],
)
def test_codes_that_cannot_be_read_are_refused(weight, others, cause):
    with pytest.raises(UserError, match=cause):
        matrix(weight=weight, **others)


def linears(shapes):
    random = np.random.default_rng(0)
    return {
        f"{module}.{name}": random.normal(size=size)
        for module, shape in shapes.items()
        for name, size in (("weight", shape), ("bias", shape[:1]))
    }


def mlp(*widths, **keys):
    layers = [{"type": "dense", "units": n, "activation": "tanh", **keys} for n in widths]
    return {"input": 4, "layers": layers}


@pytest.mark.parametrize(
    "shapes",
    [
        {str(2 * i): (4, 4) for i in range(7)},
        {f"net.{i}.{j}": (4, 4) for i in (9, 10) for j in (2, 11)},
        {"features.0": (4, 4), "features.3": (4, 4), "classifier.1": (2, 4)},
        {"stem": (5, 4), "head": (2, 5)},
    ],
)
def test_a_state_dict_is_matched_in_order(tmp_path, shapes):
    tensors, x = linears(shapes), np.random.default_rng(1).normal(size=(3, 4))
    save_file(tensors, tmp_path / "w.safetensors")
    network = mlp(*(shape[0] for shape in shapes.values()))
    model = load_job(network, weights=tmp_path / "w.safetensors", data=x).model
    for module in shapes:
        x = np.tanh(x @ tensors[f"{module}.weight"].T + tensors[f"{module}.bias"])
    assert output(model) == pytest.approx(x, rel=1e-9)
    assert f"in order, by their shapes: dense1 is '{next(iter(shapes))}'" in model.assumptions[1]


@pytest.mark.parametrize(
    ("network", "shapes", "doubt"),
    [
        (mlp(4, 4), {"up": (4, 4), "down": (4, 4)}, "the same shapes, and no known order"),
        (mlp(4), {"0": (4, 4), "2": (4, 4)}, "no layer is left for '2'"),
        (mlp(4, 4), {"0": (4, 4)}, "just the tensors of 'dense2'"),
        (mlp(4, bias=False), {"0": (4, 4)}, "just the tensors of 'dense1'"),
        (mlp(5, 4), {"0": (4, 5), "2": (5, 4)}, "would put '2' before '0'"),
        (mlp(4, name="encoder"), {"decoder": (4, 4)}, "did you mean 'decoder.weight'"),
    ],
)
def test_a_doubtful_match_is_refused(network, shapes, doubt):
    with pytest.raises(UserError, match=doubt):
        load_job(network, weights=linears(shapes))


def stored_mask(tmp_path, layer, weights=None):
    """The last score, as float16 holds it."""
    network = {"input": 2, "layers": [{"name": "fc", **layer}, "softmax"]}
    dump = tmp_path / "dump.npz"
    nnprec.analyze(network, weights=weights, data=np.zeros((2, 2)), dtype="float16", dump=dump)
    return np.load(dump)["simulated/fc"][0, -1]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("-3.4028234663852886e38", -65504),
        ("-3.4028235e38", -65504),
        ("-3.4028e+38", -65504),
        ("-1.7976931348623157e308", -65504),
        ("-3e38", -np.inf),
    ],
)
def test_a_typed_lowest_constant_is_the_formats(tmp_path, typed, expected):
    assert stored_mask(tmp_path, {"type": "add", "constant": [0, typed]}) == expected
    assert stored_mask(tmp_path, {"type": "dense", "units": 2, "bias": [0, typed]}) == expected


@pytest.mark.parametrize(
    ("of", "held_in", "expected"),
    [
        (np.float32, np.float32, -65504),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, -65504),
        (np.float32, np.float64, -np.inf),
    ],
)
def test_a_files_lowest_constant_goes_by_its_type(tmp_path, of, held_in, expected):
    bias = np.array([0, ml_dtypes.finfo(of).min], held_in)
    weights = {"fc.weight": np.eye(2), "fc.bias": bias}
    assert stored_mask(tmp_path, {"type": "dense", "units": 2}, weights) == expected
