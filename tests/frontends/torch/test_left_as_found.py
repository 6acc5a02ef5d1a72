"""A trace and a real run leave the user's objects, random state and process as they were."""

import functools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from nnprec.errors import UserError
from nnprec.frontends.torch.model.borrowing import borrowed
from nnprec.frontends.torch.model.user_model import TorchModel
from nnprec.frontends.torch.real_run.deployed import Deployed
from tests.witness.test_real_run import Of, mlp

TABLES = {}
LAST = None
BY_MODULE, LOCAL = weakref.WeakKeyDictionary(), threading.local()
registry = functools.cache(dict)
registry()


@functools.lru_cache
def cached_table(length):
    return torch.arange(length) / length


def in_a_global_dict(_, x):
    return x + TABLES.setdefault(x.shape[-1], torch.arange(x.shape[-1]) / 16).to(x.dtype)


def in_a_global(_, x):
    global LAST
    LAST = torch.arange(16) / 16 if LAST is None else LAST
    return x + LAST.to(x.dtype)


def in_an_attribute(module, x):
    if not hasattr(module, "table"):
        module.table = torch.arange(16) / 16
    return x + module.table.to(x.dtype)


def in_a_class(module, x):
    if not hasattr(Of, "shared"):
        Of.shared = torch.arange(16) / 16
    return x + Of.shared.to(x.dtype)


def in_a_default(_, x, tables={}):  # noqa: B006
    return x + tables.setdefault(16, torch.arange(16) / 16).to(x.dtype)


def in_an_lru_cache(_, x):
    return x + cached_table(16).to(x.dtype)


def in_a_weak_dict(module, x):
    return x + BY_MODULE.setdefault(module, torch.arange(16) / 16).to(x.dtype)


def in_a_thread(_, x):
    return x + vars(LOCAL).setdefault("table", torch.arange(16) / 16).to(x.dtype)


def in_a_cached_dict(_, x):
    return x + registry().setdefault(16, torch.arange(16) / 16).to(x.dtype)


CACHING = [
    in_a_weak_dict,
    in_a_thread,
    in_a_cached_dict,
    in_a_global_dict,
    in_a_global,
    in_an_attribute,
    in_a_class,
    in_a_default,
    in_an_lru_cache,
]


@pytest.mark.parametrize("function", CACHING)
def test_a_table_that_is_made_on_first_use_is_real_afterwards(function):
    module, x = Of(function), torch.randn(8, 16)
    expected = x + torch.arange(16) / 16
    nnprec.assert_close(expected, module, x)
    assert nnprec.check(module, data=x, dtype="float16", min_digits=2)
    y = module(x)
    assert type(y) is torch.Tensor and torch.equal(y, expected)


def test_a_hook_has_collected_nothing():
    module, seen = mlp(), []
    module[0].register_forward_hook(lambda _, x, y: seen.append(y))
    nnprec.analyze(module, data=torch.randn(8, 16), dtype="float16")
    assert seen == [] and len(module[0]._forward_hooks) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_weights_buffers_and_flags_are_the_same_objects_with_the_same_values(fails):
    def counting(module, x):
        module.calls += 1
        module.steps.add_(1)
        module.plain.mul_(2)
        module.fc.weight.data.mul_(1.0)
        y = module.norm(module.fc(x))
        return y if not fails or x.sum() > 0 else -y

    module = Of(counting, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), calls=0, plain=torch.ones(2))
    module.register_buffer("steps", torch.zeros(()))
    tensors = [*module.parameters(), *module.buffers(), module.plain]
    before = [(x.clone(), x.data_ptr(), x.requires_grad) for x in tensors]
    try:
        nnprec.analyze(module, data=torch.randn(8, 4), dtype=["float32", "float16"])
    except UserError:
        assert fails
    now = [*module.parameters(), *module.buffers(), module.plain]
    for x, same, (values, address, requires_grad) in zip(tensors, now, before, strict=True):
        assert x is same and torch.equal(x, values)
        assert (x.data_ptr(), x.requires_grad) == (address, requires_grad)
    assert module.calls == 0 and all(each.training for each in module.modules())


def test_random_states_are_as_they_were():
    def drawing(_, x):
        random.random(), np.random.rand(), torch.manual_seed(7)
        return x * 2

    x = torch.randn(8, 4)
    states = lambda: (random.getstate(), np.random.get_state()[1:3], torch.get_rng_state())  # noqa: E731
    before = states()
    nnprec.analyze(Of(drawing), data=x, dtype="float16")
    np.testing.assert_equal(states()[:2], before[:2])
    assert torch.equal(states()[2], before[2])


def test_a_backward_pass_still_works_afterwards():
    module, x = mlp(), torch.randn(8, 16)
    loss = module(x).sum()
    nnprec.analyze(module, data=x, dtype=["float32", "bfloat16"])
    loss.backward()
    assert all(each.grad is not None for each in module.parameters())


def test_what_eval_freezes_and_forward_counts_is_undone():
    class Freezing(nn.Linear):
        calls = np.zeros(1)

        def train(self, mode=True):
            return super().train(mode).requires_grad_(mode)

        def forward(self, x):
            self.calls[0] += 1
            return super().forward(x)

    module = Freezing(4, 4)
    nnprec.analyze(module, data=torch.randn(8, 4), dtype="float16")
    assert module.weight.requires_grad and module.calls == 0


def test_another_thread_does_not_take_the_borrowed_type_for_the_users():
    module = mlp()
    source = TorchModel(module, "mlp", "mlp")
    with ThreadPoolExecutor() as pool, borrowed(source) as loan:
        loan.move(torch.float16, "cpu", lambda _, x, dtype: x.detach().to(dtype))
        declared = pool.submit(source.running, "declared")
        deployed = pool.submit(Deployed.load, module, 0, None)
        wait([declared, deployed], timeout=0.2)
    assert (declared.result().floats, deployed.result().dtype) == (torch.float32, "float32")
