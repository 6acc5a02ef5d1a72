"""What recipes leave wide besides the head, against PyTorch with the other weights rounded.

The modules' names say nothing, since only their form may count.
"""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from nnprec.frontends.job import load_job
from nnprec.graph.products import spared_products
from tests.frontends.torch import architectures
from tests.narrow_cache import q4_0

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Its dense layers are a, b, c and so on, with these numbers of inputs and outputs."""

    def __init__(self, form, *sizes):
        super().__init__()
        torch.manual_seed(0)
        self.form = form
        for name, size in zip("abcde", sizes, strict=False):
            self.add_module(name, nn.Linear(*size))

    def forward(self, x):
        return self.form(self, x)


def soft(m, x):
    return (m.a(x).softmax(-1)[:, None] @ m.b(x).unflatten(-1, (4, 8)))[:, 0]


def top_two(m, x):
    results = m.b(x).relu().unflatten(-1, (4, 8))
    scores, chosen = m.a(x).sigmoid().topk(2)
    return (results * torch.zeros(len(x), 4).scatter(1, chosen, scores)[..., None]).sum(1)


def weighs_inputs(m, x):
    scores = m.a(x).softmax(-1)
    return m.b(x * scores[:, :1]) + m.c(x * scores[:, 1:])


def shared_expert(m, x):
    return soft(m, x) + m.c(x).sigmoid() * m.d(x)


def adapted(m, x):
    return m.a(x) + 0.5 * m.c(m.b(x))


def twice_adapted(m, x):
    return m.e(m.d(x)) + adapted(m, x)


def adapted_router(m, x):
    scores = (m.a(x) + m.d(m.c(x))).softmax(-1)
    return (scores[..., None] * m.b(x).unflatten(-1, (-1, 2))).sum(1)


def excited_then_pooled(m, x):
    """As in CBAM: squeeze-and-excitation, and then the largest of the channels."""
    pixels = torch.stack([x, x.sin()], 1)
    gated = pixels * m.b(m.a(pixels.mean(1, keepdim=True)).relu()).sigmoid()
    return m.c(gated), gated.amax(-1)


def chosen_and_matched(m, x):
    features = m.a(x)
    return features.argmax(-1), features[:, None] @ m.b(x)[..., None]


def learnt_queries(m, x):
    queries = m.c.weight
    return x @ (queries + m.b(m.a(queries).relu())).T


WIDE, SCORES, DOWN, UP = (32, 32), (32, 4), (32, 2), (2, 32)
SPARED = {
    "soft": (Net(soft, SCORES, WIDE), "a"),
    "top two": (Net(top_two, SCORES, WIDE), "a"),
    "weighs inputs": (Net(weighs_inputs, DOWN, WIDE, WIDE), "a"),
    "shared expert": (Net(shared_expert, SCORES, WIDE, (32, 1), (32, 8)), "ac"),
    "adapted": (Net(adapted, WIDE, DOWN, UP), "bc"),
    "twice adapted": (Net(twice_adapted, WIDE, DOWN, UP, DOWN, UP), "bcde"),
    "adapted router": (Net(adapted_router, (32, 16), WIDE, DOWN, (2, 16)), "acd"),
}
NARROWED = {
    "classifier": Net(lambda m, x: (m.a(x).softmax(-1), m.b(x)), SCORES, WIDE),
    "gated unit": Net(lambda m, x: m.a(x).sigmoid() * m.b(x), WIDE, WIDE),
    "gate by feature": Net(lambda m, x: m.a(x).softmax(-1) * m.b(x), WIDE, WIDE),
    "confidence": Net(lambda m, x: m.a(x).softmax(-1) * m.b(x).sigmoid(), SCORES, (32, 1)),
    "bottleneck": Net(lambda m, x: m.a(x) + m.c(m.b(x).relu()), WIDE, DOWN, UP),
    "factorised": Net(lambda m, x: x + m.b(m.a(x)), DOWN, UP),
    "full rank": Net(adapted, WIDE, WIDE, WIDE),
    "another input": Net(lambda m, x: m.a(x) + m.c(m.b(x.tanh())), WIDE, DOWN, UP),
    "excited, then pooled": Net(excited_then_pooled, DOWN, UP, WIDE),
    "chosen and matched": Net(chosen_and_matched, WIDE, WIDE),
    "bottleneck on learnt queries": Net(learnt_queries, DOWN, UP, WIDE),
}


def spared_modules(module, data):
    graph = load_job({"module": module}, data=data, dtypes=["float32"]).model.graph
    found = spared_products(graph).items()
    return {kind: {graph.layers[x.layer].module for x in dots} for kind, dots in found if dots}


@pytest.mark.parametrize("name", SPARED)
def test_the_other_weights_alone_are_rounded(name):
    module, wide = SPARED[name]
    rounded = deepcopy(module)
    for own, layer in rounded.named_children():
        if own not in wide:
            layer.weight.data = q4_0(layer.weight.data)
    with torch.no_grad():
        expected = -np.log10((rounded(X) - module(X)).norm().item() / module(X).norm().item())
    report = nnprec.analyze(module, data=X, dtype="float32", set="weights=q4_0")
    assert report.runs[0].output.digits == pytest.approx(expected, abs=1e-3)
    assert any(line.startswith("Scaled formats leave") for line in report.assumptions)


@pytest.mark.parametrize("name", NARROWED)
def test_what_only_looks_alike_is_not_spared(name):
    assert spared_modules(NARROWED[name], X) == {}


def test_an_adapter_may_be_added_to_the_weights_themselves():
    module = Net(lambda m, x: x @ (m.a.weight + 0.5 * m.c.weight @ m.b.weight).T, WIDE, DOWN, UP)
    assert spared_modules(module, X) == {"adapter": {""}}


def test_a_rule_narrows_a_router_and_the_report_says_how():
    module, _ = SPARED["soft"]
    usual = nnprec.analyze(module, data=X, dtype="q4_0")
    assert any("routers, in a," in x and "layers.a=q8_0" in x for x in usual.assumptions)
    ruled = nnprec.analyze(module, data=X, dtype="q4_0", set="layers.a=q4_0")
    assert usual.runs[0].weight_bytes - ruled.runs[0].weight_bytes == 4 * (2 * 32 - 18)
    assert not any("router" in line for line in ruled.assumptions)


def test_a_plan_s_mix_is_run_as_it_was_priced():
    module, _ = SPARED["adapted"]
    plan = nnprec.plan(module, data=X, dtype="q4_0,q8_0", min_digits=1.8)
    assert plan.plan.layers["a"] == "q8_0"
    assert any("adapters, in b and c" in line for line in plan.assumptions)


def test_a_step_leaves_an_adapter_wide_in_both_passes():
    options = {"data": X, "dtype": "fp8", "gradients": True}
    module, _ = SPARED["adapted"]
    usual, wide = (nnprec.analyze(module, set=x, **options) for x in ([], "layers.{b,c}=bfloat16"))
    assert [x.digits for x in usual.runs[0].outputs] == [x.digits for x in wide.runs[0].outputs]


def test_transformers_router():
    module, data = architectures.mixtral()
    expected = {"head": {"lm_head"}, "router": {"model.layers.0.mlp.gate"}}
    assert spared_modules(module.eval(), data) == expected


def test_peft_s_adapters_and_the_head_under_one():
    peft = pytest.importorskip("peft")
    module, data = architectures.llama()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"])
    module = peft.get_peft_model(module, config).eval()
    adapters = {name for name, _ in module.named_modules() if name.endswith(".default")}
    assert spared_modules(module, data) == {
        "head": {"base_model.model.lm_head.base_layer"},
        "adapter": {name for name in adapters if "dropout" not in name},
    }
