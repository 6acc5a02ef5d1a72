"""A graph in tiles gives the same values and figures as the whole one, in less memory."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from nnprec.engine.program import Program
from nnprec.frontends.job import load_job
from nnprec.graph.tiles import with_tiles
from tests.frontends.torch import tiny_models

LENGTH = 48


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.attend = nn.Linear(8, 24), attend

    def forward(self, x):
        return self.attend(*self.qkv(x).unflatten(-1, (6, 4)).transpose(1, 2).chunk(3, 1))


def by_hand(q, k, v):
    future = torch.arange(q.shape[-2])[:, None] < torch.arange(k.shape[-2])
    return (q @ k.mT / 2).masked_fill(future, -1e4).softmax(-1) @ v


def with_columns(q, k, v):
    """Its rows are not independent."""
    scores = (q @ k.mT).exp()
    return (scores / scores.sum(-2, keepdim=True) / scores.sum(-1, keepdim=True)) @ v


ATTENTIONS = {
    "fused": partial(nn.functional.scaled_dot_product_attention, is_causal=True),
    "by hand": by_hand,
    "weights returned": lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p),
    "used twice": lambda q, k, v: (p := (q @ k.mT).softmax(-1)) @ v + p.mT @ q,
    "with columns": with_columns,
}


@pytest.fixture
def small_tiles(monkeypatch):
    def use():
        monkeypatch.setattr(
            "nnprec.frontends.shared.importer.with_tiles", partial(with_tiles, most=1000)
        )
        monkeypatch.setattr("nnprec.frontends.shared.importer._MOST_AT_IMPORT", 100)
        monkeypatch.setattr("nnprec.engine.program.STAGE_VALUES", 1000)

    return use


def figures(module, data):
    (run,) = nnprec.analyze(module, data=data, dtype="bfloat16").runs
    return run, {x.name: x.digits for x in run.layers}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_tiles_change_no_figure(name, small_tiles):
    module = Attending(ATTENTIONS[name])
    x = np.random.default_rng(0).normal(size=(4, LENGTH, 8)).astype("f4")
    whole, by_layer = figures(module, x)
    small_tiles()
    tiled, tiled_by_layer = figures(module, x)
    assert tiled_by_layer == pytest.approx(by_layer, abs=1e-9)
    assert tiled.bytes == pytest.approx(whole.bytes, 0.1)
    assert tiled.output.max_abs_error == pytest.approx(whole.output.max_abs_error, 1e-9)
    assert tiled.output.predicted_digits == pytest.approx(whole.output.predicted_digits, abs=0.05)
    assert tiled.sources[0].share == pytest.approx(whole.sources[0].share, abs=0.1)


def test_a_dump_has_whole_scores(small_tiles, tmp_path):
    module, path = Attending(by_hand), tmp_path / "dump.npz"
    x = np.random.default_rng(0).normal(size=(2, LENGTH, 8)).astype("f4")

    def dumped():
        nnprec.analyze(module, data=x, dtype="bfloat16", dump=path)
        return dict(np.load(path))

    whole = dumped()
    small_tiles()
    tiled = dumped()
    assert tiled.keys() == whole.keys()
    for name in ("simulated/softmax", "reference/softmax"):
        np.testing.assert_allclose(tiled[name], whole[name], 1e-12, strict=True)
    assert nnprec.verify(module, data=x, dtype="bfloat16", outputs=path).passed


def test_a_language_models_memory_follows_its_length(small_tiles):
    small_tiles()
    module = tiny_models.built("LlamaForCausalLM", max_position_embeddings=1000)

    def widths(length):
        tokens = np.ones((1, length), int)
        data = {"input_ids": tokens, "attention_mask": tokens}
        graph = load_job({"module": module}, data=data, dtypes=["float32"]).model.graph
        return Program(graph).width, max(node.size for node in graph.nodes)

    short, long = widths(100), widths(200)
    assert long[0] < 2.2 * short[0] and long[1] < 200 * 200
