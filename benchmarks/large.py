"""Time and peak memory of large jobs, in one dtype. Exits with 1 if one passes its memory goal.

`python -m benchmarks.large [WORD]` runs the cases whose names hold the word.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.scaling import measured
from tests.networks import dense, repeat, skip, write

MODELS = Path(__file__).resolve().parent.parent / "build" / "models"


def real(name, inputs, folder):
    """Exported by another process, since a child's peak memory starts from its parent's."""
    if not (model := MODELS / f"{name}.onnx").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.models", name], check=True)
    np.savez(data := folder / "inputs.npz", **inputs(np.load(model.with_suffix(".npz"))))
    return [model, "--data", data]


def shifted_photographs(count, given):
    shifted = [np.roll(given["image"][i % 2], (7 * i, 11 * i), (1, 2)) for i in range(count)]
    return {"image": np.stack(shifted)}


def random_tokens(count, length, given):
    ids = np.random.default_rng(0).integers(1000, 30_000, (count, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def residual_mlp(folder, blocks=9, width=4096):
    """One matrix serves for all, so that this process stays small."""
    weight = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    weight = weight.astype(ml_dtypes.bfloat16)
    names = [f"block.{i}.{name}.weight" for i in range(blocks) for name in ("up", "down")]
    save_file(dict.fromkeys(names, weight), folder / "weights.safetensors")
    block = dense(width, "gelu", name="up", bias=False), dense(width, name="down", bias=False)
    path = write(folder, [repeat(blocks, *block, skip("down"))], shape=width)
    return [path, "--weights", folder / "weights.safetensors", "--samples", "64"]


def llama(folder, width=2048, hidden=5632, vocabulary=32_000):
    """TinyLlama's sizes, with 19 blocks since every head has keys and values of its own."""
    block = [
        "rms_norm",
        {"type": "attention", "name": "attn", "heads": 32, "causal": True, "bias": False},
        {**skip("attn"), "name": "mixed"},
        {"type": "rms_norm", "name": "norm"},
        dense(hidden, "silu", name="gate", bias=False),
        dense(hidden, name="up", inputs=["norm"], bias=False),
        {"type": "mul", "inputs": ["gate.silu", "up"]},
        dense(width, name="down", bias=False),
        {"type": "add", "inputs": ["mixed", "down"]},
    ]
    embedding = {"type": "embedding", "vocabulary": vocabulary, "width": width}
    layers = [embedding, repeat(19, *block), "rms_norm", dense(vocabulary, bias=False)]
    return [write(folder, layers, shape=256), "--samples", "1"]


def llama_checkpoint(folder, blocks=32):
    """Llama 2 7B's sizes, in bfloat16. Each block has a file, and all have the same weights."""
    width, hidden, vocabulary, random = 4096, 11_008, 32_000, np.random.default_rng(0)

    def drawn(rows, terms):
        values = random.standard_normal((rows, terms), np.float32) / terms**0.5
        return values.astype(ml_dtypes.bfloat16)

    ones = np.ones(width, ml_dtypes.bfloat16)
    block = {f"self_attn.{name}_proj": drawn(width, width) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": drawn(hidden, width) for name in ("gate", "up")}
    block |= {"mlp.down_proj": drawn(width, hidden)}
    block |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    ends = {name: drawn(vocabulary, width) for name in ("model.embed_tokens", "lm_head")}
    shards = [{f"model.layers.{i}.{name}": x for name, x in block.items()} for i in range(blocks)]
    files = {}
    for number, shard in enumerate([*shards, {**ends, "model.norm": ones}]):
        tensors, file = {f"{name}.weight": x for name, x in shard.items()}, f"{number}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))
    np.savez(data := folder / "inputs.npz", **random_tokens(1, 256, None))
    return [f"hf:{folder}", "--data", data]


def long_context(length, folder):
    (text := folder / "text.txt").write_text(" ".join(" ".join(topics.values()).split()), "utf-8")
    return [f"hf:{SMOLLM2}", "--text", text, "--samples", "1", "--tokens", str(length)]


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Among 8,192 positions, the worst keeps under a digit.
GATE = "check --dtype bfloat16 --budget max_kl=0.05"
HALF, BRAIN = "analyze --dtype float16", "analyze --dtype bfloat16"
SMOL = partial(real, "smollm2", partial(random_tokens, 4, 64))

# The command, what makes its model and data, and the goal in GB.
CASES = {
    "ResNet-18, 8 images": (HALF, partial(real, "resnet18", partial(shifted_photographs, 8)), None),
    "ResNet-18, 64 images": (
        HALF,
        partial(real, "resnet18", partial(shifted_photographs, 64)),
        None,
    ),
    "whisper-tiny's encoder, one clip": (HALF, partial(real, "whisper-tiny", dict), 2.5),
    "A residual MLP of 302M parameters": (BRAIN, residual_mlp, 2),
    "SmolLM2-135M, 4 x 64 tokens": (BRAIN, SMOL, 2.5),
    "SmolLM2-135M in float16, which breaks": (HALF, SMOL, 2.5),
    "SmolLM2-135M, plan": ("plan --min-digits 2", SMOL, 2.5),
    "SmolLM2-135M, 4,096 tokens": (GATE, partial(long_context, 4096), 4),
    "SmolLM2-135M, 8,192 tokens": (GATE, partial(long_context, 8192), 5),
    "BERT-base, 32 x 128 tokens": (
        HALF,
        partial(real, "bert-base", partial(random_tokens, 32, 128)),
        2,
    ),
    "Llama-shaped, 1.1B drawn parameters": (BRAIN, llama, 6),
}

if __name__ == "__main__":
    missed = False
    for name, (command, arguments, goal) in CASES.items():
        if "".join(sys.argv[1:]) in name:
            with TemporaryDirectory() as folder:
                seconds, megabytes = measured([*command.split(), *arguments(Path(folder))])
            gigabytes = megabytes * 2**20 / 1e9
            missed |= bool(goal) and gigabytes > goal
            print(f"{name:40} {seconds:7.1f} s {gigabytes:5.2f} GB, goal {goal}", flush=True)
    sys.exit(missed)
