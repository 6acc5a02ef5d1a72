"""Failures that people hit, each with its cause named and a remedy that works."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file

import nnprec
from tests.questions.train.by_hand import codes, dense, sgd, small_problem


def one_weight(value, *later):
    return [dense("w", 1, weight=[[value]], bias=False), *later]


def remedied(path, finding, **options):
    """The run with the finding's option added, as a user would add it."""
    name, value = shlex.split(finding.options[0])
    return nnprec.train(path, **{**options, name[2:].replace("-", "_"): value}).runs[0]


def test_gelu_at_300_has_the_right_value_and_a_nan_gradient(write):
    # The output is 300 and the target 299.5, so the loss passes back exactly 1.
    layers = one_weight(300, {"type": "gelu_tanh", "name": "act"})
    precision = {"dtype": "float16", "compute": "storage"}
    path = write(layers, [[1]], [299.5], precision=precision, optimizer=sgd(0.25), epochs=1)
    report = nnprec.train(path)
    run = report.runs[0]
    assert run.losses == report.reference.losses == [0.25]
    assert (run.layers[0].gradient_rms, run.layers[0].gradient_digits) == (1, 0)
    assert (run.outcome, run.final_loss) == ("diverges", None)
    [finding] = run.findings
    assert (finding.code, finding.severity, finding.layer) == ("overflow", "error", "act")
    assert remedied(path, finding).final_loss == 0.0625


def test_500_adam_steps_leave_a_bfloat16_weight_at_1(write, tmp_path):
    # A target this far away keeps the gradient at 1.
    layers = one_weight(1, {"type": "mul", "constant": 2**-11})
    path = write(layers, [[1]], [-1024], optimizer={"type": "adam", "lr": 1e-3}, epochs=500)
    saved = tmp_path / "saved.safetensors"
    run = nnprec.train(path, dtype="bfloat16", save=saved).runs[0]
    assert load_file(saved)["w.weight"] == 1
    assert run.layers[0].gradient_rms == pytest.approx(1, rel=1e-5)
    assert run.layers[0].lost_updates == 1
    assert codes(run) == ["lost_updates"]
    assert not remedied(path, run.findings[0], dtype="bfloat16", save=saved).findings
    assert load_file(saved)["w.weight"] == pytest.approx(0.5, abs=1e-4)


def test_adams_second_moment_underflows_float16(write):
    layers, x, y, weights = small_problem()
    path = write([*layers, {"type": "mul", "constant": 0.05}], x, y * 0.05, weights, epochs=300)
    run = nnprec.train(path, dtype="float16").runs[0]
    assert run.outcome != "learns"
    assert (run.findings[0].code, run.findings[0].severity) == ("underflow", "error")
    assert remedied(path, run.findings[0], dtype="float16").outcome == "learns"


def test_float16_adam_divides_by_zero_on_a_dead_input(write):
    x = np.c_[np.linspace(-2, 2, 9), np.zeros(9)]
    layers = [dense("fit", 1, weight=[[0.5, 0.5]], bias=False)]
    path = write(layers, x, 3 * x[:, 0], optimizer={"type": "adam", "lr": 0.1}, epochs=20)
    half, *others = nnprec.train(path, dtype="float16,bfloat16,float32").runs
    assert (half.outcome, half.diverged_in_epoch) == ("diverges", 1)
    [finding] = half.findings
    assert (finding.code, finding.severity, finding.layer) == ("underflow", "error", "fit")
    assert "eps of 1e-08" in finding.message
    others.append(remedied(path, finding, dtype="float16"))
    assert [(run.outcome, codes(run, "error")) for run in others] == [("learns", [])] * 3


def test_too_large_a_loss_scale_overflows_the_backward_pass(write):
    path = write(*small_problem(), optimizer=sgd(0.1), epochs=30, loss_scale=2**24)
    run = nnprec.train(path, dtype="float16").runs[0]
    assert (run.outcome, codes(run)) == ("diverges", ["exploding_gradient"])
    assert remedied(path, run.findings[0], dtype="float16").outcome == "learns"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_divergence_is_a_result(write, tmp_path, dtype):
    path = write(*small_problem(), optimizer=sgd(3), epochs=300)
    reports = [tmp_path / f"report.{ending}" for ending in ("md", "csv", "xml")]
    report = nnprec.train(path, dtype=dtype, save=tmp_path / "w.safetensors", report=reports)
    run = json.loads(report.to_json(), parse_constant=pytest.fail)["runs"][0]
    assert (run["outcome"], run["final_loss"], len(run["losses"])) == ("diverges", None, 300)
    assert run["findings"][0]["code"] == "exploding_gradient"
    assert "float64 diverges too" in report.to_text(width=200)
    assert not (tmp_path / "w.safetensors").exists()
    assert "Nothing was written" in report.assumptions[-1]


def test_an_overflow_hidden_in_a_norm_is_found(write):
    layers, x, y, _ = small_problem()
    layers = [dense("a", 6), {"type": "rms_norm", "name": "norm"}, layers[1]]
    precision = {"dtype": "float16", "compute": "storage"}
    path = write(layers, x * 500, y, precision=precision, optimizer=sgd(0.1), epochs=5)
    first = nnprec.train(path).runs[0].findings[0]
    assert (first.code, first.layer) == ("overflow", "norm")
    assert "overflow" not in codes(remedied(path, first))


def test_an_overflow_to_nan_is_named_with_its_size_and_place(write):
    """float8_e4m3fn has no infinity."""
    path = write(one_weight(30), [[30]], [0], optimizer=sgd(0.1), epochs=1)
    first = nnprec.train(path, dtype="float8_e4m3fn").runs[0].findings[0]
    assert (first.code, first.layer) == ("overflow", "w")
    assert first.message == (
        "The result reaches 900, past float8_e4m3fn's largest value, 448, "
        "in the forward pass at step 1"
    )


def test_a_division_by_a_vanished_norm_is_invalid(write):
    layers = one_weight(1, {"type": "rms_norm", "name": "norm", "eps": 1e-9})
    precision = {"dtype": "float16", "compute": "storage"}
    path = write(layers, [[1e-5]], [0], precision=precision, optimizer=sgd(0.1), epochs=1)
    first = nnprec.train(path).runs[0].findings[0]
    assert (first.code, first.layer) == ("invalid", "norm")
    assert "meets a zero or a negative value in float16" in first.message


def test_a_constant_that_does_not_fit_is_named(write):
    layers = one_weight(1, {"type": "add", "name": "shift", "constant": [1e6]})
    path = write(layers, [[1]], [0], optimizer=sgd(0.1), epochs=1)
    first = nnprec.train(path, dtype="float16").runs[0].findings[0]
    assert first.message.startswith("The constant shift.constant reaches 1e6, past float16's")
    assert first.options == ("--dtype bfloat16",)


def test_first_weights_that_do_not_fit_are_named(write):
    path = write(one_weight(1e6), [[1]], [0], optimizer=sgd(0.1), epochs=2)
    assert codes(nnprec.train(path, dtype="float16").runs[0]) == ["constant_out_of_range"]


def test_an_exact_fit_is_not_underflow(write):
    path = write(one_weight(1), [[1.0001]], [1], optimizer=sgd(0.1), epochs=2)
    run = nnprec.train(path, dtype="bfloat16").runs[0]
    assert run.layers[0].gradient_rms > 0
    assert run.layers[0].gradient_underflow == 0
    assert not run.findings


def test_the_share_of_gradients_that_underflow(write):
    x = np.array([[1, 1, 1, 2**-20]])
    path = write(
        [dense("w", 1, weight=[[0] * 4], bias=False)], x, [2**-10], optimizer=sgd(0), epochs=1
    )
    run = nnprec.train(path, dtype="float16").runs[0]
    assert run.layers[0].gradient_underflow == 0.25
    assert (
        nnprec.train(path, dtype="float16", loss_scale=64).runs[0].layers[0].gradient_underflow == 0
    )


def test_gradients_that_cancel_are_not_underflow(write):
    """The two errors round to +1 and -1, and their sum to 0."""
    path = write(one_weight(0), [[1], [1]], [1.0001, -1], optimizer=sgd(0.1), epochs=2)
    for run in nnprec.train(path, dtype="bfloat16,float16").runs:
        assert (run.layers[0].gradient_digits, run.layers[0].gradient_underflow) == (0, 0)
