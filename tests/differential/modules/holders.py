"""Odd ways to reach a block. Each takes a module of one tensor, and returns one that runs it."""

import functools
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch.random_modules import Step


class Shell(nn.Module):
    """Owns a block, and calls whatever `call` is."""

    def __init__(self, block, call):
        super().__init__()
        self.block, self.call = block, call

    def forward(self, x):
        return self.call(x)


def closure(block):
    return Shell(block, lambda x: block(x))


def bound_method(block):
    return Shell(block, block.__call__)


def partial(block):
    return Shell(block, functools.partial(lambda f, x: f(x), block))


def table_of_functions(block):
    routes = {"main": [block.__call__]}
    return Shell(block, lambda x, route="main": routes[route][0](x))


def helper_object(block):
    helper = types.SimpleNamespace(net=block)
    return Shell(block, lambda x: helper.net(x))


def plain_list(block):
    """`to` and `eval` do not reach it."""
    layers = [block.eval()]
    return Shell(None, lambda x: layers[0](x))


def listed_twice(block):
    outer = Step(lambda m, x, _: m.stages[0](x), block)
    outer.stages = [block]
    return outer


def wrapped_forward(block):
    original = block.forward

    @functools.wraps(original)
    def forward(*arguments, **named):
        return original(*arguments, **named)

    block.forward = forward
    return block


def patched_method(block):
    block.old_forward = block.forward
    block.forward = types.MethodType(lambda self, x: self.old_forward(x) * 0.5, block)
    return block


def compiled_forward(block):
    block.forward = torch.compile(block.forward, backend="eager")
    return block


def compiled(block):
    return torch.compile(block, backend="eager")


def compiled_in_place(block):
    block.compile(backend="eager")
    return block


def data_parallel(block):
    return nn.DataParallel(block)


def checkpointed(block):
    return Step(lambda _, x, f: checkpoint(f, x, use_reentrant=False), block)


def without_gradients(block):
    return Shell(block, torch.no_grad()(lambda x: block(x)))


def in_inference_mode(block):
    return Shell(block, torch.inference_mode()(lambda x: block(x)))


class Proxy(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)

    def forward(self, *arguments, **named):
        return self.inner(*arguments, **named)


def proxy(block):
    return Proxy(block)


def run_by_hook(block):
    outer = Shell(block, lambda x: x)
    outer.register_forward_hook(lambda _, inputs, y: block(y))
    return outer


def run_by_pre_hook(block):
    outer = Shell(block, lambda x: x)
    outer.register_forward_pre_hook(lambda module, inputs: (module.block(*inputs),))
    return outer


def steered_by_hook(block):
    direction = torch.randn(())
    block.register_forward_hook(lambda _, inputs, y: y + 0.1 * direction.to(y))
    return block


def collected_by_hook(block):
    block.seen = []
    block.register_forward_hook(lambda module, inputs, y: module.seen.append(y.detach()))
    return block


def read_from_hook(block):
    taken = {}
    block.register_forward_hook(lambda _, inputs, y: taken.update(features=y))

    def call(x):
        block(x)
        return taken["features"]

    return Shell(block, call)


def functional_call(block):
    def call(_, x, f):
        weights = {name: weight * 0.9 for name, weight in f.named_parameters()}
        return torch.func.functional_call(f, weights, (x,))

    return Step(call, block)


def in_chunks(block):
    return Step(lambda _, x, f: torch.cat([f(part) for part in x.chunk(2)]), block)


# These suit a whole model too, whatever its arguments.
AROUND_A_MODEL = [
    wrapped_forward,
    compiled_forward,
    compiled,
    compiled_in_place,
    data_parallel,
    proxy,
]
AROUND_A_BLOCK = [
    *AROUND_A_MODEL,
    *(closure, bound_method, partial, table_of_functions, helper_object, plain_list, listed_twice),
    *(patched_method, checkpointed, without_gradients, in_inference_mode, functional_call),
    *(run_by_hook, run_by_pre_hook, steered_by_hook, collected_by_hook, read_from_hook, in_chunks),
]
