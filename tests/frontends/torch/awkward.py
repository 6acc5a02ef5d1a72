"""Operators on awkward numbers, offsets and long sums, simulated and really run on a CPU."""

import math

import numpy as np
import torch

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulator
from nnprec.frontends.torch.kernels import Result, numpy_type
from nnprec.frontends.torch.lowering import TorchLowering
from nnprec.frontends.torch.model.user_model import TorchModel
from nnprec.frontends.torch.tracing.stand_in import trace
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table


def normal(*shape, mean=0.0, std=1.0):
    return lambda: torch.randn(shape) * std + mean


def uniform(*shape, low=0.0, high=1.0):
    return lambda: torch.rand(shape) * (high - low) + low


def whole(*shape, below):
    return lambda: torch.randint(below, shape)


def drawn(makers, dtype, seed=0):
    """Values that the dtype holds, so that all the error is the kernel's."""
    torch.manual_seed(seed)
    tensors = [make() for make in makers]
    return [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in tensors]


def widened(tensors):
    return [x.double() if x.is_floating_point() else x for x in tensors]


def simulated(function, tensors, **keys):
    """The function's result in the dtype of its first floating-point argument."""
    return all_simulated(function, tensors, **keys)[0]


def all_simulated(function, tensors, **keys):
    dtype = next(numpy_type(x.dtype).name for x in tensors if x.is_floating_point())
    types = {f"x{i}": Result(tuple(x.shape), numpy_type(x.dtype)) for i, x in enumerate(tensors)}
    traced = trace(TorchModel(lambda *x: function(*x), "op", "op"), types, dtype, False)
    graph = TorchLowering({dtype: traced}, 1, {}, "op").graph
    table = build_table(graph, Precision({"dtype": dtype, **keys}))
    given = {graph.inputs[n]: x[None].double().numpy() for n, x in zip(types, tensors, strict=True)}
    values = evaluate(graph.nodes, Simulator(table.rules).step, given)
    return [torch.from_numpy(np.array(values[i][0], float)) for i in graph.outputs.values()]


def digits(y, exact):
    error = float((y.double() - exact).norm() / exact.norm())
    return min(-math.log10(error), 16.0) if error else 16.0


def both_digits(function, tensors):
    """Simulated for a CPU, and real."""
    exact, real = function(*widened(tensors)), function(*(x.clone() for x in tensors))
    return digits(simulated(function, tensors, device="cpu"), exact), digits(real, exact)
