"""Autocast on a CPU. A CPU build has only the CPU's policy, so CUDA's takes its place.

That is done in PyTorch's dispatcher, and so reaches the operators that other functions call.
"""

import ast
import inspect
import textwrap
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch

from nnprec.frontends.torch.private import (
    DispatchKey,
    DispatchKeySet,
    autocast_mode,
    excluding_keys,
    registered_for_key,
    scoped_library,
    tree_leaves,
    tree_map_only,
)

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
RECURRENT = "lstm.input gru.input rnn_tanh.input rnn_relu.input"
# On a CPU only the products in these are narrowed, so their results have the type of the state.
FOLLOW_STATE = "gru.input gru_cell lstm_cell"
_HIDDEN_ON_CPU = _policy(narrow=f"{RECURRENT} bilinear einsum", float32="pad", state=FOLLOW_STATE)
_HIDDEN_ON_CUDA = _policy(
    narrow="conv1d.padding conv2d.padding conv3d.padding",
    float16=RECURRENT,  # cuDNN's, even under autocast to bfloat16
    float32=" ".join(["square", *(f"{x}.vec" for x in _FLOAT32.split() if "upsample" in x)]),
)
_KEY = "AutocastCPU"
_KEPT = ContextVar[dict[Any, Any] | None]("casts", default=None)  # as PyTorch's own cache has them


_ASKED: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # `enabled`, of the regions seen made
_DEVICES = "cpu", "cuda"


@contextmanager
def autocast(
    dtype: Any, cuda: bool, composites: Iterable[Any] = (), *, splits_all: bool = False
) -> Iterator[None]:
    """With no `dtype`, only the model's own regions turn it on.

    The `composites` are split here. Export would split them later, where autocast is off. A trace
    below autograd `splits_all` as PyTorch does, so on a CPU nothing is hidden from it.
    """
    with ExitStack() as stack:

        def use_policy() -> None:
            library = stack.enter_context(scoped_library("aten", "IMPL"))
            for name, kernel in _kernels(cuda, composites).items():
                library.impl(name, kernel, _KEY)

        if dtype and (cuda or not splits_all):
            use_policy()
        if cuda:
            stack.enter_context(_regions_as_on_cuda(use_policy, in_use=bool(dtype)))
        if dtype:
            stack.enter_context(torch.autocast("cpu", dtype, cache_enabled=False))
        yield


@contextmanager
def keeping_casts() -> Iterator[None]:
    """Autocast casts a trained weight once, so the gradients of its uses add up in 16 bits."""
    was_on, token = torch.is_autocast_cache_enabled(), _KEPT.set({})
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)
        torch.clear_autocast_cache()
        _KEPT.reset(token)


def _narrowed(x: Any, dtype: Any) -> Any:
    kept, is_weight = _KEPT.get(), x.is_leaf and x.requires_grad and x.dtype == torch.float32
    if kept is None or not (is_weight and torch.is_autocast_cache_enabled()):
        return x.to(dtype)
    if (key := (x, dtype, torch.is_grad_enabled())) not in kept:
        kept[key] = x.to(dtype)
    return kept[key]


def _kernels(cuda: bool, composites: Iterable[Any]) -> dict[str, Any]:
    on_cpu = registered_for_key(_KEY)
    kernels = dict.fromkeys(on_cpu, torch.library.fallthrough_kernel) if cuda else {}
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
        return _narrowed(x, dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    keys = DispatchKeySet(getattr(DispatchKey, _KEY))
    with excluding_keys(keys):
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


# A module's own `torch.autocast("cuda")` blocks and decorators, on a machine that has no GPU.
# PyTorch turns such a region off as it is made, and `custom_fwd` casts only tensors on a GPU.


@contextmanager
def noting_regions() -> Iterator[None]:
    """Remembers which of the regions that are made in here were meant to be on."""
    make = torch.autocast.__init__

    def noting(region: Any, *args: Any, **kwargs: Any) -> None:
        make(region, *args, **kwargs)
        given = inspect.signature(make).bind(region, *args, **kwargs).arguments
        _ASKED[region] = bool(given.get("enabled", True))

    with patch.object(torch.autocast, "__init__", noting):
        yield


@contextmanager
def _regions_as_on_cuda(use_policy: Callable[[], None], in_use: bool) -> Iterator[None]:
    """Once CUDA's policy is in use, a region of either device's sets the flags of both.

    `use_policy` is called when the first of CUDA's regions needs it.
    """
    enter, leave, cast = torch.autocast.__enter__, torch.autocast.__exit__, autocast_mode._cast
    thread, outer = threading.current_thread(), list[list[tuple[bool, Any]]]()

    def entering(region: Any) -> Any:
        nonlocal in_use
        if threading.current_thread() is not thread:
            return enter(region)
        enabled = _is_meant(region)
        if enabled and region.device == "cuda" and not in_use:
            use_policy()
            in_use = True
        outer.append(
            [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES]
        )
        with patch.object(region, "_enabled", enabled):  # which a trace records
            enter(region)
        if in_use and region.device in _DEVICES:
            _set_flags([(enabled, region.fast_dtype)] * len(_DEVICES))
        return region

    def leaving(region: Any, *error: Any) -> Any:
        leave(region, *error)
        if threading.current_thread() is thread:
            _set_flags(outer.pop())
        return False

    def casting(value: Any, device: str, dtype: Any) -> Any:
        return cast(value, "cpu" if threading.current_thread() is thread else device, dtype)

    with ExitStack() as stack:
        stack.enter_context(noting_regions())
        stack.enter_context(patch.multiple(torch.autocast, __enter__=entering, __exit__=leaving))
        stack.enter_context(patch.object(autocast_mode, "_cast", casting))
        yield


def _set_flags(flags: list[tuple[bool, Any]]) -> None:
    for device, (enabled, dtype) in zip(_DEVICES, flags, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _is_meant(region: Any) -> bool:
    """Whether a machine with a GPU would turn it on.

    One that was made before nnprec was called has forgotten. Then its decorator's source tells or,
    failing that, it counts as on, which can only cost digits.
    """
    if region._enabled or region.device != "cuda" or torch.cuda.is_available():
        return bool(region._enabled)
    if region not in _ASKED:
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(None))
        decorated = (x["func"] for x in callers if x.get("autocast_instance") is region)
        _ASKED[region] = _as_written(next(decorated, None)) is not False
    return _ASKED[region]


def _as_written(function: Any) -> bool | None:
    """The `enabled` of a function's autocast decorator, if its source shows it."""
    with suppress(OSError, TypeError, SyntaxError, NameError, AttributeError):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        for call in definition.decorator_list:
            if isinstance(call, ast.Call) and "autocast" in ast.unparse(call.func):
                given = [each.value for each in call.keywords if each.arg == "enabled"]
                given += [x for x in call.args if ast.unparse(x) in ("True", "False")]
                scope = inspect.unwrap(function).__globals__
                return all(eval(ast.unparse(each), scope) for each in given)
    return None
