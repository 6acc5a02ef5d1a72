"""Runs PyTorch's own samples of an operator through the front end, and compares in float64.

`differentiated` makes them samples of the operator's backward pass.
"""

import warnings
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from nnprec.engine.evaluate import evaluate
from nnprec.errors import UserError
from nnprec.frontends.torch.kernels import Result, numpy_type
from nnprec.frontends.torch.lowering import TorchLowering
from nnprec.frontends.torch.model.user_model import TorchModel
from nnprec.frontends.torch.tracing.stand_in import trace
from nnprec.reference.arithmetic import FLOAT64

AGREES, REFUSED, WRONG, CRASHED = VERDICTS = "agrees", "refused", "wrong", "crashed"
# Their values are whatever was in memory.
UNDEFINED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
UNDEFINED |= {"new_empty_strided"}


@cache
def operators():
    # The import would forbid the setting of backends' flags, for every later test.
    with warnings.catch_warnings(action="ignore"), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    # The jiterator's need a GPU.
    return {
        op.full_name: op for op in op_db if op.name not in UNDEFINED and "jiterator" not in op.name
    }


def samples_of(op, dtype=torch.float64, most=None, **options):
    """All of them, or a few that are evenly spread."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        supported = op.supports_dtype(dtype, "cpu")
        samples = [*op.sample_inputs("cpu", dtype, **options)] if supported else []
    return [(op, x) for x in samples[:: (-(-len(samples) // most) or 1) if most else 1]]


class Gradients:
    """Of a function's floating-point arguments, for a fixed mix of its results.

    With an `order` of 2, they are the gradients of a mix of those gradients.
    """

    def __init__(self, function, order=1, inner=False):
        self.function = function if order == 1 else Gradients(function, order - 1, inner=True)
        self.inner = (
            inner  # then PyTorch uses formulas that it can differentiate, not fused kernels
        )
        self.full_name = f"the gradient of {getattr(self.function, 'full_name', 'a function')}"

    def __call__(self, *args, **kwargs):
        with torch.enable_grad():
            results = tree_leaves(self.function(*args, **kwargs))
            ys, xs = ([*filter(_is_tracked, x)] for x in (results, tree_leaves((args, kwargs))))
            seeds = [_seed(y) for y in ys]
            # With an empty tensor, a trace may have no second derivative where a real run has 0.
            zeros = isinstance(self.function, Gradients)
            return torch.autograd.grad(
                ys, xs, seeds, create_graph=self.inner, allow_unused=True, materialize_grads=zeros
            )


def differentiated(op, order=1, most=None):
    """The samples whose gradients PyTorch itself can compute."""
    if not op.supports_autograd or torch.float64 not in op.supported_backward_dtypes("cpu"):
        return []
    function = Gradients(op, order)
    samples = (x for _, x in samples_of(op, most=most, requires_grad=True))
    return [(function, x) for x in samples if _runs(function, x)]


def _runs(function, sample):
    try:
        with warnings.catch_warnings(action="ignore"):
            found = function(sample.input, *sample.args, **sample.kwargs)
    except (RuntimeError, ValueError):
        return False
    return any(x is not None for x in found)


def _is_tracked(x):
    return torch.is_tensor(x) and x.requires_grad


def _seed(y):
    """Sixteenths, which every type holds, and in no order that a wrong index would keep."""
    steps = torch.arange(1, y.numel() + 1).reshape(y.shape)
    return (((steps * steps * 7 + steps) % 31 - 14.5) / 8).to(y.dtype)


def outcomes(cases):
    """A verdict and its reason for each (operator, sample). They share a trace if all agree."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _check(cases)
        return [(AGREES, "")] * len(cases)
    except Exception as error:
        if len(cases) > 1:
            return outcomes(cases[: len(cases) // 2]) + outcomes(cases[len(cases) // 2 :])
        if isinstance(error, UserError):
            return [(REFUSED, error.cause)]
        ((op, sample),) = cases
        verdict = WRONG if isinstance(error, _Differs) else CRASHED
        return [(verdict, f"{error!r} for {op.full_name} on {sample.summary()}")]


def agrees(function, first, *others):
    """Raises unless it does."""
    _check([(function, SimpleNamespace(input=first, args=others, kwargs={}))])


class _Differs(Exception):
    pass


def _check(cases):
    leaves, structure = tree_flatten([(x.input, x.args, x.kwargs) for _, x in cases])
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    if any(leaves[i].layout != torch.strided for i in places):
        raise UserError("sparse inputs are not supported")
    inputs = {
        f"x{i}": _real(leaves[i].detach()).clone(memory_format=torch.contiguous_format)
        for i in places
    }

    def function(*tensors):
        given = {
            i: torch.view_as_complex(x) if leaves[i].is_complex() else x
            for i, x in zip(places, tensors, strict=False)
        }
        if isinstance(cases[0][0], Gradients):  # a trace tracks all of its floating-point inputs
            given = {
                i: x.detach().requires_grad_(leaves[i].requires_grad) for i, x in given.items()
            }
        calls = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        results = [op(x, *args, **kw) for (op, _), (x, args, kw) in zip(cases, calls, strict=True)]
        # A model needs one floating-point output.
        return [*filter(torch.is_tensor, tree_leaves(results)), tensors[-1] + 1]

    inputs["ballast"] = torch.ones(1, dtype=torch.float64)
    types = {name: Result(tuple(x.shape), numpy_type(x.dtype)) for name, x in inputs.items()}
    traced = trace(TorchModel(function, "op", "op"), types, "declared", False)
    graph = TorchLowering({"declared": traced}, 1, {}, "op").graph
    # The engine stacks evaluations on a leading axis.
    given = {graph.inputs[n]: torch.stack([x, x]).double().numpy() for n, x in inputs.items()}
    values = evaluate(graph.nodes, FLOAT64.step, given, {*graph.outputs.values()})
    for position, expected in enumerate(function(*inputs.values())):
        if (expected := _real(expected.detach())).numel():
            node = graph.nodes[graph.outputs[f"output.{position}"]]
            if node.shape != expected.shape:
                raise _Differs(f"result {position} has the shape {node.shape}")
            _compare(np.broadcast_to(values[node.index], (2, *node.shape))[1], expected, position)


def _real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()


def _compare(got, expected, position):
    """To 9 digits of the largest value. Some samples ask for a narrower result."""
    slack = max(1e-9, 8 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
    wanted = expected.double().numpy(force=True)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
    if not np.allclose(got, wanted, rtol=0, atol=slack * scale, equal_nan=True):
        raise _Differs(f"result {position} is off by {np.max(np.abs(got - wanted)):.1e}")
