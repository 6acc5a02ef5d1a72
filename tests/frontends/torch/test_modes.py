"""A module's digits in each dtype, against PyTorch really running so."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from nnprec.errors import UserError


class Norm(nn.Module):
    """As Hugging Face writes it. The square overflows float16, unless the cast is followed."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        h = x.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = Norm(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.last, self.drop = nn.LayerNorm(32), nn.Dropout(0.5)

    def forward(self, x, gain=None):
        h = self.down(self.drop(self.up(self.norm(x * 300)).relu_()))
        h = self.last(h + x)
        return h.softmax(-1) if gain is None else {"scaled": h * gain, "more": (h.tanh(), None)}


class Clamping(nn.Module):
    def forward(self, x):
        h = x * 3
        if h.dtype == torch.float16:
            h = h.clamp(-2, 2)
        return h.tanh() + torch.finfo(x.dtype).eps


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def real_digits(module, x, dtype):
    name = dtype.removeprefix("autocast-")
    low = getattr(torch, name)
    stored = low if name == dtype else torch.float32
    with torch.no_grad():
        exact = copy.deepcopy(module).eval().double()(x.double())
        with torch.autocast("cpu", low) if name != dtype else nullcontext():
            y = copy.deepcopy(module).eval().to(stored)(x.to(stored))
    return -np.log10(float((y.double() - exact).norm() / exact.norm()))


def test_each_dtype_is_what_pytorch_computes():
    module, x = Block(), torch.randn(256, 32)
    dtypes = ["float16", "bfloat16", "autocast-float16", "autocast-bfloat16"]
    for run in nnprec.analyze(module, data=x, dtype=dtypes, device="cpu").runs:
        assert run.output.digits == pytest.approx(real_digits(module, x, run.dtype), abs=0.005)
        assert run.output.predicted_digits == pytest.approx(run.output.digits, abs=0.05)
        assert [finding for finding in run.findings if finding.severity == "error"] == []


def storages(dtype, **options):
    run = nnprec.analyze(Block(), data=torch.randn(4, 32), dtype=dtype, **options).runs[0]
    return {layer.name: layer.storage for layer in run.layers}


def test_the_two_autocast_policies():
    cuda, cpu = storages("autocast-bf16"), storages("autocast-bfloat16", device="cpu")
    assert (cuda["input"], cuda["up"], cuda["last"]) == ("float32", "bfloat16", "float32")
    assert cpu == cuda  # the residual sum is float32 in both
    module, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(-1)), torch.randn(4, 4)
    for device, wanted in (("cuda", "float32"), ("cpu", "float16")):
        run = nnprec.analyze(module, data=x, dtype="autocast-float16", device=device).runs[0]
        assert [layer.storage for layer in run.layers] == ["float32", "float16", wanted, wanted]


@pytest.mark.parametrize(("dtype", "storage"), [("fp8", "bfloat16"), ("e6m7", "e6m7")])
def test_other_formats_keep_the_model_s_casts(dtype, storage):
    found = storages(dtype)
    assert (found["up"], found["norm/pow"], found["norm/mul_1"]) == (storage, "float32", storage)


def test_a_parameter_is_rounded_before_the_model_widens_it():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(16, 16))

        def forward(self, x):
            return x.float() @ self.weight.t().float()

    module, x = Scaled(), torch.randn(64, 16).bfloat16().float()
    error = x.double() @ (module.weight.bfloat16().double() - module.weight.double()).t()
    run = nnprec.analyze(module, data=x, dtype=torch.bfloat16).runs[0]
    assert run.output.rms_error == pytest.approx(error.pow(2).mean().sqrt().item(), rel=1e-3)


def test_code_that_runs_only_in_some_dtypes_is_an_error_of_those():
    x = torch.randn(128, 8)
    report = nnprec.analyze(Clamping(), data=x, dtype="float32,float16,bfloat16")
    assert report.runs[0].output.digits > 7
    for run in report.runs[1:]:
        assert run.output.digits == pytest.approx(real_digits(Clamping(), x, run.dtype), abs=0.01)
    assert any("test_modes.py:" in line for line in report.assumptions)


def test_the_module_is_left_as_it_was():
    module = Block().train()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    report = nnprec.analyze(module, data=np.ones((2, 32)), dtype="float16")
    assert module.training and module.drop.training
    assert all(torch.equal(x, module.state_dict()[name]) for name, x in before.items())
    assert torch.equal(state, torch.get_rng_state())
    assert "The module is in training mode, and was analysed as in eval()." in report.assumptions


def test_keyword_inputs_and_nested_outputs():
    data = {"gain": torch.randn(5, 1), "x": torch.randn(5, 32), "labels": torch.zeros(5)}
    report = nnprec.analyze(Block(), data=data, dtype="float32")
    assert [output.tensor for output in report.runs[0].outputs] == ["scaled", "more.0"]
    assert "The model has no argument for 'labels'." in report.assumptions
    modules = {layer.module for layer in report.runs[0].layers}
    assert modules == {"", "norm", "up", "down", "last"}


def test_tied_weights_count_once():
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    second.weight = first.weight
    run = nnprec.analyze(nn.Sequential(first, second), data=torch.randn(4, 8), dtype="half").runs[0]
    assert run.weight_bytes == 2 * 64


def test_a_function_s_captured_tensors_are_its_parameters():
    weight, x = torch.randn(16, 16), torch.randn(64, 16)
    run = nnprec.analyze(lambda x: x @ weight, data=x, dtype="bfloat16").runs[0]
    error = (x.bfloat16() @ weight.bfloat16()).double() - x.double() @ weight.double()
    assert run.output.rms_error == pytest.approx(error.pow(2).mean().sqrt().item(), rel=1e-3)


def test_a_model_that_mixes_its_samples_gets_them_all():
    for function in (lambda x: x + x.mean(0, keepdim=True), lambda x: x * (1 / len(x))):
        report = nnprec.analyze(function, data=torch.randn(7, 4), dtype="float16")
        assert "The model mixes its samples, so all 7 form one batch." in report.assumptions


def test_what_cannot_be_traced_names_its_line():
    def branching(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(UserError, match="cannot be traced") as caught:
        nnprec.analyze(branching, data=torch.randn(4, 4), dtype="float16")
    assert caught.value.place == f"{__file__}:{branching.__code__.co_firstlineno + 1}"


def test_autocast_needs_a_module():
    with pytest.raises(UserError, match="needs a PyTorch module"):
        nnprec.analyze({"input": {"shape": 4}, "layers": ["tanh"]}, dtype="autocast-float16")


FILE = """
import torch
print("loading")
def build():
    return torch.nn.Linear(3, 2)
def broken():
    return 1 / 0
net, number = build(), 3
"""


def test_a_python_file(tmp_path, capsys):
    (path := tmp_path / "model.py").write_text(FILE)
    x = np.ones((4, 3))
    first, again = (nnprec.analyze(f"{path}:build", data=x, dtype="float16") for _ in range(2))
    assert first == again != nnprec.analyze(f"{path}:net", data=x, dtype="float16")
    assert capsys.readouterr().out == ""
    for name, message in (
        (":biuld", "did you mean 'build'"),
        (":broken", r"model.py:7.*ZeroDivisionError"),
        (":number", "gives a int|not a torch.nn.Module"),
        ("", "FILE.py:NAME"),
    ):
        with pytest.raises(UserError, match=message):
            nnprec.analyze(f"{path}{name}", data=x)


def test_a_plan_gives_each_module_one_dtype(tmp_path):
    module, x = nn.Sequential(Block(), Block()), torch.randn(64, 32)
    wanted = nnprec.analyze(module, data=x, dtype="bfloat16").runs[0].output.digits + 0.2
    out = tmp_path / "plan.yaml"
    report = nnprec.plan(module, data=x, dtype="bfloat16,float32", min_digits=wanted, out=out)
    chosen = {(layer.module, report.plan.layers[layer.name]) for layer in report.runs[0].layers}
    assert len(chosen) == len(dict(chosen)) and set(dict(chosen).values()) == {
        "bfloat16",
        "float32",
    }
    verdict = nnprec.check(module, data=x, precision=out, min_digits=wanted)
    assert verdict.passed and verdict.runs[0].output.digits == report.runs[0].output.digits


def test_fixed_point_has_no_float32_to_go_back_to():
    x = torch.rand(32, 8) + 1
    for dtype in ("q5.11", "ap_fixed<16,5>"):
        plain, cast = (
            nnprec.analyze(function, data=x, dtype=dtype).runs[0].output.digits
            for function in (lambda x: x * 30 * 0.1, lambda x: x.float() * 30 * 0.1)
        )
        assert plain == cast < 1


def test_a_divergence_is_not_taken_of_probabilities():
    module, x = nn.Sequential(nn.Linear(4, 9), nn.Softmax(-1)), torch.randn(8, 4)
    with pytest.raises(UserError, match="holds probabilities"):
        nnprec.check(module, data=x, dtype="bfloat16", budget={"max_kl": 1e-5})


def test_nor_of_a_slice_of_probabilities():
    job = {"data": torch.randn(8, 9), "dtype": "bfloat16", "output_kind": "logits"}
    with pytest.raises(UserError, match="holds probabilities"):
        nnprec.check(lambda x: x.softmax(-1)[:, 1:], **job, budget={"max_kl": 1e-5})


def test_any_of_equal_values_may_be_picked():
    x = torch.randn(8, 256).bfloat16()
    values, places = x.flip(-1).sort(stable=True)
    places = 255 - places  # ties in the other order
    assert not torch.equal(places, x.sort(stable=True).indices)
    nnprec.assert_close((values, places), lambda x: x.sort(), x)
    with pytest.raises(AssertionError):
        nnprec.assert_close((values, places.roll(1, -1)), lambda x: x.sort(), x)


def test_tied_weights_get_one_fixed_point_format():
    first, second = nn.Linear(24, 24), nn.Linear(24, 24)
    second.weight = first.weight
    module, x = nn.Sequential(first, nn.Tanh(), second), torch.randn(200, 24) * 3
    report = nnprec.plan(module, data=x, dtype="fixed", budget={"max_abs_error": 0.05})
    assert report.plan.layers["0"]["weights"] == report.plan.layers["2"]["weights"]
    assert report.runs[0].weight_bytes < 0.85 * report.plan.uniform.weight_bytes
