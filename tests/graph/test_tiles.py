"""A graph in tiles gives the same values and figures as the whole one, in less memory."""

from copy import deepcopy
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import nnprec
from nnprec.engine.executor import Executor
from nnprec.engine.program import Program
from nnprec.frontends.job import load_job
from nnprec.graph.tiles import with_tiles
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.model import ReferenceModel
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
            "nnprec.frontends.shared.importer.with_tiles",
            partial(with_tiles, most=1000, values=500),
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


def language_model(name="LlamaForCausalLM", **more):
    return tiny_models.built(name, max_position_embeddings=1000, **more)


def padded_tokens(samples, module):
    """The first sample is padded on both sides, past the edges of some tiles."""
    tokens = np.random.default_rng(0).integers(3, module.config.vocab_size, (samples, 200))
    mask = np.ones_like(tokens)
    mask[0, :40] = mask[0, 150:] = 0
    return {"input_ids": tokens, "attention_mask": mask}


OF_LOGITS = [
    *("digits", "worst_sample_digits", "worst_feature_digits", "max_abs_error", "mean_error"),
    *("kl_divergence", "perplexity", "perplexity_ratio", "logprob_error", "agreement", "left_out"),
]
SETTINGS = {
    "one sample": (1, {"dtype": "bfloat16"}),
    "several": (3, {"dtype": "float16"}),
    "a recipe": (1, {"dtype": "fp8-dynamic"}),
    "a narrow head": (1, {"dtype": "bfloat16", "set": {"layers.lm_head": "int8"}}),
    "a matrix unit": (1, {"dtype": "bfloat16", "set": {"layers.lm_head": "fp8"}, "device": "h100"}),
}


@pytest.mark.parametrize(("samples", "options"), SETTINGS.values(), ids=SETTINGS)
def test_logits_in_tiles_have_the_same_figures(samples, options, small_tiles):
    module = language_model()
    data = padded_tokens(samples, module)
    (whole,) = nnprec.analyze(module, data=data, **options).runs
    small_tiles()
    (tiled,) = nnprec.analyze(module, data=data, **options).runs
    for name in OF_LOGITS:
        assert getattr(tiled.output, name) == pytest.approx(getattr(whole.output, name), 1e-6), name
    bands = ([band.kl_divergence for band in x.output.kl_by_position] for x in (tiled, whole))
    assert next(bands) == pytest.approx(next(bands), 1e-6)
    assert tiled.output.spread == pytest.approx(whole.output.spread, 0.1)
    assert tiled.output.predicted_digits == pytest.approx(whole.output.predicted_digits, abs=0.05)
    assert tiled.output.error_share == pytest.approx(whole.output.error_share, abs=0.1)
    assert tiled.weight_bytes == whole.weight_bytes
    assert (tiled.real_run is None) == (whole.real_run is None)
    if whole.real_run and samples == 1:  # of long samples, it takes fewer
        assert tiled.real_run.digits == pytest.approx(whole.real_run.digits, abs=0.02)


def test_no_stage_holds_all_the_logits(small_tiles):
    small_tiles()
    module = language_model(vocab_size=2000)
    job = load_job({"module": module}, data=padded_tokens(1, module), dtypes=["float32"])
    assert Program(job.model.graph).width < 200 * 2000 / 2


def test_an_overflow_in_a_late_tile_is_found_and_cured(small_tiles):
    module = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 64, bias=False))
    nn.init.constant_(module[1].weight, 100)
    x = np.random.default_rng(0).normal(size=(1, 200, 8)).astype("f4")
    x[0, 190] = 3000 * np.sign(module[0].weight.detach().sum(0).numpy())
    small_tiles()
    report = nnprec.check(module, data=x, dtype="float16", min_digits=2)
    finding = report.runs[0].findings[0]
    assert not report.passed and (finding.code, finding.layer) == ("overflow", "1")
    assert report.runs[0].remedy


def test_a_trace_that_is_wrong_in_a_late_tile_is_refused(small_tiles):
    class Shifting(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if not torch.compiler.is_exporting():
                y[:, -3:] += 1
            return y

    small_tiles()
    with pytest.raises(nnprec.UserError, match="the traced graph is not the model"):
        nnprec.check(
            Shifting(8, 64), data=np.ones((1, 200, 8), "f4"), dtype="bfloat16", min_digits=1
        )


def test_a_converted_models_logits_stay_in_tiles(small_tiles):
    original, converted = language_model(), language_model()
    with torch.no_grad():
        converted.lm_head.weight.copy_(converted.lm_head.weight.to(torch.float8_e5m2))
    options = {"data": padded_tokens(1, original), "original": original, "dtype": "bfloat16"}
    (whole,) = nnprec.analyze(converted, **options).runs
    small_tiles()
    (tiled,) = nnprec.analyze(converted, **options).runs
    assert tiled.output.kl_divergence == pytest.approx(whole.output.kl_divergence, 1e-6)
    assert tiled.sources[0].layer == whole.sources[0].layer == "lm_head"
    job = load_job({"module": converted}, data=options["data"], original={"module": original})
    assert Program(job.model.graph).tiles


def test_verify_and_assert_close_judge_an_output_in_tiles(small_tiles):
    small_tiles()
    module, x = nn.Linear(8, 64), torch.randn(1, 200, 8, generator=torch.manual_seed(0))
    y = module(x).detach()
    assert nnprec.verify(module, data=x, dtype="float32", outputs={"output": y}).passed
    nnprec.assert_close(y, module, x)
    y[0, 190, 5] += 1e-3
    assert not nnprec.verify(module, data=x, dtype="float32", outputs={"output": y}).passed
    with pytest.raises(AssertionError):
        nnprec.assert_close(y, module, x)


class Departing(nn.Linear):
    """Its 16-bit kernel is wrong at the last positions."""

    def forward(self, x):
        y = super().forward(x)
        if not torch.compiler.is_exporting() and y.dtype != torch.float32:
            y[:, -3:] *= 1.1
        return y


def rows(*shape):
    return np.random.default_rng(0).normal(size=(*shape, 8)).astype("f4")


def test_a_real_run_that_departs_in_a_late_tile_counts(small_tiles):
    module = nn.Sequential(Attending(lambda q, k, v: q[:, 0].repeat(1, 1, 2)), Departing(8, 64))
    options = {"data": rows(2, 40), "dtype": "float16", "min_digits": 2.5}
    (whole,) = nnprec.check(module, **options).runs
    small_tiles()
    report = nnprec.check(module, **options)
    (tiled,) = report.runs
    assert not report.passed
    assert tiled.output.digits == pytest.approx(whole.output.digits)
    assert tiled.real_run.digits == pytest.approx(whole.real_run.digits)
    assert tiled.findings[0].layer == whole.findings[0].layer == "1"


class Head(nn.Module):
    def __init__(self, then=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.then = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 64)), then

    def forward(self, x):
        return self.then(self.head(self.body(x)))


def first_rows(count):
    return torch.arange(40)[:, None] < count


@pytest.mark.parametrize(("masked", "passes"), [(20, True), (40, False)])
def test_only_an_output_of_nothing_but_infinities_fails(masked, passes, small_tiles):
    small_tiles()
    module = Head(lambda y: y.masked_fill(first_rows(masked), -torch.inf))
    assert nnprec.check(module, data=rows(2, 40), dtype="float16", min_digits=2).passed == passes


def test_tiles_of_zeros_change_no_scale(small_tiles):
    module = Head(lambda y: y * first_rows(20).logical_not() / 1e4)

    def found():
        model = load_job({"module": module}, data=rows(1, 40), dtypes=["bfloat16"]).model
        reference = ReferenceModel(model, Program(model.graph), FLOAT64, 30, Executor())
        (run,) = nnprec.analyze(module, data=rows(1, 40), dtype="bfloat16").runs
        return reference.pilot.output_scales, run.output.magnitudes.median

    scale, median = found()
    small_tiles()
    assert found() == (pytest.approx(scale), pytest.approx(median, 0.2))


def test_tiles_change_no_cost_and_no_rule_of_thumb(small_tiles):
    module = Head(lambda y: y.tanh() * 3)
    whole = nnprec.analyze(module, data=rows(2, 40), dtype="bfloat16")
    small_tiles()
    tiled = nnprec.analyze(module, data=rows(2, 40), dtype="bfloat16")
    assert tiled.runs[0].bytes == whole.runs[0].bytes
    assert tiled.fan_in_rule == whole.fan_in_rule is not None


@pytest.mark.parametrize("shape", [(32,), (4, 32), (32, 32), (32, 4)], ids=str)
def test_a_fixed_batch_is_not_cut_between_its_samples(shape, small_tiles, tmp_path):
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [*shape, width])]
        for name, width in (("x", 8), ("y", 64))
    ]
    weights = [numpy_helper.from_array(rows(64).T.copy(), "w")]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", *ports, weights)
    path = tmp_path / "fixed.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    options = {"data": rows(41, *shape[1:]), "dtype": "float16", "output_kind": "logits"}
    whole = nnprec.analyze(path, **options).runs[0].output
    small_tiles()
    tiled = nnprec.analyze(path, **options).runs[0].output
    assert tiled.worst_sample == whole.worst_sample
    assert tiled.kl_divergence == pytest.approx(whole.kl_divergence)


def test_verify_names_a_deployed_head_that_is_wrong(small_tiles):
    module = Head()
    deployed = deepcopy(module)
    with torch.no_grad():
        deployed.head[0].bias += 0.01

    def rejected():
        report = nnprec.verify(module, data=rows(2, 40), outputs=deployed)
        return [(x.name, x.module) for x in report.arrays if x.outcome != "ok"]

    whole = rejected()
    small_tiles()
    assert rejected() == whole and whole[0][1] == "head.0"


def test_verify_skips_a_module_whose_result_is_never_whole(small_tiles):
    small_tiles()
    module, x = Head(torch.tanh), torch.from_numpy(rows(2, 40))
    with torch.no_grad():
        outputs = {"output": module(x), "head": module.head(module.body(x))}
    report = nnprec.verify(module, data=x, dtype="float32", outputs=outputs)
    assert report.passed and report.not_judged == ["head"]


def test_a_converted_models_dump_has_whole_logits(small_tiles, tmp_path):
    small_tiles()
    path, converted = tmp_path / "dump.npz", Head().bfloat16().float()
    nnprec.analyze(converted, original=Head(), data=rows(2, 40), dtype="float32", dump=path)
    assert np.load(path)["simulated/head.0"].shape == (2, 40, 64)


def test_a_wrongly_converted_head_is_judged_whole(small_tiles):
    original, converted = Head(torch.tanh), Head(torch.tanh)
    with torch.no_grad():
        converted.head[0].weight[3] *= -1

    def finding():
        options = {"original": original, "data": rows(2, 40), "dtype": "float32"}
        return nnprec.analyze(converted, **options).runs[0].findings[0]

    whole = finding()
    small_tiles()
    assert (whole.code, whole.layer) == ("conversion", "head.0")
    assert finding().message == whole.message


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 64)

    def forward(self, x, attention_mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(attention_mask[:, None] == 0, -1e4)
        mixed = scores.softmax(-1) @ v
        return mixed, self.head(mixed)


@pytest.mark.parametrize("converted", [False, True])
def test_padding_is_followed_through_tiles(converted, small_tiles):
    mask = np.ones((2, 40), int)
    mask[0, 25:] = 0

    def left_out():
        data = {"x": rows(2, 40), "attention_mask": mask}
        original = Padded() if converted else None
        (run,) = nnprec.analyze(Padded(), original=original, data=data, dtype="float16").runs
        return [output.left_out for output in run.outputs]

    whole = left_out()
    small_tiles()
    assert left_out() == whole == [{"padding": 15 * 8}, {"padding": 15 * 64}]
