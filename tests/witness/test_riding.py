"""A large model's pilot and real runs share the measurement's first batch, and change no figure."""

import threading

import pytest
import torch

import nnprec
from nnprec.errors import UserError
from nnprec.measure import batch
from nnprec.reference.model import ReferenceModel


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 2048)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return {"hidden": hidden, "y": self.second(hidden), "best": x[..., :4].argmax(-1)}


class Untraceable(TwoHeads):
    def forward(self, x):
        is_traced = type(x) is not torch.Tensor
        return super().forward(x if is_traced else x * 1.2)


def checked(kind=TwoHeads, **options):
    torch.manual_seed(0)
    data = torch.randn(8, 24, 2048) * torch.arange(1, 9)[:, None, None]
    return nnprec.check(kind(), data=data, dtype="bfloat16", min_digits=1, **options)


@pytest.fixture
def traced(monkeypatch):
    """The number of evaluations in each pass of the reference."""
    counts, trace = [], ReferenceModel.trace

    def counting(self, feed, *arguments, **options):
        counts.append(len(next(iter(feed.values()))))
        return trace(self, feed, *arguments, **options)

    monkeypatch.setattr(ReferenceModel, "trace", counting)
    monkeypatch.setenv("NNPREC_THREADS", "2")
    return counts


@pytest.mark.parametrize("settings", [{}, {"rounding": "nearest_away"}])
def test_each_sample_has_one_reference_and_the_same_figures(traced, monkeypatch, settings):
    (riding,) = checked(set=settings).runs
    shared, traced[:] = sum(traced), []
    monkeypatch.setattr(ReferenceModel, "takes_riders", lambda *_: False)
    (apart,) = checked(set=settings).runs

    assert (shared, sum(traced)) == (8, 11)
    assert riding.real_run.samples == apart.real_run.samples == 2
    assert riding.real_run.digits == pytest.approx(apart.real_run.digits)
    assert riding.real_run.simulated_digits == pytest.approx(apart.real_run.simulated_digits)
    assert riding.outputs == apart.outputs
    assert riding.layers == apart.layers


def test_a_wrong_graph_is_still_refused():
    with pytest.raises(UserError, match="the traced graph is not the model"):
        checked(Untraceable)


@pytest.fixture
def as_large(monkeypatch):
    monkeypatch.setattr("nnprec.witness.riding.is_large", lambda _: True)


class Misread(torch.nn.Linear):
    def __init__(self, traced_factor):
        torch.manual_seed(0)
        super().__init__(16, 16)
        self.traced_factor = traced_factor

    def forward(self, x):
        factor = 1.0 if type(x) is torch.Tensor else self.traced_factor
        return (super().forward(x) * factor).square()


SAMPLES = torch.linspace(1, 2, 64).reshape(4, 16)
WIDENED = {"dtype": "bfloat16", "layers": {"*": {"dtype": "float32"}}}


@pytest.mark.parametrize("has_huge_outputs", [False, True])
@pytest.mark.parametrize(
    ("factor", "precision"),
    [(1.00006, WIDENED), (1e3, {"dtype": "float16"})],
    ids=["finer than its dtype", "broken by the graph"],
)
def test_a_coarse_run_excuses_no_wrong_graph(
    as_large, monkeypatch, factor, precision, has_huge_outputs
):
    monkeypatch.setattr("nnprec.witness.riding.outputs_are_huge", lambda _: has_huge_outputs)
    config = {"module": Misread(factor), "precision": precision}
    with pytest.raises(UserError, match="the traced graph is not the model"):
        nnprec.check(config, data=SAMPLES, min_digits=5)


def test_a_plan_is_not_confirmed_only_for_its_first_mix(as_large, monkeypatch):
    monkeypatch.setattr("nnprec.witness.riding.outputs_are_huge", lambda _: True)
    with pytest.raises(UserError, match="the traced graph is not the model"):
        nnprec.plan(Misread(1.00006), data=SAMPLES, dtype=["bfloat16", "float32"], min_digits=1)


def test_no_batch_waits_for_a_first_one_that_failed(traced, monkeypatch):
    measure_batch, others = batch.measure_batch, []

    def failing_first(*arguments):
        if not arguments[-1].evaluations.start:
            started.wait()
            raise UserError("the first batch fails")
        others.append(threading.current_thread())
        started.set()
        return measure_batch(*arguments)

    started = threading.Event()
    monkeypatch.setattr("nnprec.measure.measurement.measure_batch", failing_first)
    with pytest.raises(UserError, match="the first batch fails"):
        checked()
    others[0].join(120)
    assert not others[0].is_alive()
