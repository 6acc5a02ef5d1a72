"""Small language models, and their figures by formulas that share no code with nnprec."""

import mpmath
import numpy as np

import nnprec
from tests.frontends.onnx.building import normal, parse, save

VOCABULARY, WIDTH, LENGTH = 23, 8, 6
CAUSAL, TWO_WAY = np.tri(LENGTH), np.ones((LENGTH, LENGTH))


def transformer(causal=True, head=VOCABULARY, blocks=1, samples=16):
    block = [
        {"type": "attention", "name": "attention", "heads": 2, "causal": causal},
        {"type": "dense", "name": "up", "units": 16, "activation": "gelu"},
        {"type": "dense", "name": "down", "units": WIDTH},
        {"type": "add", "name": "sum", "inputs": ["input", "down"]},
    ]
    layers = [
        {"type": "embedding", "name": "embed", "vocabulary": VOCABULARY, "width": WIDTH},
        {"type": "repeat", "name": "block", "times": blocks, "layers": block},
        {"type": "dense", "name": "head", "units": head},
    ]
    return {"input": {"shape": [LENGTH], "samples": samples}, "layers": layers}


def mixer(folder, sees=CAUSAL, batch="N"):
    """Each position averages the unpadded ones that it `sees`."""
    text = f"""(int64[{batch},6] input_ids, int64[{batch},6] attention_mask)
        => (float[{batch},6,23] logits) {{
        e = Gather(table, input_ids)  m = Cast <to = 1> (attention_mask)  u = Unsqueeze(m, last)
        live = Mul(e, u)  mixed = MatMul(sees, live)  logits = MatMul(mixed, head) }}"""
    weights = {
        "table": normal(VOCABULARY, WIDTH),
        "head": normal(WIDTH, VOCABULARY),
        "sees": np.float32(sees / sees.sum(1, keepdims=True)),
        "last": np.array([-1]),
    }
    return save(folder, parse(text, **weights))


def text(samples=10, side="right", seed=0):
    random = np.random.default_rng(seed)
    mask = np.arange(LENGTH) < random.integers(1, LENGTH, (samples, 1))
    return {
        "input_ids": random.integers(VOCABULARY, size=(samples, LENGTH)),
        "attention_mask": (mask if side == "right" else mask[:, ::-1]).astype(np.int64),
    }


def dumped(folder, model, **options):
    """The output's figures, and its reference and simulated values."""
    output = nnprec.analyze(model, dump=folder / "dump.npz", **options).runs[0].output
    with np.load(folder / "dump.npz") as arrays:
        return output, arrays[f"reference/{output.name}"], arrays[f"simulated/{output.name}"]


def probabilities(logits):
    weights = [mpmath.exp(mpmath.mpf(float(x)) - float(max(logits))) for x in logits]
    return [weight / mpmath.fsum(weights) for weight in weights]


@mpmath.workdps(80)
def kl(true, found):
    pairs = zip(probabilities(true), probabilities(found), strict=True)
    return float(mpmath.fsum(p * mpmath.log(p / q) for p, q in pairs if p > 1e-300))


def perplexity(logits, input_ids, attention_mask):
    return np.exp(surprises(logits, input_ids, attention_mask).mean())


def surprises(logits, input_ids, attention_mask):
    losses = [
        -float(mpmath.log(probabilities(row[t])[tokens[t + 1]]))
        for row, tokens, mask in zip(logits, input_ids, attention_mask, strict=True)
        for t in range(len(tokens) - 1)
        if mask[t] and mask[t + 1]
    ]
    return np.array(losses)
