"""Quantised files as they are deployed: with codes at their ports, and on older processors."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import nnprec
from tests.frontends.onnx.building import normal, runtime
from tests.frontends.onnx.quantising import UINT8, as_written, cnn, digits, mlp, named, static

INT8, X = QuantType.QInt8, normal(64, 32)
FULL_RANGE = np.random.default_rng(0).uniform(-1, 1, (32, 64)).astype(np.float32)


def without_ends(path, first, last):
    """Without the steps that quantise its input and restore its output."""
    model = onnx.load(path)
    graph, stored = model.graph, {x.name: x.data_type for x in model.graph.initializer}
    if first:
        node = next(x for x in graph.node if "x" in x.input)
        graph.input[0].name, graph.input[0].type.tensor_type.elem_type = (
            node.output[0],
            stored[node.input[2]],
        )
        graph.node.remove(node)
    if last:
        node = next(x for x in graph.node if "y" in x.output)
        graph.output[0].name, graph.output[0].type.tensor_type.elem_type = (
            node.input[0],
            stored[node.input[2]],
        )
        graph.node.remove(node)
    onnx.save(model, path.with_name("codes.onnx"))
    return path.with_name("codes.onnx")


@pytest.mark.parametrize(("first", "last"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize(("format", "kind"), [("QDQ", INT8), ("QOperator", UINT8)])
@pytest.mark.parametrize(("network", "x"), [(mlp, X), (cnn, normal(16, 3, 8, 8))])
def test_real_samples_for_a_file_that_takes_codes(tmp_path, network, x, format, kind, first, last):
    original = network(tmp_path)
    whole = static(original, x / 2, format, activation_type=kind, weight_type=kind)
    kept = digits(as_written(whole, x), as_written(original, x))
    report = nnprec.analyze(without_ends(whole, first, last), original=original, data=x)
    assert report.runs[0].output.digits == pytest.approx(kept, abs=0.02)


def test_pixels_that_both_models_take_as_integers_stay_codes(tmp_path):
    text = "(uint8[N,32] x) => (float[N,8] y) { f = DequantizeLinear(x, s)  y = MatMul(f, w) }"
    weights = normal(32, 8)
    original = named(tmp_path, "original", text, s=np.float32(1 / 255), w=weights)
    rounded = named(tmp_path, "rounded", text, s=np.float32(1 / 255), w=weights.round(2))
    pixels = np.random.default_rng(0).integers(0, 256, (8, 32)).astype(np.float32)
    run = nnprec.analyze(rounded, original=original, data=pixels).runs[0]
    kept = digits(pixels @ weights.round(2), pixels @ weights)
    assert run.output.digits == pytest.approx(kept, abs=0.01)


def test_lost_digits_count_from_one_rounding_to_the_file_s_codes(tmp_path):
    original = mlp(tmp_path)
    y = runtime(original, {"x": X})["y"]
    step = np.abs(y).max() / 128
    run = nnprec.analyze(static(original, X), original=original, data=X).runs[0]
    assert run.start_digits == pytest.approx(digits(np.rint(y / step) * step, y), abs=0.05)
    assert run.output.lost_digits == pytest.approx(run.start_digits - run.output.digits)
    assert nnprec.check(
        tmp_path / "converted.onnx", original=original, data=X, budget="max_lost_digits=1"
    ).passed


def warnings_of(path, original, x=X):
    verdict = nnprec.check(path, original=original, data=x, min_digits=1)
    assert verdict.passed
    found = [x for x in verdict.runs[0].findings if "32,767" in x.message]
    return [(x.code, x.severity) for x in found]


@pytest.mark.parametrize(
    ("format", "options", "clips"),
    [
        ("QDQ", {}, True),
        ("QDQ", {"activation_type": INT8}, True),
        ("QOperator", {}, True),
        ("QOperator", {"activation_type": INT8}, False),
        ("QOperator", {"weight_type": UINT8}, False),
        ("QDQ", {"reduce_range": True}, False),
    ],
)
def test_pair_sums_that_x86_clips(tmp_path, format, options, clips):
    """ONNX Runtime on a processor with AVX2 and no VNNI clips in just these cases."""
    original = mlp(tmp_path, w1=FULL_RANGE / 4)
    path = static(original, X, format, **{"weight_type": INT8} | options)
    assert warnings_of(path, original) == ([("saturation", "warning")] if clips else [])


def test_pair_sums_with_dynamic_scales(tmp_path):
    original = mlp(tmp_path, w1=FULL_RANGE / 4)
    quantize_dynamic(original, tmp_path / "dynamic.onnx", weight_type=INT8)
    assert warnings_of(tmp_path / "dynamic.onnx", original)


@pytest.mark.parametrize(("largest", "clips"), [(129, False), (130, True)])
@pytest.mark.parametrize("operator", ["MatMulInteger", "ConvInteger"])
def test_pair_sums_depend_on_the_samples(tmp_path, operator, largest, clips):
    """2 x 127 x 129 is 32,766. The other large weights are not a pair, or have unlike signs."""
    weights = np.array([0, 127, 127, 0, 127, -127, 127, 127], np.int8)
    shape, layout = ("8", (8, 1)) if operator == "MatMulInteger" else ("8,1,1", (1, 8, 1, 1))
    text = f"""(uint8[N,{shape}] x) => (float[N,{shape.replace("8", "1")}] y) {{
        s = {operator}(x, w)  y = Cast<to=1>(s) }}"""
    x = np.array([[255] * 6 + [largest] * 2, [0] * 8], np.uint8).reshape(2, 8, *layout[2:])
    path = named(tmp_path, "net", text, w=weights.reshape(layout))
    findings = nnprec.analyze(path, data=x, dtype="float32").runs[0].findings
    assert any("32,767" in x.message for x in findings) == clips
