"""Failures that people hit: the wrong value, the right one, the cause, and a remedy that works."""

from pathlib import Path

import numpy as np
import pytest

import nnprec
from tests.networks import dense, mlp, run_of, write

LOGITS = Path(__file__).parents[3] / "shared/data/mnist-logits/logits.npy"
EVERY_STEP = "compute=storage"
NAN, INF = np.nan, np.inf


def layer(type, **keys):
    return {"type": type, "name": "it", **keys}


def norm(**keys):
    return layer("layer_norm", affine=False, **keys)


def naive(type):
    return layer(type, variant="naive")


def outcome(folder, layers, data, dtype, *settings, **keys):
    path = write(folder, layers, data=data, **keys)
    run = run_of(path, dtype, *settings, dump=folder / "dump.npz")
    with np.load(folder / "dump.npz") as dump:
        name = run.output.name
        return path, run, dump[f"simulated/{name}"][0], dump[f"reference/{name}"][0]


def errors(run):
    return [(f.code, f.layer) for f in run.findings if f.severity == "error"]


WIDE = layer("dense", units=1, bias=False, weight=[[4.25] * 2048])
SOFT = [0.2689414, 0.7310586, 0]
CENTRED = np.array([-3, -1, 1, 3]) / 8
FAILURES = {
    "a wide sum": ([WIDE, "relu", dense(2)], [8.0] * 2048, ["float16"], None, None, "overflow"),
    "its value": ([WIDE], [8.0] * 2048, ["float16"], [INF], [69632], "overflow"),
    "overflow inside a norm": (
        [norm()], [300, -300, 100, -100], ["float16", EVERY_STEP],
        [0] * 4, [1.3416408, -1.3416408, 0.4472136, -0.4472136], "overflow",
    ),
    "epsilon vanishes": (
        [norm(eps=1e-12)], [3] * 8, ["float16", EVERY_STEP],
        [NAN] * 8, [0] * 8, "constant_out_of_range",
    ),
    "one-pass variance": (
        [norm(variant="one_pass")], 7000.375 + CENTRED, ["float32", "order=sequential"],
        [NAN] * 4, CENTRED / (0.078125 + 1e-5) ** 0.5, "cancellation",  # the variance is -4
    ),
    "the same, summed pairwise": (
        [norm(variant="one_pass")], 7000.375 + CENTRED, ["float32"],
        CENTRED / 1e-5**0.5, CENTRED / (0.078125 + 1e-5) ** 0.5, "cancellation",  # it is 0
    ),
    "softmax without the shift": (
        [naive("softmax")], [95, 90, 0], ["float32"],
        [NAN, NAN, 0], [0.9933071, 0.0066929, 0], "overflow",
    ),
    "the same, downwards": (
        [naive("softmax")], [-200] * 4, ["float32"], [NAN] * 4, [0.25] * 4, "underflow",
    ),
    "beyond float64": (
        [naive("softmax")], [1000] * 4, ["float64"], [NAN] * 4, [0.25] * 4, "overflow",
    ),
    "beyond float64, downwards": (
        [naive("softmax")], [-1000] * 4, ["float64"], [NAN] * 4, [0.25] * 4, "underflow",
    ),
    "beyond the reference's float64": (
        [naive("softmax")], [1000] * 4, ["float32"], [NAN] * 4, [0.25] * 4, "overflow",
    ),
    "zeros from float64's own overflow": (
        [layer("rms_norm", affine=False)], [1e200, -1e200], ["float64"],
        [0, 0], [1, -1], "overflow",
    ),
    "log of a vanished probability": (
        [naive("log_softmax")], [0, -120], ["float32"], [0, -INF], [0, -120], "underflow",
    ),
    "a sum stops growing": (
        [layer("mean")], [0.75] * 10_000, ["float16", "accumulate=float16", "order=sequential"],
        [0.2048], [0.75], "stagnation",
    ),
    "the same in bfloat16": (
        [layer("mean")], [0.75] * 10_000, ["bfloat16", "accumulate=bfloat16", "order=sequential"],
        [0.0256], [0.75], "stagnation",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_reproduced_named_and_cured(tmp_path, name):
    layers, sample, precision, wrong, right, code = FAILURES[name]
    path, run, simulated, reference = outcome(tmp_path, layers, [sample], *precision)
    if wrong is not None:
        np.testing.assert_allclose(simulated, wrong, rtol=2e-3)
        np.testing.assert_allclose(reference, right, atol=1e-6)
    assert errors(run) == [(code, "it")]
    assert run.output.digits < 0.2
    assert run.output.predicted_digits is None
    assert run.output.beyond_first_order
    assert run.layers[1].error_share > 0.9
    if trial := run.findings[0].trial:
        cured = run_of(path, *precision, *trial.settings)
        assert cured.output.digits == pytest.approx(trial.digits, abs=0.01) or trial.digits > 14
        assert cured.output.digits > 2
        assert not errors(cured)
    else:
        assert "variant" in run.findings[0].remedy or precision == ["float64"]


def test_a_mask_constant_that_does_not_fit(tmp_path):
    layers = [
        {"type": "dense", "name": "scores", "units": 3, "bias": False,
         "weight": np.eye(3, 6).tolist()},
        {"type": "dense", "name": "flags", "units": 3, "bias": False, "inputs": ["input"],
         "weight": np.eye(3, 6, 3).tolist()},
        {"type": "mul", "name": "mask", "constant": -1e9},
        {"type": "add", "inputs": ["scores", "mask"]},
        "softmax",
    ]  # fmt: skip
    _, run, simulated, reference = outcome(tmp_path, layers, [[1, 2, 3, 0, 0, 1]], "float16")
    assert np.isnan(simulated).all()
    np.testing.assert_allclose(reference, SOFT, atol=1e-6)
    assert errors(run) == [("constant_out_of_range", "mask")]
    assert run.findings[0].trial.settings == ("clamp_constants=true",)
    assert run.findings[0].trial.digits > 3


@pytest.mark.parametrize(("last", "kind"), [("softmax", "values"), ("log_softmax", "logits")])
@pytest.mark.parametrize(
    "mask",
    [
        {"type": "add", "constant": [0, 0, -1e9]},
        {"type": "dense", "units": 3, "weight": np.eye(3).tolist(), "bias": [0, 0, -1e9]},
    ],
)
def test_a_harmless_mask_passes_and_hides_no_live_value(tmp_path, mask, last, kind):
    path = write(tmp_path, [mask, last], data=[[1.1, 2.2, 3.3]], output_kind=kind)
    run = run_of(path, "float16")
    assert {finding.severity for finding in run.findings} == {"info"}
    assert all(3 < layer.digits < 4.5 for layer in run.layers)
    assert all(3 < layer.predicted_digits < 4.5 for layer in run.layers)
    assert nnprec.check(path, dtype="float16", min_digits=3).passed


def test_a_large_negative_bias_is_no_mask(tmp_path):
    layers = [layer("dense", units=2, weight=[[1], [1]], bias=[0, -70_000])]
    run = run_of(write(tmp_path, layers, data=[[1.0]]), "float16")
    assert run.output.digits == 0
    assert errors(run) == [("constant_out_of_range", "it")]


def test_fp8_overflows_to_nan_or_saturates(tmp_path):
    _, run, simulated, _ = outcome(tmp_path, ["relu"], [[470.0]], "float8_e4m3fn")
    assert np.isnan(simulated)
    assert errors(run) == [("overflow", "input")]
    _, run, simulated, _ = outcome(tmp_path, ["relu"], [[470.0]], "e4m3fn", "overflow=saturate")
    assert simulated == 448
    assert (run.findings[0].code, run.findings[0].layer) == ("saturation", "input")


def test_an_overflow_that_changes_nothing_is_only_noted(tmp_path):
    run = run_of(write(tmp_path, [layer("gelu_tanh")], data=[[300.0]]), "float16", EVERY_STEP)
    assert [(f.code, f.severity) for f in run.findings] == [("overflow", "info")]


@pytest.mark.parametrize("dtype", ["q4.12", "q3.5"])
def test_fixed_point_saturates(tmp_path, dtype):
    run = run_of(write(tmp_path, mlp(8, 4), data=np.full((8, 4), 100.0)), dtype)
    assert errors(run)[0] == ("saturation", "input")


def test_one_zeroed_row_among_many_is_an_error(tmp_path):
    data = np.random.default_rng(0).normal(size=(50_000, 8))
    data[31_234] *= 500
    run = run_of(write(tmp_path, [norm()], data=data), "float16", EVERY_STEP)
    assert run.output.digits > 2
    assert run.output.nonfinite_samples == 0
    assert (run.output.worst_sample, run.output.worst_sample_digits) == (31_234, 0)
    assert errors(run) == [("overflow", "it")]


def test_a_vanishing_signal_is_an_underflow(tmp_path):
    layers = mlp(16, 16, 16, 16, 4, bias=False, init={"type": "normal", "std": 0.01})
    run = run_of(write(tmp_path, layers, shape=16), "float16")
    assert errors(run)[0][0] == "underflow"


def test_a_nan_that_the_reference_shares_is_invalid(tmp_path):
    run = run_of(write(tmp_path, [norm(eps=0), "relu"], data=[[1, 2], [3, 3]]), "float32")
    assert run.output.digits == 0
    assert errors(run) == [("invalid", "it")]


def test_low_headroom(tmp_path):
    layers = [layer("mul", constant=30_000), "relu"]
    run = run_of(write(tmp_path, layers, data=[[0.7, 1.1]]), "float16")
    assert [(f.code, f.severity, f.layer) for f in run.findings][:1] == [
        ("low_headroom", "warning", "it")
    ]


@pytest.mark.parametrize(
    ("width", "kind", "severity"),
    [(2, "values", "error"), (32, "values", "error"), (32, "embedding", "info")],
)
def test_a_small_feature_beside_a_large_one_is_lost(tmp_path, width, kind, severity):
    data = np.random.default_rng(0).uniform(1, 2, size=(32, width)) * 100
    data[:, 1] *= 1e-10
    run = run_of(write(tmp_path, ["relu"], data=data), "float16", output_kind=kind)
    assert run.output.digits > 3
    assert run.output.worst_feature_digits == 0
    assert ("feature_lost", severity) in [(f.code, f.severity) for f in run.findings]


def test_an_overflow_is_foreseen_without_measuring(tmp_path):
    path = write(tmp_path, [norm()], data=[[300, -300, 100, -100]])
    run = run_of(path, "float16", EVERY_STEP, measure=False)
    assert (run.output.digits, run.output.predicted_digits) == (None, None)
    assert run.output.beyond_first_order in ("range", "under_a_digit")
    assert errors(run) == [("overflow", "it")]


@pytest.mark.skipif(not LOGITS.exists(), reason="the published logits are not here")
@pytest.mark.parametrize(("variant", "overflows"), [("naive", 475), ("stable", 0)])
def test_the_published_count_of_log_sum_exp_overflows(tmp_path, variant, overflows):
    path = write(tmp_path, [layer("logsumexp", variant=variant)], data=np.load(LOGITS))
    run = run_of(path, "float16", EVERY_STEP, "order=sequential")
    assert run.output.nonfinite_samples == overflows
    assert errors(run) == [("overflow", "it")] * bool(overflows)
