"""Modules as people write them are read as PyTorch runs them."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import nnprec
from tests.differential.modules.holders import Proxy
from tests.frontends.torch.real import real_digits
from tests.witness.test_real_run import Of, mlp, run_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def digits(y, exact):
    return -math.log10((y.double() - exact).norm() / exact.norm())


def simulated(module, data, dtype, **options):
    """The simulation's own digits, which the real run must not have had to correct."""
    run = run_of(module, data, dtype, **options)
    assert not {"kernel_differs", "cannot_run"} & {finding.code for finding in run.findings}
    return run.output.digits


def compiled(module):
    module.forward = torch.compile(module.forward)


def wrapped(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)


def through_a_lambda(module):
    layer = module[0]
    module[0] = Of(lambda _, x: layer(x), layer=layer)


def through_its_weight(module):
    weight = module[0].weight
    module[0] = Of(lambda _, x: x.to(weight.dtype) @ weight.T, layer=module[0])


@pytest.mark.parametrize("change", [compiled, wrapped, through_a_lambda, through_its_weight])
def test_closures_lead_to_the_module_in_the_dtype(change):
    module, x = mlp(), torch.randn(16, 16)
    module[0].weight.data *= 3e5
    module[1] = nn.LayerNorm(16)
    change(module)
    half, wide = nnprec.analyze(module, data=x, dtype=["float16", "bfloat16"]).runs
    assert half.output.nonfinite_samples and half.findings[0].code != "cannot_run"
    assert 2 < wide.output.digits < 3


def test_a_compiled_llama_overflows_as_the_plain_one_does():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    module = transformers.LlamaForCausalLM(config)
    module.model.layers[0].mlp.down_proj.weight.data *= 1e9
    compiled(module)
    data = {"input_ids": torch.randint(32, (2, 6))}
    assert run_of(module, data, "float16").output.nonfinite_samples


class Offset(nn.Module):
    def forward(self, x, t):
        return x.sum(1) - t


def test_an_input_with_one_number_a_sample_keeps_its_shape():
    x = torch.randn(64, 16)
    data = {"x": x, "t": x.sum(1) + 1e-3 * torch.randn(64)}
    assert real_digits(Offset(), data, "bfloat16") < 0.1
    assert simulated(Offset(), data, "bfloat16") < 0.1


class Lora(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.a, self.b = nn.Parameter(torch.randn(4, 16)), nn.Parameter(torch.randn(16, 4) * 1e4)
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.b @ self.a
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.a.T @ self.b.T)


class Cached(nn.Linear):
    def train(self, mode=True):
        self.doubled = None if mode else 2 * self.bias.detach()
        return super().train(mode)

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.doubled)


@pytest.mark.parametrize("make", [Lora, lambda: Cached(16, 16)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_eval_runs_on_the_real_weights_and_is_undone(make, dtype):
    module, x = make(), torch.randn(64, 16)
    before, own = copy.deepcopy(module), getattr(torch, dtype)
    with torch.no_grad():
        y = copy.deepcopy(module).to(own).eval()(x.to(own))
        exact = copy.deepcopy(module).double().eval()(x.double())
    expected = digits(y, exact) if y.isfinite().all() else 0
    found = {simulated(module, x, dtype) for _ in range(3)}
    assert len(found) == 1 and found.pop() == pytest.approx(expected, abs=0.15)
    assert module.training and torch.equal(module.weight, before.weight)
    assert vars(module).keys() == vars(before).keys()


def max_norm(module, x):
    module.fc.weight.data = torch.renorm(module.fc.weight.data, 2, 0, 0.3)
    return module.fc(x)


def clamped(module, x):
    module.fc.weight.data.clamp_(-0.1, 0.1)
    return module.fc(x)


@pytest.mark.parametrize("function", [max_norm, clamped])
def test_weights_that_forward_constrains_through_data(function):
    module, x = Of(function, fc=nn.Linear(16, 16)), torch.randn(64, 16)
    before, expected = module.fc.weight.clone(), real_digits(module, {"x": x}, "float16")
    assert simulated(module, x, "float16") == pytest.approx(expected, abs=0.1)
    assert torch.equal(module.fc.weight, before)


def lagged(_, x):
    y = x.clone()
    y[7:] = x[7:] - x[:-7]
    return y


MIXING = {
    "a lag": lagged,
    "a roll": lambda _, x: x - x.roll(3, 0),
    "a shift": lambda _, x: x.roll(1, 0) - 10,
    "a long lag": lambda _, x: x - torch.cat([x[:40], x[:-40]])[: len(x)] * 0.99,
    "another constant": lambda _, x: x - 10 if len(x) > 8 else x - 1,
    "another function": lambda _, x: x.exp() if len(x) > 8 else x.sqrt(),
}


@pytest.mark.parametrize("how", MIXING)
def test_samples_that_mix_only_in_a_larger_batch_form_one(how):
    module, x = Of(MIXING[how]), 10 + 0.3 * torch.randn(64, 16)
    expected = real_digits(module, {"x": x}, "bfloat16")
    assert simulated(module, x, "bfloat16") == pytest.approx(expected, abs=0.05)


def test_the_callers_own_blocks_change_nothing():
    module, x = mlp(), torch.randn(16, 16)
    usual = nnprec.analyze(module, data=x, dtype=["float32", "float16"]).to_dict()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert nnprec.analyze(module, data=x, dtype=["float32", "float16"]).to_dict() == usual
        assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()


def regions():
    def block(module, x):
        with torch.autocast("cuda", torch.bfloat16):
            return module.fc(x)

    @torch.autocast("cuda", torch.bfloat16)
    def decorated(module, x):
        return module.fc(x)

    @torch.autocast("cuda")
    def by_default(module, x):
        return module.fc(x)

    @torch.autocast("cuda", torch.bfloat16, enabled=False)
    def turned_off(module, x):
        return module.fc(x)

    @torch.cuda.amp.autocast()
    def of_old(module, x):
        return module.fc(x)

    return {
        "of old": (of_old, "float16"),
        "block": (block, "bfloat16"),
        "decorated": (decorated, "bfloat16"),
        "by default": (by_default, "float16"),
        "turned off": (turned_off, "float32"),
    }


@pytest.mark.filterwarnings("ignore:CUDA is not available", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["of old", "block", "decorated", "by default", "turned off"])
@pytest.mark.parametrize("dtype", ["autocast-bfloat16", "float32"])
def test_a_region_for_cuda_is_on_unless_the_device_is_a_cpu(how, dtype):
    function, inside = regions()[how]
    module, x = Of(function, fc=nn.Linear(16, 16)), torch.randn(64, 16)
    expected = real_digits(module.fc, {"input": x}, inside)
    assert simulated(module, x, dtype) == pytest.approx(expected, abs=0.15)
    assert simulated(module, x, "float32", device="cpu") > 6.5


class WideNorm(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        return x / (x * x).mean(-1, keepdim=True).sqrt()


def test_custom_fwd_casts_under_cudas_autocast():
    module = Of(lambda m, x: WideNorm.apply(m.fc(x)), fc=nn.Linear(16, 16))
    assert 3.2 < simulated(module, 1000 * torch.randn(64, 16), "autocast-float16") < 3.7


class Timed(nn.Module):
    def __init__(self, casts):
        super().__init__()
        self.casts, self.fc, self.time = casts, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, t):
        t = t.to(self.fc.weight.dtype) if self.casts else t
        angles = t.float()[:, None] * torch.logspace(0, -2, 8)
        return self.fc(x) + self.time(angles.sin().to(x.dtype))


@pytest.mark.parametrize("casts", [True, False])
@pytest.mark.parametrize("by_rule", [True, False])
def test_an_input_has_the_type_that_it_was_given_or_that_a_rule_names(casts, by_rule):
    module, x, t = Timed(casts).bfloat16(), torch.randn(64, 8).bfloat16(), 1000 * torch.rand(64)
    with torch.no_grad():
        expected = digits(module(x, t), copy.deepcopy(module).double()(x.double(), t.double()))
    assert (expected < 1.2) == casts
    options = {"set": "layers.input=float32"} if by_rule else {}
    found = simulated(module, {"x": x, "t": t}, "bfloat16" if by_rule else "declared", **options)
    assert found == pytest.approx(expected, abs=0.15)


def test_an_input_that_the_module_cannot_take_as_given_is_cast():
    report = nnprec.analyze(mlp().bfloat16(), data=torch.randn(64, 16), dtype="declared")
    assert 2 < report.runs[0].output.digits < 3 and not report.runs[0].real_run.error
    assert any("does not take 'input' as given" in note for note in report.assumptions)


def test_a_module_may_choose_how_it_is_moved():
    class Wide(nn.LayerNorm):
        def _apply(self, function, recurse=True):
            return self

        def forward(self, x):
            return super().forward(x.float())

    module = nn.Sequential(nn.Linear(16, 16), Wide(16))
    assert run_of(module, torch.randn(8, 16), "float16").output.storage == "float32"


def test_no_tensor_of_an_output_is_dropped():
    def policy(_, x):
        return torch.distributions.Normal((x * 300) ** 2, 1, validate_args=False), x * 2

    x = torch.randn(16, 4)
    verdict = nnprec.check(Of(policy), data=x, dtype="float16", min_digits=1)
    assert not verdict and verdict.runs[0].output.tensor == "output.0.loc"
    clashing = Of(lambda _, x: {"a.b": (x * 300) ** 2, "a": {"b": x * 2}})
    run = run_of(clashing, x, "float16")
    assert [(y.tensor, y.digits > 1) for y in run.outputs] == [("a.b", False), ("a.b_2", True)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.from_numpy(np.hanning(16)).to(x),
        lambda x: torch.vmap(lambda one: one * one.mean().cos())(x),
        lambda x: torch.distributions.Categorical(logits=x).probs,
        lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x.flip(1)),
    ],
    ids=["from_numpy", "vmap", "categorical", "normal"],
)
def test_code_that_export_stumbles_on_is_read(function, monkeypatch):
    # torch.compile turns the checks off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    module, x = Of(lambda _, x: function(x)), torch.randn(64, 16)
    real = digits(function(x.half()), function(x.double()))
    assert simulated(module, x, "float16", device="cpu") == pytest.approx(real, abs=0.1)
    assert torch.distributions.Distribution._validate_args


class TakesAnyKeywords(nn.Module):
    def forward(self, x, **others):
        return x - others.get("baseline", 0)


def test_other_arrays_go_to_a_forward_that_takes_any_keywords():
    x = torch.randn(64, 16) + 100
    data = {"x": x, "baseline": x + torch.randn(64, 16)}
    real = real_digits(TakesAnyKeywords(), data, "float16")
    assert real < 2
    assert simulated(TakesAnyKeywords(), data, "float16") == pytest.approx(real, abs=0.05)


def test_a_wrapper_takes_the_arguments_of_the_module_inside():
    x = torch.randn(64, 16)
    data = {"baseline": x.exp(), "x": x}
    plain = simulated(TakesAnyKeywords(), data, "float16")
    assert simulated(Proxy(torch.compile(TakesAnyKeywords())), data, "float16") == plain


def test_hf_in_a_dtype_is_what_from_pretrained_loads(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    module = transformers.T5EncoderModel(transformers.T5Config(vocab_size=32, **sizes))
    module.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
    module.save_pretrained(tmp_path)
    load = functools.partial(transformers.T5EncoderModel.from_pretrained, tmp_path)
    data = {"input_ids": torch.randint(32, (8, 12))}
    with torch.no_grad():
        expected = digits(*(load(dtype=x)(**data)[0] for x in (torch.float16, torch.float64)))
    assert expected > 2.5
    assert simulated(f"hf:{tmp_path}", data, "float16") == pytest.approx(expected, abs=0.15)
    assert simulated(module, data, "float16") < 1
