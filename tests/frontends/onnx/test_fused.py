"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nnprec
from nnprec.errors import UserError
from tests.frontends.onnx.building import (
    agreeing,
    ints,
    layer_names,
    load,
    normal,
    parse,
    reference,
    runtime,
    save,
    single,
)
from tests.frontends.onnx.quantising import digits


def check(folder, operator, inputs, outputs="y", **attributes):
    domain = "" if operator == "SimplifiedLayerNormalization" else "com.microsoft"
    proto, data = single(operator, inputs, outputs, domain, **attributes)
    model = agreeing(folder, proto, **data)
    assert layer_names(model) == ["input", "node"]
    return model


X, SKIP = normal(2, 5, 16), normal(2, 5, 16, seed=1)
A, B, C = ([normal(16, seed=seed)] for seed in range(3))
QKV = [X, [normal(16, 48) / 4], [normal(48)]]
PADDING = ints([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
LEFT_PADDING = ints([1, 1, 1, 1, 1], [0, 0, 1, 1, 1])
IDS = ints([1, 2, 3, 4, 5], [6, 0, 2, 0, 0])
TABLES = [[normal(7, 16)], [normal(9, 16)]]
IMAGE = [normal(2, 3, 6, 6), [normal(4, 3, 3, 3)], [normal(4)]]
ANGLES = normal(12, 8)


def rotations(width):
    return [[np.cos(ANGLES[:, :width])], [np.sin(ANGLES[:, :width])]]


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "attributes"),
    [
        ("Gelu", [X], "y", {}),
        ("BiasGelu", [X, A], "y", {}),
        ("FastGelu", [X], "y", {}),
        ("FastGelu", [X, A], "y", {}),
        ("QuickGelu", [X], "y", {}),
        ("QuickGelu", [X], "y", {"alpha": 1.0}),
        ("FusedMatMul", [X, SKIP], "y", {"transB": 1, "alpha": 0.25}),
        ("FusedMatMul", [X, SKIP], "y", {"transA": 1}),
        ("FusedMatMul", [X, SKIP], "y", {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedGemm", [X[0], [X[1]], [normal(5)]], "y", {"transB": 1, "activation": "Relu"}),
        (
            "FusedGemm",
            [X[0], [X[1].T]],
            "y",
            {"activation": "Selu", "activation_alpha": 0.5, "activation_gamma": 2.0, "alpha": 0.5},
        ),
        ("FusedConv", IMAGE, "y", {"activation": "Clip", "activation_params": [0.0, 6.0]}),
        ("FusedConv", IMAGE, "y", {"activation": "LeakyRelu", "activation_params": [0.2]}),
        ("FusedConv", IMAGE, "y", {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
        ("FusedConv", [*IMAGE, normal(2, 4, 6, 6)], "y", {"activation": "Relu", "pads": [1] * 4}),
        ("SimplifiedLayerNormalization", [X, A], "y", {"epsilon": 0.1, "axis": -1}),
        ("SkipLayerNormalization", [X, SKIP, A], "y", {}),
        ("SkipLayerNormalization", [X, SKIP, A, B, C], "y,,,sum", {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP, A, B], "y,,,sum", {"epsilon": 0.1}),
        ("EmbedLayerNormalization", [IDS, None, *TABLES, None, A, B], "y", {"mask_index_type": 0}),
        (
            "EmbedLayerNormalization",
            [IDS, IDS % 2, *TABLES, [normal(2, 16)], A, B, PADDING, IDS[::-1].copy()],
            "y,lengths,sum",
            {"epsilon": 0.1},
        ),
        ("RotaryEmbedding", [X, IDS.astype(int), *rotations(4)], "y", {}),
        ("RotaryEmbedding", [X, [np.array([3])], *rotations(4)], "y", {"interleaved": 1}),
        (
            "RotaryEmbedding",
            [X, IDS.astype(int), *rotations(2)],
            "y",
            {"num_heads": 2, "rotary_embedding_dim": 4},
        ),
        ("RotaryEmbedding", [normal(2, 3, 5, 8), IDS.astype(int), *rotations(4)], "y", {}),
    ],
)
def test_fused_operators_match_the_runtime(tmp_path, operator, inputs, outputs, attributes):
    check(tmp_path, operator, inputs, outputs, **attributes)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (QKV, {}),
        ([*QKV, PADDING], {"scale": 0.5}),
        ([*QKV, PADDING], {"mask_filter_value": float(np.finfo(np.float32).min)}),
        ([*QKV, PADDING], {"mask_filter_value": -1.0}),
        ([*QKV, ints(5, 3)], {}),
        ([*QKV, [ints(5, 4, 0, 2)]], {}),
        ([*QKV, (normal(2, 5, 5) > -1).astype(np.int32)], {}),
        ([*QKV, PADDING], {"unidirectional": 1}),
        ([*QKV, LEFT_PADDING], {"unidirectional": 1, "mask_filter_value": -100.0}),
        ([*QKV, None, None, normal(2, 2, 5, 5)], {"qkv_hidden_sizes": [12, 12, 24]}),
    ],
)
def test_attention_matches_the_runtime(tmp_path, inputs, attributes):
    check(tmp_path, "Attention", inputs, num_heads=2, **attributes)


def test_attention_extends_its_past(tmp_path):
    inputs = [*QKV, None, [normal(2, 2, 2, 3, 8)]]
    check(tmp_path, "Attention", inputs, "y,present", num_heads=2, unidirectional=1)


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ([X, SKIP, -X, [normal(48)], PADDING], "y", {}),
        ([X, normal(2, 7, 16), normal(2, 7, 8), [normal(40)], None, normal(2, 1, 5, 7)], "y", {}),
        ([X, normal(2, 2, 7, 8), normal(2, 2, 7, 8, seed=1), [normal(48)]], "y", {}),
        *(
            (
                [X, SKIP, -X, None, None, None, normal(2, 2, past, 8), -normal(2, 2, past, 8)],
                "y,keys,values",
                {"unidirectional": 1},
            )
            for past in (0, 3)
        ),
    ],
)
def test_multi_head_attention_matches_the_runtime(tmp_path, inputs, outputs, attributes):
    check(tmp_path, "MultiHeadAttention", inputs, outputs, num_heads=2, **attributes)


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 7, 0), (1, 7, 0), (5, 3, 0), (3, 5, 2)])
def test_one_way_attention_with_unequal_lengths(tmp_path, queries, keys, past):
    pasts = [None] * 3 + [*normal(2, 2, 2, past, 8)] if past else []
    inputs = [normal(2, queries, 16), *normal(2, 2, keys, 16), *pasts]
    check(tmp_path, "MultiHeadAttention", inputs, "y,keys,values", num_heads=2, unidirectional=1)


@pytest.mark.parametrize(("own", "precision"), [(1, 1), (1, 10), (1, 16), (10, 16), (10, 10)])
def test_the_softmax_s_precision_is_as_onnx_specifies(tmp_path, own, precision):
    kind, dtype = ("float", np.float32) if own == 1 else ("float16", np.float16)
    text = f"""({kind}[N,2,16,8] q) => ({kind}[N,2,16,8] y) {{
        y = Attention<softmax_precision={precision}>(q, k, v) }}"""
    k, v = normal(2, 1, 2, 16, 8).astype(dtype)
    model, data = parse(text, 23, k=k, v=v), {"q": 3 * normal(1, 2, 16, 8).astype(dtype)}
    path = save(tmp_path, model)
    (real,) = ReferenceEvaluator(model).run(None, data)
    kept = digits(real.astype(float), reference(load(path, data))["y"][0])
    run = nnprec.analyze(path, data=data, dtype="declared").runs[0]
    assert run.output.digits == pytest.approx(kept, abs=0.25)


def grouped(length, past, lengths, total, *more):
    q, k, v = normal(len(lengths), length, 64), *normal(2, len(lengths), length, 32)
    return [
        q,
        k,
        v,
        *normal(2, len(lengths), 2, past, 16),
        ints(*lengths) - 1,
        [ints(total)],
        *more,
    ]


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(5, 0, [5, 5], 5), {}),
        (grouped(5, 0, [5, 5], 5), {"qk_output": 0, "k_quant_type": "NONE"}),
        (grouped(5, 0, [5, 3], 5), {"scale": 0.1, "softcap": 1.0}),
        (grouped(5, 0, [5, 3], 5), {"local_window_size": 2}),
        (grouped(5, 0, [5, 3], 5), {"causal": 0}),
        (grouped(5, 0, [5, 5], 5), {"smooth_softmax": 1}),
        (grouped(5, 0, [5, 5], 5, None, None, None, normal(2, 1, 5, 5), [normal(4)]), {}),
        (grouped(5, 0, [5, 5], 5, *rotations(8)), {"do_rotary": 1}),
        (grouped(5, 0, [5, 5], 5, *rotations(8), IDS.astype(int)), {"do_rotary": 1}),
        (grouped(1, 4, [5, 3], 5, *rotations(8)), {"do_rotary": 1, "rotary_interleaved": 1}),
        (grouped(3, 4, [7], 7, *rotations(8)), {"do_rotary": 1, "local_window_size": 3}),
        (grouped(1, 8, [5, 3], 5), {}),
        ([normal(2, 5, 128), None, None, *grouped(5, 0, [5, 5], 5)[3:]], {}),
    ],
)
def test_group_query_attention_matches_the_runtime(tmp_path, inputs, attributes):
    heads = {"num_heads": 4, "kv_num_heads": 2}
    model = check(tmp_path, "GroupQueryAttention", inputs, "y,keys,values", **heads, **attributes)
    # A prompt takes its first position from the first sample, for the whole batch.
    assert model.graph.rows == (2 if len(inputs) == 10 else 1)


@pytest.mark.parametrize(
    ("attributes", "fault"),
    [({"alpha": 1}, "'alpha' has the wrong type"), ({"beta": 1.0}, "'beta' is not supported")],
)
def test_attributes_are_checked_without_a_schema(tmp_path, attributes, fault):
    model, data = single("QuickGelu", [X], "y", "com.microsoft", **attributes)
    with pytest.raises(UserError, match=fault):
        load(save(tmp_path, model), data)


def test_a_layout_for_one_processor_is_refused_with_advice(tmp_path):
    model = parse("(float[N,8,2,2] x) => (float[N,8,2,2] y) { y = com.microsoft.nchwc.Conv(x) }")
    with pytest.raises(UserError, match="NCHWc") as caught:
        load(save(tmp_path, model))
    assert "ORT_ENABLE_EXTENDED" in caught.value.hint


# As ONNX Runtime's model builder writes a language model.
DECODER = """(int64[N,S] input_ids, int64[N,T] attention_mask, float[N,2,P,16] past_k,
        float[N,2,P,16] past_v) => (float[N,S,64] y, float[N,2,T,16] k, float[N,2,T,16] v) {
    qkv = Gather(table, input_ids)
    counts = ReduceSum(attention_mask, axes)  last = Sub(counts, one)  ends = Cast<to = 6>(last)
    shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
        qkv, "", "", past_k, past_v, ends, total) }"""


def test_a_past_that_the_data_leaves_out_is_empty(tmp_path):
    path = save(tmp_path, parse(DECODER, table=normal(7, 128), axes=[1], one=1))
    data = {"input_ids": IDS.astype(int), "attention_mask": PADDING.astype(int)}
    pasts = dict.fromkeys(["past_k", "past_v"], np.zeros((2, 2, 0, 16), np.float32))
    outputs = runtime(path, data | pasts)
    assert nnprec.verify(path, data=data, dtype="float32", outputs=outputs).passed
    assert "2 input(s) are empty, such as 'past_k'." in load(path, data).assumptions
    with pytest.raises(UserError, match="0 past and 5 new tokens do not make 8"):
        load(path, data | {"attention_mask": np.ones((2, 8), int)})
