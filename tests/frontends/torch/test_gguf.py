"""GGUF files as models, against the modules that they were written from."""

import struct

import gguf
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import nnprec  # noqa: E402
from nnprec.errors import UserError  # noqa: E402
from nnprec.frontends.torch.huggingface.gguf_file import GgufTensor  # noqa: E402
from nnprec.frontends.torch.huggingface.gguf_model import GgufModel, gguf_tokenizer  # noqa: E402
from nnprec.frontends.torch.huggingface.hub import load_gguf  # noqa: E402
from tests.frontends.torch.gguf_files import (  # noqa: E402
    KINDS,
    byte_tokenizer,
    tiny,
    write_gguf,
)

TOKENS = torch.arange(3, 27)[None]
LINES = ["The cat sat on the mat.", "In 1999 a dog did not."]


def logits(module):
    with torch.no_grad():
        return module(TOKENS).logits


def refusal(path):
    with pytest.raises(UserError) as raised:
        load_gguf(path)
    return f"{raised.value.cause}; {raised.value.hint}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_computes_what_the_module_that_it_was_written_from_does(tmp_path, kind):
    module = tiny(**KINDS[kind])
    loaded = load_gguf(write_gguf(module, tmp_path / "a.gguf")).function
    torch.testing.assert_close(logits(loaded), logits(module), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("kind", "parameter"), [
    ("llama", "model.layers.0.self_attn.q_proj.weight"),
    ("gpt2", "transformer.h.0.attn.c_attn.weight"),
])  # fmt: skip
def test_the_table_gives_a_tensors_parameter_type_bytes_and_layout(tmp_path, kind, parameter):
    module = tiny(kind)
    model = GgufModel.opened(write_gguf(module, tmp_path / "a.gguf", type="Q8_0"))
    name = {x: name for name, x in model.parameters.items()}[parameter]
    tensor, weights = model.file.tensors[name], module.get_parameter(parameter).numpy()
    assert (tensor.type, tensor.bytes) == ("Q8_0", weights.size * 34 // 32)
    rows, q8 = weights.T if kind == "gpt2" else weights, gguf.GGMLQuantizationType.Q8_0
    expected = gguf.dequantize(gguf.quantize(np.ascontiguousarray(rows), q8), q8)
    found = model.in_module_layout(name, tensor.values())
    assert np.array_equal(found, expected.T if kind == "gpt2" else expected)
    assert np.array_equal(model.module().get_parameter(parameter).detach(), found)


def test_a_file_is_analysed_with_its_own_tokenizer_as_its_folder_is(tmp_path):
    module = tiny()
    module.save_pretrained(tmp_path / "hf")
    byte_tokenizer().save_pretrained(tmp_path / "hf")
    sources = write_gguf(module, tmp_path / "a.gguf"), f"hf:{tmp_path / 'hf'}"
    file, folder = (nnprec.analyze(x, dtype="bfloat16", text=LINES) for x in sources)
    assert file.name == "a"
    assert file.runs[0].output.kl_divergence == pytest.approx(folder.runs[0].output.kl_divergence)


def test_a_verdict_on_a_quantised_file_needs_its_original(tmp_path):
    path = write_gguf(tiny(), tmp_path / "a.gguf", type="Q8_0")
    with pytest.raises(UserError, match="needs the original"):
        nnprec.check(path, dtype="float32", text=LINES, budget={"max_kl": 0.1})


@pytest.mark.parametrize(("pre", "count"), [("gpt-2", 1), ("smollm", 4)])
def test_smollms_tokenizer_parts_digits(tmp_path, pre, count):
    path = write_gguf(tiny(), tmp_path / "a.gguf", byte_tokenizer(["1999"] * 9), pre=pre)
    assert len(gguf_tokenizer(path)("1999")["input_ids"]) == count


@pytest.mark.parametrize(("pre", "starts"), [("qwen2", False), ("llama-bpe", True)])
def test_llama_3s_texts_start_with_bos_though_no_setting_says_so(tmp_path, pre, starts):
    tokenizer = gguf_tokenizer(write_gguf(tiny(), tmp_path / "a.gguf", pre=pre))
    assert (tokenizer("The cat")["input_ids"][0] == tokenizer.bos_token_id) == starts


def write_settings(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("spaced", "token"), [(True, 3), (False, 2)])
def test_a_space_goes_before_a_text_only_if_the_file_says_so(tmp_path, spaced, token):
    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<s>", "▁", "a", "▁a"])
        writer.add_token_scores([0.0] * 4)
        writer.add_bos_token_id(0)
        writer.add_add_space_prefix(spaced)

    assert gguf_tokenizer(write_settings(tmp_path / "a.gguf", fill))("a")["input_ids"] == [0, token]


def test_a_gguf_file_that_holds_no_model_is_not_called_damaged(tmp_path):
    path = write_settings(tmp_path / "a.gguf", lambda writer: writer.add_type("adapter"))
    assert "is of the type 'adapter', and holds no model" in refusal(path)


def test_one_bit_weights_are_their_blocks_scale_with_a_sign(tmp_path):
    blocks = [struct.pack("<eB15x", 0.5, 0b101), struct.pack("<e15xB", 2.0, 0x80)]
    data = np.frombuffer(b"".join(blocks), np.uint8)[None]
    expected = np.repeat([-0.5, -2.0], 128)
    expected[[0, 2, 255]] *= -1
    assert np.array_equal(GgufTensor("a", "Q1_0", (1, 256), tmp_path, data).values(), [expected])


def test_any_part_of_a_split_file_opens_it_and_all_are_needed(tmp_path):
    module = tiny()
    write_gguf(module, tmp_path / "a.gguf", per_part=5)
    first, second, third = sorted(tmp_path.iterdir())
    model = load_gguf(second)
    assert model.name == "a"
    assert torch.equal(logits(model.function), logits(module))
    third.rename(tmp_path / "c.gguf")
    assert "only a later part" in refusal(tmp_path / "c.gguf")
    assert f"'{third.name}' is missing" in refusal(first)
    assert "has 12 tensors, and only 5 were found" in refusal(first.rename(tmp_path / "b.gguf"))


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    path = write_gguf(tiny(), tmp_path / "a.gguf")
    whole = path.read_bytes()
    for size in np.geomspace(4, len(whole) - 1, 25).astype(int):
        path.write_bytes(whole[:size])
        assert "cut off" in refusal(path)


@pytest.mark.parametrize("type", ["F16", "Q8_0"])
@pytest.mark.parametrize(("byte", "said"), [(b"\0", "only zeros"), (b"\xff", "NaN or infinite")])
def test_a_file_whose_end_was_never_written_is_refused(tmp_path, type, byte, said):
    path = write_gguf(tiny(), tmp_path / "a.gguf", type=type)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), byte))
    assert said in refusal(path)


def test_a_block_that_adds_nothing_is_no_damage(tmp_path):
    module = tiny()
    module.model.layers[0].self_attn.o_proj.weight.zero_()
    module.model.layers[0].mlp.down_proj.weight.zero_()
    loaded = load_gguf(write_gguf(module, tmp_path / "a.gguf")).function
    assert torch.equal(logits(loaded), logits(module))


def test_a_damaged_header_is_refused_or_harmless(tmp_path):
    path = write_gguf(tiny(), tmp_path / "a.gguf")
    whole, reader = path.read_bytes(), gguf.GGUFReader(path)
    places = [*range(600), *range(reader.tensors[0].field.offset, reader.data_offset)]
    refused = 0
    for place in np.random.default_rng(0).choice(places, 60, replace=False):
        path.write_bytes(whole[:place] + b"\xf7" + whole[place + 1 :])
        try:
            load_gguf(path)
        except UserError:
            refused += 1
    assert refused > 45


def test_an_array_longer_than_the_file_is_refused_at_once(tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"a", 9, 4, 2**60))
    assert "cut off or damaged" in refusal(path)


@pytest.mark.parametrize(("content", "said"), [
    (b"", "not a GGUF file"),
    (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
])  # fmt: skip
def test_another_kind_of_file_is_refused(tmp_path, content, said):
    (tmp_path / "a.gguf").write_bytes(content)
    assert said in refusal(tmp_path / "a.gguf")


def test_an_unknown_architecture_is_named(tmp_path):
    path = write_gguf(tiny(), tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes().replace(b"llama", b"camel"))
    assert "does not read the architecture 'camel'" in refusal(path)


UP = "blk.0.ffn_up.weight"


@pytest.mark.parametrize(("changes", "said"), [
    ({"settings": {"expert_count": 8}}, "cannot follow the setting llama.expert_count = 8"),
    ({"settings": {"rope.scaling.type": "longrope"}}, "llama.rope.scaling.type = longrope"),
    ({"settings": {"attention.head_count": 0}}, "head_count' must be a whole number above 0"),
    ({"settings": {"context_length": "4"}}, "context_length' must be a whole number above 0"),
    ({"settings": {"rope.freq_base": 0.0}}, "freq_base' must be a number above 0, not 0.0"),
    ({"settings": {"attention.layer_norm_rms_epsilon": float("nan")}}, "at least 0, not nan"),
    ({"settings": {"block_count": 10**9}}, "too few tensors"),
    ({"edit": lambda x: x.pop(UP)}, f"lacks the tensor {UP}"),
    ({"edit": lambda x: x.update(extra=x[UP])}, "no place for the tensor extra"),
    ({"edit": lambda x: x.update({UP: x[UP].T})}, "shape [32, 64], which its settings do not give"),
])  # fmt: skip
def test_what_would_not_be_followed_is_refused(tmp_path, changes, said):
    assert said in refusal(write_gguf(tiny(), tmp_path / "a.gguf", **changes))
