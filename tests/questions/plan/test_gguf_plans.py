"""`plan FILE.gguf`, with stand-ins for llama.cpp's programs. `make validate` runs the real ones."""

import copy
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import nnprec  # noqa: E402
from nnprec.api.gguf_plan import checked_bytes  # noqa: E402
from nnprec.config.input import InputConfig  # noqa: E402
from nnprec.data.text import OWN_SENTENCES  # noqa: E402
from nnprec.engine.executor import silent  # noqa: E402
from nnprec.files import handling  # noqa: E402
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile  # noqa: E402
from nnprec.frontends.torch.huggingface.gguf_model import GgufModel  # noqa: E402
from nnprec.questions.plan.llama_cpp.passes import Passes, _as_read  # noqa: E402
from nnprec.questions.plan.llama_cpp.sizes import Sizes  # noqa: E402
from nnprec.questions.plan.llama_cpp.text import Pieces  # noqa: E402
from tests.frontends.torch.gguf_files import byte_tokenizer, tiny, write_gguf  # noqa: E402
from tests.questions.plan import fake_llama  # noqa: E402

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")

WORDS = " ".join(OWN_SENTENCES).split()
TEXT = [" ".join(np.random.default_rng(line).choice(WORDS, 12)) for line in range(40)]
OPTIONS = {"text": TEXT, "tokens": 32, "samples": 24, "dtype": "q4_0,q8_0"}
TOKENS = np.random.default_rng(0).integers(0, 320, (96, 32))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its name would be trouble for a shell. The errors of one block's MLP hardly count."""
    module = tiny(width=64, blocks=2)
    module.model.layers[1].mlp.down_proj.weight *= 0.01
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    path = write_gguf(module, Path("-a b;$(c).gguf"))
    fake_llama.install(tmp_path / "bin", monkeypatch, gguf.GGUFReader(path).tensors)
    return path


def calls():
    log = Path(os.environ["FAKE_LOG"])
    return log.read_text().splitlines() if log.exists() else []


def types_in(path):
    return {x.name: x.tensor_type.name for x in gguf.GGUFReader(path).tensors}


def test_the_exported_mix_fits_and_beats_the_stock_one(model):
    reports = [Path(f"report.{x}") for x in ("json", "md", "csv", "xml", "html")]
    report = nnprec.plan(model, max_bytes="110kB", export="out.gguf", report=reports, **OPTIONS)
    plan, found = report.plan, report.plan.gguf
    assert 105_000 < Path("out.gguf").stat().st_size == found.mix.bytes <= 110_000
    assert types_in("out.gguf") == plan.layers == found.mix.types
    assert {plan.layers[f"blk.1.ffn_{x}.weight"] for x in ("up", "gate", "down")} == {"Q4_0"}
    assert plan.layers["blk.0.attn_v.weight"] == "Q8_0"
    assert (found.stock_name, found.stock_wins, plan.unseen_samples) == ("Q5_K_M", False, 8)
    assert found.mix.kl_divergence < found.stock.kl_divergence
    assert "for llama.cpp's own Q5_K_M" in repr(report)
    assert json.loads(reports[0].read_text())["plan"]["gguf"]["file"] == "out.gguf"
    assert "blk.1.ffn_up.weight,8192,Q4_0,Q4_0" in reports[2].read_text()
    assert {*Path().iterdir()} == {model, Path("out.gguf"), *reports}
    with pytest.raises(nnprec.UserError, match="export it"):
        nnprec.analyze(model, precision=report)


def test_a_file_that_loses_too_much_is_called_degraded(model, monkeypatch):
    report = nnprec.plan(model, max_bytes="110kB", **OPTIONS)
    for factor, is_degraded in ((2, False), (0.5, True)):
        limit = factor * report.plan.gguf.mix.kl_divergence
        monkeypatch.setattr("nnprec.report.gguf_plan.MOST_KL", limit)
        assert ("degraded" in str(report.document(False))) == is_degraded


def test_bits_are_those_of_the_whole_file(model):
    report = nnprec.plan(model, max_bits=9, export="out.gguf", **OPTIONS | {"dtype": None})
    weights = sum(x.n_elements for x in gguf.GGUFReader(model).tensors)
    assert 8.7 < report.plan.bits_per_weight == 8 * Path("out.gguf").stat().st_size / weights <= 9


def test_a_stock_mix_that_measures_better_is_exported(model, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "spoils")
    options = OPTIONS | {"dtype": "q4_0,q5_0,q8_0"}
    report = nnprec.plan(model, max_bytes=110_000, export="out.gguf", **options)
    assert report.plan.gguf.stock_wins
    assert types_in("out.gguf") == report.plan.layers
    assert {*report.plan.layers.values()} == {"Q5_0", "F32"}
    assert report.to_text().startswith("The plan is llama.cpp's own Q5_K_M")


def test_a_stock_mix_with_a_type_that_was_left_out_is_shown_and_not_exported(model, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "spoils")
    report = nnprec.plan(model, max_bytes=110_000, export="out.gguf", **OPTIONS)
    found = report.plan.gguf
    assert found.stock.kl_divergence < found.mix.kl_divergence
    assert {*types_in("out.gguf").values()} == {"Q4_0", "Q8_0", "F32"}
    assert "types that --dtype leaves out" in " ".join(report.to_text().split())


def test_a_file_of_16_bits_that_fits_is_predicted_to_lose_nothing(model):
    wide = write_gguf(tiny(), Path("wide.gguf"), type="F16")
    found = nnprec.plan(wide, max_bytes="1GB", **OPTIONS | {"dtype": "f16"}).plan.gguf
    assert {*found.prices.values(), found.mix.kl_divergence} == {0}
    assert not any("candidate" in call for call in calls())


def test_a_stock_mix_that_the_rows_do_not_suit_is_passed_over(model, monkeypatch):
    monkeypatch.setenv("FAKE_UNFIT", "Q5_K_M")
    assert nnprec.plan(model, max_bytes=110_000, **OPTIONS).plan.gguf.stock_name == "Q4_K_M"


def test_a_model_that_is_not_finite_is_refused_before_it_is_weighed(model):
    module = tiny()
    module.model.norm.weight.fill_(3e38)  # a NaN in the file would be refused as damage
    with pytest.raises(nnprec.UserError, match="own logits are not finite"):
        nnprec.plan(write_gguf(module, Path("nan.gguf")), max_bits=16, **OPTIONS)
    assert calls() == []


def test_a_model_that_cannot_be_followed_gets_no_smallest_size(model):
    experts = write_gguf(tiny(), Path("experts.gguf"), settings={"expert_count": 8})
    with pytest.raises(nnprec.UserError, match="expert_count"):
        nnprec.plan(experts, max_bytes=1000)


def test_a_size_out_of_reach_is_refused_from_the_header_and_the_least_will_do(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(gguf, "dequantize", None)
        report = nnprec.plan(model, max_bytes=1000, export="out.gguf", dtype=OPTIONS["dtype"])
    (miss,) = report.violations
    assert (report.plan, miss.rule, calls()) == (None, "max_bytes", [])
    assert f"takes {miss.value:,} bytes" in report.to_text()
    least = nnprec.plan(model, max_bytes=miss.value, **OPTIONS).plan
    assert miss.value - 1024 < least.gguf.mix.bytes <= miss.value
    assert not Path("out.gguf").exists()


def test_the_command_exits_with_1_if_nothing_fits_and_with_2_without_llama_cpp(
    model, cli, monkeypatch
):
    write_gguf(tiny(), Path("a.gguf"))
    Path("a.txt").write_text("\n".join(TEXT))
    monkeypatch.setenv("PATH", "")
    assert cli("plan a.gguf --max-bytes 1kB").status == 1
    missing = cli("plan a.gguf --max-bytes 1MiB --text a.txt")
    assert missing.status == 2
    assert "needs llama-quantize on the PATH" in missing.err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("fails", "llama-quantize failed with status 1: no space left on device"),
        ("cuts", "wrote no usable file: the file is cut off"),
        ("ignores", "llama-quantize made Q5_0 of"),
    ],
)
def test_a_program_that_goes_wrong_leaves_the_earlier_file(model, monkeypatch, fault, cause):
    monkeypatch.setenv("FAKE_FAULT", fault)
    Path("out.gguf").write_text("earlier")
    with pytest.raises(nnprec.UserError, match=cause):
        nnprec.plan(model, max_bytes=110_000, export="out.gguf", **OPTIONS)
    assert Path("out.gguf").read_text() == "earlier"
    assert {*Path().iterdir()} == {model, Path("out.gguf")}


def test_a_signal_takes_effect_once_the_scratch_files_are_gone(model, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "hangs")
    with (
        handling([signal.SIGTERM], lambda *_: sys.exit([*Path().iterdir()])),
        pytest.raises(SystemExit) as stopped,
    ):
        nnprec.plan(model, max_bytes=110_000, export="out.gguf", **OPTIONS)
    assert stopped.value.code == [model]


def test_no_input_is_overwritten(model):
    parts = write_gguf(tiny(), Path("split.gguf"), per_part=8)
    Path("link.gguf").symlink_to(model)
    Path("text.md").write_text("\n".join(TEXT))
    for source, options in (
        (model, {"export": model}),
        (model, {"export": "link.gguf"}),
        (parts, {"export": "split-00002-of-00002.gguf"}),
        (model, {"report": "text.md"}),
    ):
        with pytest.raises(nnprec.UserError, match="is an input"):
            nnprec.plan(source, max_bits=8, text="text.md", **options)
    assert calls() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": None}, "needs text"),
        ({"text": ["Too short."]}, "needs 6 pieces of 32 tokens, and this has 0"),
        ({"samples": 3}, "at least 6"),
        ({"samples": 9999}, "9,999 samples are asked for"),
        ({"tokens": 9999}, "at most 256 tokens"),
        ({"dtype": "q4_k_m"}, "did you mean 'Q4_K'"),
        ({"max_bytes": "1GB"}, "not both"),
        ({"export": "out.onnx"}, "must end in .gguf"),
        ({"out": "plan.yaml"}, "--out: this has no place"),
        ({"min_digits": 0}, "run check on it"),
        ({"budget": {"max_kl": 0.1}}, "run check on it"),
        ({"device": "cpu"}, "--device: this has no place"),
    ],
)
def test_bad_input_is_refused_before_any_program_runs(model, options, cause):
    with pytest.raises(nnprec.UserError, match=cause):
        nnprec.plan(model, max_bits=8, **OPTIONS | options)
    assert calls() == []


def test_a_quantised_file_is_not_quantised_again(model):
    with pytest.raises(nnprec.UserError, match="quantised already"):
        nnprec.plan(write_gguf(tiny(), Path("q.gguf"), type="Q8_0"), max_bits=6, **OPTIONS)


def test_other_models_take_no_size_in_bytes_and_export_no_gguf():
    net = {"input": {"shape": [4]}, "layers": [{"type": "dense", "units": 2}]}
    with pytest.raises(nnprec.UserError, match="give --max-bits"):
        nnprec.plan(net, max_bytes="1MB")
    with pytest.raises(nnprec.UserError, match="made from another"):
        nnprec.plan(net, max_bits=8, export="a.gguf")


def test_sizes_have_decimal_and_binary_units():
    sizes = ["4.1GB", "105.5 mb", "2KiB", "1.5Gi", "77", 77, 2e9]
    wanted = [4_100_000_000, 105_500_000, 2048, 3 * 2**29, 77, 77, 2 * 10**9]
    assert [*map(checked_bytes, sizes)] == wanted


@pytest.mark.parametrize("size", ["4,500,000", "4,500,000 bytes", "4_500_000", "4.5e6", "4.5  MB"])
def test_a_size_may_be_written_as_a_report_or_python_writes_it(size):
    assert checked_bytes(size) == 4_500_000


@pytest.mark.parametrize(
    "size", ["", "big", "-1MB", "0", "4,500GB", "4,5", "1XB", 0, True, float("nan")]
)
def test_a_size_is_a_positive_amount(size):
    with pytest.raises(nnprec.UserError, match="--max-bytes"):
        checked_bytes(size)


def test_each_tensor_is_offered_the_types_that_suit_its_rows(tmp_path):
    module = tiny("gpt2", width=96, n_inner=256)
    sizes = Sizes.of(GgufFile.opened(write_gguf(module, tmp_path / "a.gguf")))
    assert "position_embd.weight" not in sizes.candidates
    assert sizes.candidates["token_embd.weight"] == [
        "IQ4_NL",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "F16",
    ]
    assert {"IQ1_S", "Q4_K", "Q8_0"} < {*sizes.candidates["blk.0.ffn_down.weight"]}
    for most in np.geomspace(sizes.smallest, 10 * sizes.smallest, 40):
        offered = sizes.worth_pricing(int(most) + 1)
        assert replace(sizes, candidates=offered).smallest <= most + 1


def test_a_head_that_reads_an_outlier_is_offered_small_blocks_and_pays_for_large_ones(tmp_path):
    sizes = Sizes.of(GgufFile.opened(write_gguf(tiny(width=256), tmp_path / "a.gguf")))
    assert [name for name, types in sizes.candidates.items() if "Q5_1" in types] == [
        "output.weight"
    ]
    values = torch.full((1, 256), 0.3)
    values[0, 0] = 127
    assert _as_read(values, "Q5_K").count_nonzero() == 1
    assert _as_read(values, "Q5_1").count_nonzero() == 1 + 256 - 32


def test_the_confirming_text_is_not_in_that_which_plans():
    tokenizer, lines = byte_tokenizer(), [f"<{number}>" for number in range(1000, 1400)]
    pieces = Pieces.of(InputConfig.model_validate({"text": lines, "tokens": 32}), tokenizer, 256)
    assert all(tokenizer.decode(x) in pieces.important for x in pieces.priced)
    assert not any(tokenizer.decode(x) in pieces.important for x in pieces.unseen)
    assert (len(pieces.priced), len(pieces.unseen)) == (16, 16)


def true_divergence(module, parameter, type):
    """With one matrix rounded by the gguf package, in plain PyTorch."""
    other, kind = copy.deepcopy(module), gguf.GGMLQuantizationType[type]
    weight = other.get_parameter(parameter)
    weight = weight.T if ".c_" in parameter else weight
    weight.copy_(
        torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy().copy(), kind), kind))
    )
    exact, own = (x(torch.from_numpy(TOKENS)).logits.log_softmax(-1) for x in (module, other))
    return float((exact.exp() * (exact - own)).sum(-1).mean())


@pytest.mark.parametrize(
    ("keys", "tensor"),
    [
        ({}, "blk.0.attn_q.weight"),
        ({}, "output.weight"),
        ({}, "token_embd.weight"),
        ({"tie_word_embeddings": True}, "token_embd.weight"),
        ({"model_type": "gpt2"}, "blk.0.ffn_down.weight"),
        ({"model_type": "gemma3_text", "blocks": 6, "sliding_window": 8}, "token_embd.weight"),
    ],
)
def test_a_price_and_a_measurement_are_the_divergence_that_the_tensor_causes(
    tmp_path, keys, tensor
):
    module = tiny(width=64, **keys)
    model = GgufModel.opened(write_gguf(module, tmp_path / "wide.gguf"))
    narrow = write_gguf(
        module, tmp_path / "a.gguf", type=lambda x: "Q4_0" if x == tensor else "F32"
    )
    passes, file = Passes(model, model.module(), 0, silent), GgufFile.opened(narrow)
    true = true_divergence(module, model.parameters[tensor], "Q4_0")
    assert passes.prices([{tensor: file}], TOKENS)[tensor, "Q4_0"] == pytest.approx(true, rel=0.2)
    changed, same = passes.measure([file, model.file], TOKENS)
    assert changed.divergences.mean() == pytest.approx(true, rel=0.03)
    assert (same.divergences.max(), same.agreement) == (0, 1)


def test_the_columns_that_a_tied_head_reads_large_values_in_are_important(tmp_path):
    module = tiny(width=64, tie_word_embeddings=True)
    module.model.norm.weight[7] = 30
    model = GgufModel.opened(write_gguf(module, tmp_path / "a.gguf"))
    columns = Passes(model, model.module(), 0, silent).table_importance(TOKENS)
    assert columns[7] > 10 * np.median(columns) > 0
