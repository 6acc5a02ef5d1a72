"""A large model gets the plan that a small one would, from fewer passes."""

from collections import Counter

import numpy as np
import pytest
import torch

import nnprec
from nnprec.engine.executor import Executor
from nnprec.predict.steps import StepErrors
from nnprec.questions.plan import max_bits
from nnprec.witness.first_samples import FirstSamples
from nnprec.witness.riding import RidingSamples
from tests.networks import dense, mlp, normal, write
from tests.questions.plan.heads import many_outputs


@pytest.fixture
def passes(monkeypatch):
    """By the first word of their stage."""
    counts, run = Counter(), Executor.map

    def counted(self, job, model, program, batches, stage):
        counts[stage.split()[0]] += 1
        return run(self, job, model, program, batches, stage)

    monkeypatch.setattr(Executor, "map", counted)
    return counts


def as_large(monkeypatch):
    for module in ("dtypes", "max_bits", "plan"):
        monkeypatch.setattr(f"nnprec.questions.plan.{module}.is_large", lambda _: True)


def test_the_ranges_come_from_the_simulation_that_confirms(tmp_path, monkeypatch, passes):
    path = write(tmp_path, mlp(32, 32, 4), shape=16)
    small = nnprec.plan(path, min_digits=2)
    assert passes["Finding"] == 1
    as_large(monkeypatch)
    passes.clear()
    assert nnprec.plan(path, min_digits=2).plan == small.plan
    assert passes == {"Pricing": 1, "Simulating": 1}


@pytest.mark.parametrize("limit", [{"min_digits": 2}, {"max_bits": 24}])
def test_an_overflow_in_the_last_sample_is_still_ruled_out(tmp_path, monkeypatch, limit):
    data = np.random.default_rng(0).normal(size=(64, 16))
    data[-1] *= 1000
    layers = [dense(64, **normal(0.25)), dense(8, **normal(30.0)), dense(4, **normal(1e-3))]
    path, options = write(tmp_path, layers, data=data), {"dtype": "float16,float32", **limit}
    small = nnprec.plan(path, **options).plan
    as_large(monkeypatch)
    large = nnprec.plan(path, **options).plan
    assert any(layer.out_of_range for layer in small.wide)
    assert (large.layers, large.wide) == (small.layers, small.wide)
    assert large.simulations <= small.simulations + 1


def test_weights_are_priced_only_in_formats_that_could_decide(tmp_path, monkeypatch):
    path, rounded = write(tmp_path, mlp(300, 300, 300), shape=300), set()
    of_constant = StepErrors.of_constant

    def noting(self, index, dtype):
        if self.program.graph.nodes[index].size == 300**2:
            rounded.add(self.table.precision.dtype)
        return of_constant(self, index, dtype)

    def planned(bits):
        rounded.clear()
        return nnprec.plan(path, max_bits=bits, samples=16).plan.layers

    monkeypatch.setattr(StepErrors, "of_constant", noting)
    small = {bits: planned(bits) for bits in (7.5, 22)}
    as_large(monkeypatch)
    assert planned(7.5) == small[7.5] and rounded == {"q8_0", "q4_0"}
    assert planned(22) == small[22] and "float16" in rounded


def test_the_solver_is_not_asked_again_after_its_answer_has_passed(tmp_path, monkeypatch):
    asked, solve = [], max_bits.most_accurate_within
    monkeypatch.setattr(max_bits, "most_accurate_within", lambda *x: asked.append(x) or solve(*x))
    assert nnprec.plan(write(tmp_path, mlp(64, 64, 32), shape=64), max_bits=7).plan
    assert len(asked) == 1


def test_more_outputs_than_are_priced_take_no_more_simulations(tmp_path):
    def planned(count):
        plan = nnprec.plan(many_outputs(tmp_path, count), min_digits=3, samples=64).plan
        return Counter(plan.layers.values()), plan.simulations

    (few, _), (many, simulations) = planned(8), planned(48)
    assert many["float32"] - few["float32"] == (48 - 8) // 4  # the heads that cancel
    assert simulations <= 4


def test_a_module_s_real_runs_ride_on_the_first_simulation(monkeypatch):
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.randn(4, 8)
    (small,) = nnprec.plan(module, data=x, min_digits=2).runs
    as_large(monkeypatch)
    monkeypatch.setattr("nnprec.witness.riding.is_large", lambda _: True)
    monkeypatch.setattr("nnprec.witness.first_samples.affordable", lambda *_: 2)
    monkeypatch.setattr(FirstSamples, "_truth", None)  # which would take a pass of its own
    monkeypatch.setattr(RidingSamples, "_pass", None)
    (large,) = nnprec.plan(module, data=x, min_digits=2).runs
    assert large.output.digits == small.output.digits and large.real_run.samples == 2
    assert large.real_run.digits == pytest.approx(large.real_run.simulated_digits, abs=0.1)
