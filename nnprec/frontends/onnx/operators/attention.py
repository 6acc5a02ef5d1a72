"""Attention and rotary position embeddings."""

import math

from nnprec.frontends.onnx.operators.indexing import Gather
from nnprec.frontends.onnx.operators.movement import Slice
from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.onnx.tensors import element_type
from nnprec.frontends.shared.dtypes import FLOAT, declared_format
from nnprec.frontends.shared.registry import Call
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.attention import (
    attention_scores,
    capped,
    masked,
    merge_heads,
    split_heads,
    weighted_values,
)
from nnprec.ops.positions import positions
from nnprec.ops.softmax import softmax, softmax_or_zeros
from nnprec.ops.windows import pad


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
    missing = [(0, max(keys - mask.shape[-1], 0))]
    return pad(mask, missing, 0 if mask.integer else -math.inf, first_axis=mask.ndim - 1)
