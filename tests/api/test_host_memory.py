"""A call from Python keeps nothing of a model, and changes no setting of its host."""

import gc
import queue
import weakref

import pytest
import torch
from torch import nn

import nnprec
from nnprec.engine import heap

CALLS = {
    "analyze": lambda m, x: nnprec.analyze(m, data=x, dtype="bfloat16"),
    "compare": lambda m, x: nnprec.compare(m, data=x, dtype="float16,autocast-float16"),
    "check": lambda m, x: nnprec.check(m, data=x, dtype="float16", min_digits=5),
    "plan": lambda m, x: nnprec.plan(m, data=x, min_digits=3),
    "verify": lambda m, x: nnprec.verify(m, data=x, dtype="float32", outputs=m(x).detach()),
    "assert_close": lambda m, x: nnprec.assert_close(m(x).detach(), m, x),
}


@pytest.mark.parametrize("call", CALLS)
def test_nothing_keeps_a_model_or_its_samples_alive(call):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(4, 8)
    held = [module, x, module[0].weight, x.untyped_storage(), module[0].weight.untyped_storage()]
    alive = [*map(weakref.ref, held)]
    report = CALLS[call](module, x)
    del module, x, held
    gc.collect()
    assert [each() for each in alive] == [None] * len(alive), report


def test_a_call_that_grew_its_host_collects_its_own_garbage(monkeypatch):
    sizes = iter([0, 2**30, 0])
    monkeypatch.setattr(heap, "_tidy_size", None)
    monkeypatch.setattr(heap, "_resident_bytes", lambda: next(sizes))
    made = queue.SimpleQueue()  # a list would be put back as it was

    def function(x):
        cycle = nn.Identity()
        cycle.itself = [cycle]
        made.put(weakref.ref(cycle))
        gc.collect()  # which makes it old, as a long call would
        return x.tanh()

    nnprec.check(function, data=torch.randn(4, 8), dtype="float16", min_digits=2)
    assert made.qsize() and not any(made.get()() for _ in range(made.qsize()))


def test_the_collector_is_left_as_it_is():
    def settings():
        return gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()

    before, during = settings(), set()
    network = {"input": {"shape": 4}, "layers": ["tanh"]}
    nnprec.analyze(network, dtype="float16", progress=lambda *_: during.add(settings()))
    assert during | {settings()} == {before} and during
