"""Failures in places where they are easy to miss. None may pass the gate."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import nnprec
from tests.diagnose.test_findings import EVERY_STEP, errors, layer, naive, norm
from tests.networks import dense, run_of, write


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_a_large_factor_before_a_softmax_is_no_mask(tmp_path):
    data = normal(100, 4) / 100
    data[5, 1] = -50
    run = run_of(
        write(tmp_path, [layer("mul", constant=2000), "log_softmax"], data=data), "float16"
    )
    assert run.output.nonfinite_samples == 1
    assert errors(run) == [("overflow", "it")]


@pytest.mark.parametrize(
    ("last", "offset", "code"), [("logsumexp", -1000, "underflow"), ("softplus", 1000, "overflow")]
)
def test_a_large_network_s_reference_does_not_share_the_overflow(tmp_path, last, offset, code):
    layers = [dense(1500), dense(1500), dense(4), {"type": "add", "constant": offset}, naive(last)]
    path, dump = write(tmp_path, layers, data=normal(2, 1500)), tmp_path / "dump.npz"
    assert errors(run_of(path, "float32", dump=dump)) == [(code, "it")]
    np.testing.assert_allclose(np.load(dump)["reference/it"], offset, rtol=0.01)


def test_a_true_value_beyond_float64_does_not_match_infinity(tmp_path):
    path = write(tmp_path, [layer("mul", constant=1e200)], data=[[1e200, 1.0]])
    assert not nnprec.check(path, dtype="float64", min_digits=1).passed


@pytest.mark.parametrize("samples", [8, 9])
def test_a_fixed_batch_on_a_later_axis(tmp_path, samples):
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]),
        helper.make_node("Mul", ["t", "t"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 4, 3]) for name in "xy")
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y])), tmp_path / "m.onnx")
    data = normal(samples, 4, 3).astype(np.float32)
    data[-1, -1] = 1000
    run = run_of(tmp_path / "m.onnx", "float16", data=data)
    assert (run.output.nonfinite_samples, run.output.worst_sample) == (1, samples - 1)


def test_one_token_s_cancellation_beside_a_large_token(tmp_path):
    data = normal(16, 2, 4) * 7000
    data[7, 0] = 7000 + np.arange(4) / 4
    run = run_of(write(tmp_path, [norm(variant="one_pass")], data=data), "float32")
    assert errors(run) == [("cancellation", "it")]
    assert "two_pass" in run.findings[0].remedy


def test_an_overflow_behind_samples_that_are_worse_for_other_reasons(tmp_path):
    """Half of each output comes from a norm, and the other half from the plain input."""
    data = normal(200, 2, 8)
    data[:10, 0] += 150  # these lose over two digits to the input's rounding
    data[77, 0] *= 400
    scale = {"type": "mul", "constant": [[1], [0]], "name": "first"}
    rest = {"type": "mul", "constant": [[0], [20]], "name": "second", "inputs": ["input"]}
    layers = [norm(), scale, rest, {"type": "add", "inputs": ["first", "second"]}]
    run = run_of(write(tmp_path, layers, data=data), "float16", EVERY_STEP, "accumulate=float32")
    assert ("overflow", "it") in errors(run)


def test_a_zeroed_row_is_an_error_in_a_coarse_format_too(tmp_path):
    data = normal(500, 8)
    data[123] *= 400
    run = run_of(write(tmp_path, [norm()], data=data), "float8_e5m2", "compute=float16")
    assert errors(run) == [("overflow", "it")]


def test_a_fully_masked_row_loses_its_scores_against_every_reference_that_can_tell(tmp_path):
    """Exactly, a constant shift leaves a softmax as it is. In float32 it makes the row uniform."""
    lowest = float(np.finfo(np.float32).min)
    layers = [{"type": "add", "constant": [[0, 0, lowest], [lowest] * 3]}, "softmax"]
    data = normal(8, 2, 3)
    path = write(tmp_path, layers, data=data)
    powers = np.exp(data) * [[1, 1, 0], [1, 1, 1]]
    exact = powers / powers.sum(-1, keepdims=True)
    expected = -np.log10(np.linalg.norm(exact[:, 1] - 1 / 3) / np.linalg.norm(exact))
    for kind in ["auto", "double-double", "mpmath"]:
        assert run_of(path, "float32", reference=kind).output.digits == pytest.approx(
            expected, 1e-5
        )
    with pytest.raises(nnprec.UserError, match="float64 loses too many digits"):
        run_of(path, "float32", reference="float64")


def test_an_output_that_is_truly_zero_leaves_the_other_layers_their_digits(tmp_path):
    run = run_of(write(tmp_path, [dense(8), norm(), "mean"], shape=8), "float32")
    assert [round(layer.digits) for layer in run.layers] == [8, 7, 7, 0]


def test_a_remedy_reaches_a_layer_with_a_rule_of_its_own(tmp_path):
    path = write(tmp_path, [norm()], data=[[300, -300, 100, -100]])
    trial = run_of(path, "float16", "layers.it.compute=float16").findings[0].trial
    cured = run_of(path, "float16", "layers.it.compute=float16", *trial.settings)
    assert cured.output.digits == pytest.approx(trial.digits)
    assert cured.output.digits > 3


def test_one_zeroed_row_is_found_without_measuring(tmp_path):
    data = normal(2000, 8)
    data[1234] *= 500
    run = run_of(write(tmp_path, [norm()], data=data), "float16", EVERY_STEP, measure=False)
    assert errors(run) == [("overflow", "it")]


def test_no_share_is_invented_where_no_slope_reaches_the_output(tmp_path):
    layers = [dense(8, init={"type": "normal", "std": 1e4}), "tanh"]
    report = nnprec.analyze(write(tmp_path, layers, data=normal(8, 32)), dtype="nvfp4")
    assert report.runs[0].output.digits < 2
    assert not report.runs[0].sources
    assert "could not be attributed" in " ".join(str(report).split())
