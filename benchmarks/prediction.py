"""Predicting ten dtypes against measuring them too."""

from collections.abc import Iterator

import numpy as np

import nnprec
from benchmarks.models import fetch
from benchmarks.timing import Row, fastest

DTYPES = "float32,tf32,float16,bfloat16,int8,fp8,mxfp8,mxfp6,nvfp4,w4a16"
SAMPLES = 256


def rows() -> Iterator[Row]:
    path, data = fetch("minilm")
    given, random = np.load(data), np.random.default_rng(0)
    inputs = {name: np.resize(x, (SAMPLES, *x.shape[1:])) for name, x in given.items()}
    words = inputs["input_ids"][:, 1:]
    words[words > 999] = random.permutation(words[words > 999])  # so that no sentence repeats

    def timed(measure):
        return fastest(lambda: nnprec.analyze(path, data=inputs, dtype=DTYPES, measure=measure), 1)

    name = f"Predicting ten dtypes, MiniLM, {SAMPLES} samples"
    yield Row(name, timed(False)[0], "measuring them", timed(True)[0], 3)
