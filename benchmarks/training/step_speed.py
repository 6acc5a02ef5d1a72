"""A passing `check --gradients` of SmolLM2-135M, beside PyTorch's forward and backward pass.

Both are CPU times on one thread, from a loaded model. `python -m benchmarks.training.step_speed`
also prints the process's peak memory, whose goal is 4 GB.
"""

import os
import resource
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nnprec
from benchmarks.timing import Row

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, TOKENS = 4, 64
GOAL = 6.0  # at most this many times the peer's time


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def rows():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    text = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(NAME)(text).input_ids[: SAMPLES * TOKENS]
    tokens = torch.tensor(ids).reshape(SAMPLES, TOKENS)

    def check():
        options = {"gradients": True, "dtype": "bfloat16", "min_digits": 0.3}
        assert nnprec.check(model, data={"input_ids": tokens}, **options).passed

    def step():
        model.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()

    with patch.dict(os.environ, NNPREC_THREADS="1"):
        ours = cpu_seconds(check)
    peer = min(cpu_seconds(step) for _ in range(3))
    return [Row("check --gradients of SmolLM2, 4 x 64 tokens", ours, "PyTorch", peer, 1 / GOAL)]


if __name__ == "__main__":
    print(*rows())
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB at the peak")
