"""A `check` that fails names settings that pass it."""

import json
import shlex
from itertools import groupby

import numpy as np
import pytest

import nnprec
from tests.language_models import transformer
from tests.networks import dense, mlp, write


@pytest.fixture
def net(tmp_path):
    return write(tmp_path, mlp(32, 32, 4), shape=32)


def remedy_that_passes(model, dtype, budget, given=()):
    verdict = nnprec.check(model, dtype=dtype, budget=budget, set=given)
    remedy = verdict.runs[0].remedy
    assert not verdict.passed and 0 < len(remedy.settings) <= 3
    again = nnprec.check(model, dtype=dtype, budget=budget, set=[*given, *remedy.settings])
    assert again.passed and again.runs[0].remedy is None
    assert again.runs[0].bytes == remedy.bytes
    # A model with float64 in it gets inputs that are drawn with more bits.
    slack = 0.2 if "float64" in remedy.settings[0] else 0.01
    assert again.runs[0].output.digits == pytest.approx(remedy.digits, abs=slack)
    return remedy


@pytest.mark.parametrize(
    ("dtype", "budget", "wider"),
    [
        ("bfloat16", {"min_digits": 2.5}, "float32"),
        ("bfloat16", {"min_worst_sample_digits": 2.2}, "float32"),
        ("float16", {"max_abs_error": 5e-4}, "float32"),
        ("float16", {"layers.dense1.min_digits": 4}, "float32"),
        ("float32", {"min_digits": 9}, "float64"),
        ("float8_e4m3fn", {"min_agreement": 0.99}, "float32"),
        ("q4_0", {"min_digits": 1.2}, "float16"),
        ("q4_0", {"min_digits": 3}, "float16"),
        ("q6.10", {"max_abs_error": 1e-3}, "q6.18"),
    ],
)
def test_a_missed_limit_gets_settings_that_meet_it(net, dtype, budget, wider):
    remedy = remedy_that_passes(net, dtype, budget)
    assert all(setting.endswith(f"={wider}") for setting in remedy.settings)


def test_a_limit_on_lost_digits_is_met_by_widening_only_some(tmp_path):
    weights = {"a.weight": np.eye(8), "a.bias": np.full(8, 10.0)}
    weights |= {"b.weight": np.eye(8), "b.bias": np.full(8, -10.0)}
    layers = [dense(8, name="a"), dense(8, name="b"), *["tanh"] * 4]
    path = write(tmp_path, layers, shape=8, weights=weights)
    remedy_that_passes(path, "float16", {"max_lost_digits": 0.5})


def test_only_the_layer_that_is_too_coarse_is_widened(net):
    given = ["layers.dense2=bfloat16"]
    remedy = remedy_that_passes(net, "float16", {"min_digits": 3}, given)
    assert remedy.settings == ("layers.dense2=float32",)


def test_a_key_is_preferred_to_wider_layers(net):
    remedy = remedy_that_passes(net, "float16", {"min_digits": 3.1}, ["accumulate=float16"])
    assert remedy.settings == ("accumulate=float32",)


def test_a_layer_may_have_the_name_of_a_key():
    remedy = remedy_that_passes(transformer(blocks=3), "nf4", {"max_kl": 0.003})
    assert any("attention.dtype=" in setting for setting in remedy.settings)


def test_a_drop_from_a_baseline(net):
    job = {"dtype": "float16", "baseline": nnprec.analyze(net, dtype="float16")}
    given = ["layers.dense2=bfloat16"]
    remedy = nnprec.check(net, **job, set=given).runs[0].remedy
    assert nnprec.check(net, **job, set=[*given, *remedy.settings]).passed


def test_a_finding_s_remedy_is_not_said_twice(tmp_path):
    data = 300 * np.random.default_rng(0).normal(size=(64, 16))
    path = write(tmp_path, ["rms_norm", dense(4)], data=data)
    job = {"dtype": "float16", "set": "compute=float16"}
    enough, more = (nnprec.check(path, **job, min_digits=x) for x in (3, 5))
    assert enough.runs[0].remedy.settings == enough.runs[0].findings[0].trial.settings
    assert enough.to_text().count("--dtype float16 --set") == 1
    assert more.runs[0].remedy.digits > 5 > more.runs[0].findings[0].trial.digits


def test_no_remedy_is_invented_for_the_input_s_own_error(tmp_path):
    path = write(tmp_path, mlp(8, 2), shape=4, input={"noise": {"std": 0.1}})
    verdict = nnprec.check(path, dtype="float16", min_digits=3)
    assert verdict.runs[0].remedy is None and "No wider format" in verdict.to_text()


def test_every_format_has_the_settings(net, tmp_path):
    files = [tmp_path / f"report.{kind}" for kind in ("md", "xml", "json")]
    verdict = nnprec.check(net, dtype="float16,bfloat16", min_digits=2.5, report=files)
    passing, failing = verdict.runs
    options = " ".join(f"--set {shlex.quote(x)}" for x in failing.remedy.settings)
    assert options in " ".join(verdict.to_text().replace("\\\n", "").split())
    assert options in files[0].read_text() and options in files[1].read_text()
    stored = [run["remedy"] for run in json.loads(files[2].read_text())["runs"]]
    assert stored[1]["settings"] == list(failing.remedy.settings)
    assert stored[0] is None and passing.remedy is None


def test_a_check_that_passes_tries_nothing(net):
    stages = set()
    assert nnprec.check(net, dtype="float16", min_digits=2, progress=lambda x, *_: stages.add(x))
    assert "Measuring" in stages and "Trying a remedy" not in stages


@pytest.mark.parametrize("part", [0.7, 0.3])
def test_without_a_search_the_shares_give_a_remedy_in_one_run(monkeypatch, part):
    monkeypatch.setattr("nnprec.diagnose.remedies.budget._MOST_RUNS", 0)
    job, stages = {"dtype": "q4_0", "output_kind": "logits"}, []
    model = transformer(blocks=3, samples=64)
    limit = part * nnprec.analyze(model, **job).runs[0].output.kl_divergence
    job |= {"budget": {"max_kl": limit}, "progress": lambda stage, *_: stages.append(stage)}
    verdict = nnprec.check(model, **job)
    assert [stage for stage, _ in groupby(stages)].count("Trying a remedy") == 1
    assert "the search for a remedy was cut short" in verdict.shortcuts
    assert nnprec.check(model, **job, set=verdict.runs[0].remedy.settings).passed


def test_a_plan_that_misses_a_tighter_budget(net):
    plan = nnprec.plan(net, min_digits=2.5, dtype="float32,bfloat16")
    job = {"precision": plan, "min_digits": 3}
    remedy = nnprec.check(net, **job).runs[0].remedy
    assert nnprec.check(net, **job, set=remedy.settings).passed
