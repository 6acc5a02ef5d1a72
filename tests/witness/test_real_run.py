"""The user's own module is the witness: for the graph, and for the dtype under test."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import nnprec
from nnprec.errors import UserError
from tests.frontends.torch.real import real_digits


class Of(nn.Module):
    """A module whose `forward` is a function of the module and its input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run_of(module, data, dtype, **options):
    return nnprec.analyze(module, data=data, dtype=dtype, **options).runs[0]


def codes(run):
    return {finding.code for finding in run.findings}


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))


def traced():
    return torch.compiler.is_exporting()


def test_a_run_has_the_digits_that_pytorch_really_keeps():
    module, x = mlp(), torch.randn(64, 16)
    real = run_of(module, x, "bfloat16").real_run
    assert (real.device, real.samples) == ("cpu", 64)
    assert real.digits == pytest.approx(real_digits(module, {"input": x}, "bfloat16"), abs=0.01)
    assert real.simulated_digits == pytest.approx(real.digits, abs=0.05)


def test_a_recipe_is_confirmed_in_its_storage_type_and_other_formats_are_not():
    module, x = mlp(), torch.randn(64, 16)
    runs = nnprec.analyze(module, data=x, dtype=["fp8", "bfloat16", "e5m6", "q5.11"]).runs
    assert runs[0].real_run == runs[1].real_run
    assert runs[0].output.digits < runs[0].real_run.digits - 0.5
    assert [run.real_run for run in runs[2:]] == [None, None]


DIFFERENT = {
    "values": lambda _, x: x if traced() else x * 1.01,
    "a shape": lambda _, x: x if traced() else x[:, :8].repeat(1, 2)[:, None].expand(-1, 2, -1),
    "one small feature": lambda _, x: torch.cat([1e6 * x, x[:, :1] * (1 + (not traced()))], 1)[
        :, 1:
    ],
}


@pytest.mark.parametrize("command", ["analyze", "compare", "check", "plan"])
def test_a_graph_that_is_not_the_model_is_refused_with_the_module(command):
    module = nn.Sequential(nn.Linear(16, 16), Of(DIFFERENT["values"]), nn.Linear(16, 4))
    options = {} if command == "analyze" else {"min_digits": 1}
    with pytest.raises(UserError, match=r"not the model.*starts in '1'"):
        getattr(nnprec, command)(module, data=torch.randn(8, 16), dtype="float16", **options)


@pytest.mark.parametrize("how", DIFFERENT)
def test_any_difference_is_refused(how):
    module = nn.Sequential(nn.Linear(16, 16), Of(DIFFERENT[how]))
    with pytest.raises(UserError, match=r"not the model.*starts in '1'"):
        run_of(module, torch.randn(8, 16), "float16")


def test_an_output_that_only_the_real_model_has_is_refused():
    module = Of(lambda _, x: {"y": x * 2} if traced() else {"y": x * 2, "z": x.exp()})
    with pytest.raises(UserError, match="'y', 'z'"):
        run_of(module, torch.randn(8, 4), "float16")


def test_an_original_and_a_verified_model_are_confirmed_too():
    wrong, x = Of(DIFFERENT["values"], w=nn.Parameter(torch.ones(1))), torch.randn(8, 16)
    with pytest.raises(UserError, match="not the model"):
        nnprec.verify(wrong, data=x, outputs=x.numpy(), dtype="float32")
    with pytest.raises(UserError, match="not the model"):
        nnprec.analyze(Of(lambda _, x: x * 1.0), original=wrong, data=x, dtype="float16")


def test_assert_close_confirms_its_function():
    x = torch.randn(8, 16)
    with pytest.raises(UserError, match="not the model"):
        nnprec.assert_close(x * 2, lambda x: x * (2 if traced() else 3), x)


def test_a_model_that_loses_float32s_digits_is_not_taken_for_another():
    module = Of(lambda _, x: (x * x).mean(1) - x.mean(1) ** 2)
    run = run_of(module, 3000 + torch.randn(32, 64), "float32")
    assert run.output.digits < 1.5


CANNOT_RUN = {
    "masked_fill": lambda m, x: m.fc(x).masked_fill(x > 1, -1e9).softmax(-1),
    "full": lambda m, x: torch.maximum(m.fc(x), torch.full((16,), -1e9, dtype=x.dtype)),
    "clamp": lambda m, x: m.fc(x).clamp(-1e6, 1e6),
    "a float32 table": lambda m, x: m.fc(x + torch.arange(16).sin()),
    "a plain list": lambda m, x: m.hidden[0](m.fc(x)),
    "an assertion": lambda m, x: m.fc(x) if x.dtype == torch.float32 else int("refused"),
}


@pytest.mark.parametrize("how", CANNOT_RUN)
def test_code_that_pytorch_refuses_fails_with_its_line(how):
    module = Of(CANNOT_RUN[how], fc=nn.Linear(16, 16), hidden=[nn.Linear(16, 16)])
    x = torch.randn(16, 16)
    with pytest.raises((RuntimeError, ValueError)):
        real_digits(module, {"x": x}, "float16", reference="float32")
    verdict = nnprec.check(module, data=x, dtype="float16", min_digits=1)
    assert [violation.rule for violation in verdict.violations] == ["cannot_run"]
    finding = verdict.runs[0].findings[0]
    line = CANNOT_RUN[how].__code__.co_firstlineno
    assert finding.code == "cannot_run" and f"test_real_run.py:{line}" in finding.message
    both = nnprec.compare(module, data=x, dtype=["float16", "float32"], min_digits=1)
    assert both.cheapest == "float32"


def test_a_rule_that_widens_the_module_lifts_its_error():
    clamp = Of(lambda _, x: x.clamp(-1e6, 1e6))
    module, x = nn.Sequential(nn.Linear(16, 16), clamp), torch.randn(16, 16)
    options = {"data": x, "dtype": "float16", "min_digits": 2}
    assert not nnprec.check(module, set="layers.0=float32", **options)
    verdict = nnprec.check(module, set="layers.1=float32", **options)
    assert verdict and any("No real run confirmed" in note for note in verdict.assumptions)


def test_a_plan_widens_the_module_that_cannot_run():
    clamp = Of(lambda _, x: x.clamp(-1e6, 1e6))
    module = nn.Sequential(nn.Linear(16, 64), clamp, nn.Linear(64, 16))
    found = nnprec.plan(module, data=torch.randn(16, 16), dtype="float16,float32", min_digits=2)
    assert found.plan.layers["1"] == "float32" and found.plan.layers["0"] == "float16"


def test_with_no_budget_compare_names_no_dtype_that_cannot_run():
    module = Of(CANNOT_RUN["clamp"], fc=nn.Linear(16, 16))
    report = nnprec.compare(module, data=torch.randn(16, 16), dtype="float16,float32")
    assert report.to_text().startswith("float32 is the cheapest")


def test_a_kernel_that_this_machine_lacks_is_only_an_assumption():
    module, x = Of(lambda _, x: torch.cdist(x, x, p=1)), torch.randn(8, 5, 4)
    verdict = nnprec.check(module, data=x, dtype="float16", min_digits=2)
    assert verdict and verdict.runs[0].real_run is None
    assert any("No real run confirmed float16" in note for note in verdict.assumptions)


def test_a_kernel_that_a_cpu_lacks_fails_if_the_device_is_a_cpu():
    module, x = Of(lambda _, x: torch.cdist(x, x, p=1)), torch.randn(8, 5, 4)
    verdict = nnprec.check(module, data=x, dtype="float16", device="cpu", min_digits=2)
    assert [each.criterion for each in verdict.violations] == ["cannot_run"]


def test_the_cpus_autocast_is_pytorchs_own_and_raises_where_that_does():
    module = Of(lambda m, x: m.both(m.fc(x), x), fc=nn.Linear(16, 16), both=nn.Bilinear(16, 16, 4))
    x = torch.randn(8, 16)
    with pytest.raises(RuntimeError, match="same dtype"), torch.autocast("cpu"):
        module(x)
    verdict = nnprec.check(module, data=x, dtype="autocast-bfloat16", device="cpu", min_digits=1)
    assert [each.criterion for each in verdict.violations] == ["cannot_run"]


def coarse_kernel():
    """As a kernel that rounds more than its trace shows, though only in 16 bits."""

    def forward(_, x):
        return x if traced() or x.itemsize > 2 else (x + 32) - 32

    return nn.Sequential(nn.Linear(16, 16), Of(forward), nn.Linear(16, 8))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_verdict_goes_by_a_real_run_that_keeps_fewer_digits(device):
    module, x = coarse_kernel(), torch.randn(64, 16)
    verdict = nnprec.check(module, data=x, dtype="float16", device=device, min_digits=2.5)
    run, expected = verdict.runs[0], real_digits(module, {"input": x}, "float16")
    assert not verdict and run.real_run.simulated_digits > 3
    assert run.output.digits == run.real_run.digits == pytest.approx(expected, abs=0.02)
    assert run.findings[0].code == "kernel_differs"
    assert nnprec.check(module, data=x, dtype="float16", device=device, min_digits=1.2)


def test_nothing_is_proved_of_kernels_that_keep_fewer_digits():
    model = {"module": only_real(lambda x: (x + 32) - 32), "input": {"shape": 4, "range": [0, 1]}}
    verdict = nnprec.check(model, dtype="float16", budget={"max_proved_error": 0.01})
    assert not verdict and "PyTorch's own kernels" in verdict.runs[0].worst_case.reason


def test_the_first_module_that_departs_is_named():
    module = nn.Sequential(nn.Linear(16, 16), Of(lambda _, x: x * 1.5), coarse_kernel())
    module[2][1].function = lambda _, x: x.neg() if traced() or x.itemsize > 2 else 32 - (x + 32)
    run = run_of(module, torch.randn(64, 16), "float16")
    assert (run.findings[0].code, run.findings[0].layer) == ("kernel_differs", "2.1")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the run would be on the GPU")
@pytest.mark.parametrize("device", ["cuda", "h100"])
def test_a_cpus_kernels_do_not_decide_for_a_gpu(device):
    x = torch.randn(64, 16)
    verdict = nnprec.check(coarse_kernel(), data=x, dtype="float16", device=device, min_digits=2.5)
    assert verdict and "kernel_differs" in codes(verdict.runs[0])


def test_a_noisy_input_reaches_the_real_run_too():
    config = {"module": coarse_kernel(), "input": {"data": torch.randn(64, 16), "noise": 0.3}}
    run = nnprec.analyze(config, dtype="float16").runs[0]
    assert run.output.digits < 1 and run.real_run is not None


def test_a_model_that_exits_is_bad_input():
    with pytest.raises(UserError, match="SystemExit"):
        run_of(Of(lambda _, x: sys.exit(0)), np.ones((4, 4), np.float32), "float16")
    with pytest.raises(UserError, match="SystemExit"):
        run_of(Of(lambda _, x: x * 2 if traced() else sys.exit(0)), torch.ones(4, 4), "float16")


def only_real(change):
    """Stands for a 16-bit kernel that does something which its trace does not show."""
    return Of(lambda _, x: x * 1 if traced() or x.itemsize > 2 else change(x))


def test_a_recipes_own_errors_outlast_a_real_run_that_is_worse_in_one_feature():
    module = nn.Sequential(
        nn.Linear(32, 32), only_real(lambda x: x + 0.01 * (torch.arange(32) == 0))
    )
    module[0].weight.data[0] *= 1e-2
    module[0].bias.data[0] = 0
    x = torch.randn(64, 32)
    run, alone = run_of(module, x, "fp8"), run_of(module[0], x, "fp8")
    assert "kernel_differs" in codes(run) and run.output.worst_feature_digits < 0.5
    assert run.output.max_abs_error == alone.output.max_abs_error > 0.03


def test_errors_are_compared_though_neither_run_keeps_a_digit():
    module = nn.Sequential(only_real(lambda x: x + 0.5), Of(lambda _, x: x - 280))
    x = 280 + 0.01 * torch.randn(64, 8)
    assert not nnprec.check(module, data=x, dtype="float16", budget={"max_abs_error": 0.2})


def test_one_late_sample_and_changed_labels_count():
    x = torch.randn(3000, 4)
    x[2500, 0] = 50
    spiking = only_real(lambda x: torch.where(x > 40, torch.inf, x))
    assert not nnprec.check(spiking, data=x, dtype="float16", min_digits=1)
    labels = Of(lambda m, x: (x * 2, m.coarse(x).argmax(1)), coarse=only_real(torch.round))
    assert not nnprec.check(labels, data=x, dtype="float16", budget={"min_agreement": 0.95})


@pytest.mark.parametrize("norm", [nn.LayerNorm(16), nn.GroupNorm(2, 16)])
def test_a_float32_input_to_a_16_bit_norm_cannot_run(norm):
    module = Of(lambda m, x: m.norm(x.float()), norm=norm)
    assert "cannot_run" in codes(run_of(module, torch.randn(8, 16), "float16"))


def test_one_error_does_not_hide_the_next():
    first, second = (Of(lambda _, x: x.masked_fill(x > 9, -1e9)) for _ in range(2))
    module = nn.Sequential(first, nn.Linear(16, 64), second, nn.Linear(64, 16))
    options = {"data": torch.randn(16, 16), "min_digits": 2}
    verdict = nnprec.check(module, dtype="float16", set="layers.0=float32", **options)
    assert [(x.rule, x.blame[0]) for x in verdict.violations] == [("cannot_run", "2")]
    plan = nnprec.plan(module, dtype="float16,float32", **options).plan
    assert {name[0] for name, dtype in plan.layers.items() if dtype == "float32"} >= {"0", "2"}


def test_a_kernel_that_is_missing_hides_no_error():
    module = Of(lambda _, x: torch.cdist(x, x, p=1).clamp(max=1e6))
    assert "cannot_run" in codes(run_of(module, torch.randn(8, 5, 4), "float16"))


def test_a_model_may_set_cudnns_flags():
    def forward(_, x):
        with torch.backends.cudnn.flags(enabled=False):
            return x * 2

    assert run_of(Of(forward), torch.randn(8, 4), "float16").real_run.digits > 3


def test_a_constant_output_beside_one_whose_kernel_differs():
    module = Of(lambda m, x: (m.inner(x), torch.ones_like(x)), inner=coarse_kernel())
    run = run_of(module, torch.randn(64, 16), "float16")
    assert "kernel_differs" in codes(run) and run.outputs[1].max_abs_error == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_real_steps_16_bit_gradients_are_measured(dtype):
    halves_the_gradient = Of(
        lambda _, x: x * 1 if get_proxy_mode() or x.itemsize > 2 else (x + x.detach()) / 2
    )
    module = nn.Sequential(nn.Linear(16, 16), halves_the_gradient, nn.Linear(16, 4))
    options = {"dtype": dtype, "device": "cpu", "gradients": True}
    (run,) = nnprec.analyze(module, data=torch.randn(64, 16), **options).runs
    assert "kernel_differs" in codes(run) and run.real_run.simulated_digits > 2
    assert run.real_run.digits == pytest.approx(np.log10(2), abs=0.02)
