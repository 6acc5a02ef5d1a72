"""Outlier channels that were planted in an attention's keys, and the remedies for a cache."""

import numpy as np
import pytest

import nnprec
from nnprec.diagnose.remedies.settings import Remedy, Setting
from nnprec.precision.keys import Precision

WIDTH = 64
DATA = np.random.default_rng(0).normal(size=(16, 12, WIDTH))
MODEL = {"input": {"data": DATA}, "layers": [{"type": "attention", "name": "attn", "heads": 2}]}


def weights(size, channels=(32 + 5, 32 + 20)):
    """A bias on the keys moves all of a query's scores alike, so the reference stays the same."""
    random, bias = np.random.default_rng(1), np.zeros((3, WIDTH))
    bias[1, channels] = size
    return {
        "attn.in_proj_weight": random.normal(size=(3 * WIDTH, WIDTH)) / 8,
        "attn.in_proj_bias": bias.ravel(),
        "attn.out_proj.weight": np.eye(WIDTH),
        "attn.out_proj.bias": np.zeros(WIDTH),
    }


def run_with(size, *settings):
    return nnprec.analyze(MODEL, weights=weights(size), dtype="float32", set=settings).runs[0]


@pytest.mark.parametrize(
    ("cache", "size", "remedy"),
    [
        ("int8", 50, "kv_cache={keys: storage, values: int8}"),
        ("q4_0", 20, "kv_cache={keys: q8_0, values: q4_0}"),
    ],
)
def test_outlier_channels_are_named_and_the_remedy_was_tried(cache, size, remedy):
    run = run_with(size, f"kv_cache={cache}")
    finding = run.findings[0]
    assert (finding.code, finding.layer) == ("outlier_channels", "attn")
    assert "head 1 of the cached keys" in finding.message
    assert "channels 5 and 20" in finding.message or "channels 20 and 5" in finding.message
    assert finding.trial.settings == (remedy,)
    after = run_with(size, f"kv_cache={cache}", remedy)
    assert after.output.digits == pytest.approx(finding.trial.digits)
    assert after.output.digits > run.output.digits + 0.5


@pytest.mark.parametrize(("cache", "size"), [("int8", 0), ("q4_0", 0), ("fp8-dynamic", 50)])
def test_none_is_named_where_no_channel_harms_another(cache, size):
    assert "outlier_channels" not in {x.code for x in run_with(size, f"kv_cache={cache}").findings}


def test_keys_that_overflow_an_unscaled_cache():
    (finding, *_) = run_with(500, "kv_cache=float8_e4m3fn").findings
    assert (finding.code, finding.severity, finding.layer) == ("overflow", "error", "attn")
    assert "cache" in finding.message and finding.trial.digits > 1
    assert all(setting.startswith("kv_cache=") for setting in finding.trial.settings)


@pytest.mark.parametrize(("dtype", "digits"), [("float32", 1.8), ("bfloat16", 4)])
def test_a_missed_budget_s_remedy_widens_the_cache(dtype, digits):
    options = {"weights": weights(0), "dtype": dtype, "min_digits": digits}
    verdict = nnprec.check(MODEL, set="kv_cache=q4_0", **options)
    settings = verdict.runs[0].remedy.settings
    assert not verdict and any("kv_cache" in setting for setting in settings)
    assert (dtype == "float32") == (settings == ("kv_cache=q8_0",))
    assert nnprec.check(MODEL, set=["kv_cache=q4_0", *settings], **options)


def test_a_remedy_for_one_part_is_tried_with_the_other_as_it_was():
    precision = Precision({"kv_cache": "q4_0"}, {"a": {"kv_cache": "{keys: storage}"}})
    tried = Remedy([Setting("kv_cache", "{values: q8_0}", "a")], "").applied(precision)
    assert tried.keys_for("a")["kv_cache"] == "{keys: storage, values: q8_0}"
