"""`kv_cache` in every form of attention, against PyTorch with the keys and values rounded."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnprec
from nnprec.frontends.job import load_job
from nnprec.graph.cache import caches
from nnprec.graph.tiles import with_tiles
from tests import language_models as lm
from tests import narrow_cache
from tests.frontends.onnx.building import normal, parse, save
from tests.frontends.torch.tiny_models import WORDS, built
from tests.narrow_cache import FORMATS

TOKENS, HEADS, SHARED, WIDTH = 6, 4, 2, 32  # SHARED heads of keys and values
GROUP = HEADS // SHARED


def repeated(x):
    return x[:, :, None].expand(-1, -1, GROUP, -1, -1).flatten(1, 2)


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def by_hand(q, k, v):
    return (q @ repeated(k).mT / 3).softmax(-1) @ repeated(v)


def scaled_keys(q, k, v):
    k, v = (x.repeat_interleave(GROUP, 1) for x in (k, v))
    return (q @ (0.3 * k.mT)).softmax(-1) @ v


def transposed(q, k, v):
    k, v = (torch.cat([x] * GROUP, 1) for x in (k, v))
    return (v.mT @ (k @ q.mT / 3).softmax(-2)).mT


def tokens_first(q, k, v):
    k, v = (x.transpose(1, 2).repeat(1, 1, GROUP, 1) for x in (k, v))
    powers = torch.einsum("bhid,bjhd->bhij", q / 3, k).exp()
    return torch.einsum("bhij,bjhd->bhid", powers / powers.sum(-1, keepdim=True), v)


def in_tiles(q, k, v):
    ends = range(2, TOKENS + 1, 2)
    return torch.cat([by_hand(q[:, :, i - 2 : i], k[:, :, :i], v[:, :, :i]) for i in ends], 2)


def keys_as_queries(q, k, v):
    return (k @ k.mT / 9).softmax(-1) @ v


class Attention(nn.Module):
    """`keys` and `values` round them for the oracle."""

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.qkv = form, nn.Linear(8, (HEADS + 2 * SHARED) * WIDTH)

    def parts(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2)
        return heads.split([HEADS, SHARED, SHARED], 1)

    def forward(self, x):
        return self.form(*self.parts(x))


X = torch.randn(3, TOKENS, 8, generator=torch.Generator().manual_seed(0))


def simulated(folder, model, cache, **options):
    """The run, and its output's values."""
    path, keys = folder / "dump.npz", {"kv_cache": cache}
    (run,) = nnprec.analyze(model, dtype="float32", set=keys, dump=path, **options).runs
    with np.load(path) as arrays:
        return run, arrays[f"simulated/{run.output.name}"]


def assert_same(found, expected, unrounded):
    """But for a value or two that float32's own errors tip to the next level."""
    expected, unrounded = expected.detach().numpy(), unrounded.detach().numpy()
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(unrounded - expected)


@pytest.mark.parametrize("form", [fused, by_hand, scaled_keys, transposed, tokens_first, in_tiles])
def test_every_form_rounds_each_head_s_keys_and_values_once(tmp_path, form):
    model = Attention(form)
    q, k, v = model.parts(X)
    run, found = simulated(tmp_path, model, {"keys": "float8_e4m3fn", "values": "q4_0"}, data=X)
    assert_same(found, form(q, narrow_cache.e4m3(k), narrow_cache.q4_0(v)), model(X))
    assert run.cache_bytes == SHARED * (WIDTH + 18)
    assert run.sources[0].source == "cache"
    assert run.output.predicted_digits == pytest.approx(run.output.digits, abs=0.1)


@pytest.mark.parametrize(
    ("name", "size"), [("int8", 36), ("fp8-dynamic", 36), ("q8_0", 34), ("q4_0", 18)]
)
def test_each_format_s_scales(tmp_path, name, size):
    model = Attention(tokens_first)
    q, k, v = model.parts(X)
    run, found = simulated(tmp_path, model, name, data=X)
    assert_same(found, tokens_first(q, *map(FORMATS[name], (k, v))), model(X))
    assert run.cache_bytes == 2 * SHARED * size


def test_queries_that_are_the_keys_stay_as_they_are(tmp_path):
    model = Attention(keys_as_queries)
    _, k, v = model.parts(X)
    _, found = simulated(tmp_path, model, {"keys": "q4_0"}, data=X)
    assert_same(found, (k @ narrow_cache.q4_0(k).mT / 9).softmax(-1) @ v, model(X))


def multihead(x, weights, keys, values):
    q, k, v = (
        F.linear(x, weights["in_proj_weight"]).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    )
    mixed = F.scaled_dot_product_attention(q, FORMATS[keys](k), FORMATS[values](v))
    return F.linear(mixed.transpose(1, 2).flatten(2), weights["out_proj.weight"])


class Multihead(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        torch.manual_seed(0)
        self.attn = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
        self.need_weights = need_weights

    def forward(self, x):
        return self.attn(x, x, x, need_weights=self.need_weights)[0]


@pytest.mark.parametrize("front_end", ["fused", "unfused", "yaml"])
def test_multihead_attention(tmp_path, front_end):
    model, options = Multihead(front_end == "unfused"), {"data": X}
    weights = model.attn.state_dict()
    if front_end == "yaml":
        options["weights"] = {name: x.numpy() for name, x in model.state_dict().items()}
        model = {"layers": [{"type": "attention", "name": "attn", "heads": 2, "bias": False}]}
    run, found = simulated(tmp_path, model, {"keys": "float8_e4m3fn", "values": "int8"}, **options)
    expected = multihead(X, weights, "float8_e4m3fn", "int8")
    assert_same(found, expected, multihead(X, weights, "storage", "storage"))
    assert run.cache_bytes == 8 + 8 + 2 * 4


ONNX = {
    "standard": "y = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (q, k, v)",
    "runtime": "y, a, b = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> "
    "(q, k, v, , , last, total)",
}


@pytest.mark.parametrize("operator", ONNX)
def test_onnx_s_operators(tmp_path, operator):
    text = f"""(float[1,6,128] q, float[1,6,64] k, float[1,6,64] v) => (float[1,6,128] y) {{
        {ONNX[operator]} }}"""
    lengths = {"last": np.int32([TOKENS - 1]), "total": np.array(TOKENS, np.int32)}
    path = save(tmp_path, parse(text, opset=23, **lengths))
    data = {"q": normal(2, 6, 128), "k": normal(2, 6, 64), "v": normal(2, 6, 64) ** 2}
    q, k, v = (torch.tensor(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for x in data.values())
    run, found = simulated(tmp_path, path, "q4_0", data=data)
    both = fused(q, narrow_cache.q4_0(k), narrow_cache.q4_0(v)), fused(q, k, v)
    assert_same(found, *(y.transpose(1, 2).flatten(2) for y in both))
    assert run.cache_bytes == 2 * SHARED * 18


def llama(**changes):
    sizes = {"hidden_size": 32, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = built("LlamaForCausalLM", num_hidden_layers=2, **sizes, **changes)
    tokens = torch.randint(len(WORDS), (8, 16), generator=torch.Generator().manual_seed(0))
    return model, tokens


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_llama_has_pytorch_s_kl_divergence(attention):
    model, tokens = llama(attn_implementation=attention)
    names, true = [*FORMATS][1:], narrow_cache.logits(model, tokens)
    options = {"data": {"input_ids": tokens}, "dtype": "float32"}
    report = nnprec.compare(model, vary={"precision.kv_cache": names}, **options)
    for name, run in zip(names, report.runs, strict=True):
        expected = narrow_cache.divergence(true, narrow_cache.logits(model, tokens, name, name))
        assert run.output.kl_divergence == pytest.approx(expected, rel=0.05)
    row = next(x for x in report.to_text().splitlines() if x.split()[:1] == ["q8_0"])
    assert "cache/token" in report.to_text() and "272 B" in row
    assert "KL divergence by position in the context" in report.to_html()


def of_transformer(*settings, blocks=2, dtype="float32"):
    model = lm.transformer(blocks=blocks)
    return nnprec.analyze(model, dtype=dtype, set=settings, output_kind="logits").runs[0]


def test_layer_rules_and_the_spellings_of_a_mapping():
    alike = [
        ["kv_cache={keys: int8, values: e5m2}", "layers.block.1.*.kv_cache=storage"],
        ["layers.block.0.*.kv_cache=e5m2", "layers.block.0.*.kv_cache.keys=int8"],
        ["layers.block.0.*.kv_cache.values=e5m2", "layers.block.0.*.kv_cache.k=int8"],
        ["kv_cache.keys=int8", "kv_cache.values=e5m2", "layers.block.1.*.kv_cache=storage"],
    ]
    runs = [of_transformer(*settings) for settings in alike]
    assert len({run.output.digits for run in runs}) == 1
    assert {run.cache_bytes for run in runs} == {(8 + 2 * 4) + 8 + 2 * 8 * 4}
    assert {x.layer for x in runs[0].sources if x.source == "cache"} == {"block.0.attention"}
    assert runs[0].layer_precision["block.1.*"]["kv_cache"] == "storage"
    assert runs[1].layer_precision["block.0.*"]["kv_cache"] == "{keys: int8, values: e5m2}"


def test_a_mapping_changes_a_part_s_scaled_format():
    run = of_transformer("kv_cache=q4_0", "kv_cache.group=4", "kv_cache.keys.group=2")
    assert run.precision["kv_cache"] == (
        "{keys: {like: q4_0, group: 2}, values: {like: q4_0, group: 4}}"
    )
    again = of_transformer(f"kv_cache={run.precision['kv_cache']}")
    assert again.output.digits == run.output.digits


def test_a_part_can_be_varied():
    model = lm.transformer() | {"precision": {"dtype": "float32", "kv_cache": {"values": "e5m2"}}}
    report = nnprec.compare(model, vary={"precision.kv_cache.keys": ["int8", "e5m2"]})
    assert [x.precision["kv_cache"] for x in report.runs] == ["{keys: int8, values: e5m2}", "e5m2"]


def test_a_rule_s_dtype_leaves_the_cache_narrow():
    ruled = of_transformer("kv_cache=e5m2", "layers.*=float32", dtype="float16")
    assert ruled.output.digits == of_transformer("kv_cache=e5m2").output.digits < 3


def test_a_rule_s_cache_that_a_later_rule_hides_is_refused():
    cached = "layers.block.*.kv_cache=e5m2"
    with pytest.raises(nnprec.UserError, match=r"does nothing in 'block.\*', since the later"):
        of_transformer(cached, "layers.*=float32")
    assert of_transformer(cached, "layers.*.kv_cache=storage").output.digits > 6


def test_a_plan_keeps_a_file_s_cache_and_so_does_the_file_that_it_writes(tmp_path):
    rules = {"block.*": {"dtype": "float32", "kv_cache": "e5m2"}}
    model, path = lm.transformer() | {"precision": {"layers": rules}}, tmp_path / "plan.yaml"
    plan = nnprec.plan(model, dtype="e4m3,bfloat16,float32", min_digits=1.15, out=path)
    assert len(set(plan.plan.layers.values())) > 1
    (again,) = nnprec.analyze(lm.transformer(), precision=path).runs
    assert again.cache_bytes == plan.runs[0].cache_bytes == 2 * 8


def test_without_the_key_the_graph_has_no_cache():
    assert not caches(load_job(lm.transformer()).model.graph)
    plain, unrounded = (of_transformer(*x, dtype="bfloat16") for x in ([], ["kv_cache=storage"]))
    assert (plain.cache_bytes, unrounded.cache_bytes) == (None, 2 * 2 * 8 * 2)
    assert plain.output.digits == unrounded.output.digits


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("kv_cache=q8_0", "blocks of 32, which do not divide the 4 channels of a head's keys"),
        ("layers.head.kv_cache=int8", "needs attention, and 'head' has none"),
        ("kv_cache={key: int8, valeus: int8}", "did you mean 'values'"),
        ("kv_cache={}", "is empty"),
        ("kv_cache={group: 4}", "needs `element`"),
        ("kv_cache=int9", "int9"),
    ],
)
def test_a_cache_that_cannot_apply_is_refused(setting, message):
    with pytest.raises(nnprec.UserError, match=message) as caught:
        of_transformer(setting)
    assert caught.value.place.startswith("--set")


class Mixture(nn.Module):
    """Its product with a softmax's weights is no attention."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 3), nn.Linear(8, 12)

    def forward(self, x):
        return self.gate(x).softmax(-1)[..., None, :] @ self.experts(x).unflatten(-1, (3, 4))


def test_a_model_with_no_attention_and_a_training_step_are_refused():
    with pytest.raises(nnprec.UserError, match="the model has none"):
        nnprec.analyze(Mixture(), data=X, dtype="float32", set="kv_cache=int8")
    with pytest.raises(nnprec.UserError, match="training step has no cache"):
        nnprec.analyze(lm.transformer(), gradients=True, dtype="float32", set="kv_cache=int8")
    trained = lm.transformer() | {"train": {"loss": "mse", "targets": np.ones((16, 6, 23))}}
    with pytest.raises(nnprec.UserError, match="training step has no cache"):
        nnprec.train(trained, dtype="float16", set="kv_cache=int8")


@pytest.mark.parametrize("form", [fused, by_hand])
def test_a_long_attention_s_tiles_share_one_cache(tmp_path, monkeypatch, form):
    x = torch.randn(2, 40, 8, generator=torch.Generator().manual_seed(0))
    whole, expected = simulated(tmp_path, Attention(form), "q4_0", data=x)
    tiling = partial(with_tiles, most=2000, values=1000)
    monkeypatch.setattr("nnprec.frontends.shared.importer.with_tiles", tiling)
    graph = load_job({"module": Attention(form)}, data=x, settings="kv_cache=q4_0").model.graph
    assert sum(node.op == "dot" for node in graph.nodes) > 3 and len(caches(graph)) == 2
    tiled, found = simulated(tmp_path, Attention(form), "q4_0", data=x)
    assert (found == expected).all() and tiled.cache_bytes == whole.cache_bytes
