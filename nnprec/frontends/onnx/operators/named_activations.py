"""Activations that another operator's attributes name, as those of FusedConv and LSTM do."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial

from nnprec.frontends.onnx.operators import activations as plain
from nnprec.frontends.shared.registry import choose
from nnprec.graph.tensor import Tensor
from nnprec.ops.activations import tanh
from nnprec.ops.arithmetic import clip


def Affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def Clip(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return clip(x, alpha, beta)


def Tanh(x: Tensor) -> Tensor:
    return tanh(x)


def ScaledTanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return tanh(x * beta) * alpha


_ALL: list[Callable[..., Tensor]] = [
    *(Affine, Clip, ScaledTanh, Tanh, plain.Elu, plain.HardSigmoid, plain.HardSwish),
    *(plain.LeakyRelu, plain.Relu, plain.Selu, plain.Sigmoid, plain.Softplus, plain.Softsign),
    plain.ThresholdedRelu,
]
_BY_NAME = {function.__name__.lower(): function for function in _ALL}


def activation_named(name: str, constants: Mapping[str, list[float]]) -> Callable[[Tensor], Tensor]:
    """It removes the constants that it takes, such as the first "alpha", from their lists."""
    function = _BY_NAME[choose("the activation", name.lower(), *sorted(_BY_NAME))]
    keys = [key for key in inspect.signature(function).parameters if constants.get(key)]
    return partial(function, **{key: constants[key].pop(0) for key in keys})
