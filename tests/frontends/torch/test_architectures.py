"""Whole models, against PyTorch really running in each dtype."""

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from tests.frontends.torch.architectures import ARCHITECTURES
from tests.frontends.torch.random_modules import draw, outcome
from tests.frontends.torch.real import errors_of, first_output

DTYPES = ["float16", "bfloat16", "autocast-bfloat16"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_digits_are_pytorch_s(name):
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    report = nnprec.analyze(module, data=inputs, dtype=DTYPES, device="cpu")
    assert not any("mixes its samples" in line for line in report.assumptions)
    exact = first_output(module, inputs, "float32")  # some have no float64 kernels
    scored = inputs["attention_mask"] == 1 if "attention_mask" in inputs and name != "t5" else ...
    for run in report.runs:
        error = first_output(module, inputs, run.dtype) - exact
        real = -np.log10(float(error[scored].norm() / exact[scored].norm()))
        assert run.outputs[0].digits == pytest.approx(real, abs=0.15)
        assert errors_of(run) == []


def test_recipes_narrow_the_weights_of_every_kind_of_product():
    """w4a16 rounds nothing else below float16, so each would keep 3 digits if it were missed."""
    torch.manual_seed(0)
    x, weight = torch.randn(4, 3, 32), torch.randn(32, 32)
    for module in (
        nn.GRU(32, 32, batch_first=True),
        nn.ConvTranspose1d(3, 3, 3),
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        lambda x: torch.einsum("bti,oi->bto", x, weight),
        lambda x: torch.addmm(weight[0], x.flatten(0, 1), weight.t()),
    ):
        assert 0.7 < nnprec.analyze(module, data=x, dtype="w4a16").runs[0].outputs[0].digits < 1.6


@pytest.mark.parametrize("seed", [1, 2])
def test_random_modules(seed):
    found = outcome(draw(seed), seed)
    assert found.refusal is None and found.gaps
    assert max(map(abs, found.gaps.values())) < 0.15


@pytest.mark.parametrize(("name", "spared"), [("gemma2", True), ("bert", True), ("vit", False)])
def test_a_recipe_spares_the_last_layer_of_a_language_model_only(name, spared):
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    *_, last = (path for path, x in module.named_modules() if isinstance(x, nn.Linear))
    usual, named = (
        nnprec.analyze(module, data=inputs, dtype="q4_0", samples=2, set=rules).runs[0]
        for rules in ({}, {f"layers.{last}": "q4_0"})
    )
    assert (usual.output.digits != named.output.digits) == spared
