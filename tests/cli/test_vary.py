import base64
import csv
import io
import json
import os
import re
from dataclasses import fields, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from jsonschema import Draft202012Validator

import nnprec
from nnprec.config.vary import parse_vary
from nnprec.questions.analyze import analysis
from nnprec.report.pictures.varied import positions
from nnprec.report.schemas import schemas
from nnprec.report.varied import Variant
from nnprec.results import Report

BLOCKS = """\
input: {shape: 8, samples: 16, noise: 0.001}
layers:
  - {type: Linear, name: enc.fc, out_features: 6, activation: leaky_relu}
  - type: repeat
    name: block
    times: 2
    layers: [{type: dense, name: fc, units: 5}, softplus]
  - {type: dense, units: 4}
  - {type: dense, name: out, units: 3}
precision:
  dtype: float16
  layers: {"enc*": float32, "*.fc": {compute: float32}}
"""
NOISE = "compare net.yaml --dtype float16 --vary input.noise.std=0,0.001,0.1"


def flat(text):
    return " ".join(text.split())


def assert_same(report, varied, by_hand):
    """The runs of these values, and what they rest on, are those of `by_hand`."""
    runs = [run for run in report.runs if run.varied == varied]
    assert [replace(x, varied={}, label="") for x in runs] == [
        replace(x, label="") for x in by_hand.runs
    ]
    [variant] = [x for x in report.variants if x.varied == varied]
    for name in ("samples", "seed", "fingerprint", "assumptions", "fan_in_rule"):
        assert getattr(variant, name) == getattr(by_hand, name)


@pytest.mark.parametrize(
    ("key", "values", "old", "new"),
    [
        ("input.noise.std", [0.01, 0.1], "noise: 0.001", "noise: {std: @}"),
        ("input.noise.relative", [0.01, 0.1], "noise: 0.001", "noise: {std: 0.001, relative: @}"),
        ("input.samples", [8, 12], "samples: 16", "samples: @"),
        ("input.shape", [[4], [2, 4]], "shape: 8", "shape: @"),
        ("seed", [1, 2], "input:", "seed: @\ninput:"),
        ("layers.enc.fc.units", [2, 7], "out_features: 6", "out_features: @"),
        (
            "layers.enc.fc.activation.slope",
            [0.2, 0.5],
            "leaky_relu",
            "{type: leaky_relu, slope: @}",
        ),
        (
            "layers.enc.fc.leaky_relu.slope",
            [0.2, 0.5],
            "leaky_relu",
            "{type: leaky_relu, slope: @}",
        ),
        ("layers.dense2.units", [2, 7], "units: 4", "units: @"),
        ("layers.block.times", [1, 3], "times: 2", "times: @"),
        ("layers.block.fc.units", [2, 7], "units: 5", "units: @"),
        ("layers.block.layers.fc.units", [2, 7], "units: 5", "units: @"),
        ("layers.fc.bias", [True, False], "units: 5", "units: 5, bias: @"),
        ("layers.block.softplus1.variant", ["naive"], "softplus", "{type: softplus, variant: @}"),
        ("precision.accumulate", ["float16", "float32"], "  dtype:", "  accumulate: @\n  dtype:"),
        ("precision.dtype", ["float32", "bfloat16"], "dtype: float16", "dtype: @"),
        ("precision.layers.out", ["float32", "bfloat16"], "float32}}", "float32}, out: @}"),
        ("precision.layers.*.fc.compute", ["float16", "float64"], "compute: float32", "compute: @"),
    ],
)
def test_each_run_is_that_of_the_file_edited_by_hand(net, key, values, old, new):
    Path("net.yaml").write_text(BLOCKS)
    report = nnprec.compare("net.yaml", vary=f"{key}={','.join(map(json.dumps, values))}")
    assert [run.varied for run in report.runs] == [{key: value} for value in values]
    assert len({run.label for run in report.runs}) == len(values)
    assert len({run.output.digits for run in report.runs}) == len(values)
    for value in values:
        Path("net.yaml").write_text(BLOCKS.replace(old, new.replace("@", json.dumps(value))))
        assert_same(report, {key: value}, nnprec.analyze("net.yaml"))


def test_a_mapping_is_varied_and_left_as_it_was():
    def model(units):
        return {"input": 8, "layers": [{"type": "dense", "units": units}], "precision": "float16"}

    given = model(3)
    vary = {"layers.dense1.units": np.array([2, 5]), "precision.accumulate": [np.float16]}
    report = nnprec.compare(given, samples=8, vary=vary)
    assert given == model(3)
    by_hand = nnprec.analyze(model(5), samples=8, set="accumulate=float16")
    assert_same(report, {"layers.dense1.units": 5, "precision.accumulate": "float16"}, by_hand)


def test_the_file_may_be_incomplete_without_the_key():
    def model(**keys):
        return {"input": {"shape": 4, "distribution": {"high": 3, **keys}}, "layers": ["tanh"]}

    report = nnprec.compare(model(), dtype="float16", vary="input.distribution.type=uniform")
    by_hand = nnprec.analyze(model(type="uniform"), dtype="float16")
    assert_same(report, {"input.distribution.type": "uniform"}, by_hand)


def test_an_onnx_model_is_varied(cli):
    onnx = pytest.importorskip("onnx")
    text = (
        '<ir_version: 10, opset_import: ["" : 18]> g (float[N,8] x) => (float[N,8] y) {y = Tanh(x)}'
    )
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    report = nnprec.compare("m.onnx", samples=8, vary="input.noise.std=0.01,0.1")
    by_hand = nnprec.analyze({"onnx": "m.onnx", "input": {"noise": 0.1}}, samples=8)
    assert_same(report, {"input.noise.std": 0.1}, by_hand)
    runs = cli("compare m.onnx --dtype float16 --vary precision.storage=e5m2,e4m3 --json").json[
        "runs"
    ]
    assert runs[0]["output"]["digits"] < runs[1]["output"]["digits"] < 2
    assert "an ONNX model has its own layers" in cli("compare m.onnx --vary layers.y.units=1").err


@pytest.mark.parametrize("source", ["p.yaml", {"dtype": "bfloat16", "accumulate": "float32"}])
def test_a_varied_key_wins_over_the_precision_option(net, source):
    Path("p.yaml").write_text("precision: {dtype: bfloat16, accumulate: float32}")
    report = nnprec.compare("net.yaml", precision=source, vary="precision.accumulate=bf16")
    by_hand = nnprec.analyze("net.yaml", dtype="bfloat16", set="accumulate=bfloat16")
    assert_same(report, {"precision.accumulate": "bf16"}, by_hand)


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("8, 1e-3,true,null,float16,'7'", [8, 0.001, True, None, "float16", "7"]),
        (
            "[1, 2],[[3, 4], 5],{std: 1, relative: 2}",
            [[1, 2], [[3, 4], 5], {"std": 1, "relative": 2}],
        ),
        (
            'blocked:32,"a,]b",it\'s,x<1,2>,2020-01-01',
            ["blocked:32", "a,]b", "it's", "x<1,2>", "2020-01-01"],
        ),
    ],
)
def test_values_are_yaml(text, typed):
    [varied] = parse_vary([f"key={text}"])
    assert json.dumps([value.typed for value in varied.values]) == json.dumps(typed)


def test_keys_and_dtypes_multiply_and_only_other_models_get_another_pass(cli, monkeypatch):
    passes, analyze = [], analysis.analyze_model

    def counting(model, precisions, *others):
        passes.append(len(precisions))
        return analyze(model, precisions, *others)

    monkeypatch.setattr(analysis, "analyze_model", counting)
    line = "--dtype fp16,bf16 --vary precision.accumulate=fp16,fp32 --vary seed=1,2 --json"
    runs = cli(f"compare net.yaml {line}").json["runs"]
    assert passes == [4, 4]
    assert [(*run["varied"].values(), run["dtype"]) for run in runs] == [
        (accumulate, seed, dtype)
        for accumulate in ("fp16", "fp32")
        for seed in (1, 2)
        for dtype in ("float16", "bfloat16")
    ]
    assert len({run["label"] for run in runs}) == len({x["output"]["digits"] for x in runs}) == 8


def test_the_default_dtypes_are_those_of_analyze(cli):
    varied = cli("compare net.yaml --vary seed=0 --json").json["runs"]
    plain = cli("analyze net.yaml --json").json["runs"]
    assert [run["dtype"] for run in varied] == [run["dtype"] for run in plain]
    assert [run["varied"] for run in plain] == [{}, {}]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("seed", "seed: expected KEY=A,B,C"),
        ("seed=", "seed: a value is empty"),
        ("seed=1,,2", "seed: a value is empty"),
        ("seed=1,1.0", "seed: the value '1.0' is given twice"),
        ("seed=1,[2", "seed=[2: not valid YAML"),
        ("seed=1,#2", "seed=#2: the value is only a comment"),
        ("seed=1,-1", "seed=-1: `seed` must be at least 0"),
        ("seed.x=1", "seed.x=1: `seed` must be a whole number"),
        ("seed.=1", "seed.: a part of the key is empty"),
        ("input.samples.x=1", "input.samples.x=1: the file has '16' here"),
        ("input.nois.std=1", "input.nois.std: unknown key 'nois'"),
        ("input.noise.std=0.1,loud", "input.noise.std=loud: `std` must be"),
        ("input.data=none.npy", "input.data=none.npy: none.npy"),
        ("layers.ot.units=1", "layers.ot.units: no layer is named 'ot'"),
        ("layers.out.unit=1", "layers.out.unit: unknown key 'unit'"),
        ("layers.out.units=2,0", "layers.out.units=0: `units` must be at least 1"),
        ("layers.out.type=dense,relu", "layers.out.type=relu: net.yaml:9: unknown key 'units'"),
        ("layers.block.0.fc.units=1", "layers.block.0.fc.units: the copies of 'block' share"),
        ("layers.block.f.units=1", "layers.block.f.units: no layer is named 'f'"),
        ("precision.accumulate=fp16,fp61", "precision.accumulate=fp61: unknown format"),
        ("precision.dtype=fp16,declared", "precision.dtype=declared: the dtype 'declared' needs"),
        ("precision.layers.no*=fp16", "precision.layers.no*=fp16: no layer matches"),
        (
            "precision.layers.out=fp16 --set layers.o*=fp32",
            "precision.layers.out=fp16: a later rule",
        ),
        ("precision.layers.out=fp16 --set layers.out=fp32", "precision.layers.out: --set also"),
        ("precision.Accumulate=fp16 --set accumulate=fp32", "precision.Accumulate: --set also"),
        ("precision.dtype=fp16,bf16 --dtype fp32", "precision.dtype: --dtype also"),
        ("precision.device=a100,h100 --device t4", "precision.device: --device also"),
        ("seed=1,2 --seed 0", "seed: --seed also"),
        ("input.samples=8,9 --samples 8", "input.samples: --samples also"),
        ("input=4,8 --samples 8", "input: --samples also sets `samples`"),
        ("budget.min_digits=1,2 --min-digits 0", "budget.min_digits: --min-digits also"),
        ("input.noise=1 --vary input.noise.std=2", "input.noise.std: --vary input.noise also"),
    ],
)
def test_a_mistake_is_named_before_any_work(cli, study_raises, options, words):
    study_raises(AssertionError("work began"))
    Path("net.yaml").write_text(BLOCKS)
    result = cli(f"compare net.yaml --vary {options}")
    assert (result.status, result.out) == (2, "")
    assert f"--vary {words}" in flat(result.err)


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ({"seed": range(10**12)}, "limit of 256 runs"),
        ({"seed": range(20), "input.samples": range(1, 20)}, "limit of 256 runs"),
        ({"seed": range(129)}, "limit of 256 runs"),  # in two dtypes
        ({"seed": []}, "no values"),
        ({"seed": 3}, "expected a list of values"),
        ({"seed": [object()]}, "cannot take a value"),
        ({"name": ["x" * 300]}, "at most 200 characters"),
        ({"budget": [None, 2]}, "others have none"),
        (3, "expected KEY=A,B,C or a mapping"),
    ],
)
def test_the_api_refuses_what_it_cannot_vary(net, study_raises, vary, words):
    study_raises(AssertionError("work began"))
    with pytest.raises(nnprec.UserError, match=f"--vary.*{words}"):
        nnprec.compare("net.yaml", vary=vary)


def test_other_mistakes_are_not_blamed_on_vary(cli):
    result = cli("compare net.yaml --vary seed=1,2 --data none.npy")
    assert result.status == 2
    assert result.err == cli("compare net.yaml --data none.npy").err
    Path("net.yaml").write_text("input: {shape: 0}\nlayers: [relu]")
    assert cli("compare net.yaml --vary seed=1,2").err == cli("compare net.yaml").err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_since_it_cannot_be_read_twice(cli):
    os.mkfifo("pipe.yaml")
    assert "cannot be a pipe" in cli("compare pipe.yaml --vary seed=1,2").err


def test_a_key_with_no_effect_is_pointed_out(cli):
    line = "compare net.yaml --dtype fp16 --set storage=fp32 --vary seed=1,2 --vary name=a,b"
    out = cli(line).out
    assert "name has no effect here" in out
    assert "seed has no effect" not in out


def test_the_first_line_names_the_values_that_check_would_pass(net):
    values, dtypes = [0, 0.001, 0.1], ["float16", "bfloat16"]
    report = nnprec.compare("net.yaml", dtype=dtypes, min_digits=2.7, vary={"input.noise": values})
    assert report.document()[0].text == (
        "With input.noise=0 and 0.001 in float16, "
        "the budget (min_digits 2.7 for every output) is met."
    )
    assert [variant.cheapest for variant in report.variants] == ["float16", "float16", None]
    assert report.cheapest is None
    text = Path("net.yaml").read_text()
    for value in values:
        Path("net.yaml").write_text(text.replace("shape:", f"noise: {value}, shape:"))
        verdict = nnprec.check("net.yaml", dtype=dtypes, min_digits=2.7)
        misses = [x for x in report.misses if x.varied == {"input.noise": value}]
        assert [(x.dtype, x.message) for x in misses] == [
            (x.dtype, x.message) for x in verdict.violations
        ]
    rows = re.findall(r"^(0\S*) .* (met|missed) ", report.to_text(), re.MULTILINE)
    assert rows == list(zip(["0", "0.001", "0.1"] * 2, ["met"] * 2 + ["missed"] * 4, strict=True))


def test_it_says_so_when_no_value_passes(cli):
    result = cli(f"{NOISE} --min-digits 5")
    assert result.status == 0
    assert result.out.startswith("No value meets the budget")


def test_a_finding_names_its_value():
    path = Path(__file__).parents[2] / "configs/overflow.yaml"
    text = flat(str(nnprec.compare(path, samples=16, vary="input.distribution.std=1,200,300")))
    assert "It breaks at input.distribution.std=200 and 300." in text
    assert "overflow in norm, float16 at input.distribution.std=200" in text
    assert re.search(r"At input.distribution.std=300: Inputs were drawn [^.]* std 300\.", text)


def test_the_report_claims_only_what_holds_at_every_value(cli):
    line = "--dtype fp16 --vary input.samples=8,16 --vary layers.fc1.units=2,4 --min-digits 9"
    report = cli(f"compare net.yaml {line} --json --report r.json --report r.md").json
    assert [report[x] for x in ("samples", "seed", "fingerprint", "fan_in_rule")] == [
        None,
        0,
        "",
        None,
    ]
    assert [variant["samples"] for variant in report["variants"]] == [8, 8, 16, 16]
    checked = [variant["reference"]["verified_digits"] for variant in report["variants"]]
    assert report["reference"]["verified_digits"] == min(checked)
    assert re.search(r"At .*input.samples.*=\(?16.*: 16 samples", Path("r.md").read_text())
    Draft202012Validator(json.loads(schemas()["report.schema.json"])).validate(report)
    assert cli("compare net.yaml --vary seed=x --report r.json").status == 2
    assert not Path("r.json").exists()


def test_a_variant_has_every_field_that_a_report_has():
    assert {x.name for x in fields(Report)} - {x.name for x in fields(Variant)} == {
        "schema",
        "runs",
    }


def test_it_is_no_baseline(cli):
    cli("compare net.yaml --dtype float16 --vary input.noise.std=0.1 --report b.json")
    result = cli("check net.yaml --dtype float16 --baseline b.json")
    assert result.status == 2
    assert "comes from --vary" in result.err


def picture_text(page):
    [svg] = re.findall(r' src="[^,]+,([^"]+)', page)
    return [text.strip() for text in ElementTree.fromstring(base64.b64decode(svg)).itertext()]


def test_every_format_carries_the_value(cli):
    endings = ("md", "csv", "xml", "html")
    assert cli(f"{NOISE} --min-digits 2 {' '.join(f'--report r.{x}' for x in endings)}").status == 0
    markdown, table, xml, page = (Path(f"r.{ending}").read_text() for ending in endings)
    values = ["0", "0.001", "0.1"]
    assert re.findall(r"^\| (0\S*) ", markdown, re.MULTILINE) == values
    rows = csv.DictReader(io.StringIO(table))
    assert [row["input.noise.std"] for row in rows if row["layer"] == "out"] == values
    names = [suite.get("name") for suite in ElementTree.fromstring(xml)]
    assert names == [f"float16 at input.noise.std={value}" for value in values]
    legend = ["float16", "measured", "predicted", "min_digits 2", "misses the budget"]
    assert {*values, *legend, "input.noise.std (log scale)"} <= set(picture_text(page))


def test_a_value_stays_text(net):
    name = "=<b>$x$|\x1b"
    report = nnprec.compare("net.yaml", dtype="float16", vary={"layers.out.name": [name, "b"]})
    texts = [report.to_text(everything=True), report.to_markdown(), report.to_html()]
    assert not any("\x1b" in text for text in (*texts, report.to_csv(), report.to_junit()))
    assert not any("<b>$" in text for text in (*texts[1:], report.to_junit()))
    assert next(csv.DictReader(io.StringIO(report.to_csv())))["layers.out.name"].startswith("'=")
    assert r"=<b>$x$|\x1b" in picture_text(texts[2])


@pytest.mark.parametrize(
    ("values", "places", "is_log"),
    [
        ([8, 16, 12], [8, 16, 12], False),
        ([1, 5, 9, 13], [1, 5, 9, 13], False),
        ([-1, 1, 100], [-1, 1, 100], False),
        ([1, 10, 100], [0, 1, 2], True),
        ([0, 0.01, 1], [-4, -2, 0], True),
        ([True, False], [0, 1], False),
        ([5, None], [0, 1], False),
    ],
)
def test_the_axis_suits_the_values(values, places, is_log):
    assert positions(values) == (places, is_log)
