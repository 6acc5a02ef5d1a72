"""Runs a network in a real dtype, with NumPy and ml_dtypes alone.

As docs/formats.md says: a node reads its operands and constants in its own storage type, computes
in float32 (or in float64, if it stores that), and stores its result.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Arrays = dict[str, np.ndarray]

TYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
}
LOWEST = float(np.finfo(np.float32).min)
INPUT = "input"  # the layer that stores the inputs


class Node(NamedTuple):
    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


def gelu(x):
    erf = np.vectorize(math.erf, otypes=[x.dtype])
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, gain, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon) * gain


def convolve(x, kernel, bias, pads):
    padded = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
    windows = sliding_window_view(padded, kernel.shape[2:], axis=(2, 3))
    return np.einsum("ncyxij,ocij->noyx", windows, kernel, optimize=True) + bias[:, None, None]


def top_k(x, k):
    order = np.argsort(-x, axis=-1, kind="stable")[..., : k.item()]
    return np.take_along_axis(x, order, -1), order


OPERATORS: Mapping[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis, keepdims=bool(keepdims)),
    "Cast": lambda x, to: x.astype(to),
    "Conv": convolve,
    "Cos": np.cos,
    "Div": np.divide,
    "Flatten": lambda x: x.reshape(len(x), -1),
    "Floor": np.floor,
    "Gather": lambda table, indices: table[indices],
    "GatherElements": np.take_along_axis,
    "Gelu": gelu,
    "Gemm": lambda x, weight, bias=0: x @ weight + bias,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdims=True),
    "Greater": np.greater,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Log": np.log,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(tuple(axes), keepdims=bool(keepdims)),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Softmax": softmax,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "TopK": top_k,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}


def stored(x: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded to `dtype`, in the type that a node of that dtype computes in."""
    if x.dtype.kind != "f":
        return x
    return x.astype(TYPES[dtype]).astype(np.promote_types(TYPES[dtype], np.float32))


@np.errstate(all="ignore")
def run(node: Node, values: Arrays, constants: Arrays, dtype: str) -> Arrays:
    def read(name: str) -> np.ndarray:
        if name in values:
            return stored(values[name], dtype)
        constant = constants[name]
        if constant.dtype.kind == "f":  # the file's lowest value stands for finfo(dtype).min
            lowest = max(LOWEST, float(ml_dtypes.finfo(TYPES[dtype]).min))
            constant = np.where(constant == LOWEST, lowest, constant)
        return stored(constant, dtype)

    results = OPERATORS[node.op](*map(read, node.inputs), **node.attributes)
    results = results if isinstance(results, tuple) else (results,)
    return {name: stored(x, dtype) for name, x in zip(node.outputs, results, strict=True)}


@np.errstate(all="ignore")
def evaluate(network, dtype: str, wide: Collection[str] = (), wider: str = "float32") -> Arrays:
    """The outputs, with the layers named in `wide` kept in `wider`."""

    def storage(layer: str) -> str:
        return wider if layer in wide else dtype

    values = {name: stored(x, storage(INPUT)) for name, x in network.inputs.items()}
    for node in network.nodes:
        values |= run(node, values, network.constants, storage(node.name))
    return {name: values[name] for name in network.outputs}
