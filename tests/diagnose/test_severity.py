"""The measure of harm, and what the diagnosis does with a finding that has one."""

import math
from itertools import product

import numpy as np
import pytest

import nnprec
from nnprec.diagnose import checks
from nnprec.diagnose.severity import digits_lost, is_harmed
from nnprec.diagnose.wording import Words
from nnprec.results import Harm

ERRORS = [0.0, 1e-300, 1e-9, 3e-4, 9e-4, 1e-3, 0.25, 1.0, 40.0, math.inf]


def test_harm_is_the_digits_lost_beyond_the_usual_error():
    for error, usual in product(ERRORS, ERRORS):
        if error <= usual:
            lost = 0.0
        else:
            lost = math.inf if usual == 0 else math.log10(error) - math.log10(usual)
        assert digits_lost(error, usual) == pytest.approx(lost)
        assert is_harmed(error, usual) == (lost >= 0.5)


def test_parts_are_measured_one_by_one():
    lost = digits_lost(np.array([1e-2, 1e-4, math.inf]), np.array([1e-4, 1e-2, math.inf]))
    assert lost.tolist() == pytest.approx([2, 0, 0])


def run_with_check(monkeypatch, harm, layers):
    def check(figures, run):
        severity = "error" if harm else "info"
        yield Words("Mine.", "Do nothing.").finding("feature_lost", severity, "down", harm)

    monkeypatch.setattr(checks, "CHECKS", [*checks.CHECKS, check])
    data = np.random.default_rng(0).uniform(1, 2, (16, 32))
    run = nnprec.analyze({"layers": layers}, data=data, dtype="float16").runs[0]
    [finding] = [each for each in run.findings if each.message.startswith("Mine.")]
    return finding


def scaled_by(factor):
    constants = {"up": factor, "down": 1 / factor}
    return [{"type": "mul", "name": name, "constant": x} for name, x in constants.items()]


def test_a_new_check_s_note_is_listed_as_it_is(monkeypatch):
    finding = run_with_check(monkeypatch, None, scaled_by(6e4))
    assert (finding.remedy, finding.blamed) == ("Do nothing.", [])


def test_a_new_check_s_harm_gets_blame_and_a_remedy(monkeypatch):
    finding = run_with_check(monkeypatch, Harm(part="output", digits=0.0), scaled_by(6e4))
    assert (finding.remedy, finding.blamed) == ("Keep up and down in float32.", ["up", "down"])


@pytest.mark.parametrize(("kind", "severity"), [("values", "error"), ("logits", "warning")])
def test_a_loss_that_leaves_logits_working_is_a_warning(kind, severity):
    """q5.11 clamps -100 to -16, which leaves no digits and hardly changes the probabilities."""
    data = np.tile([10.0, -100.0, -100.0], (8, 1))
    report = nnprec.analyze({"layers": scaled_by(1.0)}, data=data, dtype="q5.11", output_kind=kind)
    finding = report.runs[0].findings[0]
    assert (finding.code, finding.severity) == ("saturation", severity)
