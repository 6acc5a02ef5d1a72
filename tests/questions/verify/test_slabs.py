"""A large kernel is judged a slab at a time: to the same figures, in less memory."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional

from nnprec import assert_close
from nnprec.questions.verify.runtime_errors import ErrorMeter
from nnprec.questions.verify.slabs import SLAB, joined


@pytest.mark.parametrize("shape", [(3 * SLAB + 1,), (1, 700, 301), (2, 3, SLAB + 1)])
def test_slabs_cover_the_whole_and_broadcast(shape):
    random, sizes = np.random.default_rng(0), []
    x, row = random.normal(size=shape), random.normal(size=shape[-1])

    def compute(part):
        sizes.append(part(x).size)
        return part(x) * part(row) + part(np.array(2.0))

    assert (joined(shape, compute) == x * row + 2).all()
    assert sum(sizes) == x.size and max(sizes) <= SLAB


def test_a_slab_with_no_bound_has_zeros_and_a_wider_one_keeps_its_digits():
    parts = iter([None, np.float32(1), np.float64(0.1)])
    assert joined((3, SLAB), lambda _: next(parts))[:, -1].tolist() == [0, 1, 0.1]
    assert joined((3, SLAB), lambda _: None) is None


def masked(x, bias):
    scores = (x + bias).masked_fill(torch.arange(x.shape[0])[:, None] < 20, 0.0)
    return functional.gelu(scores) * scores.softmax(-1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_figures_are_those_of_the_whole(monkeypatch, dtype):
    x = torch.randn(41, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    found, measure = [], ErrorMeter.measure
    monkeypatch.setattr(ErrorMeter, "measure", lambda *x: found.append(measure(*x)) or found[-1])
    for slab in (SLAB, 500):
        monkeypatch.setattr("nnprec.questions.verify.slabs.SLAB", slab)
        assert_close(masked(x, x[0]), masked, x, x[0])
    (whole,), (sliced,) = found
    for ours, theirs in zip(whole, sliced, strict=True):
        assert all(map(np.array_equal, ours, theirs))


def test_a_value_takes_the_memory_of_a_few_float64_numbers():
    x = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0)).half()
    assert_close(functional.gelu(x[:200]), functional.gelu, x[:200])  # which loads the kernels
    tracemalloc.start()
    try:
        assert_close(functional.gelu(x), functional.gelu, x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 * 8 * x.numel()
