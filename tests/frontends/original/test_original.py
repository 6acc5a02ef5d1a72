"""A converted file against its original. ONNX Runtime runs both, and shares no code with us."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch

import nnprec
from nnprec.errors import UserError
from tests.frontends.onnx.building import normal
from tests.frontends.onnx.quantising import (
    as_written,
    cnn,
    digits,
    dynamic,
    mlp,
    named,
    optimised,
    static,
)

X, IMAGES = normal(64, 32), normal(32, 3, 8, 8)
CONVERSIONS = {
    "qdq": static,
    "qdq by channel": partial(static, per_channel=True),
    "qoperator": partial(static, format="QOperator"),
    "dynamic": dynamic,
    "dynamic and fused": lambda source, x: optimised(dynamic(source)),
}


def analysed(converted, original, x, **options):
    (run,) = nnprec.analyze(converted, original=original, data=x, **options).runs
    return run


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize(("network", "x"), [(mlp, X), (cnn, IMAGES)])
def test_the_digits_are_the_runtimes(tmp_path, network, x, convert):
    original = network(tmp_path)
    converted = convert(original, x)
    wanted = digits(*(as_written(path, x) for path in (converted, original)))
    run = analysed(converted, original, x)
    assert run.dtype == "declared"
    assert run.output.digits == pytest.approx(wanted, abs=0.02)
    assert run.output.predicted_digits == pytest.approx(wanted, abs=0.15)
    assert sum(layer.error_share for layer in run.layers) == pytest.approx(1)
    assert all(finding.severity != "error" for finding in run.findings)


def test_inner_layers_are_held_against_the_originals_tensors(tmp_path):
    original = mlp(tmp_path)
    converted = dynamic(original)

    makers = {node.output[0]: node.name for node in onnx.load(converted).graph.node}
    found = {layer.name: layer.digits for layer in analysed(converted, original, X).layers[1:]}
    wanted = {
        makers[x]: digits(as_written(converted, X, x), as_written(original, X, x)) for x in "hagcy"
    }
    assert found == pytest.approx(wanted, abs=0.01)


def test_a_folded_and_fused_model_loses_nothing(tmp_path):
    original = cnn(tmp_path)
    run = analysed(optimised(original), original, IMAGES)
    assert "FusedConv" in {layer.type for layer in run.layers}
    assert min(layer.digits for layer in run.layers) > 6


def test_the_share_goes_to_the_layer_whose_weights_changed(tmp_path):
    original = mlp(tmp_path)
    rounded = np.rint(normal(64, 64) * 8) / 48
    run = analysed(mlp(tmp_path, name="rounded", w2=rounded), original, X)
    assert (run.sources[0].layer, run.sources[0].source) == ("G", "weights")
    assert run.sources[0].share > 0.999


def test_a_layer_that_the_converter_ruined_is_named(tmp_path):
    ruined = mlp(tmp_path, name="ruined", w2=normal(64, 64).T / 6)
    verdict = nnprec.check(ruined, original=mlp(tmp_path), data=X, min_digits=1)
    assert not verdict.passed
    assert (verdict.violations[0].rule, verdict.violations[0].blame) == ("conversion", "G")


@pytest.mark.parametrize("format", ["QDQ", "QOperator"])
def test_boxes_and_scores_that_share_a_scale_fail(tmp_path, format):
    text = """(float[N,32] x) => (float[N,7] y) {
        r = MatMul(x, to_boxes)  s = Sigmoid(r)  boxes = Mul(s, pixels)
        l = MatMul(x, to_scores)  scores = Sigmoid(l)  y = Concat<axis=1>(boxes, scores)
    }"""
    weights = {"to_boxes": normal(32, 4) / 6, "to_scores": normal(32, 3) / 6}
    original = named(tmp_path, "head", text, pixels=np.float32(640), **weights)
    verdict = nnprec.check(static(original, X, format), original=original, data=X, min_digits=1.5)
    assert verdict.runs[0].output.digits > 1.5
    (violation,) = verdict.violations
    assert "the scale 'y_scale'" in violation.message.lower()
    assert violation.layer in {layer.name for layer in verdict.runs[0].layers}


@pytest.mark.parametrize("format", ["QDQ", "QOperator"])
def test_clipping_counts_and_is_named(tmp_path, format):
    original = mlp(tmp_path)
    converted = static(original, X / 4, format)
    run = analysed(converted, original, X)
    wanted = digits(*(as_written(path, X) for path in (converted, original)))
    assert run.output.digits == pytest.approx(wanted, abs=0.02)
    assert (run.findings[0].code, run.findings[0].severity) == ("saturation", "error")


def test_one_clipped_sample_among_many_fails(tmp_path):
    original, x = mlp(tmp_path), normal(2048, 32)
    converted = static(original, x)
    assert nnprec.check(converted, original=original, data=x, min_digits=1.2).passed
    x[777, :4] = 30
    verdict = nnprec.check(converted, original=original, data=x, min_digits=1.2)
    assert verdict.runs[0].output.digits > 1.2
    assert [each.rule for each in verdict.violations] == ["saturation"]


def test_a_verdict_on_a_quantised_file_asks_for_the_original(tmp_path):
    with pytest.raises(UserError, match="needs the original") as caught:
        nnprec.check(dynamic(mlp(tmp_path)), data=X, dtype="declared", min_digits=1)
    assert "--original" in caught.value.hint


@pytest.mark.parametrize("dtype", ["exact", "float64"])
def test_no_dtype_hides_what_the_weights_lost(tmp_path, dtype):
    rounded = mlp(tmp_path, name="rounded", w2=np.rint(normal(64, 64) * 8) / 48)
    assert analysed(rounded, mlp(tmp_path), X, dtype=dtype).output.digits < 2


def test_models_that_do_not_belong_together(tmp_path):
    converted = dynamic(mlp(tmp_path))
    wider = named(tmp_path, "wide", "(float[N,32] x) => (float[N,32] y) { y = Relu(x) }")
    for other, cause in [
        (mlp(tmp_path, seed=1, name="other"), "no result resembles"),
        (wider, "no output of the original has the shape of 'y'"),
        (cnn(tmp_path), "do not belong together: the original cannot take these samples"),
        (converted, "the original is quantised itself"),
    ]:
        with pytest.raises(UserError, match=cause):
            analysed(converted, other, X)


def test_the_original_may_be_a_module_or_have_a_fixed_batch(tmp_path):
    original = mlp(tmp_path)
    converted, model = static(original, X), onnx.load(original)
    w = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in model.graph.initializer}
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 5
    onnx.save(model, tmp_path / "fixed.onnx")

    def function(features):
        return ((features @ w["w1"] + w["b1"]).relu() @ w["w2"]).tanh() @ w["w3"]

    wanted = analysed(converted, original, X).output.digits
    for other in (function, tmp_path / "fixed.onnx"):
        assert analysed(converted, other, X).output.digits == pytest.approx(wanted, abs=1e-6)


def test_a_file_may_name_the_original_which_is_then_protected(tmp_path):
    original = mlp(tmp_path)
    converted = dynamic(original)
    (tmp_path / "job.yaml").write_text("onnx: converted.onnx\noriginal: mlp.onnx\n")
    (row,) = nnprec.compare(tmp_path / "job.yaml", data=X).runs
    assert row.output.digits == analysed(converted, original, X).output.digits
    with pytest.raises(UserError, match="takes one model"):
        nnprec.plan(tmp_path / "job.yaml", data=X, dtype="float16,float32", min_digits=1)


def test_a_renamed_output_is_held_against_an_output(tmp_path):
    text = """(float[N,32] x) => (float[N,32] {0}) {{
        h = MatMul(x, w)  f = Mul(h, h)  b = Mul(f, k)  {0} = Add(h, b)
    }}"""
    original = named(tmp_path, "original", text.format("y"), w=normal(32, 32), k=np.float32(0.2))
    lost = named(tmp_path, "lost", text.format("output_0"), w=normal(32, 32), k=np.float32(0))
    assert analysed(lost, original, X).output.digits < 0.5


def test_outputs_that_are_lost_or_have_become_constant(tmp_path):
    text = "(float[1,32] x) => (float[1,32] y{}) {{ y = MatMul(x, w) {} }}"
    both = ", float[1,32] p"
    original = named(tmp_path, "original", text.format(both, "p = Softmax(y)"), w=normal(32, 32))
    fewer = named(tmp_path, "fewer", text.format("", ""), w=normal(32, 32))
    report = nnprec.analyze(fewer, original=original, data=X)
    assert "Only the original has the output 'p'" in " ".join(report.to_text().split())
    weights = {"w": normal(32, 32), "zeros": np.zeros((1, 32), np.float32)}
    constant = named(tmp_path, "constant", text.format(both, "p = Relu(zeros)"), **weights)
    with pytest.raises(UserError, match="is the constant 'p'"):
        analysed(constant, original, X)


def test_the_batch_need_not_be_the_first_axis(tmp_path):
    text = """(float[N,6,8] x) => (float[6,1,N,16] y) {
        steps = Transpose<perm=[1,0,2]>(x)  y = LSTM<hidden_size=16>(steps, w, r)
    }"""
    original = named(tmp_path, "lstm", text, w=normal(1, 64, 8) / 3, r=normal(1, 64, 16) / 4)
    converted, x = dynamic(original, reduce_range=True), normal(5, 6, 8)
    wanted = digits(as_written(converted, x), as_written(original, x))
    assert analysed(converted, original, x).output.digits == pytest.approx(wanted, abs=0.02)


def test_the_batch_that_shares_dynamic_scales_can_be_chosen(tmp_path):
    original = mlp(tmp_path)
    converted = dynamic(original)
    one_by_one = np.concatenate([as_written(converted, x[None]) for x in X])
    run = analysed({"onnx": converted, "input": {"batch": 1}}, original, X)
    assert run.output.digits == pytest.approx(digits(one_by_one, as_written(original, X)), abs=0.01)


@pytest.mark.parametrize("format", ["QDQ", "QOperator"])
def test_a_ruinous_calibration_is_measured_and_not_refused(tmp_path, format):
    original = mlp(tmp_path)
    assert analysed(static(original, X / 30, format), original, X).findings[0].code == "saturation"


def test_a_baseline_must_have_had_an_original_too(tmp_path):
    original, other = mlp(tmp_path), mlp(tmp_path, name="other", w3=normal(64, 8) / 5)
    baseline = nnprec.analyze(original, original=original, data=X)
    with pytest.raises(UserError, match="against an original"):
        nnprec.check(other, data=X, dtype="declared", baseline=baseline)


def test_nodes_may_be_out_of_order(tmp_path):
    original = mlp(tmp_path)
    model = onnx.load(original)
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "reversed.onnx")
    assert analysed(tmp_path / "reversed.onnx", original, X).output.digits > 6


def test_static_scales_of_computed_weights(tmp_path):
    (run,) = nnprec.analyze(static(mlp(tmp_path), X), data=X, dtype="int8").runs
    assert 1 < run.output.digits < 2.5


def test_small_features_beside_a_large_one_are_lost_in_a_dynamic_file(tmp_path):
    original = mlp(tmp_path, w3=normal(64, 8) / 6 * np.float32([300, *[1] * 7]))
    converted = dynamic(original)
    found, true = (as_written(path, X)[:, 1:] for path in (converted, original))
    assert digits(found, true) < 0.5
    verdict = nnprec.check(converted, original=original, data=X, min_digits=1.5)
    assert "feature_lost" in {violation.rule for violation in verdict.violations}


def test_a_ruined_inner_layer_keeps_its_row_and_misses_its_budget(tmp_path):
    text = """(float[N,32] x) => (float[N,32] y) {
        side = MatMul(x, w)  small = Mul(side, k)  main = MatMul(x, v)  y = Add(main, small)
    }"""
    weights = {"k": np.float32(1e-3), "v": normal(32, 32, seed=1)}
    original = named(tmp_path, "original", text, w=normal(32, 32), **weights)
    ruined = named(tmp_path, "ruined", text, w=normal(32, 32).T, **weights)
    budget = ["layers.{SIDE,MAIN}.min_digits=2"]
    verdict = nnprec.check(ruined, original=original, data=X, budget=budget)
    assert [violation.layer for violation in verdict.violations] == ["SIDE"]


def test_outputs_keep_their_order_and_their_layout(tmp_path):
    text = "(float[N,32] x) => (float[N,32] {}, float[N,32] {}) {{ {} = Relu(x) {} = Tanh(x) }}"
    original = named(tmp_path, "original", text.format(*"abab"))
    swapped = named(tmp_path, "swapped", text.format(*"cddc"))
    with pytest.raises(UserError, match="do not belong together"):
        analysed(swapped, original, X)
    text = "(float[N,32] x) => (float[] y) { y = Reshape(x, shape) }"
    tall, wide = (named(tmp_path, f"s{n}", text, shape=[-1, n, 32 // n]) for n in (8, 4))
    with pytest.raises(UserError, match=r"has the shape of 'y', \[1, 8, 4\]"):
        analysed(tall, wide, X)
