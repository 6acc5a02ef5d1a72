"""KL divergence, perplexity and cosine, against formulas on the dumped values."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnprec
from nnprec.engine.program import Program
from nnprec.frontends.job import load_job
from nnprec.numerics.norms import cosine_distance, kl_divergence, softmax
from nnprec.questions.analyze.analysis import Setup, analyze_model
from tests import language_models as lm
from tests.frontends.onnx.building import normal, parse, save
from tests.networks import dense, run_of, write


@np.errstate(all="ignore")
def our_kl(true, found):
    true, found = np.array([true], float), np.array([found], float)
    (p, log_p), (_, log_q) = softmax(true), softmax(found)
    return kl_divergence(p, log_p, log_q, found - true)[0]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 999), st.integers(2, 30), st.integers(-3, 1), st.integers(-12, 3))
def test_kl_is_accurate_at_any_size(seed, classes, spread, error):
    random = np.random.default_rng(seed)
    true = random.normal(size=classes) * 10.0**spread + random.choice([0, -100])
    found = true + random.normal(size=classes) * 10.0**error
    assert our_kl(true, found) == pytest.approx(lm.kl(true, found), rel=1e-6, abs=1e-60)


@pytest.mark.parametrize("masked", [-np.inf, -1e9, -65504, 0])
@pytest.mark.parametrize("reference", [-np.inf, -1e9])
def test_kl_with_an_impossible_class(reference, masked):
    true, found = [1, 2, reference], [1 + 1e-7, 2, masked]
    assert our_kl(true, found) == pytest.approx(lm.kl(true, found), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "found", [[np.nan, 2, -1e9], [1, 2, np.nan], [1, np.inf, 0], [-np.inf, 2, 0]]
)
def test_broken_logits_have_an_infinite_kl(found):
    assert our_kl([1, 2, -1e9], found) == np.inf


@pytest.mark.parametrize(
    ("a", "b", "cosine"),
    [
        ([0, 0], [0, 0], 1),
        ([3, 4], [0, 0], 0),
        ([0, 0], [3, 4], 0),
        ([3e200, 4e200], [4e-200, 3e-200], 0.96),
        ([3, 4], [np.nan, 4], -1),
        ([0, 0], [np.inf, 4], -1),
    ],
)
@np.errstate(all="ignore")
def test_cosines_of_awkward_vectors(a, b, cosine):
    assert 1 - cosine_distance(np.array([a], float), np.array([b], float)) == pytest.approx(cosine)


@pytest.mark.parametrize(
    ("dtype", "side", "batch"),
    [
        ("float32", "right", "N"),
        ("bfloat16", "left", "N"),
        ("e5m2", "right", 4),
        ("fp8", "left", 4),
    ],
)
def test_a_padded_language_model(tmp_path, dtype, side, batch):
    data, path = lm.text(side=side), lm.mixer(tmp_path, batch=batch)
    output, true, found = lm.dumped(tmp_path, path, data=data, dtype=dtype, output_kind="logits")
    real = data["attention_mask"] == 1
    expected = np.mean([*map(lm.kl, true[real], found[real])])
    assert output.kl_divergence == pytest.approx(expected, rel=1e-6, abs=0)
    assert 0 < output.kl_divergence_interval[0] < expected < output.kl_divergence_interval[1]
    assert output.perplexity == pytest.approx(lm.perplexity(found, **data), rel=1e-10)
    assert output.reference_perplexity == pytest.approx(lm.perplexity(true, **data), rel=1e-10)
    assert output.perplexity_ratio == pytest.approx(output.perplexity / output.reference_perplexity)
    assert output.cosine is None


def test_the_least_cosine_leaves_padding_out(tmp_path):
    text = """(float[N,6,8] x, int64[N,6] attention_mask) => (float[N,6,8] y) { y = Tanh(x) }"""
    mask, path = lm.text()["attention_mask"], save(tmp_path, parse(text))
    data = {"x": normal(10, 6, 8) * np.where(mask, 1, 1e-7)[..., None], "attention_mask": mask}
    output, a, b = lm.dumped(tmp_path, path, data=data, dtype="e5m2", output_kind="embedding")
    assert not b[mask == 0].any()
    a, b = a[mask == 1], b[mask == 1]
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    assert output.cosine == pytest.approx(cosines.min(), abs=1e-12)
    assert (output.kl_divergence, output.perplexity) == (None, None)


def test_values_have_none_of_these_figures():
    output = run_of(lm.transformer(), "float16").output
    assert {output.kl_divergence, output.perplexity, output.cosine, output.health} == {None}


@pytest.mark.parametrize(
    ("model", "causal"),
    [(lm.transformer(), True), (lm.transformer(False), False), (lm.transformer(head=5), False)],
)
def test_only_a_causal_model_has_a_perplexity(model, causal):
    output = run_of(model, "float16", output_kind="logits").output
    assert output.kl_divergence > 0
    assert (output.perplexity is not None) == causal


PREFIX = np.maximum(lm.CAUSAL, np.arange(lm.LENGTH) < 3)


@pytest.mark.parametrize("sees", [lm.TWO_WAY, PREFIX, np.tri(lm.LENGTH, k=1)])
def test_padding_does_not_make_a_masked_model_look_causal(tmp_path, sees):
    data = lm.text()
    data["attention_mask"][0, 1:] = 0
    run = run_of(lm.mixer(tmp_path, sees), "float16", data=data, output_kind="logits")
    assert run.output.perplexity is None


def test_a_front_end_may_name_the_tokens():
    job = load_job(lm.transformer(False), output_kind="logits")
    model = replace(job.model, tokens="input")
    assert analyze_model(model, job.precisions(["float16"]), Setup()).runs[0].output.perplexity > 1


def test_figures_do_not_depend_on_batches(tmp_path, monkeypatch):
    def figures():
        run = run_of(lm.mixer(tmp_path), "bfloat16", data=lm.text(), output_kind="logits")
        return run.output.kl_divergence, run.output.perplexity, *run.output.kl_divergence_interval

    whole = figures()
    monkeypatch.setattr(
        Program, "batches", lambda _, n, held=0: [range(i, i + 1) for i in range(n)]
    )
    assert figures() == pytest.approx(whole, rel=1e-11)


def test_more_samples_than_groups_and_a_large_vocabulary(tmp_path):
    for classes, samples in ((3, 12_000), (150_000, 3)):
        path = write(tmp_path, [dense(classes)], shape=2, output_kind="logits")
        output, *logits = lm.dumped(tmp_path, path, dtype="bfloat16", samples=samples)
        p, q = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in logits)
        assert output.kl_divergence == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-6)


def test_nothing_is_measured_without_a_simulation():
    report = nnprec.analyze(lm.transformer(), dtype="float16", output_kind="logits", measure=False)
    assert report.runs[0].output.kl_divergence is None
    assert "predicted to keep" in report.to_text()


@pytest.mark.parametrize("length", [8, 9, 20])
def test_a_causal_model_s_figures_by_position(tmp_path, length):
    tokens = np.random.default_rng(0).integers(lm.VOCABULARY, size=(3, length))
    model = lm.transformer() | {"input": {"shape": [length], "data": tokens}}
    output, true, found = lm.dumped(tmp_path, model, dtype="bfloat16", output_kind="logits")
    each = np.array([[*map(lm.kl, a, b)] for a, b in zip(true, found, strict=True)])
    edges = {8: [(0, 7)], 9: [(0, 7), (8, 8)], 20: [(0, 7), (8, 15), (16, 19)]}[length]
    assert [(band.first, band.last) for band in output.kl_by_position] == edges
    for band in output.kl_by_position:
        own = each[:, band.first : band.last + 1]
        assert (band.tokens, band.kl_divergence) == (own.size, pytest.approx(own.mean(), rel=1e-6))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_change_in_the_text_s_log_probabilities(tmp_path, side):
    data, path = lm.text(side=side), lm.mixer(tmp_path)
    output, true, found = lm.dumped(tmp_path, path, data=data, dtype="e5m2", output_kind="logits")
    before, after = (lm.surprises(x, **data) for x in (true, found))
    assert output.logprob_error == pytest.approx(np.abs(after - before).mean(), rel=1e-10)
    assert [band.tokens for band in output.kl_by_position] == [data["attention_mask"].sum()]


def test_only_a_causal_model_has_figures_by_position():
    report = nnprec.analyze(lm.transformer(causal=False), dtype="float16", output_kind="logits")
    output = report.runs[0].output
    assert output.kl_divergence and (output.kl_by_position, output.logprob_error) == (None, None)
    assert "by position" not in report.to_text(everything=True)


def test_the_reports_give_the_figures_by_position():
    model = lm.transformer() | {"input": {"shape": [20], "samples": 2}}
    report = nnprec.analyze(model, dtype="float16,bfloat16", output_kind="logits")
    rows = [line.split() for line in report.to_text().splitlines()]
    bands = [run["output"]["kl_by_position"][2] for run in report.to_dict()["runs"]]
    assert ["16-19", *(f"{band['kl_divergence']:.1e}" for band in bands)] in rows
    assert any(row[:2] == ["logprob", "error"] for row in rows)
    assert "The KL divergence by position in the context" in report.to_html()
