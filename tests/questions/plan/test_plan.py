import json

import numpy as np
import pytest

import nnprec
from nnprec.cli import main
from nnprec.precision.globs import GlobWriter, matches
from tests.networks import SUITE, dense, mlp, run_of, write
from tests.questions.plan.exhaustive import SMALL, optimum


@pytest.mark.parametrize("name", SMALL)
def test_a_plan_is_within_5_percent_of_the_optimum(tmp_path, name):
    path, dtypes = write(tmp_path, **SMALL[name](), seed=5), ["float16", "float32"]
    budget = run_of(path, "float16").output.digits + 0.1
    report = nnprec.plan(path, dtype=dtypes, min_digits=budget)
    assert report.plan.simulations <= 6
    assert report.runs[0].bytes <= 1.05 * optimum(path, dtypes, budget)


@pytest.mark.parametrize("keys", [[], ["weights=float32"]])
def test_check_accepts_the_plan_s_file_and_agrees(tmp_path, keys):
    path, out = write(tmp_path, **SUITE["pre-norm"]()), tmp_path / "plan.yaml"
    options = {"dtype": "int8,bfloat16,float16,float32", "set": keys, "min_digits": 3.25}
    report = nnprec.plan(path, out=out, **options)
    (run,) = report.runs
    assert list(report.plan.layers) == [layer.name for layer in run.layers]
    assert len(set(report.plan.layers.values())) > 1
    assert run.bytes < report.plan.uniform.bytes
    verdict = nnprec.check(path, precision=out, min_digits=3.25)
    assert verdict.passed
    assert (verdict.runs[0].bytes, verdict.runs[0].output.digits) == (run.bytes, run.output.digits)


def test_an_overflow_in_samples_unseen_in_planning_is_corrected(tmp_path):
    data = np.random.default_rng(0).normal(size=(200, 16))
    data[-1] *= 100
    layers = [{"type": "mul", "name": "gain", "constant": 1000}, "layer_norm", *mlp(32, 4)]
    report = nnprec.plan(write(tmp_path, layers, data=data), min_digits=2)
    assert report.plan.unseen_samples == 100
    assert {layer.layer for layer in report.plan.wide} == {"gain", "layer_norm1"}
    assert "overflows float16" in report.to_text()


def test_a_layer_that_underflows_is_kept_wide(tmp_path):
    layers = [dense(32), {"type": "mul", "name": "tiny", "constant": 1e-9}, "l2_normalize"]
    report = nnprec.plan(write(tmp_path, layers, shape=32), min_digits=2.5)
    assert report.plan.layers["tiny"] == "float32"
    assert report.plan.layers["dense1"] == "float16"


def test_many_like_wide_layers_share_a_row(tmp_path):
    block = [
        {"type": "mul", "name": "up", "constant": 2.0**20},
        {"type": "l2_normalize", "name": "down"},
    ]
    layers = [{"type": "repeat", "name": "block", "times": 13, "layers": block}]
    report = nnprec.plan(write(tmp_path, layers, shape=32), min_digits=2)
    [row] = [line for line in report.to_text().splitlines() if line.startswith("block.*.up ")]
    assert row.split()[1:4] == ["13", "x", "float32"]
    assert "block.7.up " not in report.to_text()
    assert "block.7.up " in report.to_text(everything=True)


def test_without_a_plan_the_exit_status_is_1_and_nothing_is_written(tmp_path, capsys):
    path, out = write(tmp_path, mlp(8, 2), shape=8), tmp_path / "plan.yaml"
    with pytest.raises(SystemExit) as stop:
        main(["plan", str(path), "--min-digits", "9", "--out", str(out), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (stop.value.code, report["plan"], out.exists()) == (1, None, False)
    assert report["runs"][0]["dtype"] == "float32"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no budget"),
        ({"min_digits": 2, "export": "mixed.onnx"}, "only an ONNX model"),
        ({"min_digits": 2, "set": "storage=float16"}, "chooses the formats"),
        ({"min_digits": 2, "out": "net.yaml"}, "net.yaml"),
    ],
)
def test_what_cannot_be_planned_is_refused(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nnprec.UserError, match=cause):
        nnprec.plan(write(tmp_path, mlp(2), shape=2), **options)


@pytest.mark.parametrize("seed", range(20))
def test_globs_match_the_chosen_layers_and_no_others(seed):
    parts = ["attn/q", "attn/q_1", "norm", "x[0]", "x0", "a*", "ab", "up.relu", "up"]
    names = [f"/block.{number}/{part}" for number in (0, 1, 10) for part in parts]
    random = np.random.default_rng(seed)
    chosen = [name for name in names if random.random() < 0.6]
    globs = GlobWriter(dict.fromkeys(names, "")).cover(chosen)
    assert [name for name in names if any(matches(name, glob) for glob in globs)] == chosen


def test_each_of_several_outputs_is_priced_on_its_own(tmp_path):
    heads = [dense(8, name=f"head{i}", inputs=["input"]) for i in range(6)]
    path = write(tmp_path, heads, shape=16, outputs=[head["name"] for head in heads])
    budget = run_of(path, "float16").output.digits - 0.05
    assert set(nnprec.plan(path, min_digits=budget).plan.layers.values()) == {"float16"}


def test_a_layer_s_own_budget_widens_only_what_feeds_it(tmp_path):
    layers = [dense(8, name="first"), dense(64, name="second"), dense(8, name="third")]
    path = write(tmp_path, layers, shape=8, budget={"layers": {"first": {"min_digits": 5}}})
    report = nnprec.plan(path, min_digits=3)
    assert {layer.layer for layer in report.plan.wide} == {"input", "first"}
