"""Right and wrong kernels in NumPy, with float32 accumulators. They share no code with ours."""

import math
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
    rounds_terms: bool  # to the dtype, so that its small sums err as much as its large ones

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
    unfused = np.exp(rounded(q @ k.T, dtype) * scale - scores.max(1, keepdims=True))
    weights = rounded(powers / sums(powers), dtype)
    right = {
        "sequential": running(map(np.outer, weights.T, v)),
        "online": flash(),
        "unfused": rounded(unfused / sums(unfused), dtype) @ v,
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


def row_sums(random, length, dtype):
    """The rows' sizes span six decades, or three in float16."""
    scales = np.logspace(-3, 0 if dtype == "float16" else 3, 24, dtype=F32)[:, None]
    x = rounded(random.standard_normal((24, length), F32) * scales, dtype)
    right = {"sequential": sums(x), "reversed": sums(x[:, ::-1]), "blocked": tiled_sums(x)}
    wrong = {"The last term dropped": sums(x[:, :-1])}
    return partial(torch.sum, dim=1), (x,), right, wrong


def dense_relu(random, length, dtype):
    shapes = (16, length), (24, length), (24,)
    x, w, b = (rounded(random.standard_normal(shape, F32), dtype) for shape in shapes)
    product = running(x[:, tile] @ w.T[tile] for tile in tiles(length))
    right = {
        "sequential": running([b, *map(np.outer, x.T, w.T)]).clip(0),
        "blocked": (product + b).clip(0),
        "rounded before the bias": (rounded(product, dtype) + b).clip(0),
    }
    wrong = {"A leak": np.maximum(product + b, F32(1e-4) * (product + b))}
    return lambda x, w, b: functional.linear(x, w, b).relu(), (x, w, b), right, wrong


def causal_softmax(random, length, dtype):
    x = rounded(4 * random.standard_normal((16, length), F32), dtype)
    seen = np.arange(length) < np.linspace(1, length, 16)[:, None]
    powers = np.exp(np.where(seen, x, -np.inf) - np.where(seen, x, -np.inf).max(1, keepdims=True))
    right = {
        "sequential": powers / sums(powers),
        "blocked": powers * (1 / tiled_sums(powers)),
        "unshifted": np.exp(x) * seen / tiled_sums(np.exp(x) * seen),
    }
    wrong = {"A leak": np.where(seen, powers / sums(powers), F32(3e-5))}
    mask = np.where(seen, 0, -np.inf).astype(F32)
    return lambda x, mask: (x + mask).softmax(1), (x, mask), right, wrong


KERNELS = {
    "matmul": matmul,
    "softmax": softmax,
    "layer norm": partial(norm, True),
    "RMS norm": partial(norm, False),
    "attention": attention,
    "row sums": row_sums,
    "dense and ReLU": dense_relu,
    "causal softmax": causal_softmax,
}


def erf(x):
    return np.vectorize(math.erf)(x).astype(F32)


def polynomial_erf(x):
    """Formula 7.1.26 of Abramowitz and Stegun, as vector kernels have it."""
    t = 1 / (1 + F32(0.3275911) * abs(x))
    terms = F32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0])
    return np.sign(x) * (1 - np.polyval(terms, t) * np.exp(-x * x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x, cubic=0.044715):
    return x / 2 * (1 + np.tanh(F32(math.sqrt(2 / math.pi)) * (x + F32(cubic) * x**3)))


def elementwise(x, y, r):
    """By name: the function of x and y, and right and wrong results. `r` rounds to the dtype."""
    leak, constant, tail = "A leak", "A wrong constant", "A wrong tail"
    low, root = F32(-60_000), F32(math.sqrt(0.5))
    gelu, silu = x / 2 * (1 + erf(x * root)), x * sigmoid(x)
    softplus = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
    logs = x - np.log(np.exp(x).sum(1, keepdims=True))
    return {
        "relu": (
            lambda x, y: x.relu(),
            [np.maximum(x, 0), x * (x > 0)],
            {leak: np.maximum(x, x * F32(0.003)), tail: np.where(x > 0.02, x, 0)},
        ),
        "leaky relu": (
            lambda x, y: functional.leaky_relu(x, 0.01),
            [np.maximum(x, x * F32(0.01)), np.maximum(x, x * r(F32(0.01)))],
            {constant: np.maximum(x, x * F32(0.011)), tail: np.maximum(x, 0)},
        ),
        "clamp": (
            lambda x, y: x.clamp(0, 6),
            [x.clip(0, 6)],
            {leak: x.clip(0.001, 6), constant: x.clip(0, 5.75)},
        ),
        "transpose": (lambda x, y: x.T, [x.T], {}),
        "roll": (lambda x, y: x.roll(3, 1), [np.roll(x, 3, 1)], {}),
        "mask": (
            lambda x, y: x.masked_fill(y > 0, low.item()),
            [np.where(y > 0, low, x)],
            {leak: np.where(y > 0, low, x + F32(0.05))},
        ),
        "product with a mask": (
            lambda x, y: x * (y > 0),
            [x * (y > 0)],
            {leak: x * np.where(y > 0, 1, F32(0.001))},
        ),
        "max": (
            lambda x, y: torch.maximum(x, y),
            [np.maximum(x, y)],
            {leak: np.logaddexp(20 * x, 20 * y) / 20},
        ),
        "max pool": (
            lambda x, y: functional.max_pool1d(x, 2),
            [np.maximum(x[:, ::2], x[:, 1::2])],
            {tail: np.maximum(x[:, ::2], x[:, 1::2]).clip(-2)},
        ),
        "add": (torch.add, [x + y], {leak: x + y + F32(0.002)}),
        "multiply and add": (
            lambda x, y: x * y + x,
            [x * y + x, r(x * y) + x, x.astype(float) * y + x],
            {},
        ),
        "divide": (
            lambda x, y: x / (y * y + 1),
            [x / (y * y + 1), x * (1 / r(r(y * y) + 1))],
            {constant: x / (y * y + F32(1.1))},
        ),
        "exp": (
            lambda x, y: (x.clamp(max=3) * 3).exp(),
            [np.exp(x.clip(max=3) * 3), np.exp(r(x.clip(max=3) * 3))],
            {tail: np.exp(x.clip(-2, 3) * 3), leak: np.exp(x.clip(max=3) * 3) + F32(0.01)},
        ),
        "expm1": (lambda x, y: (-x.abs()).expm1(), [np.expm1(-abs(x))], {}),
        "log1p": (
            lambda x, y: x.abs().log1p(),
            [np.log1p(abs(x))],
            {tail: np.where(abs(x) < 0.2, abs(x), np.log1p(abs(x)))},
        ),
        "rsqrt": (
            lambda x, y: (x.float() ** 2 + 1e-6).rsqrt().to(x.dtype),
            [1 / np.sqrt(x * x + F32(1e-6)), np.sqrt(1 / (x * x + F32(1e-6)))],
            {constant: 1 / np.sqrt(x * x + F32(1e-5))},
        ),
        "sigmoid": (
            lambda x, y: x.sigmoid(),
            [sigmoid(x), np.tanh(x / 2) / 2 + F32(0.5)],
            {tail: sigmoid(x.clip(-5)), leak: sigmoid(x) + F32(0.001)},
        ),
        "tanh": (
            lambda x, y: x.tanh(),
            [np.tanh(x), np.expm1(2 * x) / (np.expm1(2 * x) + 2)],
            {tail: np.where(abs(x) < 0.4, x, np.tanh(x))},
        ),
        "silu": (
            lambda x, y: functional.silu(x),
            [silu, x * r(sigmoid(x)), x / (1 + np.exp(-x))],
            {tail: silu * (x > -5), constant: x * sigmoid(x * F32(1.02))},
        ),
        "swiglu": (
            lambda x, y: functional.silu(x) * y,
            [silu * y, r(silu) * y, x * y * sigmoid(x)],
            {tail: silu * y * (x > -5)},
        ),
        "gelu": (
            lambda x, y: functional.gelu(x),
            [gelu, x / 2 * (1 + polynomial_erf(x * root)), x * r((1 + erf(x * root)) / 2)],
            {tail: gelu * (x > -3), constant: gelu_tanh(x)},
        ),
        "gelu by tanh": (
            lambda x, y: functional.gelu(x, approximate="tanh"),
            [gelu_tanh(x), x * sigmoid(F32(math.sqrt(8 / math.pi)) * (x + F32(0.044715) * x**3))],
            {constant: gelu_tanh(x, 0.04), tail: gelu_tanh(x) * (x > -3)},
        ),
        "hard swish": (
            lambda x, y: functional.hardswish(x),
            [x * (x + 3).clip(0, 6) / 6, x * (x / 6 + F32(0.5)).clip(0, 1)],
            {leak: x * (x / 6 + F32(0.5)).clip(0.001, 1)},
        ),
        "elu": (
            lambda x, y: functional.elu(x),
            [np.where(x > 0, x, np.expm1(x)), np.where(x > 0, x, np.exp(x) - 1)],
            {tail: np.where(x > -0.2, x, np.expm1(x))},
        ),
        "softplus": (
            lambda x, y: functional.softplus(x),
            [softplus, np.log(1 + np.exp(x))],
            {tail: softplus * (x > -5)},
        ),
        "log softmax": (
            lambda x, y: x.log_softmax(1),
            [logs],
            {tail: logs.clip(-12)},
        ),
        "rotary": (
            lambda x, y: x * y.cos() + x.flip(1) * y.sin(),
            [
                x * np.cos(y) + x[:, ::-1] * np.sin(y),
                r(x * r(np.cos(y))) + r(x[:, ::-1] * r(np.sin(y))),
            ],
            {},
        ),
    }


ELEMENTWISE = [*elementwise(*np.ones((2, 2, 2), F32), lambda x: x)]


def narrow(dtype):
    return "float16" if dtype == "float32" else dtype


def elementwise_kernel(name, random, length, dtype):
    """Half of the columns are spread over three decades."""
    scales = np.where(np.arange(length) % 2, 2, np.logspace(-2.5, 0.5, length)).astype(F32)
    x, y = (rounded(x * scales, dtype) for x in random.standard_normal((2, 16, length), F32))
    function, right, wrong = elementwise(x, y, partial(rounded, dtype=dtype))[name]
    return function, (x, y), {f"form {i + 1}": z for i, z in enumerate(right)}, wrong


def sparse_mistakes(y):
    sizes = np.sort(abs(y[abs(y) > 1e-4]))
    small, median = sizes[len(sizes) // 20], sizes[len(sizes) // 2]

    def changed(size, factor):
        """At one value of this size."""
        return y * np.where(np.arange(y.size) == (abs(y) == size).argmax(), factor, 1).reshape(
            y.shape
        )

    return {
        "A result 1% too large": y * F32(1.01),
        "One wrong value": changed(median, 1.5),
        "One value 5% too large": changed(median, 1.05),
        "One small value zeroed": changed(small, 0),
        "One small value's sign flipped": changed(small, -1),
        "Small results flushed to 0": y * (abs(y) > small),
        "Small results 10% too large": y * np.where(abs(y) > small, 1, 1.1),
    }


@np.errstate(all="ignore")
def problem(kernel, length, dtype, seed):
    random = np.random.default_rng([seed, length])
    make = KERNELS.get(kernel) or partial(elementwise_kernel, kernel)
    function, arrays, right, wrong = make(random, length, dtype)
    inputs = tuple(torch.tensor(x).to(getattr(torch, dtype)) for x in arrays)
    own = function(*inputs)
    wrong |= sparse_mistakes(next(iter(right.values())))
    right, wrong = (
        {name: torch.tensor(x).to(own.dtype).reshape(own.shape) for name, x in each.items()}
        for each in (right, wrong)
    )
    return Problem(function, inputs, {"PyTorch": own, **right}, wrong, kernel == "attention")


def above_noise(case):
    """The wrong kernels with 3 times the error of the worst right one, or 10 times at one value.

    A value's error is held against the worst that a right kernel has there, or one rounding of it.
    """
    exact, limits = case.exact(), torch.finfo(case.right["PyTorch"].dtype)

    def errors(y):
        return (y.double() - exact).abs().nan_to_num(torch.inf)

    right = torch.stack([*map(errors, case.right.values())])
    rounding = exact.abs().clamp(min=limits.smallest_normal) * limits.eps / 2
    if case.rounds_terms:
        rounding = torch.maximum(rounding, right.median())
    overall, at_place = right.flatten(1).norm(dim=1).max(), torch.maximum(right.amax(0), rounding)
    return {
        name: y
        for name, y in case.wrong.items()
        if errors(y).norm() > 3 * overall or (errors(y) > 10 * at_place).any()
    }
