import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.report.samples import AWKWARD_NAMES


def dtypes(result):
    return [run["dtype"] for run in result.json["runs"]]


def test_init_prints_a_file_that_analyze_runs(cli):
    Path("new.yaml").write_text(cli("init").out)
    result = cli("analyze new.yaml --samples 16")
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("float32 keeps ")
    assert "\nfloat64 keeps " in result.out
    assert max(map(len, result.out.splitlines())) <= 80
    assert "\x1b" not in result.out


def test_init_lists_examples_that_it_can_print(cli):
    names = [line.split()[0] for line in cli("init --list").out.splitlines()]
    assert "100-10-1" in names
    assert max(map(len, cli("init --list").out.splitlines())) <= 80
    assert all("layers:" in cli(f"init {name}").out for name in names)


def test_formats(cli):
    [row] = [line for line in cli("formats").out.splitlines() if line.startswith("float16 ")]
    assert row.split() == ["float16", "16", "3.68", "5.96e-08", "6.1e-05", "65504", "infinity"]
    chosen = cli("formats Q8.8 mxfp4 --json").json
    assert chosen["formats"][0]["largest"] == 128 - 2**-8
    assert chosen["recipes"][0]["precision"]["storage"] == "bfloat16"


def test_dtypes_repeat_split_and_take_aliases(cli):
    result = cli("analyze net.yaml --dtype FP16,bf16 --dtype float --set order=pairwise --json")
    assert dtypes(result) == ["float16", "bfloat16", "float32"]
    assert result.json["runs"][0]["precision"]["order"] == "pairwise"


def test_no_measure_only_predicts(cli):
    output = cli("analyze net.yaml --no-measure --json").json["runs"][0]["output"]
    assert output["digits"] is None
    assert 6 < output["predicted_digits"] < 8
    assert "is predicted to keep" in cli("analyze net.yaml --no-measure").out


def test_the_dump_has_the_values_behind_the_digits(cli):
    report = cli("analyze net.yaml --dtype float16 --dump values.npz --json").json
    with np.load("values.npz") as arrays:
        for layer in report["runs"][0]["layers"]:
            ours, true = (arrays[f"{kind}/{layer['name']}"] for kind in ("simulated", "reference"))
            digits = -np.log10(np.linalg.norm(ours - true) / np.linalg.norm(true))
            assert layer["digits"] == pytest.approx(digits, abs=1e-3)


def test_awkward_names_reach_every_report(cli, net):
    names = [*AWKWARD_NAMES, "esc\x1b[2J"]
    net("".join(f"  - {{type: tanh, name: {json.dumps(name)}}}\n" for name in names))
    reports = " ".join(f"--report r.{ending}" for ending in ("json", "md", "csv", "html", "xml"))
    result = cli(f"analyze net.yaml --dtype float16 {reports}")
    assert result.status == 0
    assert all(f"\n{name} " in result.out for name in AWKWARD_NAMES)
    assert "\x1b" not in result.out
    layers = json.loads(Path("r.json").read_text())["runs"][0]["layers"]
    assert [layer["name"] for layer in layers[4:]] == names
    assert len(ElementTree.parse("r.xml").findall(".//testcase")) == len(layers)
    assert "<script" not in Path("r.html").read_text("utf-8")


def test_compare_takes_the_ladder_whatever_the_files_dtype(cli, net):
    net("precision: {dtype: e5m4}\nbudget: {min_digits: 2.8}")
    result = cli("compare net.yaml --json")
    assert dtypes(result)[:2] == ["float64", "float32"]
    assert dtypes(result)[-1] == "e5m4"
    assert result.json["cheapest"] == "q4.12"  # in float16's bytes, with more digits


def test_compare_never_fails(cli):
    result = cli("compare net.yaml --dtype float16,bfloat16 --min-digits 5")
    assert result.status == 0
    assert result.out.startswith("No dtype meets the budget")


def test_check_passes_and_fails(cli, net):
    net("precision: {dtype: float16}\nbudget: {min_digits: 2.5}")
    passed = cli("check net.yaml --json")
    assert (passed.status, passed.json["passed"], passed.json["violations"]) == (0, True, [])
    failed = cli("check net.yaml --min-digits 5 --report junit.xml")
    assert failed.status == 1
    assert failed.out.startswith("Failed: float16")
    assert "min_digits is 5" in " ".join(failed.out.split())
    assert ElementTree.parse("junit.xml").getroot().get("failures") == "1"


def test_check_needs_every_dtype_to_pass(cli):
    result = cli("check net.yaml --dtype float32,bfloat16 --min-digits 4 --json")
    assert result.status == 1
    assert [violation["dtype"] for violation in result.json["violations"]] == ["bfloat16"]


def test_a_baseline_catches_a_narrowed_layer(cli):
    cli("analyze net.yaml --dtype float16,float32 --report base.json")
    check = "check net.yaml --dtype float32 --baseline base.json --json"
    assert cli(f"{check} --max-drop 0").status == 0
    result = cli(f"{check} --set layers.fc1=float16")
    [violation] = result.json["violations"]
    assert (result.status, violation["rule"], violation["blame"]) == (1, "max_drop", "fc1")
    assert cli(f"{check} --set layers.fc1=float16 --max-drop 5").status == 0


def test_one_sample_zeroed_by_an_overflow_fails_check_but_not_analyze(cli):
    data = np.random.default_rng(0).normal(size=(5000, 8))
    data[1234] *= 400
    np.save("data.npy", data)
    Path("norm.yaml").write_text(
        "input: {shape: 8, data: data.npy}\nlayers: [rms_norm]\n"
        "precision: {dtype: float16, compute: storage}"
    )
    result = cli("check norm.yaml --min-digits 1 --json")
    assert result.json["runs"][0]["output"]["digits_interval"][0] > 1
    assert (result.status, result.json["violations"][0]["rule"]) == (1, "overflow")
    assert cli("analyze norm.yaml").status == 0
