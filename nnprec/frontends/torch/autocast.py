"""Autocast while tracing. A CPU build has only the CPU's policy, so CUDA's is laid over that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# The names of Python's functions and methods, for the lists in PyTorch's ATen/autocast_mode.h.
_FLOAT32_ON_CUDA = """
    acos arccos asin arcsin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow __pow__ __rpow__ square __rdiv__ __rtruediv__ softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss cosine_embedding_loss
    nll_loss nll_loss2d cross_entropy hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss
    mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp interpolate
    prod softmax softmin log_softmax cumprod cumsum sum norm normalize linalg_norm
    linalg_vector_norm linalg_matrix_norm
"""
_NARROW_ON_CUDA = "addmv addr mv einsum chain_matmul linalg_multi_dot lstm_cell gru_cell"
_NARROW_ON_CUDA += " rnn_tanh_cell rnn_relu_cell lstm gru rnn_tanh rnn_relu"
# The CPU widens these, and CUDA leaves them alone.
_UNTOUCHED_ON_CUDA = """
    pad avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d max_unpool2d max_unpool3d
    fractional_max_pool2d fractional_max_pool3d trace quantile nanquantile
"""
FLOAT32_ON_CUDA, NARROW_ON_CUDA, UNTOUCHED_ON_CUDA = (
    frozenset(names.split()) for names in (_FLOAT32_ON_CUDA, _NARROW_ON_CUDA, _UNTOUCHED_ON_CUDA)
)


@contextmanager
def autocast(dtype: Any, cuda: bool) -> Iterator[None]:
    """CUDA's flag is raised too, so that code which lowers it for a region is seen to."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", cuda)
    policy = _CudaPolicy(dtype) if cuda else nullcontext()
    try:
        with torch.autocast("cpu", dtype, cache_enabled=False), policy:
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)


class _CudaPolicy(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not torch.is_autocast_enabled("cpu") or not _has_tensors(args):
            return function(*args, **kwargs)
        if not torch.is_autocast_enabled("cuda") or name in UNTOUCHED_ON_CUDA:
            with torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)
        if name in FLOAT32_ON_CUDA and kwargs.get("dtype") is None:
            args, kwargs = _cast((args, kwargs), torch.float32)
        elif name in NARROW_ON_CUDA:
            args, kwargs = _cast((args, kwargs), self._dtype)
        return function(*args, **kwargs)


def _has_tensors(args: Sequence[Any]) -> bool:
    return any(torch.is_tensor(x) or isinstance(x, list | tuple) for x in args)


def _cast(arguments: Any, dtype: Any) -> Any:
    """Autocast leaves float64 alone."""

    def cast(x: Any) -> Any:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    return tree_map_only(torch.Tensor, cast, arguments)
