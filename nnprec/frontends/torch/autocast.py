"""Autocast on a CPU. A CPU build has only the CPU's policy, so CUDA's takes its place.

That is done in PyTorch's dispatcher, and so reaches the operators that other functions call.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nnprec.frontends.torch.regions import regions_as_on_cuda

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


def _policy(**lists: str) -> dict[str, str]:
    return {name: rule for rule, names in lists.items() for name in names.split()}


CUDA_POLICY = _policy(narrow=_NARROW, float32=_FLOAT32, widest=_WIDEST)
# A trace keeps these whole, and so would miss the listed operators that they call.
_RECURRENT = "lstm.input gru.input rnn_tanh.input rnn_relu.input"
# On a CPU only the products in these are narrowed, so their results have the type of the state.
FOLLOW_STATE = "gru.input gru_cell lstm_cell"
_HIDDEN_ON_CPU = _policy(narrow=f"{_RECURRENT} bilinear einsum", float32="pad", state=FOLLOW_STATE)
_HIDDEN_ON_CUDA = _policy(
    narrow="conv1d.padding conv2d.padding conv3d.padding",
    float16=_RECURRENT,  # cuDNN's, even under autocast to bfloat16
    float32=" ".join(["square", *(f"{x}.vec" for x in _FLOAT32.split() if "upsample" in x)]),
)
_KEY = "AutocastCPU"


@contextmanager
def autocast(dtype: Any, cuda: bool, composites: Iterable[Any] = ()) -> Iterator[None]:
    """With no `dtype`, only the model's own regions turn it on.

    The `composites` are split here. Export would split them later, where autocast is off.
    """
    with ExitStack() as stack:

        def use_policy() -> None:
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for name, kernel in _kernels(cuda, composites).items():
                library.impl(name, kernel, _KEY)

        if dtype:
            use_policy()
        if cuda:
            stack.enter_context(regions_as_on_cuda(use_policy, in_use=bool(dtype)))
        if dtype:
            stack.enter_context(torch.autocast("cpu", dtype, cache_enabled=False))
        yield


def _kernels(cuda: bool, composites: Iterable[Any]) -> dict[str, Any]:
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY)
    kernels = dict.fromkeys(on_cpu if cuda else (), torch.library.fallthrough_kernel)
    kernels |= {x.name(): x.decompose for x in composites if cuda or x.name() not in on_cpu}
    for name, rule in (CUDA_POLICY | _HIDDEN_ON_CUDA if cuda else _HIDDEN_ON_CPU).items():
        kernels[f"aten::{name}"] = partial(_run, name, rule, cuda)
    return {name: kernel for name, kernel in kernels.items() if name.startswith("aten::")}


def _run(name: str, rule: str, cuda: bool, /, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    wide = any(torch.is_tensor(x) and x.dtype == torch.float32 for x in tree_leaves(args))
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if rule == "state":
        rule, wide = "widest", tree_leaves(args[1])[-1].dtype == torch.float32
    rule = ("float32" if wide else "narrow") if rule == "widest" else rule
    dtype = torch.get_autocast_dtype("cpu") if rule == "narrow" else getattr(torch, rule)

    def cast(x: Any) -> Any:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
    with torch._C._ExcludeDispatchKeyGuard(keys):
        if torch.is_autocast_enabled("cuda") if cuda else _reaches_a_list(name, args):
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


def _reaches_a_list(name: str, args: Any) -> bool:
    """On a CPU, an einsum calls bmm only to sum products, and only some paddings are listed."""
    if name == "einsum":
        terms, _, kept = args[0].partition("->")
        summed = {letter for letter in terms if letter.isalpha() and letter not in kept}
        return any(sum(x in term for term in terms.split(",")) > 1 for x in summed)
    return name != "pad" or (len(args) > 2 and args[2] in ("reflect", "replicate"))
