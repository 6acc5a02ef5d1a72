"""Backward kernels make the NaNs and infinities that PyTorch's do, and no others."""

from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from tests.frontends.torch.backward import backward_of
from tests.frontends.torch.opinfo import agrees


def real(*values):
    return torch.tensor(values, dtype=torch.float64)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def weighted_entropy(x, target, weight):
    return F.cross_entropy(x, target, weight.detach())


def bags(table, index, weights=None, mode="sum"):
    starts = torch.tensor([0, 2, 2])
    return F.embedding_bag(
        index, table, starts, mode=mode, padding_idx=1, per_sample_weights=weights
    )


INDEX, TARGET = torch.tensor([1, 1, 2, 0, 2]), torch.tensor([1, -100, 1])
POINTS, BLIND = real([1, 2], [3, 4]), torch.ones(4, 4).tril(-1).bool()
CASES = {
    "a query that sees nothing": (F.scaled_dot_product_attention, *draw(3, 1, 1, 4, 2), BLIND),
    "a masked softmax": (partial(F.softmax, dim=-1), real([-inf, -inf], [-inf, 1], [1, 2])),
    "ignored targets only": (F.cross_entropy, draw(3, 4), torch.full((3,), -100)),
    "classes that weigh nothing": (weighted_entropy, draw(3, 4), TARGET, real(1, 0, 2, 3)),
    "a NaN error": (partial(F.smooth_l1_loss, reduction="none"), real(1, nan, inf), real(0, 0, 0)),
    "points that coincide": (torch.cdist, POINTS, POINTS.clone()),
    "no variance": (lambda x: F.layer_norm(x, [2]), real([1, 1], [2, 2])),
    "windows of -inf": (lambda x: F.max_pool2d(x, 3, 2, 1), draw(1, 2, 4, 4) - inf),
    "counted tokens": (lambda x, i: F.embedding(i, x, 1, None, 2, True), draw(3, 2), INDEX),
    "an empty bag": (partial(bags, mode="mean"), draw(3, 2), INDEX),
    "a padding row of NaN": (bags, real([1, 2], [nan, nan], [3, 4]), INDEX, draw(5)),
}


@pytest.mark.parametrize("first", [0.5, inf])
@pytest.mark.parametrize("case", CASES)
def test_gradients(case, first):
    function, *tensors = CASES[case]

    upstream = draw(*function(*tensors).shape)
    upstream.view(-1)[0] = first
    agrees(backward_of(function), upstream, *tensors)
