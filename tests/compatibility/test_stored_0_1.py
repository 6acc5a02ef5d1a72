"""Files that users keep must go on working. Never write these again, or edit them.

Version 0.1.0, at commit 32f7eeb, wrote them:

    nnprec init > net.yaml
    nnprec analyze net.yaml --dtype float16,bfloat16 --report baseline.json
    nnprec init residual > residual.yaml
    nnprec plan residual.yaml --min-digits 3.1 --out plan.yaml
"""

import json
from pathlib import Path

import pytest

from tests.compatibility.stored import fields, runner


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    return runner("0.1.0", tmp_path, monkeypatch, capsys)


def test_a_network_means_what_it_meant(run):
    status, today = run("analyze net.yaml --dtype float16,bfloat16")
    stored = json.loads(Path("baseline.json").read_text())
    assert (status, today["name"], today["samples"]) == (0, "mlp", 256)
    for now, then in zip(today["runs"], stored["runs"], strict=True):
        for key in ("name", "type", "storage"):
            assert [x[key] for x in now["layers"]] == [x[key] for x in then["layers"]]
        digits = [layer["digits"] for layer in then["layers"]]
        assert [layer["digits"] for layer in now["layers"]] == pytest.approx(digits, abs=0.01)
    assert fields(stored) <= fields(today)  # a program that read that report reads today's


@pytest.mark.parametrize(
    "command", ["compare --dtype float16,int8", "check --dtype float16", "plan"]
)
def test_a_network_works_in_each_command(run, command):
    status, report = run(f"{command} net.yaml --min-digits 2")
    assert (status, report["runs"][0]["output"]["name"]) == (0, "probs")


def test_a_plan_widens_the_same_layers_and_meets_its_budget(run):
    status, report = run("check residual.yaml --precision plan.yaml --min-digits 3.1")
    storage = {layer["name"]: layer["storage"] for layer in report["runs"][0]["layers"]}
    wide = {"norm", "head", *(f"block.{i}.skip" for i in range(6))}
    wide |= {f"block.{i}.norm" for i in range(1, 5)}
    assert (status, len(storage)) == (0, 34)
    assert storage == {name: "float32" if name in wide else "float16" for name in storage}


def test_a_baseline_passes_its_own_network(run):
    line = "check net.yaml --dtype float16,bfloat16 --baseline baseline.json --max-drop 0.01"
    assert run(line)[0] == 0


@pytest.mark.parametrize(("index", "dtype"), [(0, "float16"), (1, "bfloat16")])
def test_a_baseline_catches_a_drop_and_its_cause(run, index, dtype):
    line = f"check net.yaml --dtype {dtype} --baseline baseline.json --max-drop 0"
    status, report = run(f"{line} --set layers.fc2=float8_e4m3fn")
    [drop] = [each for each in report["violations"] if each["rule"] == "max_drop"]
    stored = json.loads(Path("baseline.json").read_text())["runs"][index]["output"]["digits"]
    assert (status, drop["blame"]) == (1, "fc2")
    assert drop["value"] == pytest.approx(stored - report["runs"][0]["output"]["digits"])
