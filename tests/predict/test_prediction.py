from functools import cache

import numpy as np
import pytest

import nnprec
from tests.networks import SUITE, dense, gaps, mlp, run_of, write

FOUR = "float64,float32,float16,bfloat16"
VARIED = ["deep sigmoid", "confident softmax", "post-norm", "cnn", "trained classifier"]


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    @cache
    def runs(name, dtypes, *settings):
        path = write(tmp_path_factory.mktemp("suite"), **SUITE[name]())
        return nnprec.analyze(path, dtype=dtypes, set=settings).runs

    return runs


def test_predictions_meet_measurements_on_healthy_networks(analysed):
    runs = [run for name in SUITE for run in analysed(name, FOUR)]
    found = [gap for run in runs for gap in gaps(run).values()]
    assert np.median(found) <= 0.03
    assert max(found) <= 0.15
    for run in runs:
        assert all(finding.severity != "error" for finding in run.findings)
        assert sum(layer.error_share for layer in run.layers) == pytest.approx(1)
        assert sum(source.share for source in run.sources) == pytest.approx(1)


@pytest.mark.parametrize(
    "precision",
    [
        ["tf32,fp8,mxfp8,mxfp6,mxfp4,nvfp4,int8,w4a16,e5m6,q8.8,float8_e4m3fn"],
        ["float64,float16", "rounding=toward_zero"],
        ["float32,bfloat16", "rounding=up"],
        ["float16", "rounding=stochastic"],
        ["float16", "rounding=nearest_away", "subnormals=flush", "overflow=saturate"],
        ["float16,bfloat16", "compute=storage", "order=sequential", "fma=false"],
        ["float16", "compute=storage", "order=pairwise", "rounding=down"],
    ],
    ids=" ".join,
)
def test_other_formats_and_modes_are_predicted_too(analysed, precision):
    runs = [run for name in VARIED for run in analysed(name, *precision)]
    assert max(gap for run in runs for gap in gaps(run).values()) <= 0.15


def test_one_value_is_one_draw_from_a_wide_interval(tmp_path):
    path = write(tmp_path, mlp(16, 1), shape=16)
    outputs = [run_of(path, "float32", samples=1, seed=seed).output for seed in range(20)]
    assert max(abs(y.digits - y.predicted_digits) for y in outputs) > 0.5
    assert (
        sum(y.predicted_interval[0] <= y.digits <= y.predicted_interval[1] for y in outputs) >= 17
    )


def test_a_miss_is_reported(tmp_path):
    """Equal terms make a dot product's roundings fall the same way, which no average foresees."""
    layers = [dense(8, weight=np.full((8, 250), 0.1).tolist(), bias=False)]
    data = np.random.default_rng(0).uniform(1, 2, (64, 1)).repeat(250, 1)
    run = run_of(write(tmp_path, layers, data=data), "float32")
    assert run.output.digits < run.output.predicted_interval[0]
    assert "model_mismatch" in [finding.code for finding in run.findings]


@pytest.mark.parametrize(("width", "samples"), [(8, 2), (2048, 32)])
def test_other_rounding_errors_move_the_measurement_and_not_the_prediction(
    tmp_path, width, samples
):
    random = np.random.default_rng(0)
    x = random.normal(size=(samples, width))
    measured, predicted = [], []
    for _ in range(5):
        nudged = x * random.normal(1, 2e-3, x.shape)
        path = write(tmp_path, mlp(width, 2, activation="tanh"), data=nudged)
        output = run_of(path, "float16").output
        measured.append(output.digits)
        predicted.append(output.predicted_digits)
    assert np.ptp(measured) > 0.03
    assert np.ptp(predicted) < np.ptp(measured) / 5


def test_the_prediction_does_not_depend_on_the_measurement(tmp_path):
    path = write(tmp_path, **SUITE["pre-norm"]())
    measured, alone = (run_of(path, "float16", measure=flag) for flag in (True, False))
    for key in ("predicted_digits", "noise_gain", "error_share"):
        assert [getattr(x, key) for x in alone.layers] == [getattr(x, key) for x in measured.layers]
    assert alone.output.digits is None


def test_noise_gain_is_the_jacobian_s(tmp_path):
    random = np.random.default_rng(0)
    first, second = random.choice([-1.0, 1.0], (10, 100)), random.choice([-1.0, 1.0], (1, 10))
    layers = [dense(len(w), weight=w.tolist(), bias=False) for w in (first, second)]
    report = nnprec.analyze(write(tmp_path, layers, shape=100), dtype="float32")
    gains = [layer.noise_gain for layer in report.runs[0].layers]
    assert gains == pytest.approx([1, 100, ((second @ first) ** 2).sum()], rel=0.1)
    assert (report.fan_in_rule.variance_gain, report.fan_in_rule.lost_digits) == (1000, 3)


def test_exact_inputs_have_no_noise_gain(tmp_path):
    run = run_of(write(tmp_path, mlp(4), data=np.ones((2, 3))), "float32")
    assert [layer.noise_gain for layer in run.layers] == [None, None]


def test_measurement_noise_is_a_source(tmp_path):
    path = write(tmp_path, ["relu"], data=np.ones((64, 64)), input={"noise": {"relative": 1e-3}})
    run = run_of(path, "float32")
    assert (run.output.digits, run.output.predicted_digits) == pytest.approx((3, 3), abs=0.02)
    assert (run.sources[0].source, run.sources[0].share) == ("noise", pytest.approx(1))


@pytest.mark.parametrize(
    "name", ["positive inputs", "leaky", "trained classifier", "trained regressor"]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shares_agree_with_rounding_one_layer_at_a_time(tmp_path, name, dtype):
    path = write(tmp_path, **SUITE[name]())
    run = run_of(path, dtype, samples=None if "trained" in name else 1024)
    variances = np.array([variance_from(path, run, layer.name, dtype) for layer in run.layers])
    shares = [layer.error_share for layer in run.layers]
    np.testing.assert_allclose(shares, variances / variances.sum(), atol=0.05)


def variance_from(path, run, name, dtype):
    """A narrow layer between wide ones also rounds what it reads, which the whole run charges
    to the layer before; so its own part is what it adds to the narrow layers before it."""
    names = [layer.name for layer in run.layers]
    samples = None if path.with_suffix(".npy").exists() else 1024

    def variance(narrow):
        rules = [f"layers.{layer}={dtype}" for layer in narrow]
        return 100.0 ** -run_of(path, "float32", *rules, samples=samples).output.digits

    upto = names.index(name)
    return max(variance(names[: upto + 1]) - variance(names[:upto]), 0)


def test_a_bias_loses_the_same_part_in_every_sample():
    """Every sum lies in [1, 2), where float16 keeps 1 + 0.3 of 2^-10 as 1 of it."""
    x = (np.random.default_rng(0).integers(1100, 1900, (64, 50)) / 1024).astype("f4")
    shift = {"type": "standardize", "mean": -1.3 / 1024, "std": 1}
    model = {"layers": [shift, "mean"], "input": {"data": x}}
    output = nnprec.analyze(model, dtype="float16", set="compute=storage").runs[0].layers[1]
    assert output.rms_error == pytest.approx(0.3 / 1024, rel=0.01)
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.005)


def test_terms_far_below_the_smallest_value_are_predicted_to_vanish(tmp_path):
    (path := tmp_path / "tiny.yaml").write_text(
        "input: {shape: 2, samples: 4, distribution: {type: normal, std: 1e-200}}\n"
        "layers: [{type: dense, units: 2, bias: false}]\n"
    )
    (run,) = nnprec.analyze(path, dtype="float32").runs
    assert run.output.digits == 0
    assert run.output.predicted_digits is None  # which reports give as under 1
