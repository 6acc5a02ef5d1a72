"""Errors in the user's units and a converter's fewest bits, against a network in plain NumPy."""

import numpy as np
import pytest

import nnprec
from nnprec.examples import example_text
from nnprec.questions.analyze import converter
from tests.frontends.onnx.building import normal, parse, save

LOW, HIGH = np.array([0.0, 20, -20, 0]), np.array([6000.0, 28, 20, 1])


class Motor:
    """Four sensors, and two outputs of different sizes."""

    def __init__(self, seed=0, includes_high=True):
        random = np.random.default_rng(seed)
        self.x, self.includes_high = random.uniform(LOW, HIGH, (200, 4)), includes_high
        self.w1 = random.normal(size=(6, 4)) / (HIGH - LOW) * [1, 0.1, 2, 0.01]
        self.b1 = -self.w1 @ (LOW + HIGH) / 2
        self.w2 = random.normal(size=(2, 6)) * [[1], [100]]

    def model(self, bits=12, **input):
        ranges = np.stack([LOW, HIGH], 1)
        quantize = {"bits": bits, "range": ranges, "includes_high": self.includes_high}
        layers = [
            {"type": "dense", "units": 6, "weight": self.w1, "bias": self.b1},
            "tanh",
            {"type": "dense", "name": "y", "units": 2, "weight": self.w2, "bias": False},
        ]
        return {"input": {"data": self.x, "quantize": quantize, **input}, "layers": layers}

    def converted(self, bits):
        columns = []
        for x, low, high, own in zip(self.x.T, LOW, HIGH, np.broadcast_to(bits, 4), strict=True):
            levels = np.linspace(low, high, 2**own, endpoint=self.includes_high)
            columns.append(levels[abs(x[:, None] - levels).argmin(1)])
        return np.stack(columns, 1)

    def errors(self, bits):
        exact, found = (
            np.tanh(x @ self.w1.T + self.b1) @ self.w2.T for x in (self.x, self.converted(bits))
        )
        return found - exact


def analyze(model, dtype="float64", **options):
    return nnprec.analyze(model, dtype=dtype, **options)


def prose(report):
    return " ".join(report.to_text().split())


def rms(values, axis=0):
    return np.sqrt(np.mean(np.square(values), axis))


@pytest.mark.parametrize("includes_high", [True, False])
def test_errors_by_input_and_by_output_match_numpy(includes_high):
    motor, bits = Motor(includes_high=includes_high), [8, 5, 10, 3]
    (run,) = analyze(motor.model(bits)).runs
    own, errors = motor.converted(bits) - motor.x, motor.errors(bits)
    assert run.input_rms_errors == pytest.approx(rms(own))
    assert run.input_digits == pytest.approx(np.log10(rms(motor.x) / rms(own)))
    assert run.output.feature_rms_errors == pytest.approx(rms(errors))
    assert run.output.feature_mean_errors == pytest.approx(errors.mean(0))
    assert run.output.feature_max_abs_errors == pytest.approx(abs(errors).max(0))


@pytest.mark.parametrize(("seed", "includes_high"), [(0, True), (1, False), (2, True)])
def test_the_bits_meet_the_budget_together_and_no_input_can_lose_one(seed, includes_high):
    motor, limits = Motor(seed, includes_high), [0.02, 3]

    def meets(bits):
        return bool((abs(motor.errors(bits)).max(0) <= limits).all())

    report = analyze(motor.model(4 + 4 * seed), budget={"max_abs_error": limits})
    found = report.runs[0].converter_bits
    assert meets(found.shared)
    assert not meets(found.shared - 1)
    assert meets(found.by_feature)
    assert min(found.by_feature) < max(found.by_feature) <= found.shared
    for fewer in found.by_feature - np.eye(4, dtype=int):
        assert fewer.min() == 0 or not meets(fewer)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_check_agrees_on_recorded_and_noisy_samples(dtype):
    motor = Motor()
    motor.x = motor.converted(10)
    options, noise = {"dtype": dtype, "min_digits": 2}, {"std": [1, 0.01, 0.01, 0]}
    bits = analyze(motor.model(10, noise=noise), **options).runs[0].converter_bits.by_feature
    assert nnprec.check(motor.model(bits, noise=noise), **options).passed
    for fewer in bits - np.eye(4, dtype=int):
        assert fewer.min() == 0 or not nnprec.check(motor.model(fewer, noise=noise), **options)


@pytest.mark.parametrize("keys", [{"noise": 1e-3}, {"quantize": {"significant_digits": 6}}])
def test_with_no_converter_one_spans_the_samples(keys):
    motor = Motor()
    model = motor.model() | {"input": {"data": motor.x, **keys}}
    report = analyze(model, min_digits=2)
    found = report.runs[0].converter_bits
    low, high = np.transpose(found.ranges)
    assert ((low <= motor.x) & (motor.x <= high)).all()
    assert (high - low < 1.2 * np.ptp(motor.x, 0)).all()
    assert (found.declared, found.spans_samples) == (None, True)
    assert "No converter is declared" in prose(report)
    model["input"]["quantize"] = {"bits": found.by_feature, "range": found.ranges}
    assert nnprec.check(model, dtype="float64", min_digits=2).passed


@pytest.mark.parametrize(
    ("input", "dtype", "obstacle"),
    [
        ({"noise": [0, 0, 1, 0]}, "float32", "noise"),
        ({"quantize": {"bits": 12, "range": [-20, 3000]}}, "float32", "range"),
        ({"noise": 1e-6}, "bfloat16", "arithmetic"),
    ],
)
def test_what_no_converter_can_mend_is_named(input, dtype, obstacle):
    report = analyze(Motor().model(**input), dtype, min_digits=3)
    found = report.runs[0].converter_bits
    assert (found.shared, found.by_feature, found.obstacle) == (None, None, obstacle)
    assert f"is met by no converter: the {obstacle}" in prose(report)


def test_each_dtype_has_its_own_bits():
    report = analyze(Motor().model(), ["float32", "float8_e4m3fn"], min_digits=2)
    assert [bool(run.converter_bits.shared) for run in report.runs] == [True, False]
    assert "no converter in float8_e4m3fn" in prose(report)
    assert "It is met in float32 with" in prose(report)


def test_many_inputs_get_one_width_and_few_rows():
    x = np.random.default_rng(0).uniform(size=(16, 1000))
    input = {"data": x, "quantize": {"bits": 4, "range": [0, 1]}}
    report = analyze({"input": input, "layers": ["identity"]}, budget="max_abs_error=1e-3")
    found = report.runs[0].converter_bits
    assert (found.shared, found.by_feature) == (9, None)  # 1 / 511 / 2 < 1e-3 < 1 / 255 / 2
    assert "992 others" in report.to_text()
    assert "input[999]" in report.to_text(everything=True)


def test_a_job_that_is_too_large_says_so(monkeypatch):
    monkeypatch.setattr(converter, "_SETTING_UP", 1e20)
    report = analyze(Motor().model(), min_digits=2)
    assert report.runs[0].converter_bits.obstacle == "effort"
    assert "too large to seek" in prose(report)


def test_several_inputs_in_a_fixed_batch(tmp_path):
    text = "(float[3,2] a, float[3,2] b) => (float[3,2] y) { c = Mul(b, w)  y = Add(a, c) }"
    model = {"onnx": save(tmp_path, parse(text, w=np.float32([0.01, 1])))}
    model["input"] = {"quantize": {"step": 0.01}}
    data = {"a": normal(20, 2), "b": normal(20, 2, seed=1)}
    (run,) = analyze(model, data=data, budget="max_abs_error=0.02").runs
    a, b = (np.round(x.astype(float), 2) - x for x in data.values())
    assert run.input_rms_errors == pytest.approx([*rms(a), *rms(b)], rel=1e-5)
    assert len(run.converter_bits.by_feature) == len(run.input_shares)


def test_the_files_budget_counts_and_an_idle_option_is_refused():
    model = Motor().model() | {"budget": {"min_digits": 2}}
    assert analyze(model).runs[0].converter_bits.shared
    assert analyze(model, measure=False).runs[0].converter_bits is None
    exact = {"input": 4, "layers": ["tanh"]}
    assert analyze(exact | {"budget": {"min_digits": 2}}).runs[0].converter_bits is None
    for given, options in [
        (exact, {"min_digits": 2}),
        (model, {"min_digits": 2, "measure": False}),
        (Motor().model(), {"budget": "max_lost_digits=1"}),
    ]:
        with pytest.raises(nnprec.UserError, match="only to find the fewest converter bits"):
            analyze(given, **options)


def test_includes_high_is_part_of_the_fingerprint_only_when_it_is_false(tmp_path):
    def fingerprint(key):
        text = example_text("sensor").replace("    bits: 12\n", f"    bits: 12\n    {key}\n")
        (tmp_path / "net.yaml").write_text(text)
        return analyze(tmp_path / "net.yaml", samples=4, measure=False).input_error

    assert fingerprint("") == fingerprint("includes_high: true") == "9d35ce937dc05640"
    assert fingerprint("includes_high: false") != fingerprint("")


def test_a_model_that_takes_no_batch_has_its_features_too(tmp_path):
    weights = np.float32([[1], [0.1], [4]])
    net = parse("(float[3] x) => (float[1] y) { y = MatMul(x, w) }", w=weights)
    model = {"onnx": save(tmp_path, net), "input": {"quantize": {"bits": 8, "range": [-5, 5]}}}
    (run,) = analyze(model, min_digits=2).runs
    assert run.input_shares == pytest.approx(np.ravel(weights**2) / (weights**2).sum(), abs=0.01)
    first, least, most = run.converter_bits.by_feature
    assert least < first <= most
