"""The settings for hls4ml. `benchmarks/word_lengths.py` runs them in hls4ml itself."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

import nnprec

RANDOM = np.random.default_rng(0)
LIMIT = {"max_abs_error": 0.05}
X = RANDOM.normal(size=(128, 4)).astype(np.float32)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype(np.float32) / 2
    for name, shape in {"w1": (4, 6), "b1": 6, "w2": (6, 2), "b2": 2}.items()
}


def exported(model, tmp_path, **options):
    out = tmp_path / "hls.json"
    report = nnprec.plan(model, dtype="fixed", budget=LIMIT, out=out, **options)
    return report, {k: x["Precision"] for k, x in json.loads(out.read_text())["LayerName"].items()}


def two_layers(path, names):
    """With each bias in a node of its own, as TensorFlow's exporter writes it."""
    steps = [("MatMul", "w1"), ("Add", "b1"), ("Relu",), ("MatMul", "w2"), ("Add", "b2"), ("Relu",)]
    nodes = [
        helper.make_node(op, [f"v{i}", *weights], [f"v{i + 1}"], name)
        for i, ((op, *weights), name) in enumerate(zip(steps, names, strict=True))
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])
        for name, width in (("v0", 4), ("v6", 2))
    )
    tensors = [numpy_helper.from_array(value, name) for name, value in WEIGHTS.items()]
    save(helper.make_model(helper.make_graph(nodes, "net", [x], [y], tensors)), path)
    return path


def rounded(x, type):
    bits, integer_bits = map(int, type.split("<")[1].rstrip(">").split(",")[:2])
    return np.rint(x * 2.0 ** (bits - integer_bits)) / 2.0 ** (bits - integer_bits)


KERAS = ["dense/MatMul", "dense/BiasAdd", "dense/Relu", "out/MatMul", "out/BiasAdd", "re_lu/Relu"]
TORCH = ["/fc1/MatMul", "/fc1/Add", "/act1/Relu", "/fc2/MatMul", "/fc2/Add", "/act2/Relu"]


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ([f"sequential/{x}" for x in KERAS], ["dense", "dense_relu", "out", "re_lu"]),
        (
            [f"StatefulPartitionedCall/net/{x}" for x in KERAS],
            ["dense", "dense_relu", "out", "re_lu"],
        ),
        (TORCH, ["fc1", "act1", "fc2", "act2"]),
    ],
)
def test_a_separate_bias_is_added_in_its_product_s_accumulator(tmp_path, nodes, names):
    report, types = exported(two_layers(tmp_path / "net.onnx", nodes), tmp_path, data=X)
    assert list(types) == names
    exact = X.astype(float)
    y = rounded(
        exact, json.loads((tmp_path / "hls.json").read_text())["LayerType"]["Input"]["Precision"]
    )
    for number, own in enumerate((types[names[0]], types[names[2]]), 1):
        weight, bias = (WEIGHTS[f"{x}{number}"].astype(float) for x in "wb")
        total = y @ rounded(weight, own["weight"]) + rounded(bias, own["bias"])
        assert (rounded(total, own["accum"]) == total).all()
        y, exact = (
            np.maximum(rounded(total, own["result"]), 0),
            np.maximum(exact @ weight + bias, 0),
        )
    assert abs(y - exact).max() == pytest.approx(report.plan.margin.measured)


@pytest.mark.parametrize("between", [[], [{"type": "reshape", "shape": [1, -1]}]])
@pytest.mark.parametrize(("padding", "kind"), [(0, "ap_ufixed"), (1, "ap_fixed")])
def test_a_padded_pool_reads_a_signed_type(tmp_path, padding, kind, between):
    conv = {"type": "conv1d", "name": "conv", "channels": 2, "kernel": 3, "activation": "relu"}
    pool = {"type": "max_pool", "name": "pool", "kernel": 3, "stride": 2, "padding": padding}
    model = {"input": {"shape": [2, 9], "samples": 64}, "layers": [conv, *between, pool]}
    assert exported(model, tmp_path)[1]["conv_relu"]["result"].startswith(kind)


@pytest.mark.parametrize("rule", ["exact", "float16", "ap_fixed<16,6>"])
def test_a_rule_that_the_settings_cannot_state_is_refused(tmp_path, rule):
    model = {"layers": [{"type": "dense", "name": "fc", "units": 2}]}
    with pytest.raises(nnprec.UserError, match="'fc'"):
        exported(model, tmp_path, data=X, set=f"layers.fc={rule}")
