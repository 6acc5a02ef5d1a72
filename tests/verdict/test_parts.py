"""Samples, features and labels that one norm would hide, and small values that are no loss."""

import ml_dtypes
import numpy as np
import pytest

import nnprec
from tests.diagnose.test_findings import errors
from tests.frontends.onnx.building import normal, parse, save
from tests.networks import dense, mlp, run_of, write


def rules(verdict):
    return {violation.rule for violation in verdict.violations}


@pytest.mark.parametrize("channels", [2, 40])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_lost_channel(tmp_path, channels, activation):
    weight, bias = normal(channels, 3, 1, 1), normal(channels)
    weight[0] *= 1e-9
    bias[0] *= 1e-9
    conv = {
        "type": "conv2d",
        "name": "c",
        "channels": channels,
        "kernel": 1,
        "activation": activation,
    }
    path = write(
        tmp_path, [conv], data=normal(16, 3, 5, 5), weights={"c.weight": weight, "c.bias": bias}
    )
    verdict = nnprec.check(path, dtype="float16", min_digits=2)
    assert rules(verdict) == {"feature_lost"}
    assert "Position 0 of axis 1" in verdict.violations[0].message
    assert verdict.runs[0].output.worst_feature_digits == 0
    assert nnprec.check(path, dtype="bfloat16", min_digits=2).passed


@pytest.mark.parametrize("tiny", [1, 116, 200])
@pytest.mark.parametrize(
    "layers", [[dense(8, bias=False)], mlp(16, 1, activation="tanh", bias=False)]
)
def test_tiny_samples_that_become_zeros(tmp_path, layers, tiny):
    data = normal(256, 8)
    data[-tiny:] *= 1e-9
    path = write(tmp_path, layers, data=data)
    verdict = nnprec.check(path, dtype="float16", min_digits=2)
    assert rules(verdict) == {"underflow"}
    assert verdict.runs[0].output.worst_sample >= 256 - tiny
    assert verdict.runs[0].output.worst_sample_digits < 1
    assert nnprec.check(path, dtype="bfloat16", min_digits=1).passed


@pytest.mark.parametrize(
    ("activation", "bias", "dtype"),
    [("gelu", -7, "float32"), ("gelu_tanh", -7, "float32"), ("sigmoid", -21, "float16"),
     ("softplus", -25, "float16"), ("silu", -25, "float16"), ("softmax", -25, "float16")],
)  # fmt: skip
def test_a_feature_in_an_activation_s_tail_is_switched_off(tmp_path, activation, bias, dtype):
    layers = [dense(3, activation, weight=np.diag([0.1, 1, 1]).tolist(), bias=[bias, 0, 0])]
    path = write(tmp_path, layers, shape=3)
    verdict = nnprec.check(path, dtype=dtype, min_digits=2.5)
    assert verdict.passed
    assert errors(verdict.runs[0]) == []


@pytest.mark.parametrize(
    "steps",
    [
        "n = Neg(z) e = Exp(n) d = Add(e, one) y = Reciprocal(d)",
        "e = Erf(z) a = Add(e, one) y = Mul(z, a)",
        "p = Sigmoid(z) y = Mul(p, x)",
    ],
)
def test_so_is_the_tail_of_an_activation_that_is_spelt_out(tmp_path, steps):
    text = f"(float[N,3] x) => (float[N,3] y) {{ z = Add(x, bias) {steps} }}"
    bias = -6 if "Erf" in steps else -20
    path = save(tmp_path, parse(text, bias=np.float32([bias, 1, 1]), one=np.float32(1)))
    assert nnprec.check(path, data=normal(64, 3) / 4, dtype="float16", min_digits=2.5).passed


def test_a_tail_that_is_scaled_up_to_matter_is_lost(tmp_path):
    first = np.arange(400) == 0
    layers = [{"type": "add", "constant": (first * -20).tolist()}, "sigmoid"]
    layers += [{"type": "mul", "constant": np.where(first, 1e4, 1).tolist()}] * 2
    verdict = nnprec.check(write(tmp_path, layers, shape=400), dtype="fp16", min_digits=1)
    assert "feature_lost" in rules(verdict)


def test_samples_in_a_sigmoid_s_tail_are_switched_off_however_many(tmp_path):
    path = write(tmp_path, [dense(1, "sigmoid", weight=[[10]], bias=[-20])], shape=1)
    assert errors(run_of(path, "float16")) == []


def test_a_dead_feature_of_a_normalised_embedding_is_no_error(tmp_path):
    gain = np.r_[1e-30, np.ones(31)]
    weights = {"n.weight": gain, "n.bias": gain / 10}
    path = write(tmp_path, [{"type": "layer_norm", "name": "n"}], shape=32, weights=weights)
    findings = run_of(path, "float16").findings
    assert ("feature_lost", "info") in [(finding.code, finding.severity) for finding in findings]
    assert nnprec.check(path, dtype="float16", min_digits=3).passed


@pytest.mark.parametrize("samples", [2, 64])
def test_a_wide_output_has_features_near_zero_by_chance(tmp_path, samples):
    data = 1 + normal(samples, 32) / 1000
    assert errors(run_of(write(tmp_path, [dense(300)], data=data), "bfloat16")) == []


def test_an_error_fails_only_a_budget_that_its_harm_misses(tmp_path):
    layers = [{"type": "mul", "constant": [1, 1, 3e-6]}]
    path = write(tmp_path, layers, shape=3)
    kept = run_of(path, "float16").output.worst_feature_digits
    assert 1.5 < kept < 2.5
    assert nnprec.check(path, dtype="float16", min_digits=kept - 0.1).passed
    assert nnprec.check(path, dtype="float16", budget={"max_abs_error": 0.1}).passed
    assert rules(nnprec.check(path, dtype="float16", min_digits=kept + 0.1)) == {"feature_lost"}


@pytest.fixture
def classifier(tmp_path):
    def make(offset):
        text = """(float[N,10] x) => (float[N,10] logits, int64[N] label) {
            logits = Add(x, offset)
            label = ArgMax <axis = 1, keepdims = 0> (logits)
        }"""
        return save(tmp_path, parse(text, offset=np.float32(offset)))

    return make


def bfloat16(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def test_labels_that_change(classifier):
    x = normal(256, 10) / 3
    agreement = (bfloat16(bfloat16(x) + 200).argmax(1) == x.argmax(1)).mean()
    options = {"data": x, "dtype": "bfloat16", "min_digits": 2.5}
    verdict = nnprec.check(classifier(200), **options)
    assert rules(verdict) == {"decision_flip"}
    assert verdict.runs[0].integer_outputs[0].agreement == pytest.approx(agreement)
    assert verdict.violations[0].blame == "logits"
    assert nnprec.check(
        classifier(200), **options, budget={"min_agreement": agreement - 0.01}
    ).passed
    assert not nnprec.check(classifier(200), **options, budget={"min_agreement": 0.85}).passed
    assert nnprec.check(classifier(0), **options).passed


@pytest.mark.parametrize("wrong", [lambda y: y * 0 - 7, lambda y: y * 0, lambda y: (y + 1) % 10])
def test_verify_allows_a_near_tie_only_the_labels_in_it(classifier, wrong):
    x = normal(256, 10) * 4
    logits = bfloat16(bfloat16(x) + 100)
    path, outputs = classifier(100), {"logits": logits, "label": logits.argmax(1)}
    assert nnprec.verify(path, data=x, dtype="bfloat16", outputs=outputs).passed
    outputs["label"] = wrong(outputs["label"])
    assert not nnprec.verify(path, data=x, dtype="bfloat16", outputs=outputs).passed


def test_an_image_is_held_to_its_digits_and_not_to_equal_pixels(tmp_path):
    text = """(float[N,64] x) => (float[N,64] p, uint8[N,64] image) {
        p = Sigmoid(x)
        scaled = Mul(p, top)
        image = Cast <to = 2> (scaled)
    }"""
    path, x = save(tmp_path, parse(text, top=np.float32(255))), normal(32, 64)
    options = {"data": x, "dtype": "bfloat16"}
    verdict = nnprec.check(path, **options, min_digits=2)
    assert verdict.passed
    assert verdict.runs[0].integer_outputs[0].agreement < 0.9
    p = bfloat16(1 / (1 + np.exp(-bfloat16(x))))
    image = bfloat16(p * 255).astype(np.uint8)
    assert nnprec.verify(path, **options, outputs={"p": p, "image": image}).passed
    assert not nnprec.verify(path, **options, outputs={"p": p, "image": image * 0}).passed


def test_absolute_errors_and_their_budget(tmp_path):
    data = normal(100, 2).astype(float) * [1, 1000]
    path, error = write(tmp_path, ["identity"], data=data), np.abs(data.astype(np.float16) - data)
    output = run_of(path, "float16").output
    assert output.max_abs_error == error.max()
    assert output.rms_error == pytest.approx(np.sqrt((error**2).mean()))

    def passes(limit):
        return nnprec.check(path, dtype="float16", budget={"max_abs_error": limit}).passed

    small, large = error.max(0)
    assert passes(large) and passes([small, large])
    assert not passes(large * 0.99) and not passes([small * 0.99, large])
    with pytest.raises(nnprec.UserError, match="3 limits are given"):
        passes([1, 1, 1])


@pytest.mark.parametrize(
    "budget",
    [
        {"max_abs_error": 1e-5},
        {"max_abs_error": 1e-3},
        {"min_worst_sample_digits": 3.3},
        {"min_agreement": 1},
    ],
)
def test_any_one_limit_is_a_budget_for_a_plan(tmp_path, budget):
    path, out = write(tmp_path, mlp(32, 32, 4), shape=16), tmp_path / "plan.yaml"
    assert nnprec.plan(path, budget=budget, out=out).plan
    assert nnprec.check(path, budget=budget, precision=out).passed


def test_static_scales_have_not_seen_the_samples_that_they_are_judged_on(tmp_path):
    data = np.sort(np.exp(2 * normal(8, 16).astype(float)), 0)
    path = write(tmp_path, [dense(16, bias=False, weight=np.eye(16).tolist())], data=data)

    def expected(seen):
        scale = seen.max() / 127
        error = np.clip(np.rint(data / scale), -128, 127) * scale - data
        return -np.log10(np.linalg.norm(error) / np.linalg.norm(data))

    report = nnprec.analyze(path, dtype="int8")
    assert report.runs[0].output.digits == pytest.approx(expected(data[:4]), abs=0.01)
    assert "first half" in report.assumptions[-1]
    assert errors(report.runs[0])[0][0] == "saturation"
    report = nnprec.analyze(path, dtype="int8", calibration=data[::-1])
    assert report.runs[0].output.digits == pytest.approx(expected(data), abs=0.01)
    assert "calibration data" in report.assumptions[-1]


def test_the_order_of_the_samples_does_not_move_the_prediction(tmp_path):
    data = normal(8, 16)
    data[-1] = data[0]
    apart, together = (
        run_of(write(tmp_path, mlp(32, 32, 4), data=x), "float16").output.predicted_digits
        for x in (data, np.roll(data, 1, 0))
    )
    assert apart == pytest.approx(together, abs=0.02)


def test_a_quantised_file_does_not_pass_as_exact(tmp_path):
    """Boxes in pixels and scores share a scale, so every score becomes 0."""
    text = """(float[N,5] x) => (float[N,5] y) {
        codes = QuantizeLinear(x, scale, zero) y = DequantizeLinear(codes, scale, zero)
    }"""
    path = save(tmp_path, parse(text, scale=np.float32(640 / 255), zero=np.uint8(0)))
    data = np.random.default_rng(0).uniform(size=(64, 5)) * [640, 640, 640, 640, 1]
    report = nnprec.analyze(path, data=data, dtype="declared")
    assert report.runs[0].output.digits < 3
    assert ("feature_lost", "y") in errors(report.runs[0])
    assert "quantised weights taken as exact" in str(report).splitlines()[0]
    with pytest.raises(nnprec.UserError, match="--original"):
        nnprec.check(path, data=data, dtype="declared", min_digits=5)


MASKED = """(float[N,6] x, bool[N,6] m) => (float[N,6] y) {
    up = Add(x, offset)
    down = Sub(up, offset)
    y = Where(m, fill, down)
}"""


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_live_values_beside_a_mask_that_moves(tmp_path, fill):
    data = {"x": normal(128, 6), "m": np.array([np.roll(np.arange(6) < 2, i) for i in range(128)])}
    lossy = save(tmp_path, parse(MASKED, offset=np.float32(3000), fill=np.float32(fill)))
    assert rules(nnprec.check(lossy, data=data, dtype="bfloat16", min_digits=2)) == {"feature_lost"}
    path = save(tmp_path, parse(MASKED, offset=np.float32(0), fill=np.float32(fill)))
    assert nnprec.check(path, data=data, dtype="bfloat16", min_digits=2).passed
    fill = max(fill, float(ml_dtypes.finfo(ml_dtypes.bfloat16).min))
    for sign in (1, -1):
        y = np.where(data["m"], fill, sign * data["x"]).astype(ml_dtypes.bfloat16)
        assert nnprec.verify(path, data=data, dtype="bfloat16", outputs=y).passed == (sign == 1)


LEVELS = """(float[N,6] x) => (float[N,6] a, uint8[N,6] y) {
    a = Identity(x)
    up = Add(a, offset)
    down = Sub(up, offset)
    squashed = Sigmoid(down)
    scaled = Mul(squashed, top)
    whole = Round(scaled)
    y = Cast <to = 2> (whole)
}"""


def levels(folder, offset, top):
    return save(folder, parse(LEVELS, offset=np.float32(offset), top=np.float32(top)))


def test_a_mask_of_zeros_and_ones_is_not_forgiven_a_level(tmp_path):
    verdict = nnprec.check(levels(tmp_path, 3000, 1), dtype="bfloat16", min_digits=2)
    assert rules(verdict) == {"decision_flip"}


@pytest.mark.parametrize(
    "budget", [{"max_abs_error": 2}, {"max_lost_digits": 0.5}, {"min_worst_sample_digits": 2}]
)
def test_pixels_are_held_to_every_limit(tmp_path, budget):
    assert nnprec.check(levels(tmp_path, 0, 255), dtype="bfloat16", budget=budget).passed
    verdict = nnprec.check(levels(tmp_path, 100, 255), dtype="bfloat16", budget=budget)
    assert [(each.rule, each.blame in ("up", "down")) for each in verdict.violations] == [
        (*budget, True)
    ]


def test_many_ties_excuse_no_impossible_label(tmp_path):
    text = """(float[N,10] x) => (float[N,10] y, int64[N] label) {
        y = Add(x, offset)
        label = ArgMax <axis = 1, keepdims = 0> (y)
    }"""
    path, x = save(tmp_path, parse(text, offset=np.float32(200))), normal(256, 10)
    y = x.astype(ml_dtypes.bfloat16) + ml_dtypes.bfloat16(200)
    outputs = {"y": y, "label": y.astype(float).argmax(1)}
    assert nnprec.verify(path, data=x, dtype="bfloat16", outputs=outputs).passed
    outputs["label"][5] = -7
    assert nnprec.verify(path, data=x, dtype="bfloat16", outputs=outputs).arrays[-1].sample == 5


@pytest.mark.parametrize("scale", [1, 2.0**-8, 2.0**-100])
def test_a_wide_sample_that_cancels_is_lost_at_any_scale(tmp_path, scale):
    weight, x = normal(256, 512) / 16, normal(32, 256)
    weight[1], x[5, :2] = -weight[0], (3003, 2997)
    x[5] *= scale
    text = "(float[N,256] x) => (float[N,512] y) { y = MatMul(x, w) }"
    (run,) = nnprec.analyze(save(tmp_path, parse(text, w=weight)), data=x, dtype="bfloat16").runs
    a, b = (each.astype(ml_dtypes.bfloat16).astype(float) for each in (x[5], weight))
    exact = x[5].astype(float) @ weight
    wanted = -np.log10(np.linalg.norm(a @ b - exact) / np.linalg.norm(exact))
    assert run.output.worst_sample_digits == pytest.approx(wanted, abs=0.02)


def test_a_wide_sample_whose_values_move_as_one_may_be_small_by_chance(tmp_path):
    weight, x = np.outer(normal(256), normal(64)), normal(400, 256)
    text = "(float[N,256] x) => (float[N,64] y) { y = MatMul(x, w) }"
    path = save(tmp_path, parse(text, w=weight))
    assert nnprec.check(path, data=x, dtype="bfloat16", min_digits=1.5).passed
