"""A baseline must come from the same samples."""

import json
from pathlib import Path

import numpy as np
import pytest

import nnprec

NORM = {"input": 16, "layers": ["layer_norm"]}
NEAR_30 = 30 + np.random.default_rng(0).normal(size=(32, 16))


def older(samples, sentence, seed=0):
    """As reports were written before they had a fingerprint."""
    run = {"dtype": "float16", "output": {"name": "layer_norm1", "digits": 1.0}}
    return {"samples": samples, "seed": seed, "assumptions": [sentence], "runs": [run]}


DRAWN = older(256, "Inputs were drawn from a normal distribution with mean 0 and std 1.")
READ = older(32, "Inputs were read from x.npy.")
PART = older(8, "Inputs were read from the first 8 of the 20 samples in x.npy.")


@pytest.fixture(autouse=True)
def files(net):
    Path("norm.yaml").write_text(json.dumps(NORM))
    np.save("x.npy", NEAR_30)
    np.save("copy.npy", NEAR_30)


def test_forgetting_the_data_is_exit_2_before_any_simulation(cli, study_raises):
    assert cli("analyze norm.yaml --dtype float16 --data x.npy --report base.json").status == 0
    check = "check norm.yaml --dtype float16 --set storage=bfloat16 --baseline base.json"
    assert cli(f"{check} --data copy.npy").status == 1
    study_raises(AssertionError())
    result = cli(check)
    assert result.status == 2
    assert "other samples: its inputs were read from x.npy, but these were drawn" in result.err
    np.save("x.npy", NEAR_30 - 30)
    assert "their values differ" in cli(f"{check} --data x.npy").err


@pytest.mark.parametrize(
    ("baseline", "options"),
    [(DRAWN, {}), (READ, {"data": "x.npy", "seed": 1}), (PART, {"data": "x.npy", "samples": 8})],
)
def test_an_older_baseline_opens(baseline, options):
    assert nnprec.check(NORM, dtype="float16", baseline=baseline, **options).passed


@pytest.mark.parametrize(
    ("baseline", "options", "difference"),
    [
        (DRAWN, {"seed": 1}, "drawn with the seed 0, and these with 1"),
        (DRAWN, {"samples": 32}, "it has 256, and this run has 32"),
        (DRAWN, {"data": np.ones((256, 16))}, "these were read from the arrays given"),
        (older(256, "Inputs were drawn from a uniform distribution from 0 to 1."), {}, "uniform"),
        (READ, {"samples": 32}, "these were drawn"),
        (READ, {"data": "copy.npy"}, "these were read from copy.npy"),
        (PART, {"data": "x.npy"}, "it has 8"),
    ],
)
def test_an_older_baseline_is_held_to_what_it_records(baseline, options, difference):
    with pytest.raises(nnprec.UserError, match=f"other samples: .*{difference}"):
        nnprec.check(NORM, dtype="float16", baseline=baseline, **options)


def test_a_new_baseline_has_its_origin_as_data():
    baseline = nnprec.analyze(NORM, dtype="float16", data="x.npy", samples=8).to_dict()
    origin = {"how": "read from", "what": "x.npy", "input": None, "part": [8, 32]}
    assert baseline["input_origins"] == [origin]
    with pytest.raises(nnprec.UserError, match=r"were read from x\.npy, but these were drawn"):
        nnprec.check(NORM, dtype="float16", baseline=baseline | {"assumptions": []})
