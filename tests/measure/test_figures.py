"""The bias, the agreement of decisions and the bytes, against NumPy and counts by hand."""

import numpy as np
import pytest

import nnprec
from nnprec import UserError
from tests.frontends.onnx.building import normal, parse, save
from tests.language_models import dumped, mixer, text
from tests.networks import dense, mlp, run_of, skip, write


@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero", "down"])
def test_the_mean_error_of_every_layer(tmp_path, rounding):
    path, dump = write(tmp_path, mlp(12, 3), shape=5), tmp_path / "dump.npz"
    run = run_of(path, "bfloat16", f"rounding={rounding}", dump=dump, samples=50)
    with np.load(dump) as arrays:
        for layer in run.layers:
            error = arrays[f"simulated/{layer.name}"] - arrays[f"reference/{layer.name}"]
            assert layer.mean_error == pytest.approx(error.mean())


@pytest.mark.parametrize("batch", ["N", 4])
def test_the_mean_error_leaves_out_padding_and_what_fills_a_batch(tmp_path, batch):
    data = text(samples=10)
    output, true, found = dumped(
        tmp_path, mixer(tmp_path, batch=batch), data=data, dtype="bfloat16", output_kind="logits"
    )
    real = data["attention_mask"] == 1
    assert output.mean_error == pytest.approx((found - true)[real].mean())


@pytest.mark.parametrize(
    ("last", "middle", "shape"),
    [
        ("Sigmoid(z)", 0.5, "N,1"),
        ("HardSigmoid(z)", 0.5, "N,1"),
        ("Identity(z)", 0.0, "N,1"),
        ("ReduceSum <keepdims = 0> (z, last)", 0.0, "N"),
        ("ReduceSum <keepdims = 0> (z, last)", 0.0, "4"),
    ],
)
def test_a_lone_value_agrees_if_it_stays_on_its_side(tmp_path, last, middle, shape):
    graph = f"(float[{shape[0]},20] x) => (float[{shape}] y) {{ z = MatMul(x, w)  y = {last} }}"
    path = save(tmp_path, parse(graph, w=normal(20, 1), last=np.array([-1])))
    job = {"data": normal(402, 20), "dtype": "float8_e5m2"}
    output, true, found = dumped(tmp_path, path, **job)
    expected = ((true > middle) == (found > middle)).mean()
    assert output.agreement == pytest.approx(expected) and 0.8 < expected < 1
    for limit, missed in ((expected - 0.001, False), (expected + 0.001, True)):
        verdict = nnprec.check(path, **job, budget={"min_agreement": limit, "min_digits": 0})
        assert any(x.rule == "min_agreement" for x in verdict.violations) == missed


def test_a_lone_value_that_decides_nothing_cannot_pass_for_agreeing(tmp_path):
    path = write(tmp_path, ["relu"], data=np.linspace(5, 9, 20)[:, None])
    job = {"dtype": "float16", "budget": {"min_agreement": 1}}
    with pytest.raises(UserError, match="never changes its sign"):
        nnprec.check(path, **job)
    assert nnprec.check(path, **job, output_kind="logits").passed


@pytest.mark.parametrize(
    ("layers", "shown"),
    [
        ([dense(24)], False),
        ([dense(24, "sigmoid")], False),
        ([dense(1)], False),
        ([dense(1, "sigmoid")], True),
        ([dense(5), "softmax"], True),
        ([dense(5), "log_softmax"], True),
    ],
)
def test_agreement_is_shown_only_where_a_class_is_picked(tmp_path, layers, shown):
    job = {"model": write(tmp_path, layers, shape=8), "dtype": "float16,bfloat16"}
    for command in (nnprec.analyze, nnprec.compare):
        assert (" agree" in command(**job).to_text()) == shown
    assert " agree " in nnprec.compare(**job, budget={"min_agreement": 0.5}).to_text()


def test_the_top_one_column_is_that_of_the_logits(tmp_path):
    graph = """(float[N,8] x) => (float[N,5] logits, float[N,40] boxes) {
        logits = MatMul(x, classes)  z = MatMul(x, corners)  boxes = Sigmoid(z) }"""
    path = save(tmp_path, parse(graph, classes=normal(8, 5), corners=9 * normal(8, 40)))
    report = nnprec.compare(path, dtype="bfloat16", output_kind="logits=logits")
    logits, boxes = report.runs[0].outputs
    assert boxes.agreement < logits.agreement - 0.01
    assert report.to_text().count(f"{logits.agreement:.1%}") == 2
    assert f"{boxes.agreement:.1%}" not in report.to_text()


@pytest.mark.parametrize("seed", range(6))
def test_the_worst_sample_is_never_above_the_whole(tmp_path, seed):
    data = np.random.default_rng(seed).normal(-3, 2, size=(3, 2))
    for layer in run_of(
        write(tmp_path, ["relu", dense(1), "sigmoid"], data=data), "float16"
    ).layers:
        assert layer.worst_sample_digits <= layer.digits


def test_results_are_held_only_until_their_last_reader_is_done(tmp_path):
    def results(layers):
        run = run_of(write(tmp_path, layers, shape=10), "float32")
        return (run.bytes - run.weight_bytes) / 4

    chain = [dense(10, name=name) for name in "abcdef"]
    assert results(chain) == 20
    assert results([*chain, skip("f")]) == 30
    assert results([dense(50), *chain]) == 60


def test_int8_weights_outweigh_wide_results_in_a_deep_network(tmp_path):
    path = write(tmp_path, mlp(*[64] * 8, activation="tanh"), shape=[24, 64])
    int8, bfloat16 = nnprec.compare(path, dtype="int8,bfloat16", samples=4).runs
    assert int8.bytes < bfloat16.bytes


@pytest.mark.parametrize("dtype", ["int8", "q4_0", "fp8"])
def test_a_recipe_s_report_does_not_count_from_its_storage(tmp_path, dtype):
    said = nnprec.analyze(write(tmp_path, mlp(32, 4), shape=32), dtype=dtype).to_text()
    assert "one rounding" not in said and " lost" not in said


@pytest.mark.parametrize(("spread", "health"), [(1.0, "works"), (3.0, "degraded")])
def test_logits_work_up_to_a_kl_divergence_of_a_twentieth(tmp_path, spread, health):
    logits = np.random.default_rng(0).normal(0, 4, size=(256, 2000))
    path = write(tmp_path, ["relu"], data=logits + 30, input={"noise": {"std": 0.2 * spread}})
    output = run_of(path, "float32", output_kind="logits").output
    assert output.health == health
    assert (output.kl_divergence <= 0.05) == (health == "works") and output.kl_divergence < 0.25
