"""Right and wrong kernels in NumPy, with float32 accumulators. They share no code with ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes  # noqa: F401 (NumPy learns bfloat16 from it)
import numpy as np
import torch
from torch.nn import functional

DTYPES = ("float32", "float16", "bfloat16")
F32 = np.float32
EPS = 1e-6


@dataclass
class Problem:
    function: Callable
    inputs: tuple
    right: dict  # each kernel's result, by its name
    wrong: dict

    def exact(self):
        return self.function(*(x.double() for x in self.inputs))


def rounded(x, dtype):
    if dtype == "tf32":
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(F32)
    return x.astype(dtype).astype(F32)


def running(terms, accumulator="float32"):
    """Along the first axis, one term after another."""
    total = F32(0)
    for term in terms:
        total = rounded(np.asarray(total + term), accumulator)
    return total


def tiles(length):
    size = min(64, length // 4)
    return [slice(start, start + size) for start in range(0, length, size)]


def sums(x, accumulator="float32"):
    """Over the last axis in sequence, which is kept."""
    return running(x.T, accumulator)[:, None]


def tiled_sums(x):
    return running(x[:, tile].sum(1, keepdims=True) for tile in tiles(x.shape[1]))


def matmul(random, length, dtype):
    a, b = (rounded(random.standard_normal(x, F32), dtype) for x in ((16, length), (length, 24)))
    products = [a[:, tile] @ b[tile] for tile in tiles(length)]
    terms = [np.outer(column, row) for column, row in zip(a.T, b, strict=True)]
    right = {
        "sequential": running(terms),
        "blocked": running(products),
        "split": running(running(terms[part::4]) for part in range(4)),
    }
    wrong = {
        "The last term dropped": a[:, :-1] @ b[:-1],
        "The last tile dropped": running(products[:-1]),
        "A 16-bit accumulator": running(terms, narrow(dtype)),
    }
    if dtype == "float32":
        wrong["tf32 for float32"] = rounded(a, "tf32") @ rounded(b, "tf32")
    return torch.matmul, (a, b), right, wrong


def softmax(random, length, dtype):
    x = rounded(2 * random.standard_normal((8, length), F32), dtype)
    powers = np.exp(x - x.max(1, keepdims=True))
    top, total = F32(-np.inf), F32(0)
    for tile in tiles(length):
        before, top = top, np.maximum(top, x[:, tile].max(1, keepdims=True))
        total = total * np.exp(before - top) + np.exp(x[:, tile] - top).sum(1, keepdims=True)
    right = {
        "sequential": powers / sums(powers),
        "blocked": powers * (1 / tiled_sums(powers)),
        "online": np.exp(x - top) / total,
    }
    wrong = {
        "The last term dropped": powers / sums(powers[:, :-1]),
        "The last tile dropped": powers / sums(powers[:, : tiles(length)[-1].start]),
        "A 16-bit accumulator": powers / sums(powers, narrow(dtype)),
    }
    return partial(torch.softmax, dim=-1), (x,), right, wrong


def norm(centred, random, length, dtype):
    x = rounded(F32(0.02) * random.standard_normal((8, length), F32) + F32(0.005), dtype)
    weight = rounded(random.uniform(0.5, 1.5, length).astype(F32), dtype)

    def kernel(total, eps=EPS, count=length):
        h = x - total(x) / F32(length) if centred else x
        return h * (1 / np.sqrt(total(h * h) / F32(count) + F32(eps))) * weight

    right = {"sequential": kernel(sums), "blocked": kernel(tiled_sums)}
    if centred:
        mean = tiled_sums(x) / F32(length)
        variance = tiled_sums(x * x) / F32(length) - mean * mean
        right["one pass"] = (x - mean) / np.sqrt(variance + F32(EPS)) * weight
    else:  # as Hugging Face has it
        right["rounded twice"] = rounded(x / np.sqrt(sums(x * x) / length + EPS), dtype) * weight
    wrong = {
        "The last term dropped": kernel(lambda h: sums(h[:, :-1])),
        "The last tile dropped": kernel(lambda h: sums(h[:, : tiles(length)[-1].start])),
        "A 16-bit accumulator": kernel(partial(sums, accumulator=narrow(dtype))),
        "A wrong epsilon": kernel(tiled_sums, eps=10 * EPS),
        "A variance over n - 1": kernel(tiled_sums, count=length - 1),
    }
    function = functional.layer_norm if centred else functional.rms_norm
    return lambda x, weight: function(x, (length,), weight, eps=EPS), (x, weight), right, wrong


def attention(random, length, dtype):
    shapes = (8, 32), (length, 32), (length, 32)
    q, k, v = (rounded(random.standard_normal(shape, F32), dtype) for shape in shapes)
    scale, every = F32(32**-0.5), tiles(length)

    def partial_result(own, keys=k, scale=scale, accumulator="float32", rescale=True, q=q):
        top, total, y = F32(-np.inf), F32(0), F32(0)
        for tile in own:
            scores = q @ keys[tile].T * scale
            before, top = top, np.maximum(top, scores.max(1, keepdims=True))
            powers, decay = np.exp(scores - top), np.exp(before - top)
            total = total * decay + powers.sum(1, keepdims=True)
            y = rounded(
                y * (decay if rescale else 1) + rounded(powers, dtype) @ v[tile], accumulator
            )
        return top, total, y

    def flash(own=every, **options):
        _, total, y = partial_result(own, **options)
        return y / total

    tops, totals, ys = map(
        np.array, zip(*(partial_result(every[i::4]) for i in range(4)), strict=True)
    )
    shares = np.exp(tops - tops.max(0))
    powers = np.exp((scores := q @ k.T * scale) - scores.max(1, keepdims=True))
    weights = rounded(powers / sums(powers), dtype)
    right = {
        "sequential": running(map(np.outer, weights.T, v)),
        "online": flash(),
        "split": (shares * ys).sum(0) / (shares * totals).sum(0),
    }
    wrong = {
        "The last term dropped": flash([*every[:-1], slice(every[-1].start, length - 1)]),
        "The last tile dropped": flash(every[:-1]),
        "A 16-bit accumulator": flash(accumulator=narrow(dtype)),
        "A scale of 1 / sqrt(d - 1)": flash(scale=F32(31**-0.5)),
        "An online sum not rescaled": flash(rescale=False),
    }
    if dtype == "float32":
        wrong["tf32 for float32"] = flash(q=rounded(q, "tf32"), keys=rounded(k, "tf32"))
    inputs = tuple(x[None, None] for x in (q, k, v))
    return functional.scaled_dot_product_attention, inputs, right, wrong


KERNELS = {
    "matmul": matmul,
    "softmax": softmax,
    "layer norm": partial(norm, True),
    "RMS norm": partial(norm, False),
    "attention": attention,
}


def narrow(dtype):
    return "float16" if dtype == "float32" else dtype


def problem(kernel, length, dtype, seed):
    random = np.random.default_rng([seed, length])
    function, arrays, right, wrong = KERNELS[kernel](random, length, dtype)
    inputs = tuple(torch.tensor(x).to(getattr(torch, dtype)) for x in arrays)
    own = function(*inputs)
    y = right["sequential"]
    wrong["A result 1% too large"] = y * F32(1.01)
    # A value of the median size, which changes by half.
    wrong["One wrong value"] = y * np.where(abs(y) == np.sort(abs(y), None)[y.size // 2], 1.5, 1)
    right, wrong = (
        {name: torch.tensor(x).to(own.dtype).reshape(own.shape) for name, x in each.items()}
        for each in (right, wrong)
    )
    return Problem(function, inputs, {"PyTorch": own, **right}, wrong)


def above_noise(case):
    """The wrong kernels with 3 times the error of the worst right one, or 10 times at one value."""
    exact = case.exact()

    def errors(y):
        error = (y.double() - exact).nan_to_num(torch.inf)
        return np.array([error.norm(), error.abs().max()])

    limits = np.max([*map(errors, case.right.values())], 0) * (3, 10)
    return {name: y for name, y in case.wrong.items() if (errors(y) > limits).any()}
