"""Findings of a training step: the cause, its line, and a remedy that works in real PyTorch."""

import pytest
from torch import nn

import nnprec
from tests.diagnose.planted import HAZARDS
from tests.diagnose.real_steps import built, judged, normal, regression

_SLOW = {"a decay rounds away"}  # which the benchmark runs


@pytest.mark.parametrize("name", sorted(HAZARDS.keys() - _SLOW))
def test_a_planted_hazard_is_named_and_cured_and_its_twin_passes(name):
    assert judged(HAZARDS[name]).faults == []


class _Norm(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


class _Block(nn.Module):
    """Its norm reads x twice through a cast, and the residual reads it once more."""

    def __init__(self):
        super().__init__()
        self.norm, self.inner = _Norm(), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.inner(self.norm(x))


@pytest.mark.parametrize("module", ["part.norm", "part.inner", "stem"])
def test_widening_any_module_leaves_the_gradients_whole(module):
    model, settings = built(regression(_Block)), [f"layers.{module}=float32"]
    options = {"dtype": "bfloat16", "gradients": True, "set": settings}
    (run,) = nnprec.analyze(model, data=normal(64), **options).runs
    assert run.output.digits > 2
