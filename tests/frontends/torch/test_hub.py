"""`hf:` models and text, against PyTorch running each line by itself."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nnprec
from nnprec.cli import main
from nnprec.data.text import read_lines
from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from tests.frontends.torch.tiny_models import LINES, LONGEST, WORDS, built, saved, tokens


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    saved(built("LlamaForCausalLM"), folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def folder(llama, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture(scope="module")
def report(llama):
    return nnprec.analyze(f"hf:{llama}", text=LINES, dtype="bfloat16")


def loaded(folder, **options):
    return load_job(f"hf:{folder}", dtypes=["float32"], **options).model


def rows(model):
    arrays = model.samples.read(0, model.samples.count)
    pairs = zip(arrays["input_ids"], arrays["attention_mask"], strict=True)
    return [" ".join(WORDS[i] for i in row[mask == 1]) for row, mask in pairs]


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **keys}))


@torch.no_grad()
def real(module, dtype, inputs=lambda x: {"input_ids": x}, output="logits"):
    moved = copy.deepcopy(module).to(dtype)
    return torch.cat([moved(**inputs(tokens(x)))[output].flatten(0, -2) for x in LINES]).double()


def assert_as_in_pytorch(found, module, **how):
    exact, narrow = (real(module, x, **how) for x in (torch.float64, torch.bfloat16))
    digits = -((narrow - exact).norm() / exact.norm()).log10().item()
    assert found.digits == pytest.approx(digits, abs=0.1)
    return exact.log_softmax(-1), narrow.log_softmax(-1)


def test_a_causal_model_on_lines_of_any_lengths(report):
    module, output = built("LlamaForCausalLM"), report.runs[0].output
    log_p, log_q = assert_as_in_pytorch(output, module)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
    assert output.kl_divergence == pytest.approx(kl, rel=0.3)
    each = [tokens(line) for line in LINES]
    losses = [module(x, labels=x).loss.item() for x in each]
    loss = np.average(losses, weights=[x.numel() - 1 for x in each])
    assert output.reference_perplexity == pytest.approx(np.exp(loss), rel=1e-5)
    assert [x.tensor for x in report.runs[0].outputs] == ["logits"]
    assert "Each sample is a line of 4 to 13 tokens, 31 in all." in report.assumptions


def test_padding_does_not_change_the_figures(llama, report):
    parts = [
        nnprec.analyze(f"hf:{llama}", text=x, dtype="bfloat16").runs[0].output
        for x in (LINES[2:3], LINES[:2] + LINES[3:])
    ]
    kl = np.average([x.kl_divergence for x in parts], weights=[13, 18])
    assert report.runs[0].output.kl_divergence == pytest.approx(kl, rel=0.01)


def test_padding_sets_no_static_scale(folder):
    """The pad token is made to stand out. Only beside the long line is there any padding."""
    module = built("LlamaForCausalLM")
    module.model.embed_tokens.weight.data[0, 0] = 100
    module.config.pad_token_id = 0
    (other := folder / "other.txt").write_text("a cat")

    def loss(*lines):
        options = {"text": lines, "calibration": other, "dtype": "int8"}
        kl = nnprec.analyze(name, **options).runs[0].output.kl_divergence
        return kl * sum(tokens(line).numel() for line in lines)

    name, short, long = saved(module, folder), "a dog", "a dog sat"
    assert loss(short, long) == pytest.approx(loss(short) + loss(long), rel=1e-3)


def test_a_classifier_with_no_pad_token_reads_each_line_s_last_token(tmp_path):
    saved(built("LlamaForSequenceClassification", num_labels=8), tmp_path)
    module = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path)
    outputs = real(module, torch.float32).float()
    assert nnprec.verify(module, text=LINES, dtype="float32", outputs=outputs).passed
    assert module.config.pad_token_id is None


def test_an_encoder_decoder_scores_no_padding(tmp_path):
    module = built("T5ForConditionalGeneration")
    found = nnprec.analyze(saved(module, tmp_path), text=LINES, dtype="bfloat16")
    outputs = {output.tensor: output for output in found.runs[0].outputs}
    padding = len(LINES) * 13 - 31
    assert outputs["logits"].left_out["padding"] == padding * len(WORDS)
    assert [*outputs] == ["logits"]
    assert_as_in_pytorch(outputs["logits"], module, inputs=lambda x: {"input_ids": x, "labels": x})
    assert any("The decoder was given the same text" in line for line in found.assumptions)
    deployed = copy.deepcopy(module).bfloat16()
    assert nnprec.verify(f"hf:{tmp_path}", text=LINES, dtype="bfloat16", outputs=deployed).passed


def test_a_decoder_given_no_tokens_gets_its_start_token():
    module, data = built("T5ForConditionalGeneration"), tokens(LINES[0])
    with torch.no_grad():
        outputs = module(data, decoder_input_ids=torch.tensor([[0]])).logits
    found = nnprec.verify(module, data=data, dtype="float32", outputs=outputs)
    assert found.passed and any("only its start token" in line for line in found.assumptions)


def test_a_bare_encoder_gives_embeddings_and_seeds_what_is_missing(tmp_path):
    name = saved(built("BertForMaskedLM"), tmp_path)
    edit_config(tmp_path, architectures=["BertModel"])
    state = torch.get_rng_state()
    first, again = (nnprec.analyze(name, dtype="float16") for _ in range(2))
    assert first == again and torch.equal(state, torch.get_rng_state())
    assert [0.999 < output.cosine < 1 for output in first.runs[0].outputs] == [True, True]
    notes = " ".join(first.assumptions)
    assert "drawn from the seed: pooler.dense.bias" in notes and "No text was given" in notes


def test_an_image_model_as_a_module_takes_arrays():
    module, images = built("ViTForImageClassification"), torch.randn(3, 3, 8, 8)
    run = nnprec.analyze(module, data={"pixel_values": images}, dtype="float16").runs[0]
    assert run.output.kl_divergence > 0 and run.output.perplexity is None
    with pytest.raises(UserError, match="takes 'pixel_values', and not text"):
        nnprec.analyze(module, text=LINES)


def test_pieces_long_lines_and_the_first_samples(llama):
    model = loaded(llama, text=LINES[:2], tokens=5)
    assert rows(model) == ["<s> the cat sat </s>", "<s> on the mat </s>", "<s> a dog </s>"]
    model = loaded(llama, text=["cat " * 30, "dog", "mat"], samples=2)
    assert rows(model) == [f"<s> {'cat ' * (LONGEST - 2)}</s>", "<s> dog </s>"]
    assert "1 line was cut to the model's length of 16 tokens." in model.assumptions
    assert model.tokens == "input_ids"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (path := tmp_path / "x.txt").write_bytes(" \r\n\r\n".join(["", *LINES, ""]).encode(encoding))
    assert read_lines(path, "") == LINES


def test_a_baseline_knows_its_text(llama, report, tmp_path):
    (tmp_path / "x.txt").write_text("\n".join(LINES), encoding="utf-8")
    (tmp_path / "x.yaml").write_text(f"module: hf:{llama}\ninput: {{text: x.txt}}")
    options = {"dtype": "bfloat16", "baseline": report}
    assert nnprec.check(tmp_path / "x.yaml", **options).passed
    with pytest.raises(UserError, match="other samples"):
        nnprec.check(tmp_path / "x.yaml", text=LINES[::-1], **options)


def test_a_verdict_asks_for_text(llama):
    for command in (nnprec.check, nnprec.plan, nnprec.compare):
        with pytest.raises(UserError, match="give some with --text"):
            command(f"hf:{llama}", dtype="float32", min_digits=1)


def test_weights_keep_their_values_whatever_the_configuration_says(folder):
    weights = load_file(folder / "model.safetensors")
    weights = {name: x.bfloat16() for name, x in weights.items()}
    weights["model.norm.weight"] = norm = torch.full((16,), 1.001)
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, dtype="float16", attn_implementation="someone/kernel")
    (node,) = (x for x in loaded(folder).graph.nodes if x.attrs.get("name") == "model.norm.weight")
    assert np.array_equal(node.value, norm)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "is quantised by 'hqq'"),
        ({"architectures": ["Novel"]}, "no model class 'Novel'"),
        ({"architectures": ["Novel"], "auto_map": {"AutoModel": "own.Novel"}}, "never runs"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Novel"}}, "never runs"),
        ({"intermediate_size": 8}, r"has the shape \[16, 32\], but config.json makes it \[16, 8\]"),
    ],
)
def test_checkpoints_that_are_refused(folder, keys, message):
    edit_config(folder, **keys)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match=message):
        loaded(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "no config.json"),
        ("*.safetensors", "cannot be loaded"),
        ("tok*", "tokenizer"),
    ],
)
def test_a_folder_that_lacks_a_file(folder, pattern, message):
    for file in folder.glob(pattern):
        file.unlink()
    with pytest.raises(UserError, match=message):
        loaded(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": LINES, "data": np.ones((1, 3), int)}, "`text` or `data`, not both"),
        ({"text": [" ", ""]}, "there is no text"),
        ({"text": [3]}, "a list of strings"),
        ({"text": LINES, "samples": 5}, "the text given has 4"),
        ({"text": LINES, "tokens": 17}, "at most 16 tokens"),
        ({"text": LINES, "tokens": 2}, "no room for text"),
        ({"data": np.array([[1, 99]])}, "takes indices from 0 to 12"),
        ({"data": "prompts.txt"}, "give text with --text"),
    ],
)
def test_bad_text(llama, options, message):
    with pytest.raises(UserError, match=message):
        nnprec.analyze(f"hf:{llama}", **options)


def test_text_needs_a_tokenizer():
    network = {"input": {"shape": 4}, "layers": ["tanh"]}
    for model in (network, torch.nn.Tanh(), built("LlamaForCausalLM")):
        with pytest.raises(UserError, match="has no tokenizer"):
            nnprec.analyze(model, text=LINES)


def test_a_model_that_cannot_be_had(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, message in (("nobody/nothing", "the Hub did not send"), ("a/b/c", "no such folder")):
        with pytest.raises(UserError, match=message):
            nnprec.analyze(f"hf:{name}")
    monkeypatch.setattr("nnprec.errors.find_spec", lambda name: name == "torch" or None)
    with pytest.raises(UserError, match="Hugging Face models needs the torch extra"):
        nnprec.analyze("hf:nobody/nothing")


def test_the_command_is_quiet_and_overwrites_no_input(folder, capfd):
    (text := folder / "prompts.md").write_text(LINES[1])
    line = ["analyze", f"hf:{folder}", "--text", str(text), "--dtype", "float32", "--report"]
    for name, status in (("config.json", 2), ("prompts.md", 2), ("report.json", 0)):
        (folder / "report.json").touch()
        before = (folder / name).read_bytes()
        with pytest.raises(SystemExit) as ended:
            main([*line, str(folder / name)])
        assert ended.value.code == status
        assert ((folder / name).read_bytes() == before) == bool(status)
        assert len(capfd.readouterr().err.splitlines()) == bool(status)


def test_loading_leaves_a_gpus_seed_alone(llama, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    loaded(llama, text=LINES)
    assert not seeds
