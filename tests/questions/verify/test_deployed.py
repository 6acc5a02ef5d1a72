"""`verify` with the deployed module, a function, or what either returned."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import nnprec
from nnprec.cli import app
from nnprec.errors import UserError
from tests.questions.verify.planted import deployed_copy, language_model, tokens, with_bug


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.act, self.drop, self.gain = nn.ReLU(inplace=True), nn.Dropout(), 1.0

    def forward(self, x):
        rows = self.norm(x).flatten(0, 1)  # the batch and the positions, on one axis
        return x + self.down(self.drop(self.act(self.up(rows))) * self.gain).view_as(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head, self.gain = Block(), Block(), nn.Linear(16, 5), 1.0

    def forward(self, x):
        scores = self.head(self.second(self.first(x))) * self.gain
        return scores, scores.argmax(-1)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture
def x():
    return torch.randn(40, 3, 16, generator=torch.Generator().manual_seed(1))


def half(module):
    return copy.deepcopy(module).half()


def test_a_module_left_in_training_mode_is_said_to_be(net, x):
    deployed = half(net.eval())
    assert "training mode" not in str(nnprec.verify(net, data=x[:4], outputs=deployed))
    deployed.first.drop.train()
    report = nnprec.verify(net, data=x[:4], outputs=deployed)
    assert report.passed and "deployed module is in training mode" in str(report)


def test_a_correct_module_passes_in_its_own_dtype_and_is_left_as_it_was(net, x):
    deployed = half(net)
    deployed.head.register_buffer("calls", torch.zeros(()))

    def count(module, *_):
        module.calls += 1 + torch.rand(())
        module.cache = 1

    deployed.head.register_forward_hook(count)
    before, state = copy.deepcopy(deployed.state_dict()), torch.get_rng_state()
    report = nnprec.verify(net, data=x, outputs=deployed)
    assert (report.passed, report.first_departure, report.runs[0].dtype) == (True, None, "float16")
    assert {"first.up", "second.down(0)", "output.0", "output.1"} <= {x.name for x in report.arrays}
    assert report.not_judged == report.unmatched_modules == []
    assert all(module.training for module in deployed.modules())
    assert all(torch.equal(x, before[name]) for name, x in deployed.state_dict().items())
    assert torch.equal(state, torch.get_rng_state()) and not hasattr(deployed.head, "cache")
    hooks = [len(x._forward_hooks) + len(x._forward_pre_hooks) for x in deployed.modules()]
    assert sum(hooks) == 1


@pytest.mark.parametrize("path", ["second", ""])
def test_a_parent_s_own_mistake_is_not_put_on_its_child(net, x, path):
    deployed = half(net)
    deployed.get_submodule(path).gain = 1.02
    report = nnprec.verify(net, data=x, outputs=deployed)
    assert (report.passed, report.first_departure) == (False, path)
    assert "first in " + (path or "the model's own code") in str(report)


def test_a_mistake_that_only_a_batch_shows(net, x):
    deployed = half(net)
    deployed.first.norm.register_forward_hook(lambda module, args, y: y.flip(0))
    assert nnprec.verify(net, data=x, outputs=deployed).first_departure == "first.norm"


def test_modules_on_one_side_are_counted_and_their_mistakes_go_to_the_module_around(net, x):
    deployed = half(net)
    deployed.first.act = nn.Sequential(nn.LeakyReLU(0.05))
    report = nnprec.verify(net, data=x, outputs=deployed)
    assert (report.first_departure, report.unmatched_modules) == ("first.act", ["first.act.0"])
    assert "Skipped 1 module that only one side runs" in str(report)


def test_autocast_follows_the_deployed_module_s_device(net, x):
    report = nnprec.verify(net, data=x, dtype="autocast-bfloat16", outputs=net)
    assert report.passed and "device=cpu" in report.reason
    wider = nnprec.verify(net, data=x, dtype="bfloat16", outputs=net)
    assert "did not compute in bfloat16" in wider.reason


def test_functions_and_what_they_return(net, x):
    deployed = half(net).eval()
    options = {"data": x, "dtype": torch.float16}
    assert nnprec.verify(net, outputs=lambda h: deployed(h), **options).passed
    scores, labels = deployed(x.half())
    assert nnprec.verify(net, outputs=(scores, labels), **options).passed
    inner = {"output.0": scores, "first": deployed.first(x.half()) * 1.02}
    assert nnprec.verify(net, outputs=inner, **options).first_departure == "first"


def test_a_boolean_input_reaches_the_deployed_module_as_one(x):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)
    data = {"src": x[:2], "src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()}
    assert nnprec.verify(encoder, data=data, outputs=encoder).passed


def test_requests_that_cannot_be_met(x):
    linear = nn.Linear(16, 4)
    for outputs, message in (
        (nn.Linear(16, 3), r"shape \[1, 3, 3\], where the model gives \[1, 3, 4\]"),
        (nn.Linear(15, 4), "the deployed model failed: RuntimeError"),
        (lambda h: None, "the output 'output' is missing"),
    ):
        with pytest.raises(UserError, match=message):
            nnprec.verify(linear, data=x, dtype="float32", outputs=outputs)
    with pytest.raises(UserError, match="no dtype is chosen"):
        nnprec.verify(linear, data=x, outputs=lambda h: h)


def test_the_command_builds_both_modules_from_one_seed(tmp_path, monkeypatch, x):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x.numpy())
    (tmp_path / "model.py").write_text(
        "from torch import nn\n"
        "def build(act=nn.GELU): return nn.Sequential(nn.Linear(16, 8), act(), nn.Linear(8, 4))\n"
        "def good(): return build().half()\n"
        "def bad(): return build(nn.SiLU).half()\n"
    )
    for name, status, departure in (("good", 0, None), ("bad", 1, "1")):
        line = f"verify model.py:build --data x.npy --seed 3 --outputs model.py:{name} --json"
        result = CliRunner().invoke(app, line)
        found = result.exit_code, json.loads(result.stdout)["first_departure"]
        assert found == (status, departure)


@pytest.mark.parametrize(
    ("attention", "dtype", "bug"),
    [
        ("eager", "bfloat16", "A wrong rotary base"),
        ("eager", "float32", "A wrong scale of the attention"),
        ("sdpa", "float32", "A mask that leaks one token"),
        ("sdpa", "float16", "One layer in a narrower type"),
    ],
)
def test_planted_bugs_are_located(attention, dtype, bug):
    model = language_model(0, attention, layers=2)
    deployed, path = with_bug(model, dtype, bug)
    assert nnprec.verify(model, data=tokens(0), outputs=deployed).first_departure == path


def test_another_attention_passes_though_its_padding_differs():
    model = language_model(0, "eager", layers=1)
    deployed = deployed_copy(model, "bfloat16", "sdpa")
    report = nnprec.verify(model, data=tokens(0, "left"), outputs=deployed)
    assert report.passed and len(report.arrays) > 15


def test_a_compiled_module_gets_its_inputs_by_name(x):
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    class Swapped(nn.Module):
        def forward(self, b, a):
            return a - b

    deployed, data = torch.compile(Swapped(), backend="eager"), {"a": x, "b": x.flip(0)}
    assert nnprec.verify(Difference(), data=data, outputs=deployed, dtype="float16").passed
