"""Operators outside the standard: ONNX Runtime's fused kernels, and those of `ai.onnx.ml`.

A fused kernel is one layer, so nothing is stored between its steps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnprec.frontends.onnx.operators.elementwise import Swish, activation_named
from nnprec.frontends.onnx.operators.linear import Conv, Gemm
from nnprec.frontends.onnx.operators.movement import Gather
from nnprec.frontends.onnx.operators.reductions import (
    LayerNormalization,
    RMSNormalization,
    scaled_down,
)
from nnprec.frontends.onnx.operators.registry import MICROSOFT, Floats, operator
from nnprec.frontends.shared.dtypes import FLOAT, INT64
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor
from nnprec.ops.activations import gelu, gelu_tanh, sigmoid, softmax
from nnprec.ops.elementwise import plus, truncate
from nnprec.ops.indexing import positions
from nnprec.ops.linear import dense, scaled_matmul
from nnprec.ops.norms import inverse_deviation
from nnprec.ops.reductions import argmax, vector_norm

_ML = "ai.onnx.ml"


@operator("Gelu", "BiasGelu", namespace=MICROSOFT)
def BiasGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias))


@operator(namespace=MICROSOFT)
def FastGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu_tanh(plus(x, bias))


@operator(namespace=MICROSOFT)
def QuickGelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return Swish(x, alpha=alpha)


@operator(namespace=MICROSOFT)
def FusedMatMul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = _turned(a, transBatchA, transA), _turned(b, transBatchB, transB)
    return scaled_matmul(a, b, None, alpha, 0.0)


@operator(namespace=MICROSOFT, extends=Gemm)
def FusedGemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    y = Gemm(a, b, c, **attributes)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activation_named(activation, {k: [v] for k, v in given.items() if v is not None})(y)


@operator(namespace=MICROSOFT, extends=Conv)
def FusedConv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = plus(Conv(x, weight, bias, **attributes), residual)
    given = {"alpha": [*activation_params[:1]], "beta": [*activation_params[1:]]}
    return activation_named(activation, given)(y) if activation else y


# ONNX Runtime puts it in the default domain.
operator("SimplifiedLayerNormalization", returns=1)(RMSNormalization)


@operator(namespace=MICROSOFT)
def SkipLayerNormalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    call: Call,
) -> list[Tensor]:
    total = plus(x + skip, bias)
    results = LayerNormalization(total, gamma, beta, epsilon=epsilon, call=call)
    return [*results, total] if call.outputs > 3 else results


@operator(namespace=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    call: Call,
) -> list[Tensor]:
    total = plus(x + skip, bias)
    y = RMSNormalization(total, gamma, epsilon=epsilon)
    if call.outputs == 1:
        return [y]
    inverse = inverse_deviation((total * total).mean(), epsilon)
    return [y, call.builder.literal(0.0).broadcast_to(inverse.shape), inverse, total]


@operator(namespace=MICROSOFT, returns=2)
def EmbedLayerNormalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    call: Call,
) -> list[Tensor]:
    """Its second result is each sample's length, which is 0 with no mask."""
    batch, length = ids.shape
    at = call.indices(positions(1, length)) if position_ids is None else position_ids
    total = Gather(words, ids, call=call) + Gather(places, at, call=call)
    if segments is not None and segment_ids is not None:
        total = total + Gather(segments, segment_ids, call=call)
    y = LayerNormalization(total, gamma, beta, epsilon=epsilon, call=call)[0]
    counted = call.indices([0] * batch).reshape(-1, 1) if mask is None else mask.apply("equal", 1)
    return [y, counted.sum(keepdims=False), total][: call.outputs]


def _turned(x: Tensor, batch: int, matrix: int) -> Tensor:
    x = x.moveaxis(0, -2) if batch else x
    return x.mT if matrix and x.ndim > 1 else x


# Those that surround a scikit-learn network


@operator(namespace=_ML, returns=FLOAT)
def Scaler(x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,), call: Call) -> Tensor:
    return (x.to_float() - _parameter("offset", offset, call)) * _parameter("scale", scale, call)


@operator(namespace=_ML, returns=FLOAT)
def Normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.to_float()
    if choose("norm", norm, "MAX", "L1", "L2") == "MAX":
        return scaled_down(x, x.max())
    return scaled_down(x, vector_norm(x, 1 if norm == "L1" else 2))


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
