"""Recipes in a training step, against a few lines of PyTorch. `benchmarks/` has torchao itself."""

import copy

import numpy as np
import pytest

import nnprec
from nnprec.frontends.job import load_job
from nnprec.frontends.shared.needs import Needs
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WORDS, WIDTH = 50, 32
TOKENS = torch.randint(WORDS, (4, 8), generator=torch.Generator().manual_seed(0))


def by_tensor(x, axis, is_gradient):
    element = E5M2 if is_gradient else E4M3
    scale = x.abs().max() / torch.finfo(element).max
    return (x / scale).to(element).to(x.dtype) * scale


def by_row(x, axis, is_gradient):
    scale = (x.abs().amax(axis, keepdim=True) / 448).log2().ceil().exp2().clamp(min=2.0**-127)
    return (x / scale).to(E4M3).to(x.dtype) * scale


def in_int4(weight):
    blocks = weight.detach().reshape(-1, 16)
    scale = blocks.abs().amax(1, keepdim=True) / 7
    return ((blocks / scale).round() * scale).reshape(weight.shape)


INT4 = {"weights": {"element": "int4", "group": 16}}


class Narrow(torch.autograd.Function):
    """x W' and its two backward products, each operand scaled along the axis that is summed."""

    @staticmethod
    def forward(context, x, weight, narrow):
        context.saved = x, weight, narrow
        return narrow(x, 1, False) @ narrow(weight, 1, False).T

    @staticmethod
    def backward(context, gradient):
        x, weight, narrow = context.saved
        of_x = narrow(gradient, 1, True) @ narrow(weight, 0, False)
        return of_x, narrow(gradient, 0, True).T @ narrow(x, 0, False), None


class Language(nn.Module):
    def __init__(self, checkpoint=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.checkpoint = nn.Embedding(WORDS, WIDTH), checkpoint
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def block(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.out((q @ k.mT / 4).softmax(-1) @ v)

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.checkpoint:
            x = torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False)
        else:
            x = self.block(x)
        logits = self.head(x).flatten(0, 1) / 8
        return functional.cross_entropy(logits, tokens.roll(1, 1).flatten()) + x.square().mean()


def narrowed(module, narrow, *names):
    module = copy.deepcopy(module)
    for linear in map(module.get_submodule, names):
        linear.forward = lambda x, own=linear: (
            Narrow.apply(x.flatten(0, -2), own.weight, narrow).unflatten(0, x.shape[:-1]) + own.bias
        )
    return module


def torch_digits(module, changed, loss=lambda module: module(TOKENS)):
    """In float64, so that only the recipe rounds."""
    found = []
    for each in (copy.deepcopy(module).double(), changed.double()):
        loss(each).backward()
        found.append({name: x.grad for name, x in each.named_parameters() if x.requires_grad})
    true, erring = found
    return {
        name: -((erring[name] - x).norm() / x.norm()).log10().item() for name, x in true.items()
    }


def step(model, data=TOKENS, **keys):
    """With wide storage, likewise."""
    precision = {"dtype": "float32", **keys}
    return nnprec.analyze(model, data=data, gradients=True, precision=precision)


def our_digits(report):
    return {x.tensor.removeprefix("grad/"): x.digits for x in report.runs[0].outputs if x.backward}


@pytest.mark.parametrize(
    ("recipe", "narrow", "checkpoint"),
    [("fp8", by_tensor, False), ("fp8", by_tensor, True), ("fp8-dynamic", by_row, False)],
)
def test_backward_products_are_narrowed_but_not_attention_or_the_head(recipe, narrow, checkpoint):
    module = Language(checkpoint)
    report = step(module, weights=recipe, operands=recipe)
    expected = torch_digits(module, narrowed(module, narrow, "qkv", "out"))
    assert our_digits(report) == pytest.approx(expected, abs=0.005)
    notes = " ".join(report.assumptions)
    assert "the head, head," in notes and "backward products" in notes
    assert "calibration" not in notes


@pytest.mark.parametrize(("recipe", "narrow"), [("fp8", by_tensor), ("fp8-dynamic", by_row)])
def test_a_yaml_network_is_narrowed_alike(recipe, narrow):
    torch.manual_seed(0)
    module = nn.ModuleDict({"a": nn.Linear(24, 40), "b": nn.Linear(40, 16)})
    x, y = torch.randn(64, 24).double(), torch.randn(64, 16).double()
    network = {
        "layers": [
            {"type": "dense", "name": "a", "units": 40, "activation": "tanh"},
            {"type": "dense", "name": "b", "units": 16},
        ],
        "weights": {name: w.numpy() for name, w in module.state_dict().items()},
        "train": {"loss": "mse", "targets": {"data": y.numpy()}},
    }
    expected = torch_digits(
        module,
        narrowed(module, narrow, "a", "b"),
        lambda own: functional.mse_loss(own.b(own.a(x).tanh()), y),
    )
    report = step(network, x.numpy(), weights=recipe, operands=recipe)
    assert our_digits(report) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("frozen", "quantised", "note"),
    [(["out"], ["out"], "As in QLoRA"), ([], ["qkv", "out"], "quantisation-aware")],
)
def test_weights_alone_have_the_same_values_in_both_passes(frozen, quantised, note):
    module = Language()
    for name in frozen:
        module.get_submodule(name).requires_grad_(False)
    changed = copy.deepcopy(module)
    for linear in map(changed.get_submodule, quantised):
        linear.weight.data = in_int4(linear.weight)
    report = step(module, **INT4)
    assert our_digits(report) == pytest.approx(torch_digits(module, changed), abs=0.005)
    assert note in " ".join(report.assumptions)


def test_a_rule_narrows_the_head_in_both_passes():
    module = Language()
    module.head.bias = nn.Parameter(torch.zeros(WORDS))
    report = step(module, layers={"head": {"weights": "fp8", "operands": "fp8"}})
    expected = torch_digits(module, narrowed(module, by_tensor, "head"))
    assert our_digits(report) == pytest.approx(expected, abs=0.005)


def test_integer_sums_are_refused():
    network = {"input": {"data": np.ones((2, 3))}, "layers": [{"type": "dense", "units": 2}]}
    with pytest.raises(nnprec.UserError, match="cannot be trained with exact integer sums"):
        nnprec.analyze(network, gradients=True, dtype="int8")


def test_a_matrix_unit_takes_a_gradient_in_its_own_format():
    network = {"input": {"shape": [32], "samples": 32}, "layers": [{"type": "dense", "units": 32}]}
    graph = load_job(network, needs=Needs(step=True)).model.graph
    rules = build_table(graph, Precision({"dtype": "fp8", "device": "h100"})).rules.values()
    units = [[x.format.name for x in rule.operands] for rule in rules if hasattr(rule, "operands")]
    assert [*filter(None, units)] == [["float8_e4m3fn"] * 2, ["float8_e4m3fn", "float8_e5m2"]]
