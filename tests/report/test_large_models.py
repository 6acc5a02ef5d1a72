"""Tables by block and by kind of module, the figures of logits, and the notebook's fragment."""

import csv
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import nnprec
from nnprec.report.document import TableBlock, visible
from tests.language_models import transformer
from tests.report.samples import (
    AWKWARD_NAMES,
    CONTROL_NAMES,
    analysis,
    every_kind,
    finding,
    layer,
    run,
)

MLP = Path(__file__).parents[2] / "configs" / "mlp.yaml"
KINDS = ["input_layernorm", "self_attn.q_proj", "self_attn", "mlp.up_proj", "mlp.down_proj"]


def llama(blocks, dtype="float16", prefix="model"):
    inner = [
        f"{prefix}.layers.{i}{part}"
        for i in range(blocks)
        for part in [*map(".{}".format, KINDS), ""]
    ]
    modules = [f"{prefix}.embed_tokens", "", *inner, f"{prefix}.norm", "lm_head"]
    shares = np.random.default_rng(blocks).dirichlet(np.ones(len(modules))).tolist()
    layers = [
        layer(f"{module}/step", 3 - i / len(modules), share, module=module, type="add")
        for i, (module, share) in enumerate(zip(modules, shares, strict=True))
    ]
    return run(layers, dtype)


def tables(report):
    blocks = (block for block in report.document() if isinstance(block, TableBlock))
    return [{row[0].text: row[-1] for row in block.rows} for block in blocks]


@pytest.mark.parametrize("prefix", ["model", "0.gpt2"])
def test_blocks_and_kinds_come_from_module_paths(prefix):
    own = llama(30, prefix=prefix)
    blocks, kinds = tables(analysis(own))
    first, last = [f"{prefix}.embed_tokens", "(top level)"], [f"{prefix}.norm", "lm_head"]
    assert [*blocks] == [*first, *(f"{prefix}.layers.{i}" for i in range(30)), *last]
    assert [*kinds] == [*first, *KINDS, "(add)", *last]
    in_block = [
        x.error_share for x in own.layers if f"{x.module}.".startswith(f"{prefix}.layers.1.")
    ]
    of_kind = [x.error_share for x in own.layers if x.module.endswith("q_proj")]
    assert blocks[f"{prefix}.layers.1"].bar == pytest.approx(sum(in_block))
    assert kinds["self_attn.q_proj"].bar == pytest.approx(sum(of_kind))


@pytest.mark.parametrize("blocks", [4, 30, 126])
@pytest.mark.parametrize("dtypes", [["float16"], ["float32", "float16", "bfloat16"]])
def test_printed_shares_add_up_and_fit(blocks, dtypes):
    report = analysis(*(llama(blocks, dtype) for dtype in dtypes))
    for table in tables(report):
        assert sum(float(cell.text.rstrip("%")) for cell in table.values()) == pytest.approx(100)
        assert len(table) <= 40
        assert "lm_head" in table
    assert max(map(len, report.to_text().splitlines())) <= 80


def test_very_many_blocks_are_merged():
    assert [*tables(analysis(llama(126)))[0]][2:4] == ["model.layers.0-3", "model.layers.4-7"]


def test_lone_modules_are_not_merged_with_blocks():
    report = analysis(*(llama(30, dtype) for dtype in ("float32", "float16", "bfloat16", "fp8")))
    names = [*tables(report)[0]]
    assert names[:3] == ["model.embed_tokens", "(top level)", "model.layers.0-2"]
    assert names[-3:] == ["model.layers.27-29", "model.norm", "lm_head"]


def test_a_deep_chain_without_modules_goes_by_its_names():
    layers = [layer(f"{x}{i}", share=0.01, type=x) for i in range(50) for x in ("dense", "relu")]
    blocks, kinds = tables(analysis(run(layers)))
    assert next(iter(blocks)) == "dense0 to dense1"
    assert {name: cell.text for name, cell in kinds.items()} == {
        "(dense)": "50.0%",
        "(relu)": "50.0%",
    }


@pytest.mark.parametrize(
    ("kind", "titles", "field"),
    [("logits", "KL ppl top-1", "perplexity"), ("embedding", "cosine", "cosine")],
)
def test_logits_and_embeddings_lead_with_their_own_figures(kind, titles, field):
    report = nnprec.compare(transformer(), dtype=["float16", "fp8"], output_kind=kind)
    [header] = [x for x in report.to_text().splitlines() if x.startswith("dtype")]
    assert " ".join(header.split()).startswith(f"dtype {titles} digits")
    assert "weights" in header
    *_, inner, last = csv.DictReader(report.to_csv().splitlines())
    assert (inner[field], float(last[field])) == ("", getattr(report.runs[1].output, field))
    assert int(last["weight_bytes"]) == report.runs[1].weight_bytes


def test_a_varied_output_kind_keeps_the_shared_columns():
    report = nnprec.compare(transformer(), dtype="float16", vary="output_kind=values,logits")
    assert [*tables(report)[0]] == ["values", "logits"]


class Fragment(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.open, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        assert {name for name, _ in attrs} <= {"style", "class"}
        self.tags.add(tag)
        self.open += [tag] * (tag != "br")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, *CONTROL_NAMES, '"><style>'])
def test_a_notebook_shows_names_as_text_without_the_plot_extra(name, monkeypatch):
    for module in ("jinja2", "matplotlib", "markupsafe"):
        monkeypatch.setitem(sys.modules, module, None)
    for report in every_kind(name):
        fragment = Fragment(report._repr_html_())
        assert visible(name) in fragment.text
        assert "table" in fragment.tags
        assert not fragment.open
        assert fragment.tags.isdisjoint({"html", "head", "body", "style", "script", "link"})


def test_the_largest_module_is_named_unless_it_has_a_row():
    def text(module):
        layers = [replace(x, error_share=float(x.module == module)) for x in llama(6).layers]
        return analysis(run(layers)).to_text()

    assert "Most arises in model.layers.2.mlp.up_proj" in text("model.layers.2.mlp.up_proj")
    assert "Most arises" not in text("lm_head")


def test_a_cast_that_no_row_shows_gets_one_line_and_no_column():
    runs = [llama(6, dtype) for dtype in ("float16", "bfloat16")]
    for own in runs:
        own.layers[:] = [replace(x, storage=own.precision["storage"]) for x in own.layers]
        own.layers[3] = replace(own.layers[3], storage="float32")
    text = analysis(*runs).to_text(width=120)
    assert "- float16 and bfloat16: the model's casts keep 1 layer in float32." in text
    assert "  storage  " not in text


def test_a_bare_number_is_called_a_module():
    own = run([layer("input"), layer("0", share=1.0, module="0")], findings=[finding("0")])
    text = analysis(own).to_text()
    assert "breaks: overflow in module 0." in text
    assert "error: overflow in module 0, float16" in text


def test_a_modules_only_wide_layer_takes_the_modules_name():
    report = nnprec.plan(MLP, min_digits=3.5)
    names = ["fc/view_1", "act/mul", "act/tanh"]
    wide = [replace(report.plan.wide[0], layer=name) for name in names]
    own = run([layer(name, module=name.partition("/")[0]) for name in names])
    report = replace(report, runs=[own], plan=replace(report.plan, wide=wide))
    assert [*tables(report)[0]] == ["fc", "act/mul", "act/tanh"]


def test_recipes_that_store_alike_share_their_limits_in_a_picture():
    pytest.importorskip("matplotlib")
    rule = {"set": "layers.fc1=float32", "dtype": ["float16", "q8_0"]}
    gallery, *_ = nnprec.analyze(MLP, **rule).closing(everything=False)
    assert b"float16 and q8_0" in gallery.draw()[-1].svg
