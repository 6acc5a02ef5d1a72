"""Budgets in KL, perplexity and cosine, and what counts as harm to logits and embeddings."""

import numpy as np
import pytest

import nnprec
from tests import language_models as lm
from tests.frontends.onnx.building import normal, parse, save
from tests.networks import dense, run_of, write


def rules(verdict):
    return {violation.rule for violation in verdict.violations}


def prose(report):
    return " ".join(report.to_text().split())


@pytest.mark.parametrize(
    ("key", "kind", "field", "looser"),
    [
        ("max_kl", "logits", "kl_divergence", 1e-9),
        ("max_perplexity_ratio", "logits", "perplexity_ratio", 1e-9),
        ("min_cosine", "embedding", "cosine", -1e-9),
    ],
)
def test_a_key_alone_is_a_budget_and_says_the_kind(key, kind, field, looser):
    model, options = lm.transformer(), {"dtype": "e5m1"}
    figure = getattr(run_of(model, output_kind=kind, **options).output, field)
    assert nnprec.check(model, budget={key: figure + looser}, **options).passed
    assert rules(nnprec.check({**model, "budget": {key: figure - looser}}, **options)) == {key}
    in_layer = {"layers": {"head": {key: figure - looser}}}
    assert rules(nnprec.check({**model, "budget": in_layer}, **options)) == {key}


@pytest.mark.parametrize(
    ("model", "budget", "said"),
    [
        ({**lm.transformer(), "output_kind": "values"}, {"max_kl": 1}, "output_kind of logits"),
        ({**lm.transformer(), "output_kind": "logits"}, {"min_cosine": 0}, "of embedding"),
        ({**lm.transformer(), "outputs": ["embed", "head"]}, {"max_kl": 1}, "of logits"),
        (lm.transformer(), {"max_kl": 1, "min_cosine": 0}, "of embedding"),
        (lm.transformer(), {"layers": {"embed": {"max_kl": 1}}}, "no output of 'embed'"),
        (lm.transformer(head=1), {"max_kl": 1}, "two or more"),
        (lm.transformer(head=5), {"max_perplexity_ratio": 2}, "no perplexity"),
        (lm.transformer(False), {"max_perplexity_ratio": 2}, "no perplexity"),
        (lm.transformer(False), {"layers": {"head": {"max_perplexity_ratio": 2}}}, "no perplexity"),
    ],
)
@pytest.mark.parametrize("command", [nnprec.check, nnprec.compare, nnprec.plan])
def test_a_key_that_fits_no_output_is_refused(command, model, budget, said):
    with pytest.raises(nnprec.UserError, match=said) as caught:
        command({**model, "budget": budget}, dtype="float16")
    assert caught.value.hint


def shifted(folder, offset, samples=64, scale=1.0, **keys):
    """Logits of x, plus a shared term that cancels in the reference and errs in float16."""
    text = """(float[N,8] x, float[N,1] z) => (float[N,8] y) {
        a = Add(z, big)  b = Sub(a, big)  c = Sub(b, z)  d = Mul(c, gain)  y = Add(x, d) }"""
    model = parse(text, big=np.float32(offset), gain=np.float32(40))
    data = {"x": normal(samples, 8) * scale, "z": normal(samples, 1)}
    return {"model": save(folder, model), "data": data, "dtype": "float16", **keys}


def test_an_error_that_all_logits_share_breaks_nothing(tmp_path):
    job = shifted(tmp_path, 1500)
    assert prose(nnprec.analyze(**job)).startswith("float16 breaks")
    report = nnprec.analyze(**job, output_kind="logits")
    assert report.runs[0].output.digits == 0
    assert prose(report).startswith("float16 works: KL ")
    assert {finding.severity for finding in report.runs[0].findings} <= {"warning", "info"}
    assert nnprec.check(**job, budget={"max_kl": 1e-3}).passed
    assert nnprec.check(**job, budget={"min_agreement": 0.9}, output_kind="logits").passed
    assert "min_digits" in rules(nnprec.check(**job, min_digits=1, budget={"max_kl": 1e-3}))


def test_only_a_dtype_that_breaks_or_misses_gets_a_remedy(tmp_path):
    job = shifted(tmp_path, 1500, output_kind="logits")
    free = nnprec.compare(**job)
    assert prose(free).startswith("float16 works: KL ")
    assert not free.remedied
    strict = nnprec.compare(**job, budget={"max_kl": 1e-7})
    assert [each.misses for each in strict.remedied] == [[]]
    assert "--set" in strict.to_text()


def test_another_output_is_still_held_to_a_digit(tmp_path):
    job = shifted(tmp_path, 1500)
    text = """(float[N,8] x, float[N,1] z) => (float[N,8] y, float[N,8] v) {
        a = Add(z, big)  b = Sub(a, big)  y = Add(x, b)  v = Mul(x, b) }"""
    job["model"] = save(tmp_path, parse(text, big=np.float32(1500)))
    verdict = nnprec.check(**job, output_kind={"y": "logits"}, budget={"max_kl": 1})
    assert rules(verdict) == {"cancellation"}


def test_logits_can_keep_digits_and_not_work(tmp_path):
    path = write(tmp_path, [dense(8, bias=[1000] * 8)], shape=8, output_kind="logits")
    report = nnprec.compare(path, dtype=["bfloat16", "float32"])
    assert report.runs[0].output.digits > 2
    assert prose(report).startswith("float32 is the cheapest dtype that works")
    assert prose(nnprec.analyze(path, dtype="bfloat16")).startswith("bfloat16 degrades the model")


@pytest.mark.parametrize("classes", [2, 10, 200])
@pytest.mark.parametrize("dtype", ["e5m1", "nvfp4", "fp8"])
def test_an_even_loss_is_for_the_budget_to_judge(tmp_path, classes, dtype):
    head = dense(classes, init={"type": "normal", "std": 1})
    path = write(tmp_path, [dense(32, "tanh"), dense(32, "tanh"), head], shape=32)
    assert nnprec.check(path, dtype=dtype, budget={"max_kl": 5}).passed


def normalised(folder, samples, outlier):
    """The squares of sample 3 overflow float16, so that the norm makes it all zeros."""
    text = """(float[N,16] x) => (float[N,16] y) {
        s = Mul(x, x)  m = ReduceMean(s, last)  r = Sqrt(m)  y = Div(x, r) }"""
    x = normal(samples, 16)
    x[3] *= outlier
    return {"model": save(folder, parse(text, last=np.array([-1]))), "data": x, "dtype": "float16"}


@pytest.mark.parametrize("budget", [{"max_kl": 10}, {"min_cosine": -1}])
@pytest.mark.parametrize("samples", [4, 12_000])
def test_one_ruined_sample_fails_any_such_budget(tmp_path, budget, samples):
    assert nnprec.check(**normalised(tmp_path, samples, 1), budget=budget).passed
    for outlier in (1e3, 1e6):  # zeros, and NaNs
        verdict = nnprec.check(**normalised(tmp_path, samples, outlier), budget=budget)
        assert "overflow" in rules(verdict)
        assert verdict.runs[0].output.health == "ruined"
        assert verdict.to_text() and verdict.to_json()


def test_a_ruined_sample_fails_though_it_keeps_digits(tmp_path):
    x = normal(64, 8)
    x[3] += 3e4
    path = write(tmp_path, ["identity"], data=x)
    verdict = nnprec.check(path, dtype="float16", budget={"max_kl": 1})
    assert verdict.runs[0].output.worst_sample_digits > 3
    assert rules(verdict) == {"ruined"}
    assert nnprec.check(path, dtype="float16", min_digits=3, output_kind="logits").passed


def test_one_ruined_position_fails(tmp_path):
    x = normal(16, 200, 8)
    x[:, 7] += 3e4
    verdict = nnprec.check(write(tmp_path, ["identity"], data=x), dtype="f16", budget={"max_kl": 1})
    assert rules(verdict) == {"ruined"}


def test_logits_that_are_wiped_out_fail_though_they_were_small(tmp_path):
    path = write(tmp_path, ["identity"], data=normal(16, 8) * 1e-2)
    assert "no_digits" in rules(nnprec.check(path, dtype="q4.2", budget={"max_kl": 1}))


@pytest.mark.parametrize(
    "budget", [{"max_kl": 1e-7}, {"max_perplexity_ratio": 1.0000001}, {"min_cosine": 0.9999995}]
)
def test_a_plan_meets_such_a_budget(budget):
    model = lm.transformer(blocks=2)
    found = nnprec.plan(model, budget=budget)
    assert nnprec.check(model, precision=found, budget=budget).passed
    assert found.runs[0].bytes < run_of(model, "float32").bytes


def test_a_plan_learns_that_shared_errors_are_free(tmp_path):
    job = shifted(tmp_path, 100, dtype=["float16", "float32"])
    assert set(nnprec.plan(**job, budget={"max_kl": 1e-5}).plan.layers.values()) == {"float16"}
