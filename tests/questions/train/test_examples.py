"""Each bundled training example does what its comment says."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import nnprec
from nnprec.examples import example_text
from tests.questions.train.by_hand import codes


@pytest.fixture
def example(tmp_path):
    def write(name, old="", new=""):
        text = example_text(f"train-{name}")
        assert old in text
        (tmp_path / "net.yaml").write_text(text.replace(old, new))
        return tmp_path / "net.yaml"

    return write


def test_momentum_gets_past_a_local_minimum(example):
    w = np.linspace(-2, 4, 60_001)[:, None]
    loss = np.mean((np.tanh(w * [1, 1, 1, 8]) - [0.9, 0.9, 0.9, -0.05]) ** 2, 1)
    local, lowest = loss[1:-1][(loss[1:-1] < loss[:-2]) & (loss[1:-1] < loss[2:])]
    assert (round(local, 2), round(lowest, 2)) == (0.59, 0.28)
    run = nnprec.train(example("momentum")).runs[0]
    assert (run.final_loss, run.outcome) == (pytest.approx(lowest, rel=1e-4), "learns")
    plain = nnprec.train(example("momentum", "momentum: 0.8", "momentum: 0")).runs[0]
    assert plain.final_loss == pytest.approx(local, rel=1e-4)


def test_a_line_off_the_origin_needs_a_bias(example, tmp_path):
    saved = tmp_path / "line.safetensors"
    assert nnprec.train(example("bias"), save=saved).runs[0].losses[2] < 1e-9
    assert [load_file(saved)[f"line.{k}"].item() for k in ("weight", "bias")] == pytest.approx(
        [2, 3]
    )
    without = nnprec.train(example("bias", "bias: true", "bias: false")).runs[0]
    assert without.final_loss == pytest.approx(6)


def test_deep_sigmoids_vanish_in_float16_and_scaling_helps_some(example):
    path = example("vanishing")
    report = nnprec.train(path, dtype="float16,bfloat16", epochs=3)
    run, wide = report.runs
    assert (run.findings[0].code, run.findings[0].layer) == ("vanishing_gradient", "block.0.fc")
    assert run.layers[0].gradient_rms < 2**-25
    assert (run.layers[0].gradient_underflow, run.layers[-1].gradient_underflow) == (1, 0)
    assert "digits if scaled" in report.to_text()

    scaled = nnprec.train(path, loss_scale=run.tried_loss_scale, epochs=3).runs[0]
    assert [x.gradient_digits for x in scaled.layers] == [
        x.scaled_gradient_digits for x in run.layers
    ]
    before, after = (sum(x.gradient_digits >= 1 for x in each.layers) for each in (run, scaled))
    assert before + 5 <= after < 17
    assert all(layer.gradient_underflow == 0 for layer in wide.layers)
    assert not codes(wide, "error")


def test_bfloat16_stalls_until_it_is_cured(example):
    path = example("stall")
    report = nnprec.train(path)
    stalled, goal = report.runs[0], report.reference.final_loss
    assert (stalled.outcome, set(codes(stalled, "error"))) == ("falls_behind", {"lost_updates"})
    assert stalled.final_loss > 3 * goal
    for remedy in ({"master_weights": "float32"}, {"set": "rounding=stochastic"}):
        cured = nnprec.train(path, **remedy).runs[0]
        assert cured.final_loss < 1.1 * goal
        assert (cured.outcome, cured.findings) == ("learns", [])


def test_balanced_resampling_raises_the_rare_classes_recall(example):
    given, _, balanced = nnprec.train(example("unbalanced")).runs[0].bootstrap
    assert (given.proportions, balanced.proportions) == (None, (0.5, 0.5))
    assert balanced.recall[1].mean > given.recall[1].mean + max(0.3, given.recall[1].stderr)
    assert balanced.recall[0].mean < given.recall[0].mean
