"""Files that users keep must go on working. Never write these again, or edit them.

Version 0.2.0, at commit 487ee6b, wrote them, and read `keys.yaml`:

    nnprec init thermostat > thermostat.yaml
    nnprec plan thermostat.yaml --dtype fixed --out plan.yaml --report plan.json
    nnprec analyze thermostat.yaml --dtype float16 --report baseline.json
    nnprec init sensor > sensor.yaml
    nnprec analyze sensor.yaml --dtype float16 --report noisy-baseline.json
    nnprec check keys.yaml --report keys.json
"""

import json
from pathlib import Path

import pytest

from tests.compatibility.stored import fields, runner

BASELINES = [("thermostat.yaml", "baseline.json"), ("sensor.yaml", "noisy-baseline.json")]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    return runner("0.2.0", tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("line", "report"),
    [
        ("check thermostat.yaml --precision plan.yaml", "plan.json"),
        ("analyze thermostat.yaml --dtype float16", "baseline.json"),
        ("analyze sensor.yaml --dtype float16", "noisy-baseline.json"),
        ("check keys.yaml", "keys.json"),
    ],
)
def test_a_file_means_what_it_meant(run, line, report):
    status, today = run(line)
    stored = json.loads(Path(report).read_text())
    assert (status, today["samples"]) == (0, stored["samples"])
    (now,), (then,) = today["runs"], stored["runs"]
    assert now["weight_bytes"] == then["weight_bytes"]
    for layer, earlier in zip(now["layers"], then["layers"], strict=True):
        for key in ("name", "type", "storage"):
            assert layer[key] == earlier[key]
        for key in ("digits", "max_abs_error"):
            assert layer[key] == pytest.approx(earlier[key], rel=1e-6)
    assert fields(then) <= fields(now)  # a program that read that report reads today's


def test_a_plan_s_report_keeps_its_fields(run):
    status, today = run("plan thermostat.yaml --dtype fixed")
    assert status == 0
    assert fields(json.loads(Path("plan.json").read_text())) <= fields(today)


@pytest.mark.parametrize(("network", "baseline"), BASELINES)
def test_a_baseline_passes_its_own_network(run, network, baseline):
    assert run(f"check {network} --dtype float16 --baseline {baseline} --max-drop 0.01")[0] == 0


@pytest.mark.parametrize(("network", "baseline"), BASELINES)
def test_a_baseline_catches_a_drop(run, network, baseline):
    line = f"check {network} --dtype float16 --baseline {baseline} --set weights=float8_e5m2"
    status, report = run(line)
    assert status == 1
    assert "max_drop" in [violation["rule"] for violation in report["violations"]]


@pytest.mark.parametrize(("network", "baseline"), BASELINES)
def test_a_baseline_s_fingerprint_refuses_other_samples(run, network, baseline):
    assert run(f"check {network} --dtype float16 --baseline {baseline} --seed 1")[0] == 2


def test_a_plan_s_report_is_a_baseline(run):
    line = "check thermostat.yaml --precision plan.yaml --baseline plan.json --max-drop 0.01"
    assert run(line)[0] == 0
