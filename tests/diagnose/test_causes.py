"""Causes that lie in the user's own steps: loops that stall, poles, ties and NaN gradients."""

import pytest
import torch
from torch import nn

import nnprec


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def run_of(function, x, dtype):
    return nnprec.analyze(Calling(function), data=x, dtype=dtype).runs[0]


def looping(update, steps=40):
    def function(x):
        total, other = x[:, 0], x[:, 1]
        for _ in range(steps):
            total = update(total, other)
        return total

    return function


@pytest.mark.parametrize(
    ("update", "dtype", "steps"),
    [
        (lambda total, x: total.lerp(x, 0.001), "bfloat16", "lerp"),
        (lambda total, x: 0.999 * total + 0.001 * x, "bfloat16", ("mul", "add")),
        (lambda total, x: total + 1e-4 * x, "float16", "add"),
        (lambda total, x: total - 0.001 * total.tanh(), "bfloat16", "sub"),
        (lambda total, x: (total.T * 1.001).T, "bfloat16", "mul"),
    ],
)
def test_a_loop_whose_updates_round_away_stagnates(update, dtype, steps):
    run = run_of(looping(update), normal(8, 2, 24), dtype)
    [finding] = [each for each in run.findings if each.code != "model_mismatch"]
    assert finding.code == "stagnation" and finding.layer.startswith(steps)
    assert finding.trial.digits > run.output.digits + 0.5
    assert sum(x.error_share for x in run.layers if x.name.startswith(steps)) > 0.9


def test_an_average_that_lags_close_behind_does_not_blame_the_input():
    shadow = normal(8, 1, 24)
    x = torch.cat([shadow, 1.1 * shadow], 1)
    run = run_of(looping(lambda total, x: total.lerp(x, 0.01), 60), x, "bfloat16")
    assert run.findings[0].code == "stagnation"
    assert run.layers[0].error_share < 0.1


def test_a_count_stagnates_at_the_step_where_it_stops():
    x = torch.tensor([[[236.0], [1.0]]]).repeat(4, 1, 4)
    finding = run_of(looping(torch.add, 60), x, "bfloat16").findings[0]
    assert (finding.code, finding.layer) == ("stagnation", "add_20")  # 256 + 1


def test_a_total_that_only_gathers_random_errors_does_not_stagnate():
    run = run_of(lambda x: sum(x.unbind(1)), normal(8, 60, 8), "bfloat16")
    assert "stagnation" not in [finding.code for finding in run.findings]


@pytest.mark.parametrize(
    ("function", "dtype", "layer", "pole"),
    [
        (lambda x: x.tanh().atanh(), "float32", "tanh", "atanh"),
        (lambda x: (1 - x.tanh() ** 2).log(), "float16", "tanh", "log"),
        (lambda x: (-x.sigmoid()[:, :5]).log1p(), "bfloat16", "sigmoid", "log1p"),
        (lambda x: (1 - (2 * x).sigmoid()).log(), "float32", "sigmoid", "log"),
        (lambda x: (2 * x).sigmoid().logit(), "float32", "sigmoid", "logit"),
        (lambda x: (1 - x.softmax(-1)) ** -0.5, "bfloat16", "softmax", "pow"),
    ],
)
def test_a_result_that_rounds_onto_a_pole(function, dtype, layer, pole):
    x = 4 * normal(32, 16)
    assert not function(x.to(getattr(torch, dtype))).isfinite().all()
    [finding] = run_of(function, x, dtype).findings
    assert (finding.code, finding.layer) == ("saturation", layer)
    assert finding.message.startswith(f"{layer} rounds to exactly")
    assert f"a pole of {pole}." in finding.message and finding.trial.digits > 1


def test_a_finding_names_no_step_that_the_user_did_not_write():
    x = torch.tensor([[1.0, 0.5]] * 4)
    findings = run_of(torch.atanh, x - 1e-9 * x.double(), "float32").findings
    assert findings and not any("log1p" in x.message or x.code == "overflow" for x in findings)


@pytest.mark.parametrize("name", ["acos", "asin", "acosh", "rsqrt", "log2"])
def test_a_function_out_of_its_domain_is_called_by_its_own_name(name):
    [finding] = run_of(getattr(torch, name), normal(8, 4), "bfloat16").findings
    assert (finding.code, finding.layer) == ("invalid", name)
    assert finding.message.startswith(f"{name} makes a NaN")


def test_a_cosine_that_rounds_past_one_names_no_step_of_our_acos():
    def unit(x):
        return x / x.norm(dim=-1, keepdim=True)

    run = run_of(lambda x: (unit(x) * unit(x + 0.01)).sum(-1).acos(), normal(32, 16), "bfloat16")
    assert run.findings[0].layer == "acos"
    assert run.findings[0].message.startswith("A step inside acos ")


def test_a_step_that_the_user_did_write_is_named():
    [finding] = run_of(lambda x: (x - 1).sqrt(), normal(8, 4), "bfloat16").findings
    assert finding.message.startswith("The square root makes a NaN")


@pytest.mark.parametrize("function", [torch.sigmoid, lambda x: x.sigmoid().reshape(-1, 2, 5)])
def test_scores_that_tie_at_one(function):
    x = 7 + 1.5 * normal(128, 10)
    [finding] = run_of(function, x, "bfloat16").findings
    assert (finding.code, finding.severity, finding.layer) == ("saturation", "warning", "sigmoid")
    assert f"{(function(x.bfloat16()) == 1).float().mean():.0%} of the scores" in finding.message
    assert "layers.sigmoid=float32" in finding.trial.settings


def test_a_sigmoid_that_is_spelt_out_ties_in_its_sum():
    [finding] = run_of(lambda x: 1 / (1 + (-x).exp()), 7 + normal(128, 10), "bfloat16").findings
    assert finding.layer == finding.blamed[0] == "add" and finding.trial


def test_no_format_is_advised_in_which_the_scores_tie_too():
    finding = run_of(torch.sigmoid, 24 + normal(128, 10), "bfloat16").findings[0]
    assert finding.trial is None and "tie in float32 too" in finding.remedy


@pytest.mark.parametrize(("function", "mean"), [(torch.sigmoid, 0), (torch.tanh, 3)])
def test_scores_that_keep_their_order_and_signed_values_get_no_warning(function, mean):
    assert not run_of(function, mean + 2 * normal(128, 10), "bfloat16").findings


@pytest.mark.parametrize(
    ("function", "scale", "broken"),
    [
        (lambda x: torch.where(x > 5, x, x.exp().log1p()), 8, True),
        (lambda x: 1 / (1 + (-x).exp()), 8, True),
        (lambda x: 1 / x.cosh(), 8, True),
        (lambda x: torch.where(x > 5, x, x.exp2()), 8, True),
        (lambda x: torch.where(x.abs() > 5, x, x.sinh()), 8, True),
        (lambda x: (x * x).sqrt() + 1, 1e-3, True),
        (lambda x: x.square() ** 0.5 + 1, 1e-3, True),
        (lambda x: (x * x + 1e-5).sqrt(), 1e-3, False),
        (torch.sigmoid, 8, False),
    ],
)
def test_a_harmless_limit_says_when_the_gradient_is_nan(function, scale, broken):
    x = scale * normal(32, 8)
    real = x.half().requires_grad_()
    function(real).sum().backward()
    assert real.grad.isfinite().all() != broken
    findings = run_of(function, x, "float16").findings
    assert any("the gradient may be NaN" in finding.message for finding in findings) == broken
    assert any("--gradients" in finding.remedy for finding in findings) == broken


def test_a_model_of_very_many_steps_has_its_cause_sought_in_two_samples(monkeypatch):
    def found():
        report = nnprec.analyze(Calling(torch.exp), data=12 + normal(16, 4).abs(), dtype="float16")
        return report.runs[0].findings[0].code, " ".join(report.shortcuts)

    assert found() == ("overflow", "")
    monkeypatch.setattr("nnprec.engine.program.NODE_WORK", 1e10)
    code, shortcuts = found()
    assert code == "overflow" and "causes were sought in the worst 2 of" in shortcuts
