"""`hf:` is the model that was saved: its class, its types, its adapter and its pooling."""

import hashlib
import http.server
import json
import threading

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import nnprec
from nnprec.config.file import HubName
from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.hub import load_hub
from tests.frontends.torch.test_hub import edit_config, loaded, rows
from tests.frontends.torch.tiny_models import LINES, built, saved, tokens

TOKENS = torch.cat([tokens("the cat sat"), tokens("a dog on")])


def module_of(folder):
    return load_hub(HubName(str(folder)), 0)[0].function


def assert_computes(model, outputs, **inputs):
    found = nnprec.verify(model, dtype="float32", outputs=outputs.detach().float(), **inputs)
    assert found.passed, found
    return " ".join(found.assumptions)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("LlamaForCausalLM", "LLaMAForCausalLM"),
        ("LlamaForCausalLM", "MistralForCausalLM"),
        ("T5ForConditionalGeneration", "T5WithLMHeadModel"),
        ("BertForMaskedLM", "AutoModelForMaskedLM"),
        ("BertForSequenceClassification", "MyBertForSequenceClassification"),
        ("BertModel", "OldBertModel"),
    ],
)
def test_a_class_name_that_is_out_of_date(tmp_path, kind, written):
    saved(built(kind), tmp_path)
    edit_config(tmp_path, architectures=[written])
    model, notes = load_hub(HubName(str(tmp_path)), 0)
    assert type(model.function).__name__ == kind
    assert notes == [f"config.json names a {written}, which was loaded as a {kind}."]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("most", "last"),
    [("bfloat16", "float32"), ("float16", "bfloat16"), ("float32", "float64"), ("float16",) * 2],
)
def test_a_bin_file_of_mixed_types(tmp_path, most, last, shards):
    module = built("BertForMaskedLM", tie_word_embeddings=False)
    module.config.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    weights = {name: x.to(getattr(torch, most)) for name, x in module.state_dict().items()}
    name = "bert.embeddings.LayerNorm.weight"
    del weights[name]
    gains = (1 + torch.rand(16, dtype=torch.float64) * 1e5 ** (most != last)).to(
        getattr(torch, last)
    )
    renamed = {name.replace("weight", "gamma"): gains}  # as the first BERTs had it
    if shards == 1:
        torch.save(weights | renamed, tmp_path / "pytorch_model.bin")
    else:
        parts = {"a.bin": weights, "b.bin": renamed}
        for file, part in parts.items():
            torch.save(part, tmp_path / file)
        index = {name: file for file, part in parts.items() for name in part}
        write_json(tmp_path / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": index})
    found = module_of(tmp_path).state_dict()
    assert all(torch.equal(found[k].double(), x.double()) for k, x in weights.items())
    assert torch.equal(found[name].double(), gains.double())
    assert (found[name].dtype == torch.float16) == (most == last)


def adapted(folder, kind, base="LlamaForCausalLM", labels=2, **keys):
    """The base model is saved in bfloat16 and its adapter in float32, as is usual."""
    peft = pytest.importorskip("peft")
    saved(built(base).bfloat16(), folder / "base")
    load = getattr(transformers, kind).from_pretrained
    module = load(str(folder / "base"), dtype=torch.float32, num_labels=labels, pad_token_id=0)
    module = peft.get_peft_model(module, peft.LoraConfig(r=2, **keys)).eval()
    for weight in filter(lambda x: x.requires_grad, module.parameters()):
        weight.data += torch.randn_like(weight) / 4
    module.save_pretrained(folder / "adapter")
    return module


@pytest.mark.parametrize("where", ["adapter", "base"])
@pytest.mark.parametrize(
    "keys", [{"task_type": "CAUSAL_LM"}, {"use_dora": True, "modules_to_save": ["lm_head"]}]
)
def test_an_adapter_alone_or_beside_its_base(tmp_path, where, keys):
    module = adapted(tmp_path, "LlamaForCausalLM", **keys)
    module.save_pretrained(tmp_path / where)
    notes = assert_computes(f"hf:{tmp_path / where}", module(TOKENS).logits, data=TOKENS)
    assert "The PEFT adapter was applied" in notes


def test_an_adapter_with_a_head_of_its_own_takes_its_base_s_tokenizer(tmp_path):
    module = adapted(tmp_path, "LlamaForSequenceClassification", labels=5, task_type="SEQ_CLS")
    logits = torch.cat([module(tokens(line)).logits for line in LINES])
    assert_computes(f"hf:{tmp_path / 'adapter'}", logits, text=LINES)


def test_a_step_trains_what_peft_does(tmp_path):
    module = adapted(tmp_path, "LlamaForCausalLM", task_type="CAUSAL_LM", modules_to_save=["norm"])
    (run,) = nnprec.analyze(
        f"hf:{tmp_path / 'adapter'}", data=TOKENS, gradients=True, dtype="float32"
    ).runs
    trained = (name for name, x in module.base_model.model.named_parameters() if x.requires_grad)
    assert {x.tensor for x in run.outputs} == {"loss", *(f"grad/{name}" for name in trained)}


def test_an_adapter_is_never_passed_over(tmp_path, monkeypatch):
    adapted(tmp_path, "LlamaForCausalLM")
    save_file(
        {"base_model.model.other.lora_A.weight": torch.ones(2, 2)},
        tmp_path / "adapter" / "adapter_model.safetensors",
    )
    with pytest.raises(UserError, match="the adapter's weights do not fit a LlamaForCausalLM"):
        module_of(tmp_path / "adapter")
    monkeypatch.setattr("nnprec.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match="a PEFT adapter needs the torch extra"):
        module_of(tmp_path / "adapter")


def sentence_folder(folder, *steps):
    kinds = ["Transformer", *(kind for kind, _ in steps)]
    listed = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", listed)
    for entry, (_, keys) in zip(listed[1:], steps, strict=True):
        write_json(folder / entry["path"] / "config.json", keys)
    return f"hf:{folder}"


def each_line(encoder):
    return [encoder(tokens(line)).last_hidden_state[0] for line in LINES]


POOLINGS = {
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "max": lambda x: x.amax(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: torch.tensor(np.average(x.detach(), 0, range(1, len(x) + 1))),
}


@pytest.mark.parametrize("kind", ["BertModel", "T5ForConditionalGeneration"])
def test_every_pooling_of_sentence_transformers(tmp_path, kind):
    saved(module := built(kind), tmp_path)
    name = sentence_folder(tmp_path, ("Pooling", {"pooling_mode": [*POOLINGS]}))
    states = each_line(module if kind == "BertModel" else module.encoder)
    pooled = torch.stack([torch.cat([pool(x) for pool in POOLINGS.values()]) for x in states])
    assert_computes(name, pooled, text=LINES)


def test_the_steps_after_pooling_and_the_cosine_of_their_result(tmp_path):
    saved(module := built("BertModel"), tmp_path)
    name = sentence_folder(
        tmp_path,
        ("Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}),
        ("Dense", {"in_features": 32, "out_features": 8, "bias": False}),
        ("Normalize", {}),
    )
    weight = torch.randn(8, 32) / 8
    save_file({"linear.weight": weight}, tmp_path / "2_Dense" / "model.safetensors")
    dense = torch.stack([weight @ torch.cat([x[0], x.mean(0)]) for x in each_line(module)]).tanh()
    assert_computes(name, dense / dense.norm(dim=1, keepdim=True), text=LINES)
    (output,) = nnprec.analyze(name, text=LINES, dtype="bfloat16").runs[0].outputs
    assert output.tensor == "sentence_embedding" and 0.99 < output.cosine < 1
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 4})
    assert rows(loaded(tmp_path, text=LINES[:1])) == ["<s> the cat </s>"]


def test_a_step_that_is_not_known_is_refused(tmp_path):
    saved(built("BertModel"), tmp_path)
    with pytest.raises(UserError, match=r"does not run step 1 of its modules\.json, '.*LSTM'"):
        nnprec.analyze(sentence_folder(tmp_path, ("LSTM", {}), ("Pooling", {})))


@pytest.mark.parametrize("length", [5, 16, 40])
def test_dynamic_rotary_tables_within_and_past_the_trained_length(tmp_path, length):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    module = built("LlamaForCausalLM", rope_parameters=rope)
    name, data = saved(module, tmp_path), torch.randint(13, (2, length))
    assert_computes(name, module(data).logits, data=data)


def test_a_timm_model_has_its_head(tmp_path):
    timm = pytest.importorskip("timm")
    module = timm.create_model("test_resnet", num_classes=7).eval()
    timm.models._hub.save_for_hf(module, tmp_path, safe_serialization=True)
    images = torch.randn(2, 3, 32, 32)
    assert_computes(f"hf:{tmp_path}", module(images), data={"pixel_values": images})


def test_a_timm_model_asks_for_its_extra(tmp_path, monkeypatch):
    write_json(tmp_path / "config.json", {"architecture": "resnet18", "pretrained_cfg": {}})
    monkeypatch.setattr("nnprec.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match="timm models needs the timm extra"):
        module_of(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub of our own, which serves a folder and answers other files with a status."""
    saved(built("LlamaForCausalLM"), folder := tmp_path / "served")
    statuses = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            status = statuses.get(file.name, 200 if file.is_file() else 404)
            content = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield statuses
        server.shutdown()


@pytest.mark.parametrize("file", ["config.json", "modules.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "cause"), [(403, "refused access"), (429, "too many requests"), (503, "answered")]
)
def test_the_hub_s_refusals_are_named(hub, file, status, cause):
    hub[file] = status
    with pytest.raises(UserError, match=f"{cause}.*HTTP {status}"):
        module_of("owner/model")


def test_a_cached_model_needs_no_hub(hub):
    first = module_of("owner/model")
    hub |= dict.fromkeys(["config.json", "modules.json", "model.safetensors"], 429)
    assert torch.equal(module_of("owner/model").lm_head.weight, first.lm_head.weight)
