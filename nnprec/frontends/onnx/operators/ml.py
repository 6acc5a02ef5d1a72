"""The operators of `ai.onnx.ml` that surround a scikit-learn network."""

from collections.abc import Sequence

import numpy as np

from nnprec.frontends.onnx.operators.indexing import Gather
from nnprec.frontends.onnx.operators.norms import scaled_down
from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import FLOAT, INT64
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor
from nnprec.ops.activations import sigmoid
from nnprec.ops.integers import argmax, truncate
from nnprec.ops.linear import dense
from nnprec.ops.softmax import softmax

_ML = "ai.onnx.ml"

Floats = Sequence[float]


@operator(namespace=_ML, returns=FLOAT)
def Scaler(x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,), call: Call) -> Tensor:
    return (x.to_float() - _parameter("offset", offset, call)) * _parameter("scale", scale, call)


@operator(namespace=_ML, returns=FLOAT)
def Normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.to_float()
    if choose("norm", norm, "MAX", "L1", "L2") == "L2":
        return scaled_down(x, (x * x).sum().apply("sqrt"))
    return scaled_down(x, abs(x).sum() if norm == "L1" else x.max())


@operator(namespace=_ML)
def Binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return x > threshold


@operator(namespace=_ML)
def Imputer(
    x: Tensor, *, imputed_value_floats: Floats, replaced_value_float: float = 0.0, call: Call
) -> Tensor:
    imputed = _parameter("imputed", imputed_value_floats, call)
    if np.isnan(replaced_value_float):
        return x.apply("equal", x).select(x, imputed)
    return x.apply("equal", replaced_value_float).select(imputed, x)


@operator(namespace=_ML, returns=FLOAT)
def OneHotEncoder(x: Tensor, *, cats_int64s: Ints, zeros: int = 1, call: Call) -> Tensor:
    return truncate(x).reshape(*x.shape, 1).apply("equal", call.indices(cats_int64s))


@operator(namespace=_ML)
def ArrayFeatureExtractor(x: Tensor, indices: Tensor, *, call: Call) -> Tensor:
    return Gather(x.with_rank(2), indices.reshape(indices.node.size), axis=-1, call=call)


@operator(namespace=_ML, returns=FLOAT)
def LinearRegressor(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
    call: Call,
) -> Tensor:
    choose("post_transform", post_transform, "NONE")
    weight = _parameter("coefficients", coefficients, call).reshape(targets, -1)
    bias = _parameter("intercepts", intercepts, call) if intercepts else None
    return dense(x.to_float().with_rank(2), weight, bias)


@operator(namespace=_ML, returns=INT64)
def LinearClassifier(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Sequence[bytes] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    call: Call,
) -> list[Tensor]:
    labels = classlabels_ints or range(len(classlabels_strings))
    scores = LinearRegressor(
        x, coefficients=coefficients, intercepts=intercepts, targets=len(labels), call=call
    )
    label = call.indices(labels).take(argmax(scores, -1).reshape(-1))
    if choose("post_transform", post_transform, "NONE", "LOGISTIC", "SOFTMAX") == "NONE":
        return [label, scores]
    return [label, sigmoid(scores) if post_transform == "LOGISTIC" else softmax(scores)]


def _parameter(attribute: str, values: Floats, call: Call) -> Tensor:
    layer = call.builder.layers[call.builder.current]
    return call.builder.parameter(f"{layer.name}.{attribute}", np.array(values, np.float32))
