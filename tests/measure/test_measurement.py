import numpy as np
import pytest

import nnprec
from tests.networks import SUITE, dense, mlp, run_of, write


@pytest.mark.parametrize("samples", [5, 300, 25_000])
def test_the_figures_follow_their_definitions(tmp_path, samples):
    path = write(tmp_path, [*mlp(8, 5, activation="tanh"), "softmax"], shape=6)
    run = run_of(path, "bfloat16", samples=samples, dump=tmp_path / "dump.npz")
    dump = np.load(tmp_path / "dump.npz")
    for layer in run.layers:
        found, truth = dump[f"simulated/{layer.name}"], dump[f"reference/{layer.name}"]
        error, size = np.linalg.norm(found - truth, axis=1), np.linalg.norm(truth, axis=1)
        assert layer.digits == pytest.approx(
            -np.log10(np.linalg.norm(error) / np.linalg.norm(size))
        )
        worst = -np.log10((error / np.maximum(size, np.median(size))).max())
        assert layer.worst_sample_digits == pytest.approx(
            worst, abs=1e-9 if samples < 1e4 else 0.01
        )
        assert layer.lost_digits == pytest.approx(max(run.format_digits - layer.digits, 0))
        assert (layer.digits_interval is None) == (layer.digits_stderr is None) == (samples < 8)
    features = np.linalg.norm(found - truth, axis=0) / np.linalg.norm(truth, axis=0)
    assert run.output.worst_feature_digits == pytest.approx(-np.log10(features.max()))
    assert run.output.agreement == pytest.approx((found.argmax(1) == truth.argmax(1)).mean())


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_digits_do_not_depend_on_scale(tmp_path, scale):
    data = np.random.default_rng(0).normal(size=(64, 16))
    layers = [dense(8, bias=False)]
    plain, scaled = (run_of(write(tmp_path, layers, data=data * s), "float64") for s in (1, scale))
    assert scaled.output.digits == pytest.approx(plain.output.digits, abs=0.05)
    assert scaled.output.predicted_digits == pytest.approx(plain.output.digits, abs=0.05)


def test_the_interval_covers_the_large_sample_value(tmp_path):
    random = np.random.default_rng(0)
    weights = {
        "a.weight": random.normal(size=(16, 12)) / 3,
        "b.weight": random.normal(size=(2, 16)),
    }
    layers = [dense(16, "tanh", name="a", bias=False), dense(2, name="b", bias=False)]
    path = write(tmp_path, layers, shape=12, weights=weights)
    truth = run_of(path, "float16", samples=100_000, seed=1000).output.digits
    intervals = [run_of(path, "float16", seed=seed).output.digits_interval for seed in range(100)]
    assert sum(low <= truth <= high for low, high in intervals) >= 90


def test_threads_change_nothing(tmp_path, monkeypatch):
    path = write(tmp_path, **SUITE["pre-norm"](), input={"noise": {"std": 1e-4}})
    reports = []
    for threads in "13":
        monkeypatch.setenv("NNPREC_THREADS", threads)
        options = {"dtype": "float16,int8", "set": "rounding=stochastic", "samples": 2500}
        reports.append(nnprec.analyze(path, **options))
    assert reports[0] == reports[1]


def test_bytes_count_parameters_and_the_results_that_are_alive_at_once(tmp_path):
    path = write(tmp_path, [dense(10, name="a"), dense(1, name="b")], shape=100)
    assert run_of(path, "float32").bytes == 4 * (1010 + 11 + 110)
    assert run_of(path, "float32", "layers.a=float16").bytes == 2 * 1020 + 4 * (11 + 100)
    assert run_of(path, "int8").bytes == 1010 + 4 * (11 + 11 + 110)  # a scale and a bias per unit
