"""Matrix products."""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.graph.tensor import Tensor
from nnprec.ops.einsum import einsum
from nnprec.ops.linear import matmul, scaled_matmul


@operator()
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@operator()
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim < 1 or b.ndim != 2:
        raise ValueError(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    return scaled_matmul(a, b, c, alpha, beta)


@operator()
def Einsum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)
