"""Correct runs pass and mistakes do not, by a runtime that shares no code with ours."""

from dataclasses import replace

import numpy as np
import pytest

import nnprec
from tests.networks import dense, mlp, run_of, write
from tests.questions.verify.runtimes import (
    Network,
    Runtime,
    correct_runs,
    exact,
    mistaken_runs,
    network,
)


def small(samples=64, units=4, head=None, gain=1.0, inputs=24):
    random = np.random.default_rng(0)
    layers = [dense(16, name="fc1"), {"type": "tanh", "name": "act"}, dense(units, name="fc2")]
    weights = {
        "fc1.weight": random.normal(0, inputs**-0.5, (16, inputs)),
        "fc1.bias": random.normal(0, 0.1, 16),
        "fc2.weight": random.normal(0, gain / 4, (units, 16)),
        "fc2.bias": random.normal(0, 0.1, units),
    }
    layers += [{"type": head, "name": "head"}] if head else []
    return Network(layers, weights, random.normal(size=(samples, inputs)))


@pytest.fixture
def verify(tmp_path):
    def run(net, outputs, dtype="float16", **options):
        return nnprec.verify(net.save(tmp_path), dtype=dtype, outputs=outputs, **options)

    return run


def outcomes(report):
    return [array.outcome for array in report.arrays]


@pytest.mark.parametrize("seed", range(3))
def test_other_implementations_pass_and_mistakes_do_not(verify, seed):
    net, dtype = network(seed), ("float32", "float16", "bfloat16")[seed % 3]
    net = replace(net, data=net.data[:8])
    for name, y in correct_runs(net, dtype).items():
        report = verify(net, y, dtype)
        assert report.passed, (name, report.reason)
        tolerance = report.runs[0].output.tolerance
        allowed = np.maximum(tolerance.atol, tolerance.rtol * abs(exact(net)))  # as Polygraphy
        assert (abs(y - exact(net)) <= allowed).all(), name
    mistakes = mistaken_runs(net, dtype, seed)
    assert mistakes
    assert [name for name, y in mistakes.items() if verify(net, y, dtype)] == []


def test_digits_are_the_runtimes_own(verify):
    net = small()
    y, truth = Runtime("float16", rounds="steps")(net), exact(net)
    [array] = verify(net, y).arrays
    assert array.digits == pytest.approx(
        np.log10(np.linalg.norm(truth) / np.linalg.norm(y - truth))
    )


@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_min_digits_is_where_it_begins_to_reject(verify, factor):
    net = small()
    truth = exact(net)
    error = Runtime("float16")(net) - truth
    least = verify(net, truth + error).arrays[0].min_digits
    error *= factor * 10**-least * np.linalg.norm(truth) / np.linalg.norm(error)
    assert verify(net, truth + error).passed == (factor < 1)


def test_a_long_sum_may_have_any_order_unless_one_is_set(verify):
    net = small(samples=16, inputs=20_000)
    y = Runtime("float32", "sequential")(net)
    assert verify(net, y, "float32").passed
    assert outcomes(verify(net, y, "float32", set="order=blocked:128")) == ["too_large"]


def test_an_order_that_stagnates_excuses_nothing(tmp_path):
    x = np.random.default_rng(0).random((4, 10_000))
    path = write(tmp_path, ["mean"], data=x, precision={"accumulate": "float16"})
    report = nnprec.verify(path, dtype="float16", outputs=x.mean(1) * 1.02)
    assert outcomes(report) == ["too_large"]
    assert max(vars(report.runs[0].output.tolerance).values()) < 0.2


@pytest.mark.parametrize("units", [1, 8])
def test_one_bad_sample_among_many(verify, units):
    net = small(samples=20_000, units=units)
    y = Runtime("float16")(net)
    assert verify(net, y).passed
    y[12_345] += 0.02  # which hardly moves the digits
    [array] = verify(net, y).arrays
    assert (array.outcome, array.sample) == ("bad_sample", 12_345)
    assert array.digits > array.expected_digits - 0.1


def test_one_bad_value_in_a_wide_sample(verify):
    net = small(samples=2, units=20_000)
    y = Runtime("float16")(net)
    y[1, 777] += 0.03
    [array] = verify(net, y).arrays
    assert (array.outcome, array.sample) == ("bad_sample", 1)


@pytest.mark.parametrize("head", ["softmax", "sigmoid"])
def test_saturated_outputs_pass_and_hide_no_mistake(verify, head):
    net = small(samples=3000, units=3, head=head, gain=25)
    assert verify(net, Runtime("bfloat16", rounds="steps")(net), "bfloat16").passed
    wrong = replace(net, weights={**net.weights, "fc1.bias": np.zeros(16)})
    assert not verify(net, Runtime("bfloat16")(wrong), "bfloat16").passed


def test_equal_samples_are_no_more_evidence_than_one(verify):
    net = small(samples=1, units=1)
    many = replace(net, data=net.data.repeat(500, 0))
    limits = [verify(n, Runtime("float16")(n)).arrays[0].min_digits for n in (net, many)]
    assert limits[0] == pytest.approx(limits[1], abs=0.02)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_rejected(verify, value):
    net = small()
    y = Runtime("float16")(net)
    y[5, 1] = value
    [array] = verify(net, y).arrays
    assert (array.outcome, array.sample, array.digits) == ("nonfinite", 5, 0)


@pytest.mark.parametrize(
    ("dtype", "real", "stored"),
    [
        ("float16", "float32", "float32"),
        ("float16", "float32", "float16"),
        ("bfloat16", "float16", "float16"),
        ("float32", "float64", "float64"),
        ("float32", "float64", "float32"),
        ("tf32", "float32", "float32"),
    ],
)
def test_a_runtime_that_computed_in_a_wider_type_is_rejected(verify, dtype, real, stored):
    net = small()
    report = verify(net, Runtime(real)(net).astype(stored), dtype)
    assert outcomes(report) == ["too_accurate"]
    assert f"did not compute in {dtype}" in report.reason


def test_a_float16_model_run_in_float32_is_rejected(verify):
    """As ONNX Runtime does on a CPU. Its weights and inputs are exact, so they leave no trace."""
    net, stored = small(), Runtime("float16").stored
    net = Network(net.layers, {k: stored(x) for k, x in net.weights.items()}, stored(net.data))
    assert outcomes(verify(net, Runtime("float16", rounds="once")(net))) == ["too_accurate"]
    assert verify(net, Runtime("float16")(net)).passed


def test_a_last_layer_left_in_float32_is_a_fusion(verify):
    net = small(head="softmax", gain=0.3)
    logits = Runtime("float16").layers(net)["fc2"]
    assert verify(net, Runtime("float32").softmax(logits)).passed


def test_an_exact_network_is_not_too_accurate(tmp_path):
    x = np.arange(-40.0, 40).reshape(8, 10)
    path = write(tmp_path, ["relu"], data=x)
    assert nnprec.verify(path, dtype="float16", outputs=x.clip(0)).passed
    assert not nnprec.verify(path, dtype="float16", outputs=x.clip(0) + 0.1).passed


@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["all samples", "one sample"])
def test_a_dtype_that_breaks_the_network_vouches_for_nothing(tmp_path, rows):
    x = np.random.default_rng(0).normal(size=(500, 4))
    x[rows] *= 1000  # whose squares overflow, and leave zeros
    path = write(tmp_path, ["layer_norm"], data=x, precision={"compute": "storage"})
    run = nnprec.analyze(path, dtype="float16", dump=tmp_path / "dump.npz").runs[0]
    report = nnprec.verify(path, dtype="float16", outputs=tmp_path / "dump.npz")
    assert (report.passed, report.arrays[-1].outcome) == (False, "no_digits")
    assert "overflow" in str(report)
    assert (run.output.tolerance is None) == (run.output.digits < 1)


def test_the_first_layer_that_departs_is_named(verify):
    net = small()
    layers = Runtime("float16", narrow="act").layers(net)
    report = verify(net, dict(reversed(layers.items())))
    assert report.first_departure == "act"
    assert outcomes(report) == ["ok", "ok", "too_large", "too_large"]
    assert "first in act" in str(report)


def test_an_impossible_class_s_logit_may_be_anything_that_rules_it_out(tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float16)
    path = write(
        tmp_path,
        [{"type": "add", "name": "y", "constant": [0, 0, -1e9]}],
        data=x,
        output_kind="logits",
    )
    for masked, scale, passes in [
        (-np.inf, 1, True),
        (-65504, 1, True),
        (0, 1, False),
        (-1e9, 1.1, False),
    ]:
        y = np.column_stack([x[:, :2] * scale, np.full(32, masked)])
        assert nnprec.verify(path, dtype="float16", outputs=y).passed == passes


def test_measurement_noise_excuses_nothing(tmp_path):
    net = small()
    keys = {"data": net.data, "weights": net.weights, "input": {"noise": {"std": 0.01}}}
    path = write(tmp_path, net.layers, **keys)
    assert nnprec.verify(path, dtype="float16", outputs=Runtime("float16")(net)).passed
    assert not nnprec.verify(path, dtype="float16", outputs=Runtime("bfloat16")(net)).passed


@pytest.mark.parametrize(
    ("dtype", "setting"),
    [
        *((dtype, []) for dtype in ("float64", "tf32", "int8", "fp8", "mxfp8", "w4a16", "q8.12")),
        ("float16", ["rounding=toward_zero"]),
        ("bfloat16", ["rounding=stochastic"]),
        ("float16", ["compute=storage"]),
    ],
)
def test_every_kind_of_precision_takes_its_own_dump(tmp_path, dtype, setting):
    path = write(tmp_path, [*mlp(16, 4), "sigmoid"], shape=32)
    options = {"dtype": dtype, "set": setting, "samples": 32}
    nnprec.analyze(path, dump=tmp_path / "dump.npz", **options)
    nnprec.verify(path, outputs=tmp_path / "dump.npz", **options).assert_passed()
    dump = np.load(tmp_path / "dump.npz")
    y, truth = dump["simulated/sigmoid1"], dump["reference/sigmoid1"]
    assert not nnprec.verify(path, outputs=truth + 4 * (y - truth), **options).passed


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_tolerance_is_tight(tmp_path, dtype):
    net = small(samples=256)
    tolerance, truth = run_of(net.save(tmp_path), dtype).output.tolerance, exact(net)
    error = Runtime(dtype)(net) - truth
    assert np.allclose(truth + error, truth, **vars(tolerance))
    assert not np.allclose(truth + 8 * error, truth, **vars(tolerance))


def test_the_tolerance_of_one_value_does_not_rest_on_its_luck(tmp_path):
    for seed in range(12):
        random = np.random.default_rng(seed)
        x, w = random.normal(size=(2, 1, 200)).astype(np.float32)
        path = write(tmp_path, [dense(1, name="y", bias=False)], data=x, weights={"y.weight": w})
        tolerance = run_of(path, "float32").output.tolerance
        orders = np.cumsum(random.permuted(np.tile(x * w, (8, 1)), axis=1), 1)[:, -1]
        assert np.allclose(orders, x.astype(float) @ w.T, **vars(tolerance))
