import json
from pathlib import Path

import numpy as np
import pytest

import nnprec


def test_the_api_gives_what_the_command_prints(cli):
    printed = cli("analyze net.yaml --dtype bf16 --set fma=false --seed 3 --json").json
    report = nnprec.analyze(Path("net.yaml"), dtype="bf16", set={"fma": False}, seed=3)
    assert report.to_dict() == printed
    assert str(report).startswith("bfloat16 (fma=false) keeps")


def test_arrays_in_and_files_out(net):
    stages = []
    report = nnprec.compare(
        "net.yaml",
        dtype=["float16", "float32"],
        data=np.ones((40, 16)),
        samples=9,
        min_digits=5,
        report="out.json",
        progress=lambda stage, done, total: stages.append(stage),
    )
    assert (report.samples, report.cheapest) == (9, "float32")
    assert json.loads(Path("out.json").read_text()) == report.to_dict()
    assert stages


def test_a_failed_check_fails_a_test_readably(net):
    nnprec.check("net.yaml", dtype="float32", min_digits=5).assert_passed()
    verdict = nnprec.check("net.yaml", dtype="float16", min_digits=5)
    assert not verdict
    with pytest.raises(AssertionError, match=r"(?s)^Failed: float16.*Most to\s+blame"):
        verdict.assert_passed()
    assert len(repr(verdict)) < 200


def test_mistakes_raise(net):
    with pytest.raises(nnprec.UserError, match="no budget"):
        nnprec.check("net.yaml", dtype="float16")
    with pytest.raises(TypeError, match="min_digit"):
        nnprec.check("net.yaml", dtype="float16", min_digit=3)


@pytest.mark.parametrize("option", [{"reference": "mpmath"}, {"dps": 60}])
def test_train_refuses_the_options_of_a_reference(net, option):
    with pytest.raises(nnprec.UserError, match="always the float64 run"):
        nnprec.train("net.yaml", **option)


@pytest.mark.parametrize(
    ("dtype", "keys", "said"),
    [
        ("tf32", {}, True),
        ("float16", {"layers.out": "tf32"}, True),
        ("tf32", {"rounding": "up"}, False),
        ("float32", {}, False),
    ],
)
def test_the_assumptions_say_where_tf32_rounds_ties_away(net, dtype, keys, said):
    assert ("ties away" in str(nnprec.analyze("net.yaml", dtype=dtype, set=keys))) == said
