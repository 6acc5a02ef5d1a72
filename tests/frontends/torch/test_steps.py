"""A training step's graph, held to the gradients that plain PyTorch gives in float64."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nnprec
from nnprec.engine.evaluate import evaluate
from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from nnprec.frontends.shared.needs import Needs
from nnprec.reference.arithmetic import FLOAT64
from tests.frontends.torch import tiny_models

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))
Y = torch.randn(6, 8, generator=torch.Generator().manual_seed(2))


def exact(module, data, step=True, **options):
    """Our graph's outputs, for the first batch."""
    data = {name: x.numpy() for name, x in data.items()}
    model = load_job({"module": module}, data=data, needs=Needs(step=step), **options).model
    feed = {index: FLOAT64.lift(x) for index, x in model.feed(range(1)).items()}
    values = evaluate(model.graph.nodes, FLOAT64.step, feed)
    return {name: values[index][0] for name, index in model.graph.outputs.items()}


def by_pytorch(module, loss_of):
    module = copy.deepcopy(module).double()
    torch.manual_seed(0)
    (loss := loss_of(module)).backward()
    found = {f"grad/{name}": x.grad for name, x in module.named_parameters() if x.grad is not None}
    return {"loss": loss.detach(), **{name: x.to_dense() for name, x in found.items()}}


def assert_same(ours, theirs, rtol=1e-9):
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, rtol, rtol * 1e-2, err_msg=name)


class Cubed(torch.autograd.Function):
    """With a backward pass that is not its derivative."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].sin()


class Net(nn.Module):
    """`body` takes the module and its input."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(3)
        self.a, self.b, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def tied(m, x):
    return functional.linear(m.a(x).tanh(), m.a.weight.t())


def written_through_a_view(m, x):
    y = m.a(x)
    y[:, :3] *= 2
    y[:, 5] = y[:, 4].sigmoid()
    return m.b(y.relu_())


def hooked(m, x):
    y = m.a(x)
    y.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return m.b(y)


def force(m, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]


def expects_a_leaf(m, x):
    u = m.b(m.a(x).tanh())[:, 0]
    first = torch.autograd.grad(u.sum(), x, create_graph=True)[0]
    return torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)[0]


def sometimes_skipped(m, x):
    for layer in (m.a, m.b, m.norm):
        x = x if torch.rand([]) < 0.5 else layer(x)
    return x


def with_a_mask_token(m, x):
    y = m.a(x)
    y[x[:, 0] > 0] = m.b.bias
    return y.tanh()


BODIES = {
    "batch norm": lambda m, x: m.b(m.norm(m.a(x))),
    "dropout": lambda m, x: m.b(functional.dropout(m.a(x), 0.5)),
    "own function": lambda m, x: m.b(Cubed.apply(m.a(x))),
    "straight through": lambda m, x: m.b((y := m.a(x)) + (y.round() - y).detach()),
    "no_grad": lambda m, x: m.b(x) * torch.no_grad()(m.a)(x),
    "checkpoint": lambda m, x: checkpoint(
        lambda y: functional.dropout(m.b(y)), m.a(x), use_reentrant=False
    ),
    "reentrant checkpoint": lambda m, x: checkpoint(
        lambda y: functional.dropout(m.b(y)), m.a(x), use_reentrant=True
    ),
    "tied": tied,
    "writes": written_through_a_view,
    "hook": hooked,
    "force": force,
    "second derivative": expects_a_leaf,
    "jacobian": lambda m, x: torch.func.vmap(torch.func.grad(lambda v: m.a(v).tanh().sum()))(x),
    "profiled": torch.profiler.record_function("step")(lambda m, x: m.b(m.a(x))),
    "layer drop": sometimes_skipped,
    "mask token": with_a_mask_token,
    "counter": lambda m, x: m.a(x) * (1 + int(m.norm.num_batches_tracked.add_(2))),
    "compiled": torch.compile(lambda m, x: m.b(m.a(x)), backend="eager"),
}


@pytest.mark.parametrize("name", BODIES)
def test_gradients_are_pytorchs(name):
    module = Net(BODIES[name])
    wanted = by_pytorch(
        module, lambda m: functional.mse_loss(m(X.double().requires_grad_()), Y.double())
    )
    assert_same(exact(module, {"x": X}, targets=Y), wanted)


@pytest.mark.parametrize("name", ["dropout", "checkpoint", "writes", "force", "batch norm"])
def test_the_real_run_agrees(name):
    dtypes = ["float16", "autocast-bfloat16"]
    report = nnprec.analyze(Net(BODIES[name]), data=X, gradients=True, dtype=dtypes, device="cpu")
    for run in report.runs:
        assert run.real_run.digits == pytest.approx(run.real_run.simulated_digits, abs=0.25)
        assert run.real_run.samples == report.samples == len(X)
        assert not [x for x in run.findings if x.severity == "error"]


@pytest.mark.parametrize("name", ["force", "second derivative", "jacobian"])
def test_a_forward_pass_may_differentiate(name):
    module = Net(BODIES[name])
    wanted = copy.deepcopy(module).double()(X[:1].double().requires_grad_()).detach()
    np.testing.assert_allclose(exact(module, {"x": X}, step=False)["output"], wanted, 1e-9)
    with torch.no_grad():
        (run,) = nnprec.analyze(module, data=X, dtype="bfloat16").runs
    assert run.real_run.digits == pytest.approx(run.output.digits, abs=0.2)


def test_frozen_and_unused_parameters_have_no_gradient():
    module = Net(lambda m, x: m.b(m.a(x)))
    module.a.weight.requires_grad_(False)
    report = nnprec.analyze(module, data=X, gradients=True, dtype="float16")
    tensors = [x.tensor for x in report.runs[0].outputs]
    assert tensors == ["loss", "grad/a.bias", "grad/b.weight", "grad/b.bias"]
    assert "No gradient reaches norm.weight and norm.bias." in report.assumptions
    assert report.step.loss == "projection"
    with pytest.raises(UserError, match="no parameter to train"):
        nnprec.analyze(module.requires_grad_(False), data=X, gradients=True)


def test_a_models_own_loss_comes_first():
    module = Net(lambda m, x: (y := m.a(x), y.square().mean()))
    assert_same(exact(module, {"x": X}, targets=Y), by_pytorch(module, lambda m: m(X.double())[1]))


def test_classes_and_a_loss_scale():
    module, classes = Net(lambda m, x: m.a(x)), torch.tensor([0, 7, 3, 3, 1, 2])
    keys = {"loss": "cross_entropy", "loss_scale": 8, "batch_size": 4}
    ours = exact(module, {"x": X}, targets=classes, train=keys)
    wanted = by_pytorch(
        module, lambda m: 8 * functional.cross_entropy(m(X[:4].double()), classes[:4])
    )
    assert_same(ours, wanted | {"loss": wanted["loss"] / 8})


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_a_language_model_has_the_loss_of_its_text(name):
    module = tiny_models.built(name, tie_word_embeddings=True)
    tokens = torch.randint(3, 10, (3, 6), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([[6], [4], [2]])).long()
    data = {"input_ids": tokens, "attention_mask": mask}
    wanted = by_pytorch(
        module, lambda m: m(**data, labels=tokens.masked_fill(mask == 0, -100)).loss
    )
    assert_same(exact(module, data), wanted, 1e-3)  # transformers takes some steps in float32


def test_a_sparse_embedding():
    module = nn.Sequential(nn.Embedding(5, 8, sparse=True))
    rows = torch.tensor([0, 4, 4, 1, 0, 4])
    wanted = by_pytorch(module, lambda m: functional.mse_loss(m(rows), Y.double()))
    assert_same(exact(module, {"input": rows}, targets=Y), wanted)


def test_a_gradient_that_is_exactly_zero_is_not_judged():
    verdict = nnprec.check(
        Net(BODIES["batch norm"]),
        data=X,
        gradients=True,
        train={"targets": Y},
        dtype="float32",
        min_digits=5,
    )
    exempt = {x.tensor for x in verdict.runs[0].outputs if x.exempt}
    assert verdict.passed and "grad/a.bias" in exempt and "grad/a.weight" not in exempt


def outputs_of(body, dtype="bfloat16", **options):
    verdict = nnprec.check(
        Net(body), data=X, gradients=True, dtype=dtype, budget={"max_lost_digits": 20}, **options
    )
    return verdict, {x.tensor.removeprefix("grad/"): x for x in verdict.runs[0].outputs}


def test_a_penalty_on_a_weight_whose_own_gradient_is_zero_is_judged():
    _, found = outputs_of(lambda m, x: m.norm(m.a(x)).exp().mean() + m.a.bias.square().sum())
    assert not found["a.bias"].exempt and found["a.bias"].cosine > 0.999


def joined_biases(m, x):
    """The second is that of the keys, which a softmax ignores."""
    biases = torch.cat([m.a.bias, m.b.bias])
    q, k = functional.linear(x, torch.cat([m.a.weight, m.b.weight]), biases).chunk(2, -1)
    return ((q @ k.T).softmax(-1) @ x).exp().mean()


def shifted_before_a_norm(m, x):
    return functional.layer_norm(m.a(x)[:, None] + m.b(x)[..., None], [8]).exp().mean()


@pytest.mark.parametrize(
    ("body", "zero"), [(joined_biases, {"b.bias"}), (shifted_before_a_norm, {"b.weight", "b.bias"})]
)
def test_zero_gradients_that_are_not_whole_sums(body, zero):
    wanted = by_pytorch(Net(body), lambda m: m(X.double()))
    assert zero == {name.removeprefix("grad/") for name, x in wanted.items() if x.norm() < 1e-14}
    verdict, found = outputs_of(body)
    assert verdict.passed and {name for name, x in found.items() if x.exempt} == zero
    assert verdict.reference.kind == "float64"


def test_a_real_runs_noise_in_a_gradient_with_no_terms_is_no_departure():
    def one_key(m, x):
        q, v = m.a(x).view(6, 1, 2, 4), m.b(x).view(6, 1, 2, 4)[:, :, :1]
        return functional.scaled_dot_product_attention(q, v, v).exp().mean()

    verdict, found = outputs_of(one_key, "float32")
    assert verdict.passed and found["a.weight"].exempt
    assert verdict.runs[0].real_run.digits > 5
    assert "kernel_differs" not in {x.code for x in verdict.runs[0].findings}


def test_a_flushed_gradient_fails_though_its_terms_cancel():
    def body(m, x):
        terms = (x[:, 0] - x[:, 0].mean() + 0.03) * m.b.bias[0] * 1e-4 * 1e-4
        return (m.a(x).square().mean(-1) + terms).mean()

    real = Net(body).half()
    real(X.half()).backward()
    assert not real.b.bias.grad.any()
    verdict, found = outputs_of(body, "float16")
    assert not verdict.passed and found["b.bias"].health == "ruined"


def test_a_gradient_of_nans_is_not_called_zero():
    module = Net(lambda m, x: (m.a(x) * 0).sqrt().mean())
    report = nnprec.analyze(module, data=X, gradients=True, dtype="bfloat16", measure=False)
    assert not any(x.exempt for x in report.runs[0].outputs)


def test_a_gradient_that_one_dtype_never_gets():
    def body(m, x):
        return m.b(m.a(x).detach() if x.dtype == torch.bfloat16 else m.a(x))

    with pytest.raises(UserError, match=r"in bfloat16, .* gives no 'grad/a\.weight'"):
        outputs_of(body)


def test_a_uniform_draw_never_rounds_to_one():
    def body(m, x):
        y = m.a(x)[..., None].expand(-1, -1, 64)
        return (y * (1 - torch.rand_like(y)).log()).mean()

    assert Net(body).bfloat16()(X.bfloat16()).isfinite()
    assert outputs_of(body)[0].passed


def test_each_value_has_a_normal_draw_of_its_own():
    module = Net(lambda m, x: m.a(x) * torch.normal(x[:, :1], x.abs()))
    wanted = by_pytorch(module, lambda m: functional.mse_loss(m.float()(X), Y))
    assert_same(exact(module, {"x": X}, targets=Y), wanted, 1e-4)


def test_a_complex_parameter():
    module = Net(lambda m, x: torch.fft.irfft(torch.fft.rfft(m.a(x)) * m.w).exp().mean())
    module.w = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
    assert nnprec.check(module, data=X, gradients=True, dtype="float32", min_digits=5).passed
    module(X).backward()
    wanted = torch.view_as_real(module.w.grad.resolve_conj())
    np.testing.assert_allclose(exact(module, {"x": X})["grad/w"], wanted, atol=1e-5)


def test_a_baseline_needs_the_same_targets():
    module, options = Net(lambda m, x: m.a(x)), {"data": X, "gradients": True, "dtype": "float16"}
    before = nnprec.analyze(module, train={"targets": Y}, **options)
    assert nnprec.check(module, baseline=before, train={"targets": Y}, **options).passed
    with pytest.raises(UserError, match="other samples"):
        nnprec.check(module, baseline=before, train={"targets": -Y}, **options)


def test_a_scalar_that_trains_only_some_weights_is_no_loss():
    verdict, found = outputs_of(lambda m, x: (m.b(y := m.a(x)), y.square().mean()))
    assert verdict.step.loss == "projection" and "b.weight" in found


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train": {"accumulate_steps": 4}}, "`accumulate_steps` does not change"),
        ({"train": {"gradient": "snr"}}, "`gradient` does not change"),
        ({"train": {"loss": "cross_entropy"}}, "needs targets"),
        ({"calibration": X}, "no such option"),
        ({"output_kind": "logits"}, "no such option"),
    ],
)
def test_no_option_goes_unheeded(options, cause):
    with pytest.raises(UserError, match=cause):
        outputs_of(lambda m, x: m.a(x), **options)


def test_a_files_keys_for_other_commands_change_nothing():
    plain = {"module": Net(lambda m, x: m.a(x)), "input": {"shape": [8], "range": [-1, 1]}}
    whole = plain | {"output_kind": {"output": "logits"}, "train": {"steps": 3}}
    first, second = (
        nnprec.analyze(x, samples=4, gradients=True, dtype="bfloat16") for x in (plain, whole)
    )
    assert first.runs[0].outputs == second.runs[0].outputs
    assert any("`input.range` was not searched" in note for note in first.assumptions)


def test_the_module_and_the_process_are_left_as_they_were():
    outside = torch.ones(8, requires_grad=True)
    module = Net(lambda m, x: functional.dropout(m.norm(m.a(x))) * outside * random.random())
    module.a.weight.grad = before = torch.full((8, 8), 2.0)
    state, draws = copy.deepcopy(module.state_dict()), (torch.get_rng_state(), random.getstate())
    nnprec.analyze(module, data=X, gradients=True, dtype=["float32", "bfloat16"])
    assert module.a.weight.grad is before and (before == 2).all()
    assert module.a.bias.grad is None and outside.grad is None and module.training
    assert all(torch.equal(x, state[name]) for name, x in module.state_dict().items())
    assert torch.equal(torch.get_rng_state(), draws[0]) and random.getstate() == draws[1]


def test_each_backward_layer_has_the_module_and_the_line_of_its_forward_step():
    def body(m, x):
        return m.b(m.a(x).exp())

    (run,) = nnprec.analyze(Net(body), data=X, gradients=True, dtype="float16").runs
    line = f"{__file__}:{body.__code__.co_firstlineno + 1}"
    steps = {(x.module, x.type, x.line) for x in run.layers if x.backward}
    assert {("b", "mm", line), ("", "mul", line), ("a", "sum", line)} <= steps


def test_every_dtype_runs_the_same_steps():
    module = nn.Sequential(nn.Linear(8, 8), Net(lambda m, x: x + functional.rms_norm(x, [8])))
    report = nnprec.analyze(module, data=X, gradients=True, dtype=["bfloat16", "autocast-float16"])
    layers = [layer for run in report.runs for layer in run.layers]
    assert "by_dtype" not in {layer.type for layer in layers}
    assert {layer.line for layer in layers if layer.module == "loss"} == {""}


def test_a_gradient_that_is_exactly_zero_takes_no_share_of_the_error():
    module = Net(BODIES["batch norm"])
    (run,) = nnprec.analyze(
        module, data=X, gradients=True, train={"targets": Y}, dtype="bfloat16"
    ).runs
    assert max(layer.error_share for layer in run.layers) < 0.6
