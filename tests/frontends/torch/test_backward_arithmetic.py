"""What PyTorch's backward kernels do on a CPU, against PyTorch; and how CUDA's differ."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnprec
from tests.frontends.torch.architectures import mixtral
from tests.frontends.torch.awkward import (
    all_simulated,
    digits,
    drawn,
    normal,
    uniform,
    whole,
    widened,
)
from tests.frontends.torch.backward import backward_of

ROWS, IMAGES, CHANNELS = normal(16, 256, std=2), normal(8, 16, 8, 8, mean=0.5), normal(64, mean=1)
OFFSET, CHANCES = normal(8, 64, 4, 4, mean=2), uniform(30, 77, low=0.02, high=0.98)
TOKENS = normal(8, 64), whole(1000, below=8)
GATES = normal(128, 16, std=0.2), normal(128, 32, std=0.2), *[normal(128, std=0.2)] * 2


def lookup(table, index):
    return F.embedding(index, table)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, [64], weight, bias)


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def lstm(x, hidden, memory, *weights):
    return torch.lstm(x, (hidden, memory), weights, True, 1, 0.0, True, False, False)[0]


CASES = {
    "tanh": (torch.tanh, ROWS),
    "sigmoid": (torch.sigmoid, ROWS),
    "gelu": (F.gelu, ROWS),
    "glu": (F.glu, ROWS),
    "logit": (torch.logit, CHANCES),
    "softmax": (lambda x: x.softmax(-1), ROWS),
    "log_softmax": (lambda x: x.log_softmax(-1), ROWS),
    "layer_norm": (layer_norm, normal(512, 64, mean=1), CHANNELS, CHANNELS),
    "group_norm": (lambda x, w, b: F.group_norm(x, 4, w, b), OFFSET, CHANNELS, CHANNELS),
    "batch_norm": (batch_norm, OFFSET, CHANNELS, CHANNELS),
    "strided batch_norm": (
        lambda x, w, b: batch_norm(x.mT, w, b).mT,
        *(normal(8, 32, 64, mean=2), CHANNELS, CHANNELS),
    ),
    "weight_norm": (torch._weight_norm, normal(64, 64, 3), normal(64, 1, 1)),
    "conv2d": (partial(F.conv2d, padding=1), normal(32, 8, 6, 6), normal(64, 8, 3, 3), CHANNELS),
    "conv_transpose2d": (partial(F.conv_transpose2d, stride=2), IMAGES, normal(16, 64, 4, 4)),
    "max_pool": (lambda x: F.max_pool2d(x, 5, 1, 2), IMAGES),
    "avg_pool": (lambda x: F.avg_pool2d(x, 5, 1, 2), IMAGES),
    "bicubic": (partial(F.interpolate, scale_factor=3, mode="bicubic"), IMAGES),
    "replicate": (lambda x: F.pad(x, [5] * 4, "replicate"), IMAGES),
    "embedding": (lookup, *TOKENS),
    "many indices": (lambda x, i: x[i], normal(100, 64), whole(3000, below=100)),
    "cross_entropy": (F.cross_entropy, normal(300, 50), whole(300, below=50)),
    "mse_loss": (F.mse_loss, CHANCES, CHANCES),
    "binary_cross_entropy": (lambda x, y: F.binary_cross_entropy(x, y.detach()), CHANCES, CHANCES),
    "attention": (
        partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        *(normal(1, 4, 96, 16), *[normal(1, 1, 96, 16)] * 2),
    ),
    "lstm": (lstm, normal(6, 8, 16), *[normal(1, 8, 32)] * 2, *GATES),
}


def backward_pass(case, dtype):
    """A function, and its arguments. The first is the gradient of the case's result."""
    function, *makers = CASES[case]

    tensors = drawn(makers, dtype)
    return backward_of(function), [torch.randn_like(function(*tensors)) + 0.3, *tensors]


def each_digits(found, function, tensors):
    return [*map(digits, found, function(*widened(tensors)))]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_a_cpu_s_digits(case, dtype):
    function, tensors = backward_pass(case, dtype)
    ours = each_digits(all_simulated(function, tensors, device="cpu"), function, tensors)
    assert ours == pytest.approx(each_digits(function(*tensors), function, tensors), abs=0.1)


@pytest.mark.parametrize("case", ["layer_norm", "attention", "max_pool"])
def test_cuda_and_a_wide_accumulator_keep_more_of_the_last_gradient(case):
    function, tensors = backward_pass(case, "bfloat16")
    on_cpu, on_cuda, widened_cpu = (
        each_digits(all_simulated(function, tensors, **keys), function, tensors)[-1]
        for keys in ({"device": "cpu"}, {}, {"device": "cpu", "accumulate": "float32"})
    )
    assert on_cuda == pytest.approx(widened_cpu, abs=0.01)
    assert on_cuda > on_cpu + 0.15


@pytest.mark.parametrize(("tokens", "chunk"), [(1000, 32), (4000, 4000)])
def test_cuda_adds_an_embedding_s_rows_chunk_by_chunk_unless_they_are_many(tokens, chunk):
    rows, index = drawn([uniform(tokens, 8), whole(tokens, below=3)], "bfloat16")
    table = rows.new_zeros(3, 8)
    for part, places in zip(rows.split(chunk), index.split(chunk), strict=True):
        table += torch.zeros(3, 8).double().index_add(0, places, part.double()).bfloat16()

    def backward(rows, index):
        return torch.ops.aten.embedding_dense_backward(rows, index, 3, -1, False)

    assert all_simulated(backward, [rows, index])[0].equal(table.double())


@pytest.mark.parametrize("keys", [{}, {"accumulate": "bfloat16"}])
def test_a_large_scatter_loses_what_a_small_one_does_in_a_narrow_total(keys):
    rows, index = drawn([uniform(1000, 2), whole(1000, below=2)], "bfloat16")

    def added(count):
        def function(rows, index):
            return rows.new_zeros(count, 2).index_add(0, index, rows)[:2]

        return all_simulated(function, [rows, index], order="sequential", **keys)[0]

    assert added(5000).equal(added(2))


def test_an_embedding_s_counts_cost_no_more_than_its_tokens():
    """All their pairs would take 80 GB."""
    rows, index = drawn([uniform(100_000, 1), whole(100_000, below=5000)], "float32")

    def backward(rows, index):
        return torch.ops.aten.embedding_dense_backward(rows, index, 5000, -1, True)

    assert digits(all_simulated(backward, [rows, index])[0], backward(rows.double(), index)) > 6


def test_cuda_stores_the_products_of_a_softmax_and_each_step_of_a_tanh():
    y, gradient = drawn([uniform(16, 64), normal(16, 64)], "bfloat16")
    aten, products = torch.ops.aten, (gradient * y).float()
    (of_tanh,) = all_simulated(aten.tanh_backward, [gradient, y])
    assert of_tanh.equal((gradient * (1 - y * y)).double())
    (of_softmax,) = all_simulated(
        lambda g, y: aten._softmax_backward_data(g, y, 1, y.dtype), [gradient, y]
    )
    assert (
        digits(of_softmax, (products - y * products.sum(1, keepdim=True)).bfloat16().double()) > 3.5
    )


class Scored(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        return (y if torch.is_tensor(y) else y[0]).float().sin().sum()


def mixture():
    model, inputs = mixtral()
    return model, inputs["input_ids"][:2]


STEPS = {
    "an embedding of few tokens": lambda: (nn.Embedding(4, 64), torch.randint(4, (8, 128))),
    "norms with wider weights": lambda: (
        nn.Sequential(
            nn.Conv1d(4, 32, 3, bias=False),
            nn.BatchNorm1d(32),
            nn.GELU(),
            nn.LayerNorm(62),
            nn.GroupNorm(4, 32),
        ),
        torch.randn(8, 4, 64),
    ),
    "a two-way LSTM without biases": lambda: (
        nn.Sequential(
            nn.Linear(8, 8), nn.LSTM(8, 16, bidirectional=True, bias=False, batch_first=True)
        ),
        torch.randn(8, 5, 8),
    ),
    "a mixture of experts": mixture,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_whole_step_s_digits(name):
    torch.manual_seed(0)
    module, x = STEPS[name]()
    module, autocast = Scored(module), name.startswith("norms")
    dtype = "autocast-bfloat16" if autocast else "bfloat16"
    (run,) = nnprec.analyze(module, data=x, dtype=dtype, device="cpu", gradients=True).runs
    exact = torch.autograd.grad(module(x), [*module.parameters()])
    if not autocast:
        module, x = module.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    with torch.autocast("cpu", enabled=autocast):
        loss = module(x)
    real = map(digits, torch.autograd.grad(loss, [*module.parameters()]), exact)
    ours = {output.name: output.digits for output in run.outputs}
    for (path, _), expected in zip(module.named_parameters(), real, strict=True):
        assert ours[f"grad/{path}"] == pytest.approx(expected, abs=0.1), path


def test_the_prediction_knows_what_a_stored_total_loses():
    torch.manual_seed(0)
    module, x = STEPS["an embedding of few tokens"]()
    report = nnprec.analyze(Scored(module), data=x, dtype="bfloat16", device="cpu", gradients=True)
    gradient = report.runs[0].outputs[-1]
    assert gradient.digits < 1.7
    assert gradient.predicted_digits == pytest.approx(gradient.digits, abs=0.15)
    assert any("running sum in bfloat16" in line for line in report.assumptions)


class PartlyBlind(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = nn.Linear(16, 48)

    def forward(self, x):
        mask = torch.ones(12, 12, dtype=torch.bool).tril(-2)
        return F.scaled_dot_product_attention(*self.inputs(x).chunk(3, -1), mask)


def test_a_query_that_sees_nothing_does_not_stop_the_prediction():
    torch.manual_seed(0)
    module, x = Scored(PartlyBlind()), torch.randn(8, 2, 12, 16)
    (run,) = nnprec.analyze(module, data=x, dtype="bfloat16", gradients=True).runs
    (weight,) = (output for output in run.outputs if output.name.endswith("weight"))
    assert weight.predicted_digits == pytest.approx(weight.digits, abs=0.1)
