"""What `check`, `compare` and `plan` skip on a large model, forced on for small ones."""

import numpy as np
import pytest

import nnprec
from tests.networks import dense, mlp, write

NET = {"input": {"shape": 32, "samples": 64}, "layers": mlp(32, 32, 8)}
SKIPPED = "no causes were sought where a run is good enough"


@pytest.fixture
def as_large(monkeypatch):
    """Runs a command. Only `is_large` looks `affordable` up in that module."""

    def run(command, *args, **options):
        with monkeypatch.context() as patch:
            patch.setattr("nnprec.engine.effort.affordable", lambda *_: 0)
            return command(*args, **options)

    return run


def overflow(folder):
    data = np.random.default_rng(0).normal(size=(64, 8))
    data[5] *= 1e6
    return write(folder, mlp(8, 4), data=data)


def cancellation(folder):
    """In one sample, which the output's digits do not show. No value is out of range."""
    data = np.random.default_rng(0).normal(size=(512, 32))
    data[5] += 700
    return write(folder, [{"type": "layer_norm"}, dense(32)], data=data)


def lost_feature(folder):
    weight = np.random.default_rng(0).normal(size=(4, 8)) * [[1], [1], [1], [1e-9]]
    layers = [dense(4, name="fc", bias=False)]
    return write(folder, layers, shape=8, weights={"fc.weight": weight})


def misses(violations):
    return [(x.dtype, x.rule, x.layer, x.value) for x in violations]


def test_a_pass_has_the_same_digits_and_no_shares(as_large):
    full = nnprec.check(NET, dtype="float16", min_digits=2)
    quick = as_large(nnprec.check, NET, dtype="float16", min_digits=2)
    (run,), (full_run,) = quick.runs, full.runs
    assert quick.passed and run.output.digits == full_run.output.digits
    assert (run.sources, run.output.error_share, run.output.predicted_digits) == ([], None, None)
    assert full_run.sources and SKIPPED in quick.shortcuts and SKIPPED not in full.shortcuts


def test_a_miss_still_has_its_shares_and_its_blame(as_large):
    full = nnprec.check(NET, dtype="float16", min_digits=4)
    quick = as_large(nnprec.check, NET, dtype="float16", min_digits=4)
    assert not quick.passed and quick.violations == full.violations
    assert quick.runs[0].sources == full.runs[0].sources and SKIPPED not in quick.shortcuts


@pytest.mark.parametrize(
    ("network", "rule"),
    [(overflow, "overflow"), (cancellation, "cancellation"), (lost_feature, "feature_lost")],
)
def test_a_hazard_still_fails(as_large, tmp_path, network, rule):
    options = {"dtype": "float16", "min_digits": 1.5}
    full = nnprec.check(network(tmp_path), **options)
    quick = as_large(nnprec.check, network(tmp_path), **options)
    assert rule in {x.rule for x in quick.violations}
    assert misses(quick.violations) == misses(full.violations)
    if network is not overflow:  # the output's digits alone would have passed
        assert "min_digits" not in {x.rule for x in quick.violations}


def test_compare_keeps_its_choice_and_every_runs_shares(as_large):
    options = {"dtype": "float32,float16,bfloat16", "min_digits": 2.5}
    full, quick = nnprec.compare(NET, **options), as_large(nnprec.compare, NET, **options)
    assert quick.cheapest == full.cheapest == "float16" and quick.misses == full.misses
    assert [run.sources for run in quick.runs] == [run.sources for run in full.runs]
    assert SKIPPED in quick.shortcuts


@pytest.mark.parametrize(
    "options",
    [
        {"min_digits": 3.3, "dtype": "float16,float32"},
        {"min_digits": 2.4, "dtype": "bfloat16,float32"},
        {"max_bits": 7, "dtype": "q4_0,q8_0"},
    ],
)
def test_the_plan_is_the_same_and_has_no_shares(as_large, options):
    full, quick = nnprec.plan(NET, **options), as_large(nnprec.plan, NET, **options)
    assert quick.plan.layers == full.plan.layers and len(set(quick.plan.layers.values())) > 1
    assert not quick.runs[0].sources and SKIPPED in quick.shortcuts


def test_a_plan_still_avoids_a_hazard(as_large, tmp_path):
    path, out = cancellation(tmp_path), tmp_path / "plan.yaml"
    planned = as_large(nnprec.plan, path, dtype="float16,float32", min_digits=1.5, out=out)
    assert "float32" in planned.plan.layers.values()
    assert nnprec.check(path, precision=out, min_digits=1.5).passed


def test_an_untested_hazard_is_not_called_harmless(as_large, tmp_path):
    data = np.random.default_rng(0).normal(size=(64, 32)) * 5e-4
    path = write(tmp_path, [{"type": "layer_norm", "eps": 1e-9}], data=data)
    options = {"dtype": "float16", "set": "compute=float16", "min_digits": 0.5}
    full, quick = nnprec.check(path, **options), as_large(nnprec.check, path, **options)
    tested, untested = (
        next(x for x in report.runs[0].findings if x.code == "constant_out_of_range")
        for report in (full, quick)
    )
    assert quick.passed and tested.severity == "warning"
    assert "little" not in untested.message and "analyze" in untested.remedy


@pytest.mark.parametrize("shift", [-15, [0] + [-15] * 7])
def test_a_library_still_widens_the_tolerance_of_a_sigmoid_near_zero(tmp_path, as_large, shift):
    """Coarse operands hide nothing where the library's absolute error is as large as the values."""
    data = np.random.default_rng(0).normal(size=(64, 8)) + shift
    layers = [{"type": "sigmoid"}, dense(8, name="fc", bias=False)]
    weight = np.random.default_rng(1).normal(size=(8, 8)) * (np.arange(8) > 0)  # of the small ones
    path = write(tmp_path, layers, data=data, weights={"fc.weight": weight})
    options = {"dtype": "float32", "set": {"operands": "e8m5"}}

    (small,) = nnprec.analyze(path, **options).runs
    (large,) = as_large(nnprec.analyze, path, **options).runs

    assert large.output.tolerance == small.output.tolerance
    assert large.output.tolerance.atol > 2.0**-24
