"""Checkpoints beside their originals: figures against PyTorch, shares, and planted mistakes."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import nnprec  # noqa: E402
from nnprec.errors import UserError  # noqa: E402
from nnprec.frontends.torch.huggingface.hub import load_gguf  # noqa: E402
from nnprec.frontends.torch.huggingface.stored import note_storage  # noqa: E402
from tests.frontends.torch.gguf_files import KINDS, tiny, write_gguf  # noqa: E402
from tests.frontends.torch.quantised import MISTAKES, fold_scales, kl, restored  # noqa: E402

TOKENS = np.random.default_rng(0).integers(320, size=(4, 16))
DATA = {"input_ids": TOKENS}


def analysed(folder, module, original=None, **how):
    path = write_gguf(module, folder / "a.gguf", **{"type": "Q5_0", **how})
    return nnprec.analyze(path, original=original or module, data=DATA), load_gguf(path).function


def faults(report):
    return {x.name: x.fault for x in report.runs[0].tensors if x.fault}


@pytest.mark.parametrize("kind", ["llama", "tied", "gpt2"])
def test_the_divergence_and_the_shares_are_pytorchs(tmp_path, kind):
    module = tiny(**KINDS[kind])
    report, loaded = analysed(tmp_path, module)
    run, whole = report.runs[0], kl(module, loaded, TOKENS)
    assert run.output.kl_divergence == pytest.approx(whole, rel=1e-3)
    assert not faults(report) and not report.changed_settings and not run.findings
    assert sum(x.share for x in run.tensors) == pytest.approx(1, abs=0.01)
    for tensor in run.tensors:
        others = [x.parameter for x in run.tensors if x is not tensor]
        alone = kl(module, restored(loaded, module, others), TOKENS) / whole
        assert tensor.share == pytest.approx(alone, rel=0.25, abs=0.01)
    assert {(x.type, x.bits) for x in run.tensors} == {("Q5_0", 5.5), ("F32", 32)}
    assert run.weight_bytes == sum(x.bytes for x in run.tensors)
    assert "are of the KL divergence" in report.to_text()


def test_the_original_may_be_a_gguf_file_but_not_a_quantised_one(tmp_path):
    module = tiny(**KINDS["llama3"])
    wide = write_gguf(module, tmp_path / "wide.gguf")
    report, loaded = analysed(tmp_path, module, wide)
    assert report.runs[0].output.kl_divergence == pytest.approx(kl(module, loaded, TOKENS), 1e-3)
    with pytest.raises(UserError, match="the original is quantised"):
        nnprec.analyze(wide, original=tmp_path / "a.gguf", data=DATA)


def test_each_of_many_mistakes_is_named_and_nothing_else(tmp_path):
    """They are in different tensors, so one file serves."""
    module = tiny(width=64, blocks=3)

    def edit(tensors):
        for mistake in MISTAKES:
            mistake.plant(tensors)

    report, _ = analysed(tmp_path, module, edit=edit)
    found = faults(report)
    assert {name: x.kind for name, x in found.items()} == {
        name: mistake.kind for mistake in MISTAKES for name in mistake.tensors
    }
    assert found["blk.0.attn_norm.weight"].by == pytest.approx(1)
    assert found["blk.0.attn_v.weight"].by == pytest.approx(1.1, abs=0.01)
    assert found["blk.1.ffn_up.weight"].other == "blk.1.ffn_gate.weight"
    assert {x.code for x in report.runs[0].findings if x.severity == "error"} == {"conversion"}


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    """A GGUF file with one is refused as damaged, so this module stands for another checkpoint."""
    module, name = tiny(), "model.layers.0.mlp.up_proj.weight"
    wrong = copy.deepcopy(module)
    wrong.get_parameter(name)[0] = np.inf
    note_storage(wrong, {})
    report = nnprec.analyze(wrong, original=module, data=DATA)
    assert {x: fault.kind for x, fault in faults(report).items()} == {name: "not_finite"}
    assert "not finite" in report.to_text()


def test_a_norm_that_is_only_roughly_shifted_is_not_said_to_be(tmp_path):
    name = "blk.0.attn_norm.weight"
    report, _ = analysed(tmp_path, tiny(), edit=lambda x: x[name].fill(3))
    assert {x: fault.kind for x, fault in faults(report).items()} == {name: "differs"}


@pytest.mark.parametrize(("rows", "factor", "accused"), [
    (3, 2.7, False), (3, 0, True), (3, 16, True), (32, 2.7, True),
])  # fmt: skip
def test_a_few_groups_may_have_the_odd_scale_that_importance_gives(tmp_path, rows, factor, accused):
    """llama-quantize does this to SmolLM2's blk.11.ffn_down in Q5_1, by a factor of 2.7."""
    name = "blk.0.ffn_down.weight"

    def edit(tensors):
        tensors[name][:rows, 32:64] *= factor

    report, _ = analysed(tmp_path, tiny(intermediate_size=1024), type="Q8_0", edit=edit)
    assert [*faults(report)] == ([name] if accused else [])


def less_of(original, **keys):
    """A Llama with as many of the original's weights as it has places for."""
    module = tiny(**keys)
    module.load_state_dict(original.state_dict(), strict=False)
    return module


def test_a_model_that_was_tuned_from_fewer_blocks_is_not_taken_for_a_bad_conversion(tmp_path):
    original = tiny(blocks=3)
    tuned = less_of(original)
    for parameter in tuned.parameters():
        parameter += 0.1 * parameter.std() * torch.randn_like(parameter)
    report, _ = analysed(tmp_path, tuned, original, type="Q8_0")
    assert "Check that --original is" in report.runs[0].findings[0].remedy


def test_a_bias_that_was_dropped_is_named_unless_it_is_zero(tmp_path):
    original = tiny(mlp_bias=True)
    original.model.layers[0].mlp.gate_proj.bias.zero_()
    report, _ = analysed(tmp_path, less_of(original), original, type="Q8_0")
    found = [x for x in report.runs[0].tensors if x.fault]
    assert {(x.name, x.fault.kind) for x in found} == {
        (f"model.layers.0.mlp.{x}_proj.bias", "missing") for x in ("up", "down")
    }
    assert sum(x.share for x in found) > 0.95


def test_a_block_that_was_dropped_is_named(tmp_path):
    original = tiny(blocks=2)
    report, _ = analysed(tmp_path, less_of(original), original, type="Q8_0")
    assert {*faults(report)} == {x for x, _ in original.named_parameters() if ".1." in x}
    assert "is in the original, and not in this model" in report.runs[0].findings[0].message
    assert "missing" in report.to_text()


@pytest.mark.parametrize(("keys", "module"), [
    ({"model_type": "mistral", "sliding_window": 4}, "model.layers.0.self_attn"),
    ({"hidden_act": "gelu"}, "model.layers.0.mlp"),
    ({"model_type": "mistral", "sliding_window": 64}, None),
])  # fmt: skip
def test_a_setting_that_the_file_lacks_is_found_where_it_matters(tmp_path, keys, module):
    original = tiny(**keys)
    report, _ = analysed(tmp_path, less_of(original), original, type="Q8_0")
    blamed = [x.layer.partition("/")[0] for x in report.runs[0].findings if x.code == "conversion"]
    assert blamed == ([module] if module else []) and not faults(report)


def test_a_constant_that_the_original_holds_in_bfloat16_is_no_mistake(tmp_path):
    original = tiny("gemma2").bfloat16()
    report, _ = analysed(tmp_path, original, type="BF16")
    assert report.runs[0].output.kl_divergence > 1e-10
    assert not [x for x in report.runs[0].findings if x.code == "conversion"]


@pytest.mark.parametrize(("kind", "settings", "name"), [
    ("llama", {"rope.freq_base": 1e5}, "llama.rope.freq_base"),
    ("gpt2", {"attention.layer_norm_epsilon": 1e-3}, "gpt2.attention.layer_norm_epsilon"),
    ("linear", {"rope.scaling.factor": 2.0}, "llama.rope.scaling"),
    ("llama", {"rope.freq_base": 10020.0}, "llama.rope.freq_base"),
    ("gemma3", {"final_logit_softcapping": 30.0}, "gemma3.final_logit_softcapping"),
])  # fmt: skip
def test_a_changed_setting_is_named_even_by_a_check_that_passes(tmp_path, kind, settings, name):
    module = tiny(**KINDS[kind])
    path = write_gguf(module, tmp_path / "a.gguf", type="Q8_0", settings=settings)
    verdict = nnprec.check(path, original=module, data=DATA, budget={"max_kl": 10})
    assert [x.name for x in verdict.changed_settings] == [name]
    assert not faults(verdict) and name in verdict.to_text()


def test_a_head_that_was_dropped_is_named(tmp_path):
    report, _ = analysed(tmp_path, tiny(), edit=lambda x: x.pop("output.weight"))
    assert [*faults(report)] == ["token_embd.weight"]


def test_a_head_that_was_untied_is_no_fault(tmp_path):
    def untie(tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]

    report, _ = analysed(tmp_path, tiny("gpt2"), edit=untie)
    assert not faults(report)
    assert {x.name: x.share for x in report.runs[0].tensors}["output.weight"] > 0.05


@pytest.mark.parametrize("kind", ["biased", "gpt2", "gemma2"])
def test_folded_scales_are_no_fault_and_have_no_share(tmp_path, kind):
    module = tiny(**KINDS[kind] | {"blocks": 1})
    folded = fold_scales(copy.deepcopy(module))
    assert kl(module, folded, TOKENS) < 1e-9
    report, loaded = analysed(tmp_path, folded, module)
    assert not faults(report) and any("folded" in note for note in report.assumptions)
    tensors = report.runs[0].tensors
    top = max(tensors, key=lambda x: x.share * x.name.startswith("blk"))
    alone = restored(loaded, folded, [x.parameter for x in tensors if x is not top])
    part = kl(module, alone, TOKENS) / kl(module, loaded, TOKENS)
    assert top.share == pytest.approx(part, rel=0.25)


def test_scales_that_cancel_only_in_appearance_are_faults(tmp_path):
    """The gate's go through an activation, and so change the function."""
    module = tiny()
    wrong, factors = copy.deepcopy(module), torch.linspace(0.3, 3, 64)
    wrong.model.layers[0].mlp.gate_proj.weight *= factors[:, None]
    wrong.model.layers[0].mlp.down_proj.weight /= factors
    report, loaded = analysed(tmp_path, wrong, module)
    assert {*faults(report)} == {"blk.0.ffn_gate.weight", "blk.0.ffn_down.weight"}
    assert report.runs[0].output.kl_divergence == pytest.approx(kl(module, loaded, TOKENS), 1e-3)


def test_another_model_of_the_same_shape_is_refused(tmp_path):
    with pytest.raises(UserError, match="do not belong together"):
        analysed(tmp_path, tiny(), tiny(seed=1))
