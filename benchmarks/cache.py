"""The KL divergence that each `kv_cache` costs a language model, against plain PyTorch's.

python -m benchmarks.cache TEXT_FILE [MODEL] [--dtype bfloat16] [--samples 4] [--tokens 128]
"""

import argparse
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nnprec
from tests.narrow_cache import FORMATS, divergence, logits

TOLERANCE = 0.2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    count = options.samples * options.tokens
    text = options.text.read_text(encoding="utf-8")[: 20 * count]
    ids = AutoTokenizer.from_pretrained(options.model)(text).input_ids
    tokens = torch.tensor(ids[:count]).reshape(options.samples, -1)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    runs = nnprec.compare(
        model,
        data={"input_ids": tokens},
        dtype=options.dtype,
        vary={"precision.kv_cache": [*FORMATS]},
    ).runs

    true, narrow = logits(model, tokens), deepcopy(model).to(getattr(torch, options.dtype))
    print(f"{'kv_cache':14} {'nnprec':>9} {'PyTorch':>9} {'ratio':>6} {'bytes a token':>14}")
    ratios = []
    for name, run in zip(FORMATS, runs, strict=True):
        ours, theirs = (
            run.output.kl_divergence,
            divergence(true, logits(narrow, tokens, name, name)),
        )
        if theirs:
            ratios.append(ours / theirs)
            print(f"{name:14} {ours:9.5f} {theirs:9.5f} {ratios[-1]:6.2f} {run.cache_bytes:14,.0f}")
    return any(abs(ratio - 1) > TOLERANCE for ratio in ratios)


if __name__ == "__main__":
    raise SystemExit(main())
