"""Findings of a training step: the cause, its line, and a remedy that works in real PyTorch."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import nnprec
from nnprec.diagnose import checks
from nnprec.errors import UserError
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


class _Likelihood(nn.Module):
    """In float16 some p round to 1, and the epsilon to 0. It takes both to make a NaN."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 4)

    def forward(self, x, y):
        p = torch.sigmoid(6 * self.score(x))
        return -torch.where(y > 0, p + 1e-8, 1 - p + 1e-8).log().mean()


class _Entropy(nn.Module):
    """Some p round to 1 as well, which does a logarithm no harm."""

    def forward(self, x):
        p = (16 * x).softmax(-1)
        return p * p.log()


def _causes(model):
    options = {"dtype": "float16", "device": "cpu", "gradients": True}
    (run,) = nnprec.analyze(built(model), data=normal(64), **options).runs
    types = {layer.name: layer.type for layer in run.layers}
    return {(x.code, types[x.layer], x.severity) for x in run.findings if x.severity != "info"}


def test_a_nan_that_takes_two_causes_names_both():
    both = {("saturation", "sigmoid", "error"), ("constant_out_of_range", "add", "error")}
    assert _causes(_Likelihood) == both


def test_a_remedy_in_the_models_own_forward_names_lines_and_can_be_pasted():
    options = {"data": normal(64), "dtype": "float16", "device": "cpu", "gradients": True}
    trial = nnprec.analyze(built(_Likelihood), **options).runs[0].findings[0].trial
    start = _Likelihood.forward.__code__.co_firstlineno
    lines = [f"{Path(__file__).name}:{start + offset}" for offset in (1, 2)]
    assert trial.settings == tuple(f"layers.{line}=float32" for line in lines)

    (run,) = nnprec.analyze(built(_Likelihood), set=trial.settings, **options).runs
    assert run.output.digits == pytest.approx(trial.digits) and trial.digits > 3
    assert {x.storage for x in run.layers if x.module == "score"} == {"float16"}


@pytest.mark.parametrize("rule", ["test_gradient*", "test_gradient_findings.py:1"])
def test_a_glob_picks_a_line_only_by_its_number(rule):
    options = {"data": normal(64), "dtype": "float16", "gradients": True}
    with pytest.raises(UserError, match="no layer matches"):
        nnprec.analyze(built(_Likelihood), set=f"layers.{rule}=float32", **options)


def test_a_step_that_rounds_to_1_is_not_blamed_for_its_underflow():
    assert _causes(regression(_Entropy)) == {("underflow", "softmax", "error")}


class _Faint(nn.Module):
    """The gradient of each output is its target, times the loss scale."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 4)

    def forward(self, x, y):
        return (self.head(x).float() * y).sum()


def test_an_underflow_says_how_many_values_are_how_small():
    data, scale = normal(64), 2.0**-22
    data["y"][0] *= 2**12
    data["x"][0] = 0
    options = {"dtype": "autocast-float16", "gradients": True, "train": {"loss_scale": scale}}
    (run,) = nnprec.analyze(built(_Faint), data=data, **options).runs
    sizes = scale * data["y"].abs()
    small = sizes[sizes < torch.finfo(torch.float16).tiny]
    part, typical = re.search(
        r"(\d+)% of its .* typically (\S+),", run.findings[0].message
    ).groups()
    assert int(part) == round(100 * small.numel() / sizes.numel()) < 100
    assert float(typical) == pytest.approx(float(small.median()), rel=0.02)


def test_a_healthy_step_misses_no_prediction():
    """Its scalars, its constant gradients and its zeros all lie outside their intervals."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), _Block(), _Block(), nn.Linear(16, 50))
    options = {"dtype": "bfloat16", "gradients": True}
    (run,) = nnprec.analyze(model, data=torch.randint(50, (2, 10)), **options).runs
    assert any(abs(x.digits - x.predicted_digits) > 0.3 for x in run.layers if x.predicted_digits)
    assert run.findings == []


def test_a_gradient_that_misses_its_prediction_is_reported(monkeypatch):
    mismatch = checks.mismatch

    def overrated(figures, run):
        *others, last = run.outputs[:-1]
        ends = tuple(end + 0.5 for end in last.predicted_interval)
        last = replace(last, predicted_digits=last.predicted_digits + 0.5, predicted_interval=ends)
        return mismatch(figures, replace(run, outputs=[*others, last, run.outputs[-1]]))

    monkeypatch.setattr(checks, "mismatch", overrated)
    (run,) = nnprec.analyze(TANH, dtype="bfloat16", gradients=True).runs
    assert [(x.code, x.layer) for x in run.findings] == [("model_mismatch", run.outputs[-2].name)]


def test_the_mask_of_a_t5_needs_no_headroom():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    model = built(lambda: transformers.T5ForConditionalGeneration(config))
    tokens = torch.arange(2, 14).view(2, 6)
    data = {"input_ids": tokens, "labels": tokens}
    (run,) = nnprec.analyze(model, data=data, dtype="float32", gradients=True).runs
    assert "low_headroom" not in [finding.code for finding in run.findings]
