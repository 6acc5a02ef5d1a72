"""`--budget`, `--output-kind` and `--calibration`."""

from pathlib import Path

import numpy as np
import pytest

import nnprec
from nnprec.frontends.job import load_job

HEADS = {
    "input": 4,
    "layers": [
        {"type": "dense", "name": "vector", "units": 3},
        {"type": "dense", "name": "scores", "units": 2},
    ],
    "outputs": ["vector", "scores"],
}


def test_budget_options_change_single_keys_of_the_files(net):
    net("budget: {min_digits: 2, max_lost_digits: 1, layers: {fc1: {min_digits: 1}}}")
    options = ["min_digits=3", "layers.fc1.max_lost_digits=2", "layers.fc1.tanh=1.5"]
    mapping = {"min_digits": 3, "layers.fc1.max_lost_digits": 2, "layers": {"fc1.tanh": 1.5}}
    for budget in (options, mapping):
        assert load_job("net.yaml", budget=budget).budget.model_dump(exclude_none=True) == {
            "min_digits": 3,
            "max_lost_digits": 1,
            "layers": {
                "fc1": {"min_digits": 1, "max_lost_digits": 2},
                "fc1.tanh": {"min_digits": 1.5},
            },
        }


@pytest.mark.parametrize("value", ["0.5,1e-3,2", "[0.5, 1e-3, 2]", np.array([0.5, 1e-3, 2])])
def test_an_error_limit_for_each_feature(net, value):
    budget = load_job("net.yaml", budget={"max_abs_error": value}).budget
    assert budget.max_abs_error == (0.5, 1e-3, 2)


@pytest.mark.parametrize("limit", ["min_worst_sample_digits=5", "layers.fc1.min_digits=5"])
def test_any_one_limit_is_a_budget(cli, limit):
    assert cli(f"check net.yaml --dtype float16 --budget {limit}").status == 1
    compared = cli(f"compare net.yaml --dtype float16,float32 --budget {limit} --json")
    assert compared.json["cheapest"] == "float32"
    assert cli(f"plan net.yaml --budget {limit} --out plan.yaml").status == 0
    assert cli(f"check net.yaml --precision plan.yaml --budget {limit}").status == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--budget 3", "--budget 3: expected KEY=VALUE (as in min_digits=3)"),
        ("--budget min_digit=3", "did you mean 'min_digits'"),
        ("--budget min_digits=nan", "--budget min_digits=nan: `min_digits` must be a finite"),
        ("--budget max_abs_error=1,-1", "must be at least 0"),
        ("--budget layers.fc9.min_digits=1", "no layer matches 'fc9'"),
        ("--budget layers.fc1.min_digit=1", "did you mean 'fc1.min_digits'"),
        ("--min-digits 1 --output-kind logit", "--output-kind: `output_kind` must be 'values', "),
        ("--min-digits 1 --output-kind fc1=logits", "no floating-point output is named 'fc1'"),
    ],
)
def test_a_bad_option_is_exit_2(cli, option, message):
    result = cli(f"check net.yaml --dtype float16 {option}")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("in_file", "option", "expected"),
    [
        (None, (), {}),
        ("Logits", (), {"vector": "logits", "scores": "logits"}),
        ("logits", ["vector=embedding"], {"vector": "embedding", "scores": "logits"}),
        ({"scores": "logits"}, "values", {"vector": "values", "scores": "values"}),
        ({"scores": "values"}, {"scores": "logits"}, {"scores": "logits"}),
    ],
)
def test_output_kinds(in_file, option, expected):
    job = load_job({**HEADS, "output_kind": in_file}, output_kind=option)
    assert job.model.output_kinds == expected


def test_calibration_samples_are_read_and_protected(cli):
    np.savez("other.npz", np.full((5, 16), 3.0))
    before = Path("other.npz").read_bytes()
    samples = load_job("net.yaml", calibration="other.npz").model.calibration
    assert (samples.read(0, samples.count)["input"] == np.full((5, 16), 3.0)).all()
    result = cli("analyze net.yaml --dtype int8 --calibration other.npz --dump other.npz")
    assert (result.status, Path("other.npz").read_bytes()) == (2, before)
    with pytest.raises(nnprec.UserError, match="calibration"):
        nnprec.analyze("net.yaml", dtype="int8", calibration=np.ones((5, 3)))


def test_fixed_point_storage_with_no_dtype_is_not_taken_for_ap_fixed(cli):
    """ap_fixed truncates and wraps. Only a binary point outside the word keeps this spelling."""
    check = "check net.yaml --set storage=fixed<8,-1> --min-digits 2"
    text = cli(check).out
    assert "Failed: fixed<8,-1>" in text and "ap_fixed" not in text and "--dtype" not in text
    [run] = cli(f"{check} --json").json["runs"]
    assert run["precision"]["overflow"] == "saturate"
    remedy = " ".join(f"--set {setting}" for setting in run["remedy"]["settings"])
    [remedied] = cli(f"{check} {remedy} --json").json["runs"]
    assert remedied["output"]["digits"] == pytest.approx(run["remedy"]["digits"], abs=1e-9)


def test_a_glob_under_layers_is_never_read_as_a_key():
    model = {"input": 4, "layers": [{"type": "tanh", "name": "block.attention"}]}
    settings = {"layers": {"block.attention": "float32"}}
    [run] = nnprec.analyze(model, dtype="float16", set=settings, device="cuda:0", samples=4).runs
    assert run.output.storage == "float32"
