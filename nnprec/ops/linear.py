"""Matrix products."""

from nnprec.graph.tensor import Tensor, dot


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """As numpy.matmul."""
    if a.ndim == 1:
        product = matmul(a.reshape(1, *a.shape), b, bias)
        return product.reshape(*product.shape[:-2], *product.shape[-1:] * (b.ndim > 1))
    if b.ndim == 1:
        product = matmul(a, b.reshape(*b.shape, 1), bias)
        return product.reshape(*product.shape[:-1])
    return dot(a.builder.operand(a, -1), a.builder.operand(b, -2), bias)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight is [out, in], as in PyTorch."""
    return matmul(x, weight.mT, bias)


def scaled_matmul(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """alpha a b + beta c. With beta = 0, c is not read."""
    bias = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1:
        return matmul(a, b, bias)
    product = matmul(a, b) * alpha
    return product if bias is None else product + bias
