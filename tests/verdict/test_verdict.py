"""The verdict follows from the measurement and the budget, and a budget is taken at its word."""

import numpy as np
import pytest

import nnprec
from tests.networks import dense, mlp, write
from tests.questions.analyze.test_shortcuts import cancellation, lost_feature, overflow

RANDOM = np.random.default_rng(0)


def scaled(folder, weight=0.5, bias=None, data=None, **keys):
    weights = {"fc.weight": np.atleast_2d(weight)}
    weights |= {} if bias is None else {"fc.bias": np.atleast_1d(bias)}
    layer = dense(len(weights["fc.weight"]), name="fc", bias=bias is not None)
    return write(folder, [layer], data=data, weights=weights, **keys)


@pytest.mark.parametrize("size", [0.002, 1e-5])
def test_a_limit_in_the_outputs_own_units_has_no_floor(tmp_path, size):
    path = scaled(tmp_path, data=RANDOM.uniform(-size, size, (256, 1)))
    verdict = nnprec.check(path, dtype="q4.12", budget={"max_abs_error": 0.01})
    assert verdict and verdict.runs[0].output.digits < 1
    assert not nnprec.check(path, dtype="q4.12", budget={"max_lost_digits": 9})
    assert not nnprec.check(path, dtype="q4.12", budget={"max_abs_error": size / 100})


def test_a_limit_in_its_own_units_does_not_excuse_an_infinity(tmp_path):
    [miss, *_] = nnprec.check(
        overflow(tmp_path), dtype="float16", budget={"max_abs_error": 1e30}
    ).violations
    assert (miss.criterion, miss.rule, miss.value, miss.limit) == ("not_finite", "overflow", 1, 0)


@pytest.mark.parametrize(
    ("network", "criterion"),
    [(overflow, "not_finite"), (cancellation, "lost_sample"), (lost_feature, "lost_feature")],
)
def test_the_verdict_is_the_same_with_no_findings(tmp_path, monkeypatch, network, criterion):
    def missed():
        verdict = nnprec.check(network(tmp_path), dtype="float16", min_digits=1.5)
        assert all(None not in (x.value, x.limit, x.blame) for x in verdict.violations)
        return sorted((x.criterion, x.value, x.limit) for x in verdict.violations)

    explained = missed()
    monkeypatch.setattr("nnprec.questions.analyze.analysis.diagnose", lambda *_: ([], []))
    assert missed() == explained and criterion in [x[0] for x in explained]


def test_ordinary_scatter_does_not_fail(tmp_path):
    path = write(tmp_path, mlp(16, 1), data=RANDOM.normal(size=(5000, 16)))
    output = nnprec.analyze(path, dtype="float16").runs[0].output
    limit = output.digits_interval[0] - 0.01
    assert output.worst_sample_digits < limit - 0.3
    assert nnprec.check(path, dtype="float16", min_digits=limit)


def test_a_sample_that_stands_out_passes_if_it_keeps_the_budgets_digits(tmp_path):
    path = cancellation(tmp_path)
    output = nnprec.analyze(path, dtype="float32").runs[0].output
    assert output.worst_sample_digits < output.digits - 1
    for margin in (-0.01, 0.01):
        limit = output.worst_sample_digits + margin
        assert nnprec.check(path, dtype="float32", min_digits=limit).passed == (margin < 0)


NOISY = {"input": {"shape": 8, "noise": 1e-2}, "layers": mlp(8, 4)}


@pytest.mark.parametrize("now", [{}, {"noise": 1e-3}, {"noise": 1e-2, "quantize": {"step": 0.1}}])
def test_a_baseline_with_another_input_error_is_refused(now):
    baseline = nnprec.analyze(NOISY, dtype="float16")
    assert nnprec.check(NOISY, dtype="float16", baseline=baseline)
    with pytest.raises(nnprec.UserError, match="another input error"):
        nnprec.check({**NOISY, "input": {"shape": 8, **now}}, dtype="float16", baseline=baseline)


def test_so_is_one_that_has_no_fingerprint_of_it():
    baseline = nnprec.analyze(NOISY, dtype="float16").to_dict()
    del baseline["input_error"]
    assert nnprec.check(NOISY, dtype="float16", baseline=baseline)
    with pytest.raises(nnprec.UserError, match="another input error"):
        nnprec.check({**NOISY, "input": {"shape": 8}}, dtype="float16", baseline=baseline)


def test_an_offset_does_not_hide_a_larger_error(tmp_path):
    data, weight = RANDOM.normal(size=(256, 4)), RANDOM.normal(size=(3, 4))
    baseline = nnprec.analyze(scaled(tmp_path, weight, [0.0] * 3, data), dtype="q12.12")
    shifted = scaled(tmp_path, weight, [300.0, 0.0, -500.0], data)
    assert nnprec.check(shifted, dtype="q12.12", baseline=baseline)
    verdict = nnprec.check(shifted, dtype="q13.11", baseline=baseline)
    [miss] = verdict.violations
    assert verdict.runs[0].output.digits > baseline.runs[0].output.digits
    assert miss.rule == "max_drop" and miss.value == pytest.approx(np.log10(2), abs=0.1)


@pytest.mark.parametrize("samples", [1, 7, 3000])
def test_the_spread_is_the_standard_deviation_over_the_samples(tmp_path, samples):
    data = RANDOM.normal(size=(samples, 6)) * 3 + np.arange(6) * 100
    output = nnprec.analyze(write(tmp_path, ["identity"], data=data), dtype="f16").runs[0].output
    expected = data.std() if samples == 1 else np.sqrt(data.var(0, ddof=1).mean())
    assert output.spread == pytest.approx(expected)


def test_a_baseline_holds_the_kl_divergence_of_logits(tmp_path):
    data, weight = RANDOM.normal(size=(512, 8)), RANDOM.normal(size=(6, 8)) / 30
    options = {"dtype": "bfloat16", "output_kind": "logits"}
    baseline = nnprec.analyze(scaled(tmp_path, weight, data=data), **options)
    [miss] = nnprec.check(
        scaled(tmp_path, 4 * weight, data=data), baseline=baseline, **options
    ).violations
    assert miss.rule == "max_drop" and "KL divergence" in miss.message
