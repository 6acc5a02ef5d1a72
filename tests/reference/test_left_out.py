"""What the figures leave out: masked inner values, padding and impossible classes. No more."""

import ml_dtypes
import numpy as np
import pytest

import nnprec
from tests.frontends.onnx.building import normal, parse, save
from tests.networks import dense, run_of, write

LOWEST = np.finfo(np.float32).min


def digits(values, exact):
    return -np.log10(np.linalg.norm(values - exact) / np.linalg.norm(exact))


def test_an_output_of_minus_infinity_is_no_mask(tmp_path):
    path = write(tmp_path, [dense(2, weight=[[1000, 500], [1, 2]], bias=[-2e8, 3])], shape=2)
    verdict = nnprec.check(path, dtype="float16", min_digits=3)
    assert not verdict.passed
    assert verdict.runs[0].output.nonfinite_samples == verdict.samples
    assert nnprec.plan(path, min_digits=3).plan.layers["dense1"] == "float32"


@pytest.mark.parametrize("second", ["sigmoid", "softmax", "logsumexp"])
def test_an_output_is_judged_though_it_also_feeds_an_exponential(tmp_path, second):
    layers = [
        dense(2, name="price", weight=[[1, 2], [3, 1]], bias=[-9e4, 0]),
        {"type": second, "name": "p"},
    ]
    path = write(tmp_path, layers, shape=2, outputs=["price", "p"])
    assert not nnprec.check(path, dtype="float16", min_digits=1).passed


def test_an_inner_value_with_one_live_path_is_not_masked(tmp_path):
    mask = {"type": "add", "name": "masked", "constant": [0, 0, -5e4]}
    scaled = {"type": "mul", "name": "scaled", "constant": 0.5, "inputs": ["masked"]}
    layers = [mask, {"type": "softmax", "name": "p"}, scaled]
    both = run_of(write(tmp_path, layers, shape=3, outputs=["p", "scaled"]), "float16")
    alone = run_of(write(tmp_path, layers[:2], shape=3), "float16")
    assert both.layers[1].left_out == {}
    assert alone.layers[1].left_out == {"masked": 256}


@pytest.mark.parametrize("constant", [-1e4, -1e9, LOWEST])
@pytest.mark.parametrize(
    "masking",
    [
        "m = Mul(flags, big) s = Add(x, m)",
        "m = Mul(flags, plus) s = Sub(x, m)",
        "c = Greater(flags, zero) s = Where(c, big, x)",
        "m = Mul(flags, big) t = Transpose <perm = [0, 2, 1]> (m) "
        "u = Transpose <perm = [0, 2, 1]> (t) s = Add(x, u)",
    ],
)
def test_masks_are_found_however_they_are_written(tmp_path, masking, constant):
    text = (
        f"(float[N,4,6] x, float[N,1,6] flags) => (float[N,4,6] y) {{ {masking} y = Softmax(s) }}"
    )
    constants = {"big": constant, "plus": -constant, "zero": 0}
    model = parse(text, **{name: np.float32(x) for name, x in constants.items()})
    x, flags = normal(16, 4, 6), (np.arange(6) >= np.arange(16)[:, None, None] % 5 + 2)
    report = nnprec.analyze(
        save(tmp_path, model), data={"x": x, "flags": flags * 1.0}, dtype="bf16"
    )
    scores = next(layer for layer in report.runs[0].layers if layer.name == "s")
    live = np.broadcast_to(~flags, x.shape)
    assert scores.left_out == {"masked": (~live).sum()}
    rounded = x.astype(ml_dtypes.bfloat16).astype(float)
    assert scores.digits == pytest.approx(digits(rounded[live], x[live]), abs=1e-6)
    assert "masked so that an exponential makes them 0" in " ".join(str(report).split())


def test_no_rule_alters_the_reference(tmp_path):
    path = save(
        tmp_path, parse("(double[N,8] a, double[N,8] b) => (double[N,8] y) { y = Add(a, b) }")
    )
    a, b = 1e35 * (1 + normal(2, 16, 8).astype(float) / 7)
    up, down = (
        nnprec.analyze(path, data={"a": sign * a, "b": sign * b}, dtype="float64")
        .runs[0]
        .output.digits
        for sign in (1, -1)
    )
    assert up == down < 17


def test_verify_judges_an_output_far_below_zero(tmp_path):
    layers = [{"type": "add", "constant": -1.7e9}, {"type": "mul", "constant": 1 / 64}]
    data = (1.7e9 + normal(64, 4) * 1e6).astype(np.float32)
    path, right = write(tmp_path, layers, data=data), (data - np.float32(1.7e9)) / np.float32(64)
    assert nnprec.verify(path, dtype="float32", outputs=right).passed
    wrong = np.where(right < -1000, right * 60, right)
    assert not nnprec.verify(path, dtype="float32", outputs=wrong).passed


def test_verify_judges_log_densities_that_became_minus_infinity(tmp_path):
    square = {"type": "mul", "inputs": ["centred", "centred"]}
    layers = [dense(4, name="centred", weight=[[1]] * 4, bias=[0, 1, 2, 3]), square]
    layers += [{"type": "mul", "constant": -0.5}, {"type": "add", "constant": -2000}]
    layers[-1]["constant"] = [-0.9, -0.9, -0.9, -1200]
    data = normal(64, 1) * 40
    path = write(tmp_path, [*layers, "logsumexp"], data=data)
    scores = (data + np.float32([0, 1, 2, 3])) ** 2 * np.float32(-0.5) + np.float32(
        layers[-1]["constant"]
    )
    right = np.logaddexp.reduce(scores, 1, keepdims=True)
    assert 0.1 < (right < -1000).mean() < 0.4
    sound = nnprec.verify(path, dtype="float32", outputs=right)
    assert sound.passed
    assert sound.arrays[0].digits == pytest.approx(sound.arrays[0].expected_digits, abs=0.3)
    wrong = np.where(right < -1000, -np.inf, right)
    assert not nnprec.verify(path, dtype="float32", outputs=wrong).passed


def test_logits_leave_out_only_classes_that_are_impossible_in_both_runs(tmp_path):
    path = write(tmp_path, [{"type": "add", "constant": [0, 0, -1e9]}], shape=3)
    assert not nnprec.check(path, dtype="float16", min_digits=3).passed
    verdict = nnprec.check(path, dtype="float16", min_digits=3, output_kind="logits")
    assert verdict.passed
    assert verdict.runs[0].output.left_out == {"improbable": 256}
    clamped = nnprec.check(path, dtype="q4.12", min_digits=2, output_kind="logits")
    assert not clamped.passed  # -8 leaves the class a probability


SEQUENCES = """(float[N,6,6] x, int64[N,6] attention_mask) => (float[N,6,6] y, float[N,6] pooled) {
    shifted = Add(x, offset)
    flat = Reshape(shifted, rows)
    product = MatMul(flat, w)
    y = Reshape(product, sequences)
    pooled = ReduceMean <keepdims = 0> (x, one)
}"""


@pytest.fixture
def sequences(tmp_path):
    weights = {"w": np.eye(6, dtype=np.float32), "offset": np.float32(0)}
    model = parse(SEQUENCES, rows=[-1, 6], sequences=[-1, 6, 6], one=[1], **weights)
    mask = (np.arange(6) < np.arange(16)[:, None] % 4 + 2).astype(np.int64)
    return save(tmp_path, model), normal(16, 6, 6), mask


def test_padding_is_left_out_of_sequences_and_not_of_a_pooled_vector_as_long(sequences):
    path, x, mask = sequences
    x[mask == 0] *= 1000
    y, pooled = (
        nnprec.analyze(path, data={"x": x, "attention_mask": mask}, dtype="fp16").runs[0].outputs
    )
    real = x[mask == 1]
    error = real.astype(np.float16).astype(float) - real
    assert y.left_out == {"padding": 6 * (mask == 0).sum()}
    assert y.digits == pytest.approx(digits(real + error, real), abs=1e-6)
    assert y.max_abs_error == np.abs(error).max()
    assert y.rms_error == pytest.approx(np.sqrt((error**2).mean()))
    assert pooled.left_out == {}


def test_padding_must_still_be_finite(sequences):
    path, x, mask = sequences
    x[0, 5, 0] = 1e5
    run = nnprec.analyze(path, data={"x": x, "attention_mask": mask}, dtype="fp16").runs[0]
    assert run.outputs[0].nonfinite_samples == 1


def test_a_mask_of_only_zeros_leaves_nothing_out(sequences):
    path, x, mask = sequences
    run = nnprec.analyze(path, data={"x": x, "attention_mask": mask * 0}, dtype="fp16").runs[0]
    assert run.outputs[0].left_out == {}


def test_an_encoder_s_mask_does_not_pad_a_decoder_as_long(tmp_path):
    text = """(float[N,6,8] x, int64[N,6] attention_mask, float[N,6,8] decoded)
    => (float[N,6,8] y, float[N,6,8] encoded) {
        encoded = Tanh(x)
        keys = Transpose <perm = [0, 2, 1]> (encoded)
        scores = MatMul(decoded, keys)
        real = Cast <to = 9> (attention_mask)
        by_key = Unsqueeze(real, one)
        masked = Where(by_key, scores, fill)
        weights = Softmax(masked)
        y = MatMul(weights, encoded)
    }"""
    path = save(tmp_path, parse(text, one=[1], fill=np.float32(-np.inf)))
    mask = np.tile([1, 1, 1, 1, 0, 0], (4, 1))
    data = {"x": normal(4, 6, 8), "attention_mask": mask, "decoded": normal(4, 6, 8, seed=1)}
    y, encoded = nnprec.analyze(path, data=data, dtype="fp16").runs[0].outputs
    assert (y.left_out, encoded.left_out) == ({}, {"padding": 4 * 2 * 8})
