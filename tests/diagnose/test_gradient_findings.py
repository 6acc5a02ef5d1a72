"""Findings of a training step: the cause, its line, and a remedy that works in real PyTorch."""

import re

import pytest
import torch
from torch import nn

import nnprec
from tests.diagnose.planted import HAZARDS
from tests.diagnose.real_steps import built, judged, normal, regression

_SLOW = {"a decay rounds away"}  # which the benchmark runs


@pytest.mark.parametrize("name", sorted(HAZARDS.keys() - _SLOW))
def test_a_planted_hazard_is_named_and_cured_and_its_twin_passes(name):
    assert judged(HAZARDS[name]).faults == []


class _Norm(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


class _Block(nn.Module):
    """Its norm reads x twice through a cast, and the residual reads it once more."""

    def __init__(self):
        super().__init__()
        self.norm, self.inner = _Norm(), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.inner(self.norm(x))


@pytest.mark.parametrize("module", ["part.norm", "part.inner", "stem"])
def test_widening_any_module_leaves_the_gradients_whole(module):
    model, settings = built(regression(_Block)), [f"layers.{module}=float32"]
    options = {"dtype": "bfloat16", "gradients": True, "set": settings}
    (run,) = nnprec.analyze(model, data=normal(64), **options).runs
    assert run.output.digits > 2


def network(*middle, samples=64):
    layers = [{"type": "dense", "units": 32}, *middle, {"type": "dense", "units": 4}]
    return {"input": {"shape": [16], "samples": samples}, "layers": layers}


TANH = network({"type": "tanh"}, {"type": "layer_norm"})


def test_the_options_of_a_loss_scale_can_be_pasted():
    options = {"dtype": "float16", "gradients": True, "min_digits": 2.5}
    verdict = nnprec.check(TANH, train=["loss_scale=1e-6", "batch_size=16"], **options)
    (run,) = verdict.runs
    assert not verdict.passed and run.findings[0].trial.settings == run.remedy.settings == ()
    assert "batch" in run.findings[0].message and "sample" not in run.findings[0].message
    (scale,) = re.findall(r"--train (loss_scale=\S+)", str(verdict))
    again = nnprec.check(TANH, train=[scale, "batch_size=16"], **options)
    assert again.passed and again.runs[0].output.digits == pytest.approx(run.remedy.digits)


def test_a_budget_that_underflow_barely_misses_gets_a_loss_scale():
    options = {"dtype": "float16", "gradients": True, "min_digits": 3}
    assert nnprec.check(TANH, **options).passed
    (run,) = nnprec.check(TANH, train={"loss_scale": 2**-10}, **options).runs
    assert all(finding.severity == "info" for finding in run.findings)
    assert run.remedy.loss_scale and not run.remedy.settings


def test_compare_runs_a_dtype_again_at_the_scale_that_cures_it():
    report = nnprec.compare(TANH, dtype=["float16"], gradients=True, train={"loss_scale": 1e-7})
    (remedied,) = report.remedied
    assert remedied.loss_scale > 1 and remedied.run.output.digits > 2.5


def test_slopes_that_flip_and_gradients_that_are_zero_are_no_harm():
    torch.manual_seed(0)
    blocks = [(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(5)]
    model = nn.Sequential(*(module for block in blocks for module in block))
    (run,) = nnprec.analyze(model, data=normal(128)["x"], dtype="bfloat16", gradients=True).runs
    exempt = [output.tensor for output in run.outputs if output.exempt == "zero"]
    assert len(exempt) == 5 and run.output.digits < 1.2
    assert {finding.severity for finding in run.findings} == {"info"}
    (flips,) = (finding for finding in run.findings if finding.code == "decision_flip")
    assert not any(name in flips.message for name in exempt)


def test_a_bias_with_no_other_cause_is_a_finding():
    model = network(*[{"type": "dense", "units": 32}] * 3)
    options = {"dtype": "e8m4", "gradients": True}
    (run,) = nnprec.analyze(model, set="rounding=toward_zero", **options).runs
    finding = run.findings[0]
    assert finding.code == "biased_gradient" and "toward zero" in finding.message
    assert all(x.severity == "info" for x in nnprec.analyze(model, **options).runs[0].findings)


class _Roots(nn.Module):
    """Only the first value's gradient is infinite, and it is so in the reference too."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.arange(16.0))

    def forward(self, x):
        return x * self.scale.sqrt()


def test_an_infinite_gradient_fails_though_the_reference_has_it():
    options = {"dtype": "float32", "gradients": True, "min_digits": 3}
    verdict = nnprec.check(built(regression(_Roots)), data=normal(64), **options)
    assert verdict.violations[0].criterion == "not_finite"
    assert {violation.layer for violation in verdict.violations} == {"grad/part.scale"}
    assert "the slope of sqrt" in verdict.runs[0].findings[0].message


class _TwoFaults(nn.Module):
    def forward(self, x):
        x = torch.where(x > 0, x.sqrt(), x)
        return x + (x - x.detach()).square().sqrt()


def test_one_nan_hides_no_other():
    model = built(regression(_TwoFaults))
    (run,) = nnprec.analyze(model, data=normal(64), dtype="float32", gradients=True).runs
    lines = {layer.name: layer.line for layer in run.layers}
    assert len({lines[x.layer] for x in run.findings if x.code == "invalid"}) == 2


def test_a_forward_run_points_to_gradients():
    case = HAZARDS["exp in the unused branch"]
    report = nnprec.analyze(built(case.model), data=case.data, dtype="float16")
    assert "the gradients may be NaN, which --gradients tests" in " ".join(str(report).split())
