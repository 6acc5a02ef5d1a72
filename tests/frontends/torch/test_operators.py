"""The reference of each kind of operator against PyTorch in float64. `benchmarks/` has them all."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from nnprec.frontends.torch.operators import OPERATORS
from tests.frontends.torch.opinfo import (
    AGREES,
    WRONG,
    Gradients,
    agrees,
    differentiated,
    operators,
    outcomes,
    samples_of,
)

FAMILIES = {
    "arithmetic": "add div.floor_rounding remainder pow lerp clamp round.decimals_3 atan2 asinh",
    "activations": "gelu softplus elu prelu glu hardswish logsigmoid softmax log_softmax",
    "reductions": "sum prod var max.reduction_with_dim argmin logsumexp linalg.vector_norm cumsum",
    "movement": "cat split unfold roll repeat slice_scatter pad.reflect pad.circular tril",
    "indexing": "gather index_put scatter_reduce.amax topk sort median bucketize",
    "products": "matmul addmm einsum linear bilinear cdist",
    "norms": "layer_norm rms_norm group_norm batch_norm instance_norm",
    "windows": "conv2d conv_transpose1d max_pool2d avg_pool2d adaptive_avg_pool2d",
    "resizing": "interpolate.nearest interpolate.bilinear interpolate.bicubic",
    "decomposed": "cross_entropy huber_loss index_add normalize selu",
}


BACKWARD = {
    "activations": "relu gelu silu tanh sigmoid softplus elu prelu glu logsigmoid log_softmax",
    "norms": "layer_norm rms_norm group_norm batch_norm instance_norm softmax",
    "windows": "conv2d conv_transpose1d max_pool2d avg_pool2d adaptive_max_pool2d",
    "resizing": "adaptive_avg_pool2d interpolate.nearest interpolate.bilinear pad.reflect",
    "lookups and losses": "embedding select narrow gather cross_entropy mse_loss huber_loss",
    "rarer": "embedding_bag grid_sample cdist bilinear masked_scatter multi_margin_loss take",
}


def named(names):
    return [operators().get(x) or operators()[f"nn.functional.{x}"] for x in names.split()]


def cases(names, dtype=torch.float64):
    samples = [case for op in named(names) for case in samples_of(op, dtype, most=3)]
    return [(op, x) for op, x in samples if getattr(x.input, "shape", ()) != (8000,)]  # a slow sort


@pytest.mark.parametrize("family", FAMILIES)
def test_pytorch_s_samples(family):
    assert set(outcomes(cases(FAMILIES[family]))) == {(AGREES, "")}


@pytest.mark.parametrize("family", BACKWARD)
def test_the_gradients_of_pytorch_s_samples(family):
    found = [case for op in named(BACKWARD[family]) for case in differentiated(op, most=3)]
    assert set(outcomes(found)) == {(AGREES, "")}


def test_gradients_of_gradients():
    names = (
        "tanh silu gelu softplus softmax layer_norm group_norm conv1d avg_pool2d linalg.vector_norm"
    )
    found = [case for op in named(names) for case in differentiated(op, order=2, most=2)]
    assert len(found) > 10 and set(outcomes(found)) == {(AGREES, "")}


def test_a_wrong_backward_kernel_is_seen(monkeypatch):
    forgetful = replace(OPERATORS["tanh_backward"], function=lambda g, y: g * (1.0 - y))
    monkeypatch.setitem(OPERATORS, "tanh_backward", forgetful)
    assert [verdict for verdict, _ in outcomes(differentiated(operators()["tanh"]))] == [WRONG]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_integers(dtype):
    found = outcomes(cases("add mul floor_divide bitwise_xor bitwise_not sum any", dtype))
    assert set(found) == {(AGREES, "")}


def test_a_wrong_lowering_is_seen(monkeypatch):
    slightly_off = replace(OPERATORS["tanh"], function=lambda x: x.apply("tanh") * (1 + 1e-7))
    monkeypatch.setitem(OPERATORS, "tanh", slightly_off)
    assert [verdict for verdict, _ in outcomes(cases("tanh"))] == [WRONG]


def test_attention_with_shared_heads_and_a_query_that_sees_nothing():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 3, 4, dtype=torch.float64) for heads in (4, 2, 2))
    mask = torch.ones(3, 3, dtype=torch.bool).tril(-1)
    agrees(
        lambda *x: nn.functional.scaled_dot_product_attention(*x, enable_gqa=True), q, k, v, mask
    )


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"attn_mask": torch.ones(3, 5, dtype=torch.bool).tril(-1)},
        {"scale": 0.3},
    ],
)
def test_flash_attention_s_gradients_with_shared_heads(options):
    torch.manual_seed(0)
    shapes = (2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)
    tensors = (torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes)
    attention = partial(nn.functional.scaled_dot_product_attention, enable_gqa=True, **options)
    agrees(Gradients(attention), *tensors)


def test_a_scatter_too_large_to_compare_each_place_with_each_index():
    torch.manual_seed(0)
    x, updates = (torch.randn(n, 16, dtype=torch.float64) for n in (4000, 5000))
    agrees(
        lambda x, i, y: x.index_put((i,), y, True), x, torch.randint(-4000, 4000, (5000,)), updates
    )


def test_recurrent_layers():
    torch.manual_seed(0)
    layers = [
        nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2).double(),
        nn.GRU(3, 4, 2, batch_first=True).double(),
        nn.RNN(3, 4, bias=False, nonlinearity="relu").double(),
    ]
    x, state = torch.randn(3, 2, 3).double(), torch.randn(2, 3, 4).double()
    with torch.no_grad():
        agrees(lambda x, h: [layers[0](x), layers[1](x, h), layers[2](x[0])], x, state)
