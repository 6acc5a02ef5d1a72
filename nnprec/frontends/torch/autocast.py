"""Autocast while tracing. A CPU build has only the CPU's policy, so CUDA's takes its place.

That is done in PyTorch's dispatcher, and so reaches the operators that other functions call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# CUDA's lists, as in PyTorch's ATen/autocast_mode.h.
_NARROW = """
    _convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum
    mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa prod prod.dim_int softmax.int log_softmax.int cumprod cumsum
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar
    norm.ScalarOpt_dim
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""
CUDA_POLICY = {
    name: rule
    for rule, names in (("narrow", _NARROW), ("float32", _FLOAT32), ("widest", _WIDEST))
    for name in names.split()
}
# Real runs narrow these further in, where a trace does not go: in cuDNN, oneDNN or a convolution.
_HIDDEN = "lstm.input gru.input rnn_tanh.input rnn_relu.input conv1d.padding conv2d.padding"
_HIDDEN += " conv3d.padding"
_KEY = "AutocastCPU"


@contextmanager
def autocast(dtype: Any, cuda: bool) -> Iterator[None]:
    """CUDA's flag is raised too, so that code which lowers it for a region is seen to."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    policy = dict.fromkeys(_HIDDEN.split(), "narrow") | (CUDA_POLICY if cuda else {})
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY) if cuda else ()
    try:
        torch.set_autocast_enabled("cuda", cuda)
        torch.set_autocast_dtype("cuda", dtype)
        with torch.library._scoped_library("aten", "IMPL") as library:
            for name, rule in policy.items():
                library.impl(name, partial(_run, name, rule, cuda), _KEY)
            for name in {x.removeprefix("aten::") for x in on_cpu if "aten::" in x} - {*policy}:
                library.impl(name, torch.library.fallthrough_kernel, _KEY)
            with torch.autocast("cpu", dtype, cache_enabled=False):
                yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])


def _run(name: str, rule: str, cuda: bool, /, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    dtype = torch.get_autocast_dtype("cpu")
    wide = any(torch.is_tensor(x) and x.dtype == torch.float32 for x in tree_leaves(args))
    if rule == "float32" or (rule == "widest" and wide):
        dtype = torch.float32

    def cast(x: Any) -> Any:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
    with torch._C._ExcludeDispatchKeyGuard(keys):
        if torch.is_autocast_enabled("cuda") or not cuda:
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return getattr(getattr(torch.ops.aten, packet), overload or "default")(*args, **kwargs)
