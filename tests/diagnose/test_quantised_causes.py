"""What a quantised file's findings blame, and what they advise."""

import numpy as np
import pytest

import nnprec
from tests.frontends.onnx.building import normal
from tests.frontends.onnx.quantising import named, static

ATTENTION = """(float[N,6,8] x) => (float[N,6,8] y) {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  m = Mul(hidden, low)
    t = Add(s, m)  p = Softmax(t)  y = MatMul(p, x) }"""


def attention(folder, low, gain=1 / 3):
    hidden = np.triu(np.ones((6, 6), np.float32), 1)
    weights = {"w": normal(8, 8) * np.float32(gain), "hidden": hidden, "low": np.float32(low)}
    return named(folder, "attention", ATTENTION, **weights)


@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("with_original", [False, True])
def test_a_quantised_mask_needs_a_smaller_constant(tmp_path, low, symmetric, with_original):
    source, x = attention(tmp_path, low), normal(32, 6, 8)
    converted = static(source, x, extra_options={"ActivationSymmetric": symmetric})
    original = source if with_original else None
    report = nnprec.analyze(converted, data=x, dtype="declared", original=original)
    assert "smaller constant" in report.runs[0].findings[0].remedy
    assert "No wider format" not in report.to_text() and "low_headroom" not in report.to_text()


def test_the_smaller_constant_is_a_cure(tmp_path):
    x = normal(32, 6, 8)
    converted = static(attention(tmp_path, -30), x)
    report = nnprec.analyze(converted, data=x, original=attention(tmp_path, -1e9))
    assert report.runs[0].output.digits > 1


def test_large_scores_are_not_taken_for_a_mask(tmp_path):
    source, x = attention(tmp_path, -30, gain=300), normal(32, 6, 8)
    report = nnprec.analyze(static(source, x), data=x, original=source)
    assert "smaller constant" not in report.to_text()


@pytest.mark.parametrize("seed", range(4))
def test_no_layer_is_blamed_for_a_result_that_is_near_zero_by_chance(tmp_path, seed):
    text = """(float[N,16] x) => (float[N,1] y) {
        a = MatMul(x, w1)  c = Relu(a)  e = MatMul(c, w2)  f = Add(e, b)  y = Sigmoid(f) }"""
    weights = {"w1": normal(16, 32, seed=seed) / 4, "w2": 7 * normal(32, 1, seed=seed)}
    source, x = named(tmp_path, "net", text, **weights, b=normal(1)), normal(500, 16)
    run = nnprec.analyze(static(source, x), data=x, original=source).runs[0]
    assert run.output.worst_sample_digits < 1
    assert not any("with exact inputs" in finding.message for finding in run.findings)
