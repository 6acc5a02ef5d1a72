"""For logits, shares and blame are those of the KL divergence."""

import numpy as np
import pytest

import nnprec
from tests.networks import dense, run_of, write


def shifted_logits(folder, shift=30.0):
    """All rows of `shift` are equal, so its errors move every logit alike."""
    random = np.random.default_rng(0)
    layers = [
        dense(32, name="hidden", bias=False),
        dense(20, name="own", bias=False),
        dense(20, name="shift", bias=False, inputs=["input"]),
        {"type": "add", "name": "logits", "inputs": ["own", "shift"]},
    ]
    weights = {
        "hidden.weight": random.normal(size=(32, 64)) / 8,
        "own.weight": random.normal(size=(20, 32)) / 3,
        "shift.weight": np.tile(shift * random.normal(size=64) / 8, (20, 1)),
    }
    return write(folder, layers, shape=64, weights=weights)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "nf4"])
def test_each_share_is_the_kl_divergence_of_quantising_that_layer_alone(tmp_path, dtype):
    path, names = shifted_logits(tmp_path), ("hidden", "own", "shift")
    alone = [
        run_of(path, "float32", f"layers.{name}.weights={dtype}", output_kind="logits").output
        for name in names
    ]
    divergences = np.array([output.kl_divergence for output in alone])
    report = nnprec.analyze(path, set=f"weights={dtype}", dtype="float32", output_kind="logits")
    shares = {layer.name: layer.error_share for layer in report.runs[0].layers}
    expected = divergences / divergences.sum()
    assert [shares[name] for name in names] == pytest.approx(expected, abs=0.04)
    assert "of the KL divergence" in " ".join(report.to_text().split())
    assert run_of(path, dtype).sources[0].layer == "shift"  # as plain values


def test_a_missed_limit_on_the_kl_divergence_blames_a_layer_that_causes_it(tmp_path):
    verdict = nnprec.check(shifted_logits(tmp_path), dtype="q4_0", budget={"max_kl": 1e-4})
    assert {violation.blame for violation in verdict.violations} <= {"hidden", "own"}
    assert not verdict.passed
