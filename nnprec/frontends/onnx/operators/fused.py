"""The fused activations, products and norms that ONNX Runtime's optimisers write.

Each is one kernel, so it is one layer, and nothing is stored between its steps.
"""

from collections.abc import Sequence

from nnprec.frontends.onnx.operators import activations, norms
from nnprec.frontends.onnx.operators.indexing import Gather
from nnprec.frontends.onnx.operators.linear import Gemm
from nnprec.frontends.onnx.operators.named_activations import activation_named
from nnprec.frontends.onnx.operators.registry import MICROSOFT, operator
from nnprec.frontends.onnx.operators.windows import Conv
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor
from nnprec.ops.activations import gelu, gelu_tanh
from nnprec.ops.linear import scaled_matmul
from nnprec.ops.positions import positions


@operator("Gelu", "BiasGelu", namespace=MICROSOFT)
def BiasGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias))


@operator(namespace=MICROSOFT)
def FastGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu_tanh(_plus(x, bias))


@operator(namespace=MICROSOFT)
def QuickGelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return activations.Swish(x, alpha=alpha)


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


@operator(namespace=MICROSOFT)
def FusedGemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activation_named(activation, {k: [v] for k, v in given.items() if v is not None})(y)


@operator(namespace=MICROSOFT)
def FusedConv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    y = Conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y, given = (
        _plus(y, residual),
        {"alpha": [*activation_params[:1]], "beta": [*activation_params[1:]]},
    )
    return activation_named(activation, given)(y) if activation else y


@operator(returns=1)  # ONNX Runtime puts it in the default domain
def SimplifiedLayerNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return norms.RMSNormalization(x, scale, axis=axis, epsilon=epsilon)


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
    total = _plus(x + skip, bias)
    results = norms.LayerNormalization(total, gamma, beta, epsilon=epsilon, call=call)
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
    total = _plus(x + skip, bias)
    y = norms.RMSNormalization(total, gamma, epsilon=epsilon)
    if call.outputs == 1:
        return [y]
    inverse = 1.0 / ((total * total).mean() + epsilon).apply("sqrt")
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
    y = norms.LayerNormalization(total, gamma, beta, epsilon=epsilon, call=call)[0]
    counted = call.indices([0] * batch).reshape(-1, 1) if mask is None else mask.apply("equal", 1)
    return [y, counted.sum(keepdims=False), total][: call.outputs]


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def _turned(x: Tensor, batch: int, matrix: int) -> Tensor:
    x = x.moveaxis(0, -2) if batch else x
    return x.mT if matrix and x.ndim > 1 else x
