"""Quantised checkpoints and modules, against their libraries and against codes packed by hand."""

import copy
import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("compressed_tensors")

from safetensors.torch import load_file, save_file  # noqa: E402

import nnprec  # noqa: E402
from nnprec.config.file import HubName  # noqa: E402
from nnprec.errors import UserError  # noqa: E402
from nnprec.frontends.torch.huggingface.hub import load_hub  # noqa: E402
from tests.frontends.torch.gguf_files import tiny  # noqa: E402
from tests.frontends.torch.quantised import compress, kl  # noqa: E402

TOKENS = np.random.default_rng(0).integers(320, size=(4, 16))
DATA = {"input_ids": TOKENS}
GROUP = 16
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(codes, bits):
    """Each row's codes as one long number, the first the least, in words of 32 bits."""
    numbers = (sum(int(x) << (bits * i) for i, x in enumerate(row)) for row in codes)
    data = b"".join(x.to_bytes(codes.shape[1] * bits // 8, "little") for x in numbers)
    return torch.from_numpy(np.frombuffer(data, "<i4").reshape(len(codes), -1).copy())


def packed(module, folder, method, bits=4, shuffled=False, **keys):
    """Saves it as AutoGPTQ or AutoAWQ would, and gives the dequantised module."""
    module.save_pretrained(folder)
    state, result = load_file(folder / "model.safetensors"), copy.deepcopy(module)
    for path, layer in result.named_modules():
        is_linear = isinstance(layer, torch.nn.Linear)
        if path == "lm_head" or not (is_linear or type(layer).__name__ == "Conv1D"):
            continue
        weight = layer.weight.T if is_linear else layer.weight
        groups = (torch.randperm if shuffled else torch.arange)(len(weight)) // GROUP
        parts = torch.stack([weight[groups == x] for x in groups.unique()])
        scales = ((parts.amax(1) - parts.amin(1)) / (2**bits - 1)).half().float()
        zeros = (-parts.amin(1) / scales).round().clamp(0, 2**bits - 1)
        codes = ((weight / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
        weight.copy_((codes - zeros[groups]) * scales[groups])
        if method == "awq":
            order = torch.arange(codes.shape[1]).view(-1, 8)[:, AWQ_ORDER].ravel()
            own = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
        else:
            stored = (zeros if "checkpoint_format" in keys else zeros - 1) % 2**bits
            own = {"qweight": words(codes.T, bits).T, "qzeros": words(stored, bits)}
            own["g_idx"] = groups.int()
        del state[f"{path}.weight"]
        state |= {
            f"{path}.{x}": y.contiguous() for x, y in (own | {"scales": scales.half()}).items()
        }
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    configure(folder, quant_method=method, bits=bits, group_size=GROUP, **keys)
    return result


def configure(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | keys
    (folder / "config.json").write_text(json.dumps(config))


def loaded(folder):
    return load_hub(HubName(str(folder)), 0)[0].function


@pytest.mark.parametrize(("kind", "method", "keys"), [
    ("llama", "gptq", {"shuffled": True}),
    ("llama", "gptq", {"bits": 3}),
    ("llama", "gptq", {"bits": 8, "checkpoint_format": "gptq_v2"}),
    ("gpt2", "gptq", {"bits": 2}),
    ("llama", "awq", {"version": "GEMM"}),
])  # fmt: skip
def test_packed_codes_give_their_weights(tmp_path, kind, method, keys):
    expected = packed(tiny(kind, 64), tmp_path, method, **keys)
    torch.testing.assert_close(loaded(tmp_path).state_dict(), expected.state_dict())


def test_a_checkpoint_runs_in_its_own_dtype_and_a_zero_point_that_is_off_is_named(tmp_path):
    module = tiny().half()
    expected = packed(module, tmp_path, "gptq")
    run = nnprec.analyze(f"hf:{tmp_path}", original=module, data=DATA).runs[0]
    assert run.precision["storage"] == "float16"
    assert run.output.kl_divergence == pytest.approx(kl(module, expected, TOKENS), rel=0.02)
    assert {(x.type, x.fault) for x in run.tensors} == {("int4/16", None), ("float16", None)}
    configure(tmp_path, checkpoint_format="gptq_v2")
    run = nnprec.analyze(f"hf:{tmp_path}", original=module, data=DATA).runs[0]
    assert {x.fault.kind for x in run.tensors if x.type == "int4/16"} == {"shifted"}


@pytest.mark.parametrize(("change", "said"), [
    (lambda x: x.pop("model.layers.0.mlp.up_proj.scales"), "scales"),
    (lambda x: x.pop("model.norm.weight"), "lacks model.norm.weight"),
    (lambda x: x.update({"model.act.scales": torch.ones(3)}), "applies model.act.scales"),
])  # fmt: skip
def test_a_tensor_that_is_missing_or_unknown_is_refused(tmp_path, change, said):
    packed(tiny(), tmp_path, "awq")
    change(state := load_file(tmp_path / "model.safetensors"))
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=said):
        loaded(tmp_path)


@pytest.mark.parametrize("named", [None, -1, 3, "16"])
def test_the_scales_give_the_size_of_a_group(tmp_path, named):
    expected = packed(tiny(), tmp_path, "awq")
    configure(tmp_path, group_size=named)
    torch.testing.assert_close(loaded(tmp_path).state_dict(), expected.state_dict())


@pytest.mark.parametrize(("part", "change", "said"), [
    ("g_idx", lambda x: x[:1], "`g_idx` must give each of 32 inputs"),
    ("g_idx", lambda x: -x, "`g_idx` must give each of 32 inputs"),
    ("qweight", lambda x: x.float(), "`qweight` must be a matrix of int32"),
    ("qweight", lambda x: x[:, :1], "are for different outputs"),
    ("scales", lambda x: x[:1], "`qzeros` do not fit its `scales`"),
])  # fmt: skip
def test_a_layer_whose_parts_do_not_fit_is_named(tmp_path, part, change, said):
    packed(tiny(), tmp_path, "gptq")
    state, name = load_file(tmp_path / "model.safetensors"), f"model.layers.0.mlp.up_proj.{part}"
    save_file(state | {name: change(state[name]).contiguous()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"up_proj' cannot be read: .*{said}"):
        loaded(tmp_path)


@pytest.mark.parametrize(("keys", "said"), [
    ({"version": "gemv"}, "layout 'gemv'"),
    ({"kv_cache_scheme": {"num_bits": 8}}, "scales for its cache"),
    ({"transform_config": {"config_groups": {}}}, "rotates"),
])  # fmt: skip
def test_what_would_not_be_followed_is_refused(tmp_path, keys, said):
    packed(tiny(), tmp_path, "awq", **keys)
    with pytest.raises(UserError, match=said):
        loaded(tmp_path)


def test_a_compressed_tensors_module_is_judged_as_its_checkpoint_and_left_as_it_was(tmp_path):
    module = tiny()
    live = compress(copy.deepcopy(module), "W4A16_ASYM", group=GROUP)
    compress(copy.deepcopy(module), "W4A16_ASYM", tmp_path, GROUP)
    real = kl(module, live, TOKENS)
    for source in (live, f"hf:{tmp_path}"):
        run = nnprec.analyze(source, original=module, data=DATA).runs[0]
        assert run.output.kl_divergence == pytest.approx(real, rel=1e-3)
    assert kl(module, live, TOKENS) == real


def test_activations_are_quantised_as_the_checkpoint_says():
    module = tiny()
    live = compress(copy.deepcopy(module), "W8A8")
    run = nnprec.analyze(live, original=module, data=DATA).runs[0]
    assert run.output.kl_divergence == pytest.approx(kl(module, live, TOKENS), rel=0.1)
    assert sum(x.share for x in run.sources if x.source == "operands") > 0.3


@pytest.mark.parametrize(("scheme", "ignore", "said"), [
    ("FP8", ["lm_head"], "float8 with stored scales"),
    ("W8A8", ["lm_head", "re:.*down_proj"], "in only some of its layers"),
])  # fmt: skip
def test_activations_that_cannot_be_followed_are_refused(scheme, ignore, said):
    live = compress(tiny(), scheme, ignore=ignore)
    with pytest.raises(UserError, match=said):
        nnprec.analyze(live, dtype="float32", data=DATA)


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_any_module_with_a_librarys_layers_is_read(library):
    package = pytest.importorskip(library)
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    live, x = copy.deepcopy(module), torch.randn(32, 64)
    if library == "torchao":
        package.quantize_(live, package.quantization.Int8WeightOnlyConfig())
    else:
        live[0] = package.nn.Linear4bit(64, 64, quant_type="nf4")
        live[0].load_state_dict(module[0].state_dict())
        live.to("cpu")
    run = nnprec.analyze(live, original=module, data=x).runs[0]
    with torch.no_grad():
        error = float((live(x) - module(x)).norm() / module(x).norm())
    assert run.output.digits == pytest.approx(-np.log10(error), abs=0.01)
    assert run.tensors and not any(tensor.fault for tensor in run.tensors)
    with pytest.raises(UserError, match="needs the original"):
        nnprec.check(live, dtype="float32", data=x)
