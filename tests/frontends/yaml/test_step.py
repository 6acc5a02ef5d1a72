"""`--gradients` on a YAML network, held to PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from nnprec.errors import UserError

LAYERS = [
    {"type": "dense", "name": "a", "units": 48, "activation": "tanh"},
    {"type": "dense", "name": "b", "units": 10},
]
RANDOM = np.random.default_rng(0)
X, CLASSES = RANDOM.normal(size=(96, 32)).astype("f4"), RANDOM.integers(10, size=96)
SHAPES = {"a.weight": (48, 32), "a.bias": (48,), "b.weight": (10, 48), "b.bias": (10,)}
WEIGHTS = {name: RANDOM.normal(0, 0.2, shape).astype("f4") for name, shape in SHAPES.items()}
STEP = {"data": X, "weights": WEIGHTS, "gradients": True}
KEYS = {"targets": CLASSES, "loss": "cross_entropy"}


def by_pytorch(dtype, scale=1.0):
    w = {name: torch.tensor(x).to(dtype).requires_grad_() for name, x in WEIGHTS.items()}
    hidden = nn.functional.linear(torch.tensor(X).to(dtype), w["a.weight"], w["a.bias"]).tanh()
    logits = nn.functional.linear(hidden, w["b.weight"], w["b.bias"])
    wide = logits.to(torch.promote_types(dtype, torch.float32))
    (scale * nn.functional.cross_entropy(wide, torch.tensor(CLASSES))).backward()
    return {f"grad/{name}": x.grad.double() for name, x in w.items()}


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1), ("float16", 1), ("float16", 2**-12)])
def test_the_figures_are_pytorchs(dtype, scale):
    report = nnprec.analyze(
        {"layers": LAYERS}, dtype=dtype, train={**KEYS, "loss_scale": scale}, **STEP
    )
    outputs = {output.tensor: output for output in report.runs[0].outputs}
    exact, real = by_pytorch(torch.float64, scale), by_pytorch(getattr(torch, dtype), scale)
    assert [*outputs] == ["loss", *exact]
    for name in ("grad/a.weight", "grad/b.weight"):
        true, found, ours = exact[name].ravel(), real[name].ravel(), outputs[name]
        error = float((found - true).norm() / true.norm())
        assert ours.digits == pytest.approx(-math.log10(error), abs=0.1)
        assert ours.gain == pytest.approx(float(found @ true / (true @ true)), abs=error / 4)
        assert 1 - ours.cosine == pytest.approx(
            1 - float(nn.functional.cosine_similarity(found, true, 0, 0)), 0.5
        )
        assert ours.underflow == pytest.approx(float((found == 0).double().mean()), abs=0.02)


def test_each_batch_is_a_sample_and_the_rest_is_left_out():
    report = nnprec.analyze(
        {"layers": LAYERS}, dtype="float16", train={**KEYS, "batch_size": 10}, **STEP
    )
    assert (report.samples, report.step.batch_size) == (90, 10)
    assert report.runs[0].output.digits_interval is not None


def test_a_dynamic_scale_settles_where_pytorch_has_no_overflow():
    large = {"targets": np.full((96, 10), 300.0), "loss_scale": "dynamic"}
    report = nnprec.check({"layers": LAYERS}, dtype="float16", train=large, min_digits=2, **STEP)
    assert report.passed and report.step.loss_scale == report.runs[0].loss_scale_range[1]
    scale = 4 * report.step.loss_scale  # the last bias's gradient is 2 x 300 / 10 times this
    assert scale * 60 > 65504
    fixed = {**large, "loss_scale": scale}
    assert not nnprec.check(
        {"layers": LAYERS}, dtype="float16", train=fixed, min_digits=2, **STEP
    ).passed


def test_budgets_reach_gradients_by_name_and_by_cosine():
    def passed(budget):
        return nnprec.check(
            {"layers": LAYERS}, dtype="bfloat16", train=KEYS, budget=budget, **STEP
        ).passed

    assert passed("layers.grad/b.*.min_digits=1.8") and not passed("layers.grad/b.*.min_digits=3")
    assert passed("min_cosine=0.999") and not passed("min_cosine=0.9999999")


def test_options_that_do_not_go_together():
    with pytest.raises(UserError, match="add --gradients"):
        nnprec.analyze({"layers": LAYERS}, data=X, train=KEYS)
    with pytest.raises(UserError, match="plan has no such option"):
        nnprec.plan({"layers": LAYERS}, min_digits=2, **STEP)
