"""Quantised inputs: what is measured against NumPy, and what is predicted against that."""

import pickle

import numpy as np
import pytest

import nnprec
from nnprec.frontends.job import load_job
from nnprec.report.assumptions import in_words
from tests.frontends.onnx.building import normal, parse, runtime, save
from tests.networks import dense, mlp, write
from tests.numerics.oracles import in_digits

PIXELS = {"bits": 8, "range": [0, 1]}


def analyze(data, layers=("identity",), dtype="float64", **keys):
    return nnprec.analyze({"input": keys, "layers": list(layers)}, data=data, dtype=dtype)


def digits_of(error, truth):
    return -np.log10(np.linalg.norm(error) / np.linalg.norm(truth))


def notes(report):
    return [note for note in map(in_words, report.assumptions) if "input.quantize" in note]


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape)


@pytest.mark.parametrize("seed", range(4))
def test_levels_by_feature_match_numpy(seed):
    random = np.random.default_rng(seed)
    bits, low = random.integers(3, 12, 3), random.uniform(-5, 0, 3)
    high = low + random.uniform(1, 9, 3)
    data = random.uniform(low, high, (50, 4, 3, 3)).swapaxes(1, 3)
    expected = np.empty_like(data)
    for i in range(3):
        levels = np.linspace(low[i], high[i], 2 ** bits[i])
        expected[:, i] = levels[abs(data[:, i, ..., None] - levels).argmin(-1)]
    report = analyze(data, quantize={"bits": bits, "range": np.stack([low, high], 1)})
    (run,) = report.runs
    assert run.output.digits == pytest.approx(digits_of(expected - data, data), abs=1e-9)
    assert run.output.predicted_digits == pytest.approx(run.output.digits, abs=0.05)
    assert (run.sources[0].source, notes(report)) == ("noise", [])


def test_significant_digits_match_decimal():
    data = np.random.default_rng(0).lognormal(0, 0.5, (2000, 2))
    expected = np.stack([in_digits(data[:, 0], 3), in_digits(data[:, 1], 4)], 1)
    output = analyze(data, quantize={"significant_digits": [3, 4]}).runs[0].output
    assert output.digits == pytest.approx(digits_of(expected - data, data), abs=1e-9)
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.03)


def test_noise_comes_before_the_levels():
    """So noise far below a step is rounded away, and does not add to the error."""
    data = np.full((100, 4), 0.3)
    output = analyze(data, quantize={"step": 1}, noise=0.02).runs[0].output
    assert output.max_abs_error == pytest.approx(0.3)


@pytest.mark.parametrize(
    "keys",
    [
        {"quantize": {"step": 0.01}},
        {"quantize": {"significant_digits": 2}},
        {"quantize": {"bits": 8, "range": [-6, 6]}, "noise": 0.02},
        {"quantize": {"bits": 12, "range": [-3, 3]}},
        {"quantize": {"bits": 10, "range": [-3, 3]}, "noise": {"relative": 0.02}},
        {"quantize": {"step": [0.1, *[0.001] * 7]}, "noise": [0, *[0.01] * 7]},
    ],
    ids=str,
)
def test_the_prediction_agrees_with_the_measurement(keys):
    data = np.random.default_rng(0).normal(size=(1000, 8))
    run = analyze(data, mlp(32, 4, activation="tanh"), "float32", **keys).runs[0]
    for layer in run.layers:
        assert layer.predicted_digits == pytest.approx(layer.digits, abs=0.05)


def test_clipping_is_measured_and_announced():
    data = np.random.default_rng(0).uniform(0.1, 0.9, (200, 2))
    data[:10, 1] = 1.5
    report = analyze(data, quantize=PIXELS)
    assert report.runs[0].output.max_abs_error == pytest.approx(0.5)
    assert notes(report) == [
        "5% of the values of feature 1 in the input are clipped by the range of `input.quantize`."
    ]


@pytest.mark.parametrize(
    ("data", "quantize", "step", "dtype"),
    [
        ((pixels(300, 3, 8) / 255).astype("f4"), PIXELS, 1 / 255, "float32"),
        ((pixels(300, 24) / 255).astype("f2"), PIXELS, 1 / 255, "float32"),
        ((pixels(1, 8000) / 255).astype("f4"), PIXELS, 1 / 255, "float32"),
        (pixels(300, 24).astype("u1"), {"bits": 8, "range": [0, 255]}, 1, "bfloat16"),
        (pixels(300, 24) * (pixels(300, 24) > 200), {"bits": 8, "range": [0, 255]}, 1, "float32"),
        ((pixels(300, 24) + 300) / 100, {"significant_digits": 3}, 0.01, "float64"),
    ],
    ids=["float32", "float16", "one sample", "levels that the format holds", "sparse", "typed"],
)
def test_samples_on_the_grid_err_by_a_twelfth_of_the_squared_step(data, quantize, step, dtype):
    report = analyze(data, dtype=dtype, quantize=quantize)
    output = report.runs[0].output
    assert output.rms_error == pytest.approx(step / 12**0.5, rel=0.02)
    assert output.max_abs_error <= step * 0.5001
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.02)
    assert notes(report) == [
        "The values of the input already lie on the grid of `input.quantize`, "
        "so the true values were taken to be uniform within half a step of them."
    ]


@pytest.mark.parametrize("steps", [0.05, 0.3, 1, 3])
def test_noise_on_saturated_pixels_is_predicted(steps):
    data = pixels(400, 50).clip(100, 155) - 100
    quantize = {"bits": 6, "range": [0, 63]}
    output = analyze(data, quantize=quantize, noise=steps).runs[0].output
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.03)


def test_a_black_background_gives_a_sum_no_bias():
    layer = dense(1, weight=[[1] * 200], bias=[100])
    output = analyze(np.zeros((1000, 200)), [layer], quantize=PIXELS).runs[0].output
    assert output.rms_error == pytest.approx((200 / 12) ** 0.5 / 255, rel=0.07)
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.03)


def test_only_features_on_their_grid_are_moved(tmp_path):
    """Not those that merely stay near one level, nor an exact 0 in significant digits."""
    random = np.random.default_rng(0)
    columns = [in_digits(random.normal(size=99), 2), random.normal(size=99), np.full(99, 5.001)]
    data = np.stack(columns, 1)
    data[:5, 0] = 0
    path = write(tmp_path, ["relu"], data=data, input={"quantize": {"significant_digits": 2}})
    model = load_job(path).model
    truth = model.samples.read(0, 99)["input"]
    np.testing.assert_array_equal(truth != data, (data != 0) & [True, False, False])
    np.testing.assert_array_equal(in_digits(truth[:, 0], 2), data[:, 0])
    assert "feature 0 in the input already lie" in notes(model)[0]


def test_a_few_filled_in_values_do_not_hide_the_grid():
    data = pixels(2000, 2) / 255
    data[::50] = 0.5007
    output = analyze(data, quantize=PIXELS).runs[0].output
    assert output.rms_error == pytest.approx(1 / 255 / 12**0.5, rel=0.03)


def test_a_black_background_does_not_make_a_grid():
    data = np.random.default_rng(0).random((2000, 2)) * (pixels(2000, 2) < 12)
    report = analyze(data, quantize=PIXELS)
    output, error = report.runs[0].output, np.round(data * 255) / 255 - data
    assert output.digits == pytest.approx(digits_of(error, data), abs=1e-9)
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.04)
    assert not notes(report)


def test_true_values_depend_only_on_the_seed_and_the_place(tmp_path):
    path = write(tmp_path, ["relu"], data=pixels(50, 3) / 255, input={"quantize": PIXELS})
    samples, other = (load_job(path, seed=seed).model.samples for seed in (0, 1))
    whole = samples.read(0, 50)["input"]
    part = pickle.loads(pickle.dumps(samples.part(10, 40)))
    np.testing.assert_array_equal(part.read(17, 31)["input"], whole[17:31])
    assert (other.read(0, 50)["input"] != whole).all()


def test_threads_change_nothing(tmp_path, monkeypatch):
    keys = {"quantize": PIXELS, "noise": 1e-3}
    path = write(tmp_path, mlp(64, 4), data=pixels(5000, 32) / 255, input=keys)
    reports = []
    for threads in "13":
        monkeypatch.setenv("NNPREC_THREADS", threads)
        reports.append(nnprec.analyze(path, dtype="float16"))
    assert reports[0] == reports[1]


def test_the_fingerprint_is_that_of_the_samples_alone():
    data = pixels(20, 3) / 255
    assert analyze(data, quantize=PIXELS).fingerprint == analyze(data).fingerprint


def test_verify_leaves_the_levels_out():
    data = (pixels(200, 8) / 255).astype("f4")
    model = {"input": {"quantize": PIXELS}, "layers": [{"type": "mul", "constant": 3}]}
    right, wrong = (
        nnprec.verify(model, data=data, dtype="float32", outputs=outputs)
        for outputs in (data * 3, (data * 3).astype("f2").astype("f4"))
    )
    assert right.passed and not wrong.passed
    assert notes(right) == [
        "`input.quantize` is left out: the runtime is taken to have had the inputs without it."
    ]


def test_training_takes_the_quantised_inputs():
    data = np.random.default_rng(0).normal(size=(32, 2))
    model = {"layers": [dense(1)], "train": {"epochs": 3}}
    declared, by_hand = (
        nnprec.train({**model, "input": keys}, data=x, targets=data[:, :1], dtype="float64").runs
        for keys, x in (({"quantize": {"step": 0.5}}, data), ({}, np.round(data * 2) / 2))
    )
    assert declared == by_hand


@pytest.mark.parametrize("batch", ["N", 1, 4])
def test_onnx_features_are_a_sample_s_first_axis(tmp_path, batch):
    path = save(tmp_path, parse(f"(float[{batch},3,5] x) => (float[?,3,5] y) {{ y = Neg(x) }}"))
    data, steps = normal(400, 3, 5).astype(float), np.array([0.5, 0.01, 0.1])
    model = {"onnx": path, "input": {"quantize": {"step": steps}}}
    error = np.round(data / steps[:, None]) * steps[:, None] - data
    output = nnprec.analyze(model, data=data, dtype="float64").runs[0].output
    assert output.digits == pytest.approx(digits_of(error, data), abs=1e-9)


def test_integer_pixels_err_if_the_model_only_casts_them(tmp_path):
    text = """(uint8[N,4,3] x) => (float[N,3,4] y) {
        moved = Transpose<perm=[0,2,1]>(%s)
        y = Cast<to=1>(moved)
    }"""
    model = {"input": {"quantize": {"bits": 8, "range": [0, 255]}}}
    model["onnx"] = save(tmp_path, parse(text % "x"))
    output = nnprec.analyze(model, data=pixels(500, 4, 3), dtype="float32").runs[0].output
    assert output.rms_error == pytest.approx(12**-0.5, rel=0.02)
    save(tmp_path, parse((text % "twice").replace("moved =", "twice = Add(x, x) moved =")))
    with pytest.raises(nnprec.UserError, match="the inputs are integers"):
        nnprec.analyze(model)


def test_a_plan_for_erring_pixels_exports_a_model_that_takes_integers(tmp_path):
    text = """(uint8[N,4,3] x) => (float[N,3,2] y) {
        moved = Transpose<perm=[0,2,1]>(x)
        wide = Cast<to=1>(moved)
        y = MatMul(wide, w)
    }"""
    path, exported = save(tmp_path, parse(text, w=normal(4, 2))), tmp_path / "mixed.onnx"
    model = {"onnx": path, "input": {"quantize": {"bits": 8, "range": [0, 255]}}}
    nnprec.plan(model, min_digits=2, export=exported)
    data = {"x": pixels(20, 4, 3).astype("u1")}
    truth = runtime(path, data)["y"]
    assert 3 < digits_of(runtime(exported, data)["y"] - truth, truth) < 5


@pytest.mark.parametrize("layers", [["relu"], ["tanh"], [{"type": "dense", "units": 20}]])
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_the_dark_end_of_a_quantised_ramp_is_no_harm(layers, seed):
    x = np.linspace(0, 1, 1000) if seed is None else np.random.default_rng(seed).random(1000)
    model = {"input": {"shape": [1], "quantize": {"bits": 8, "range": [0, 1]}}, "layers": layers}
    verdict = nnprec.check(model, data=x[:, None], dtype="float32", min_digits=2)
    assert verdict.passed and not verdict.runs[0].findings


@pytest.mark.parametrize("width", [1, 30])
def test_samples_that_are_small_by_their_kind_are_still_wiped_out(width):
    x = np.random.default_rng(0).random((500, width))
    x[:20] *= 1e-3
    quantize = {"bits": 8, "range": [0, 1]}
    model = {"input": {"shape": [width], "quantize": quantize}, "layers": ["tanh"]}
    run = nnprec.analyze(model, data=x, dtype="float32").runs[0]
    assert run.findings[0].code == "input_error"
