"""`--dtype exact`, and the figures about the input's own error, against a Jacobian in NumPy."""

from pathlib import Path

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from tests.networks import dense, mlp, run_of, write

RANGES = np.array([[-4.0, 4], [-40, 40], [-8, 8], [-4, 12], [-16, 16]])


def tanh_network(folder, outputs, samples, **error):
    """With the inputs, and each layer's values and Jacobian as (samples, values, features)."""
    random = np.random.default_rng(outputs)
    x = random.uniform(-2, 2, (samples, len(RANGES)))
    w1, w2 = random.normal(size=(24, len(RANGES))) / 2, random.normal(size=(outputs, 24)) / 5
    hidden = np.tanh(x @ w1.T)
    slopes = (1 - hidden**2)[:, :, None] * w1
    layers = [dense(24, "tanh", name="a", bias=False), dense(outputs, name="b", bias=False)]
    path = write(folder, layers, data=x, weights={"a.weight": w1, "b.weight": w2}, input=error)
    same = np.broadcast_to(np.eye(len(RANGES)), (samples, len(RANGES), len(RANGES)))
    values = [x, x @ w1.T, hidden, hidden @ w2.T]
    return path, values, [same, w1 @ same, slopes, w2 @ slopes]


@pytest.mark.parametrize(("outputs", "samples"), [(1, 16_000), (7, 9_000), (200, 3_000)])
@pytest.mark.parametrize("std", [0, [0.001, 0, 0.02, 0.001, 0]])
def test_digits_gains_and_shares_are_the_jacobian_s(tmp_path, outputs, samples, std):
    quantize = {"bits": 12, "range": RANGES.tolist()}
    path, values, jacobians = tanh_network(
        tmp_path, outputs, samples, quantize=quantize, noise={"std": std}
    )
    variances = (np.diff(RANGES)[:, 0] / 4095) ** 2 / 12 + np.square(std)
    run = run_of(path, "exact")
    for layer, value, jacobian in zip(run.layers, values, jacobians, strict=True):
        variance = (jacobian**2 @ variances).mean()
        digits = -np.log10(variance / (value**2).mean()) / 2
        assert layer.predicted_digits == pytest.approx(digits, abs=0.02)
        assert layer.digits == pytest.approx(digits, abs=0.02)
        assert layer.noise_gain == pytest.approx(variance / variances.mean(), rel=0.02)
        assert layer.measured_noise_gain == pytest.approx(layer.noise_gain, rel=0.03)
        assert layer.lost_digits == max(run.start_digits - layer.digits, 0)
    parts = (jacobians[-1] ** 2).sum((0, 1)) * variances
    assert run.input_shares == pytest.approx(parts / parts.sum(), rel=0.03)
    assert run.start_digits == run.layers[0].digits == run.input_limit.digits_in
    assert (run.input_limit.share, run.findings) == (1, [])


def test_the_measured_gain_is_one_draw_and_the_predicted_is_not(tmp_path):
    path, _, _ = tanh_network(tmp_path, 3, 64, noise=0.01)
    first, second = (run_of(path, "float16", seed=seed).output for seed in (0, 1))
    assert first.noise_gain == pytest.approx(second.noise_gain, rel=1e-6)
    assert first.measured_noise_gain != pytest.approx(second.measured_noise_gain, rel=1e-3)


@pytest.mark.parametrize("error", [{"noise": 0.01}, {"quantize": {"step": 0.01}}])
def test_the_interval_allows_for_an_input_of_one_value(tmp_path, error):
    path = write(tmp_path, mlp(8, 1, activation="tanh"), shape=1, input={**error, "samples": 30})
    outputs = [run_of(path, "exact", seed=seed).output for seed in range(60)]
    inside = [y.predicted_interval[0] <= y.digits <= y.predicted_interval[1] for y in outputs]
    assert np.mean(inside) > 0.85
    assert np.mean([np.diff(y.predicted_interval) for y in outputs]) < 0.4


def test_every_dtype_has_the_same_input(tmp_path):
    path, _, _ = tanh_network(tmp_path, 3, 256, noise=0.001)
    exact, *others = nnprec.analyze(path, dtype="exact,float64,float32,bfloat16").runs
    for run in others:
        assert run.input_shares == exact.input_shares
        assert run.output.measured_noise_gain == exact.output.measured_noise_gain
        assert run.input_limit.digits_out == exact.output.digits
        assert run.start_digits == min(run.format_digits, exact.start_digits)
    assert [run.input_limit.share > 0.5 for run in others] == [True, True, False]


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-6])
def test_the_bits_that_the_arithmetic_needs(tmp_path, noise):
    path = write(tmp_path, mlp(64, 64, 10), shape=20, input={"noise": noise})
    limit = run_of(path, "exact").input_limit

    def cost(bits):
        run = run_of(path, f"e11m{bits - 1}", "compute=storage", "accumulate=storage")
        return limit.digits_out - run.output.digits

    assert cost(limit.arithmetic_bits) < 0.06 < cost(limit.arithmetic_bits - 2)


def test_a_network_that_loses_nothing_is_told_so(tmp_path):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    layers = [dense(16, name="turn", bias=False)]
    path = write(tmp_path, layers, shape=16, weights={"turn.weight": turn})
    for dtype in ("exact", "float64"):
        run = run_of(path, dtype, "layers.input=bfloat16")
        assert run.start_digits == pytest.approx(2.78, abs=0.02)
        assert run.output.lost_digits < 1e-9
        assert run.output.measured_noise_gain == pytest.approx(1)


@pytest.mark.parametrize("reference", ["float64", "double-double", "mpmath"])
def test_exact_rounds_nothing(tmp_path, reference):
    path = write(tmp_path, [*mlp(8, 4, activation="gelu"), "layer_norm"], shape=5)
    report = nnprec.analyze(path, dtype="exact", reference=reference, samples=16)
    (run,) = report.runs
    assert {(x.max_abs_error, x.lost_digits, x.noise_gain) for x in run.layers} == {(0, 0, None)}
    assert (run.input_shares, run.output.tolerance, run.findings) == (None, None, [])
    assert "The input has no error of its own" in report.to_text()


def test_exact_has_no_range_either(tmp_path):
    logits = np.random.default_rng(0).normal(size=(40, 6)) + 2000
    runs = [
        run_of(write(tmp_path, [layer], data=logits, input={"noise": 1e-3}), "exact")
        for layer in ("softmax", {"type": "softmax", "variant": "naive"})
    ]
    assert runs[1].output.digits == pytest.approx(runs[0].output.digits, abs=1e-6)
    assert runs[1].findings == []


@pytest.mark.parametrize("dtype", ["exact", "exact,float64"])
def test_one_layer_in_an_exact_network(tmp_path, dtype):
    random = np.random.default_rng(1)
    x, w = random.normal(size=(64, 8)), random.normal(size=(8, 8))
    layers = [dense(8, name="fc", bias=False), {"type": "relu", "name": "cut"}, "tanh"]
    path = write(tmp_path, layers, data=x, weights={"fc.weight": w})
    run = run_of(path, dtype, "layers.cut=float16")
    cut = np.maximum(x @ w.T, 0)
    error = np.tanh(cut.astype(np.float16).astype(float)) - np.tanh(cut)
    assert run.layers[1].max_abs_error == 0
    assert run.output.rms_error == pytest.approx(np.sqrt((error**2).mean()))
    assert {source.layer for source in run.sources} == {"cut"}


def test_an_exact_accumulator(tmp_path):
    path = write(tmp_path, [dense(8)], shape=4000)
    rounded, exact = (run_of(path, "float32", *keys) for keys in ([], ["accumulate=exact"]))
    assert exact.output.digits > rounded.output.digits + 0.5
    assert all(source.source != "accumulate" for source in exact.sources)


def test_no_format_is_blamed_for_the_noise(tmp_path):
    """The subtraction magnifies the noise a thousand times, and float32's error is far below it."""
    x = np.random.default_rng(0).normal(1000, 1, (200, 4))
    layers = [{"type": "standardize", "mean": 1000, "std": 1}, *mlp(16, 4)]
    path = write(tmp_path, layers, data=x, input={"noise": 0.02})
    for measure in (True, False):
        report = nnprec.analyze(path, dtype="float32", measure=measure)
        assert {finding.severity for finding in report.runs[0].findings} <= {"info"}
        assert "The input limits the result" in report.to_text()
    first = run_of(path, "bfloat16").findings[0]
    assert (first.code, first.severity) == ("cancellation", "error")


def test_a_mix_that_includes_the_input_is_arithmetic(tmp_path):
    path = write(tmp_path, [dense(8, name="a"), dense(4, name="b")], shape=8)
    run = run_of(path, "float32", "layers.{input,a}=float16")
    assert (run.start_digits, run.input_limit) == (run.format_digits, None)


def test_weight_bytes_leave_out_the_results(tmp_path):
    run = run_of(write(tmp_path, [dense(10)], shape=20), "float16")
    assert (run.weight_bytes, run.bytes) == (2 * 210, 2 * 240)


def test_no_machine_runs_exact(tmp_path):
    path = write(tmp_path, [dense(2)], shape=2)
    for command, options in (
        (nnprec.plan, {"min_digits": 2}),
        (nnprec.verify, {"outputs": np.zeros((256, 2))}),
        (nnprec.train, {}),
    ):
        with pytest.raises(UserError, match="`exact` is none"):
            command(path, dtype="exact", **options)


def test_the_network_that_the_method_page_works_by_hand(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "method.md").read_text(encoding="utf-8")
    path = tmp_path / "net.yaml"
    path.write_text(page.partition("### A network by hand")[2].split("```")[1].removeprefix("yaml"))
    exact, narrow = nnprec.analyze(path, dtype="exact,bfloat16").runs
    assert exact.output.noise_gain == pytest.approx(43.25)
    assert exact.input_shares == pytest.approx([42.25 / 43.25, 1 / 43.25])
    assert exact.output.predicted_digits == pytest.approx(2.1546, abs=1e-4)
    assert narrow.output.predicted_digits == pytest.approx(2.107, abs=0.04)
    quantiser = 43.25 * 0.01**2
    assert narrow.sources[0].share == pytest.approx(quantiser / (quantiser + 70.25 / 2**16), 0.01)


def test_the_input_s_harm_hides_none_of_the_arithmetic_s(tmp_path):
    """float16 ruins sample 5, whose values cancel, and the range clips sample 7."""
    x = np.random.default_rng(0).uniform([2000, 0], [3000, 1000], (600, 2))
    x[5], x[7] = (20_007.9, 19_992.1), (40_000, 1)
    layers = [dense(1, name="out", weight=[[1, -1]], bias=False)]
    quantize = {"bits": 24, "range": [0, 30_000]}
    for scale in (1, 100):  # the second time, the typical result is as small as sample 5's
        x[8:, 1] = x[8:, 0] - np.linspace(1000, 2000, 592) / scale
        quiet, noisy = (
            {
                f.code
                for f in run_of(write(tmp_path, layers, data=x, input=keys), "float16").findings
            }
            for keys in ({}, {"quantize": quantize})
        )
        assert noisy - {"input_error", "model_mismatch"} == quiet - {"model_mismatch"}
    assert "cancellation" in noisy


@pytest.mark.parametrize("dtype", ["exact", "float32"])
def test_a_feature_that_the_quantiser_wipes_out_is_its_fault(tmp_path, dtype):
    x = np.random.default_rng(0).uniform([900, 0], [1100, 0.001], (200, 2))
    layers = [dense(2, weight=[[1, 0], [0, 1]], bias=False)]
    path = write(tmp_path, layers, data=x, input={"quantize": {"step": 0.01}})
    verdict = nnprec.check(path, dtype=dtype, min_digits=3)
    assert [(each.rule, each.blame) for each in verdict.violations] == [("input_error", "input")]
    assert "The input's own error breaks" in nnprec.analyze(path, dtype=dtype).to_text(width=200)


def test_black_pixels_stay_in_a_square_root_s_domain():
    import torch

    random = np.random.default_rng(0)
    x = random.integers(0, 256, (300, 40)) * (random.random((300, 40)) < 0.5) / 255
    model = {"module": lambda x: torch.rsqrt(x) ** -1, "input": {"data": x}}
    model["input"]["quantize"] = {"bits": 8, "range": [0, 1]}
    true = random.uniform(np.maximum(x - 0.5 / 255, 0), np.minimum(x + 0.5 / 255, 1))
    digits = np.log10(np.linalg.norm(true**0.5) / np.linalg.norm(true**0.5 - x**0.5))
    assert run_of(model, "exact").output.digits == pytest.approx(digits, abs=0.02)


def test_losses_in_exact_count_from_the_format_that_is_set(tmp_path):
    path = write(tmp_path, [dense(16, name="a"), dense(4)], shape=16)
    for setting in ("layers.a=float16", "weights=int8"):
        assert run_of(path, "exact", setting).output.lost_digits < 0.5
