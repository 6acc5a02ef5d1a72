"""Time and peak memory of `analyze` on real models with many samples, in one dtype."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.models import fetch
from benchmarks.peers import command


def shifted_photographs(count):
    (images,) = np.load(fetch("resnet18")[1]).values()
    shifted = [np.roll(images[i % 2], (7 * i, 11 * i), (1, 2)) for i in range(count)]
    return {"image": np.stack(shifted)}


def random_tokens(count, length):
    ids = np.random.default_rng(0).integers(1000, 30_000, (count, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


CASES = {
    "ResNet-18, 8 images": ("resnet18", shifted_photographs(8)),
    "ResNet-18, 64 images": ("resnet18", shifted_photographs(64)),
    "BERT-base, 32 x 128 tokens": ("bert-base", random_tokens(32, 128)),
}

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for name, (model, inputs) in CASES.items():
            np.savez(data := Path(folder, "inputs.npz"), **inputs)
            arguments = ("analyze", fetch(model)[0], "--data", data, "--dtype=float16")
            cost = command("nnprec", *arguments, prints=" keeps ")
            print(f"{name:28} {cost.seconds:7.1f} s {cost.gigabytes:5.2f} GB", flush=True)
