"""Attention and rotary position embeddings: the standard operators, and ONNX Runtime's own."""

import math
from typing import Any

from nnprec.frontends.onnx.operators.movement import Gather, Slice
from nnprec.frontends.onnx.operators.registry import MICROSOFT, operator
from nnprec.frontends.onnx.tensors import element_type
from nnprec.frontends.shared.dtypes import FLOAT, declared_format
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.activations import softmax, softmax_or_zeros
from nnprec.ops.attention import (
    attention_scores,
    capped,
    masked,
    merge_heads,
    split_heads,
    weighted_values,
)
from nnprec.ops.indexing import (
    along,
    entry,
    gather_elements,
    indices,
    pad,
    positions,
    split,
    stack,
    with_length,
)
from nnprec.ops.linear import matmul

_MASK_FILTER_VALUE = -10000.0


@operator()
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    call: Call,
) -> list[Tensor]:
    packed = q.ndim == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    if past_key is not None and past_value is not None:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)

    products = attention_scores(q, k, scale)
    bounded = capped(products, softcap)
    scores = bounded if attn_mask is None else masked(bounded, _widened(attn_mask, k.shape[2]))
    keys, queries = call.indices(positions(k.shape[2])), call.indices(positions(q.shape[2], 1))
    if past_key is not None:
        queries = queries + past_key.shape[2]
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape(q.shape[0], 1, 1, 1)
        scores, queries = masked(scores, keys < lengths), queries + lengths - q.shape[2]
    if left_window_size >= 0:
        scores = masked(scores, queries - keys < left_window_size + 1)
    if is_causal or right_window_size >= 0:
        scores = masked(scores, keys - queries < (1 if is_causal else right_window_size + 1))

    normalised = softmax if scores is bounded else softmax_or_zeros
    weights = _held(normalised(_held(scores, softmax_precision, call)), softmax_precision, call)
    y = weighted_values(weights, v)
    stages = [products, bounded, scores, weights]
    return [merge_heads(y) if packed else y, k, v, stages[qk_matmul_output_mode]]


@operator()
def RotaryEmbedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    call: Call,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    *places, width = heads.shape
    turned = rotary_embedding_dim or width
    if position_ids is not None:
        cos, sin = (Gather(table, position_ids, call=call) for table in (cos, sin))
    # An axis of length 2 holds each pair: the last one if they are interleaved.
    axis, pair = (-1, (turned // 2, 2)) if interleaved else (-2, (2, turned // 2))
    pairs = Slice(heads, [0], [turned], [-1]).reshape(*places, *pair)
    a, b = Slice(pairs, [0], [1], [axis]), Slice(pairs, [1], [2], [axis])
    cos, sin = (table.reshape(table.shape[0], 1, *a.shape[2:]) for table in (cos, sin))
    y = concat([a * cos - b * sin, a * sin + b * cos], axis).reshape(*places, turned)
    if turned < width:
        y = concat([y, Slice(heads, [turned], [width], [-1])], -1)
    return merge_heads(y) if x.ndim == 3 else y


def _held(x: Tensor, precision: int, call: Call) -> Tensor:
    """In the softmax's type, if that is narrower than the float32 in which a kernel computes.

    The node's own type gives way to the dtype under test, as it does everywhere.
    """
    if not precision or (dtype := element_type(precision)).itemsize >= FLOAT.itemsize:
        return x
    if dtype == call.dtype:
        return x.builder.cast(x, Role.READ)
    return x.builder.cast(x, Role.CODES, format=declared_format(dtype))


def _widened(mask: Tensor, keys: int) -> Tensor:
    """A mask that is too short hides the remaining keys."""
    return with_length(mask, max(keys, mask.shape[-1]), 0 if mask.integer else -math.inf)


# Those that ONNX Runtime's optimiser and its model builder write


def packed_attention(
    qkv: Tensor,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """From the queries, keys and values side by side: the result, and the last two stacked."""
    if do_rotary or past_present_share_buffer:
        raise ValueError("do_rotary and past_present_share_buffer are not supported")
    q, k, v = _thirds(qkv, qkv_hidden_sizes or [qkv.shape[-1] // 3] * 3)
    pasts = [] if past is None else [entry(past, i) for i in (0, 1)]
    y, k, v = MultiHeadAttention(
        q,
        k,
        v,
        None,
        mask_index,
        attention_bias,
        *pasts,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [y, stack([k, v])] if k.shape == v.shape else [y]


@operator("Attention", namespace=MICROSOFT, extends=packed_attention)
def ProjectedAttention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    qkv = matmul(x, weights, bias)
    return packed_attention(qkv, mask_index, past, attention_bias, **attributes)


@operator(namespace=MICROSOFT)
def MultiHeadAttention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """Keys and values that come with an axis of heads already have their bias."""
    parts = [q, k, v]
    if bias is not None:
        width = q.shape[-1]
        shifts = _thirds(bias, [width, width, bias.shape[0] - 2 * width])
        parts = [x if x.ndim == 4 else x + shift for x, shift in zip(parts, shifts, strict=True)]
    q, k, v = (x if x.ndim == 4 else split_heads(x, num_heads) for x in parts)
    before = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None and before:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)

    scores = attention_scores(q, k, scale or None)
    if attention_bias is not None:
        scores = masked(scores, attention_bias)
    keys, queries = indices(q, positions(k.shape[2])), indices(q, positions(q.shape[2], 1))
    if key_padding_mask is not None:
        # It is added, so a query whose keys are all padding still attends to them.
        penalty = q.builder.scalar(mask_filter_value, "mask_filter_value")
        scores = masked(scores, _unpadded(key_padding_mask, q.shape[0], keys).select(0.0, penalty))
    if unidirectional and q.shape[2] > 1:  # the last query sees every key, however many there are
        ends = (queries < q.shape[2] - 1).select(queries + before + 1, k.shape[2])
        scores = masked(scores, keys < ends)
    return [merge_heads(weighted_values(softmax(scores), v)), k, v]


@operator("RotaryEmbedding", namespace=MICROSOFT)
def RuntimeRotaryEmbedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    call: Call,
) -> Tensor:
    if is_packed_batching or scale != 1:
        raise ValueError("is_packed_batching and scale are not supported")
    if position_ids.ndim < 2:  # the first token's position
        position_ids = position_ids.reshape(1, 1) + call.indices(positions(x.shape[-2]))
    turned = rotary_embedding_dim or 2 * cos.shape[-1]
    return RotaryEmbedding(
        x,
        cos,
        sin,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // turned,
        rotary_embedding_dim=turned,
        call=call,
    )


@operator(namespace=MICROSOFT)
def GroupQueryAttention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Ints,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    # These matter only to inputs and outputs that are refused.
    kv_cache_bit_width: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 0.0,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    call: Call,
) -> list[Tensor]:
    """`seqlens_k` is each sample's last position. Padding is on the right."""
    if sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        raise ValueError("a cache that is quantised, or that holds only a window, is not supported")
    counts = num_heads, kv_num_heads, kv_num_heads
    (batch, length, _), (total,) = q.shape, total_sequence_length
    if k is None or v is None:
        q, k, v = _thirds(q, [q.shape[-1] // sum(counts) * count for count in counts])
    q, k, v = map(split_heads, (q, k, v), counts)
    lengths, prompt = seqlens_k.reshape(batch, 1, 1, 1) + 1, length == total
    before = call.indices(0).with_rank(4) if prompt else lengths - length
    queries = before + call.indices(positions(length, 1))
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
        at = queries.reshape(-1, length) if position_ids is None else position_ids
        at = at.reshape(-1)[:1] if prompt else at  # a prompt's positions count up from the first
        q, k = (
            RuntimeRotaryEmbedding(x, at, cos, sin, interleaved=rotary_interleaved, call=call)
            for x in (q, k)
        )
    k, v = (_cached(*pair, before, total) for pair in ((past_key, k), (past_value, v)))

    keys = call.indices(positions(total))
    scores = capped(attention_scores(q, along(k, 2, slice(total)), scale or None), softcap)
    if attention_bias is not None:
        scores = masked(scores, attention_bias)
    scores = masked(scores, (keys < lengths) * (keys < queries + 1) if causal else keys < lengths)
    if local_window_size >= 0:
        scores = masked(scores, queries - keys < local_window_size)
    if head_sink is not None or smooth_softmax == 1:  # one more score, which has no value
        sink = call.builder.literal(0.0) if head_sink is None else head_sink.reshape(-1, 1, 1)
        scores = concat([scores, sink.broadcast_to((*scores.shape[:-1], 1))], -1)
    weights = along(softmax_or_zeros(scores), -1, slice(total))
    return [merge_heads(weighted_values(weights, along(v, 2, slice(total)))), k, v]


def _thirds(x: Tensor, widths: Ints) -> list[Tensor]:
    if len(widths) != 3 or sum(widths) != x.shape[-1]:
        raise ValueError(f"{x.shape[-1]} features do not split into queries, keys and values")
    return split(x, widths, -1)


def _unpadded(mask: Tensor, batch: int, keys: Tensor) -> Tensor:
    """From a mask of 0 and 1, or from each sample's end and then perhaps each one's start."""
    if mask.ndim in (2, 3):
        return mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ValueError(f"a mask of shape {list(mask.shape)} is not supported")
    ends, *starts = (
        mask[i : i + batch].reshape(batch, 1, 1, 1) for i in range(0, *mask.shape, batch)
    )
    return (keys < ends) * (keys > starts[0] - 1) if starts else keys < ends


def _cached(past: Tensor | None, new: Tensor, before: Tensor, total: int) -> Tensor:
    """The first `before` entries of the past, the new ones, and zeros up to the cache's length."""
    held, (batch, heads, length, width) = 0 if past is None else past.shape[2], new.shape
    if not length <= total <= held + length:
        cause = f"{held} past and {length} new tokens do not make {total}"
        raise ValueError(f"{cause}: the attention mask must cover both")
    size = max(total, held)
    if past is None or not held or length == total:
        return pad(new, [(0, size - length)], first_axis=2)
    pool, at = pad(concat([past, new], 2), [(0, 1)], first_axis=2), indices(new, positions(size, 1))
    later = (at - before < length).select(at - before + held, held + length)
    sources = (at < before).select(at, later).broadcast_to((batch, heads, size, width))
    return gather_elements(pool, sources, 2)
