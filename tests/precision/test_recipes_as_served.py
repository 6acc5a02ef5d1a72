"""Where scaled formats apply, what they cost, and the formats that users state themselves."""

import numpy as np
import pytest

import nnprec
from nnprec.graph.builder import Builder
from nnprec.graph.products import weightless_products
from nnprec.ops.linear import matmul
from nnprec.precision.keys import RECIPES

OWN = [
    {"weights": {"element": "uint3", "group": 16, "scale": "bf16"}},
    {"operands": {"element": "uint8", "group": "tensor"}},
    {"operands": {"element": "nf4", "group": "token"}},
    {"operands": {"element": "int6", "group": [4, 8], "scale": "e8m0", "scale_rounding": "up"}},
    {"operands": {"like": "fp8", "static": False}},
    {"operands": "q4_0"},
]


def dense(name, units, **keys):
    return {"type": "dense", "name": name, "units": units, **keys}


DATA = np.random.default_rng(0).normal(size=(64, 72))
MLP = {  # the sigmoid leaves even 4 bits the digit that a prediction needs
    "input": {"data": DATA, "calibration": DATA},
    "layers": [dense("fc", 48, activation="tanh"), dense("out", 24, activation="sigmoid")],
}


def text_model(*last, vocabulary=50):
    layers = [
        {"type": "embedding", "name": "embed", "vocabulary": vocabulary, "width": 16},
        {"type": "attention", "name": "attn", "heads": 2},
        *last,
    ]
    return {"input": {"shape": [6], "samples": 16}, "layers": layers}


LANGUAGE_MODEL = text_model(dense("head", 50))


def run(model, dtype, **options):
    return nnprec.analyze(model, dtype=dtype, **options).runs[0]


def test_a_language_models_head_stays_wide_unless_a_rule_names_it():
    report = nnprec.analyze(LANGUAGE_MODEL, dtype="fp8")
    wide, narrow = (run(LANGUAGE_MODEL, "fp8", set=f"layers.head={x}") for x in ("bf16", "fp8"))
    assert report.runs[0].output.digits == wide.output.digits > narrow.output.digits
    assert report.runs[0].weight_bytes == wide.weight_bytes == narrow.weight_bytes + 50 * 16 - 4
    assert any("the head, head," in line for line in report.assumptions)


@pytest.mark.parametrize(
    "model",
    [
        text_model(dense("head", 3)),
        text_model("flatten", dense("head", 3), vocabulary=3),
        {"input": {"shape": 8, "samples": 8}, "layers": [dense("fc", 8), dense("head", 50)]},
    ],
)
def test_a_classifiers_last_layer_is_no_head(model):
    options = {"output_kind": "logits"}
    named = run(model, "q4_0", set="layers.head=q4_0", **options)
    assert run(model, "q4_0", **options).output.digits == named.output.digits


def test_products_without_weights_stay_wide_unless_attention_is_set():
    x = np.random.default_rng(0).normal(size=(8, 6, 4)).astype(np.float32)
    identity = np.eye(4, dtype=np.float32)
    model = {
        "input": {"data": np.sign(x)},  # which int8 holds, as it does the weights
        "layers": [{"type": "attention", "name": "attn", "heads": 1, "bias": False}],
    }
    weights = {"attn.in_proj_weight": np.tile(identity, (3, 1)), "attn.out_proj.weight": identity}
    options = {"dtype": "float32", "weights": weights}
    keys = {"operands": "{element: int8, group: token}"}
    usual = nnprec.analyze(model, set=keys, **options)
    every = nnprec.analyze(model, set={**keys, "attention": True}, **options)
    assert every.runs[0].output.digits < usual.runs[0].output.digits - 0.1
    assert "attention=true" in usual.assumptions[-1] and "attention" not in every.assumptions[-1]


def test_rotary_frequencies_are_no_weights_but_those_of_one_input_are():
    builder = Builder()
    inputs = builder.input("at", (1, 5, 1), integer=True), builder.input("x", (1, 5, 1))
    with builder.layer("both", "matmul"):
        w = builder.parameter("w", np.ones((1, 4)))
        phases, y = (matmul(x, w) for x in inputs)
    found = weightless_products(builder.finish({"phases": phases, "y": y}))
    assert phases.node.index in found and y.node.index not in found


def test_a_recipe_that_would_narrow_only_the_head_is_refused():
    bigram = {**LANGUAGE_MODEL, "layers": LANGUAGE_MODEL["layers"][::2]}
    with pytest.raises(nnprec.UserError, match="head needs a layer rule"):
        nnprec.analyze(bigram, dtype="fp8")


@pytest.mark.parametrize(
    ("weights", "bits"),
    [
        ("int8-dynamic", 130 * 72 * 8 + 130 * 32),
        ("fp8-block", 130 * 72 * 8 + 2 * 32),
        ("nvfp4", 130 * 72 * 4 + 130 * 5 * 8 + 32),
        ("nf4", 130 * 72 * 4 + 130 * 2 * 32),
        ("q4_0", 130 * 72 * 4 + 130 * 3 * 16),
        ("{element: uint4, group: 8, scale: fp16}", 130 * 72 * 4 + 130 * 9 * (16 + 4)),
    ],
)
def test_bytes_count_every_scale_and_zero_point(weights, bits):
    model = {"input": {"shape": 72, "samples": 2}, "layers": [dense("fc", 130, bias=False)]}
    assert run(model, "float16", set={"weights": weights}).weight_bytes == bits / 8


@pytest.mark.parametrize("keys", [*({"dtype": name} for name in RECIPES), *OWN], ids=str)
def test_the_prediction_agrees_and_nothing_is_found_wrong(keys):
    (found,) = nnprec.analyze({**MLP, "precision": {"dtype": "float32", **keys}}).runs
    assert found.output.predicted_digits == pytest.approx(found.output.digits, abs=0.05)
    assert not {"saturation", "overflow", "model_mismatch"} & {
        x.code for x in found.findings if x.severity != "info"
    }


def test_scales_by_token_are_the_remedy_for_samples_of_unlike_sizes():
    data = DATA * np.where(np.arange(64) % 2, 1, 1e-4)[:, None]
    model = {"input": {"data": data, "calibration": data}, "layers": [dense("fc", 8, bias=False)]}
    trials = [x.trial for x in run(model, "int8").findings if x.trial]
    assert trials[0].settings == ("operands=int8-dynamic",)
    assert run(model, "int8", set=trials[0].settings).output.worst_sample_digits > 1.5


def test_every_spelling_of_a_mapping_is_the_same_format():
    mapping = {"element": "int4", "group": 32, "scale": "float16"}
    runs = [
        run({**MLP, "precision": {"weights": mapping}}, "float16"),
        run(MLP, "float16", set=[f"weights.{key}={x}" for key, x in mapping.items()]),
        run(MLP, "float16", set={"weights": mapping}),
        run(MLP, "float16", set=["weights=int4", "weights.group=32"]),
        run(MLP, "w4a16", set="weights.group=32"),
        run(MLP, "w4a16", set="layers.*.weights.group=1x32"),
    ]
    runs += [run(MLP, "float16", set=f"weights={x.precision['weights']}") for x in runs[:5:4]]
    assert len({(x.output.digits, x.weight_bytes) for x in runs}) == 1
    assert runs[0].output.digits > run(MLP, "w4a16").output.digits


@pytest.mark.parametrize(
    ("key", "mapping", "message"),
    [
        ("weights", "{}", "is empty"),
        ("weights", "[1]", "a format's name, or a mapping"),
        ("weights", "{element: int4}", "needs `group`"),
        ("weights", "{elemnt: int4}", "did you mean 'element'"),
        ("weights", "{like: int5}", "not a scaled format"),
        ("weights", "{element: int1, group: 8}", "2 to 16 bits"),
        ("weights", "{element: float32, group: 8}", "at most float16's"),
        ("weights", "{element: q4_0, group: 8}", "like: q4_0"),
        ("weights", "{element: int4, group: 0}", "unknown group"),
        ("weights", "{element: int4, group: 8, scale: q8.8}", "a scale cannot be"),
        ("weights", "{element: nf4, group: 8, zero_point: true}", "integer element"),
        ("weights", "{element: uint4, group: 8, zero_point: false}", "no negative values"),
        ("weights", "{element: int4, group: 8, scale_rounding: up}", "power of two"),
        ("weights", "{like: int4, tensor_scale: true, group: channel}", "is for blocks"),
        ("weights", "{like: q4_0, group: tensor}", "signed scale"),
        ("operands", "{element: int8, group: token, static: true}", "whole tensor"),
    ],
)
def test_a_bad_mapping_is_refused_at_its_line(tmp_path, key, mapping, message):
    path = tmp_path / "net.yaml"
    layers = "input: {shape: 4}\nlayers: [{type: dense, units: 2}]"
    path.write_text(f"{layers}\nprecision:\n  dtype: float16\n  {key}: {mapping}\n")
    with pytest.raises(nnprec.UserError, match=message) as caught:
        nnprec.analyze(path)
    assert caught.value.place.endswith("net.yaml:5")


def test_the_ladder_suits_the_model():
    served = [x.dtype for x in nnprec.compare(LANGUAGE_MODEL, samples=2).runs]
    assert {"q4_0", "fp8-dynamic"} < set(served) and "float64" not in served
    data = np.linspace(-300, 300, 64).reshape(16, 4)
    small = {"input": {"data": data}, "layers": [dense("fc", 1, bias=False)]}
    runs = nnprec.compare(small, weights={"fc.weight": np.full((1, 4), 0.5)}).runs
    assert "int8" in [x.dtype for x in runs]
    assert runs[-1].dtype == "q12.4"  # twice 600 is under 2^11
