"""The YAML layers from their definitions, one sample at a time. Shares no code with nnprec."""

import itertools

import mpmath
import numpy as np


def pointwise(formula):
    def apply(x):
        with mpmath.workdps(40):
            return np.vectorize(lambda v: float(formula(mpmath.mpf(float(v)))))(x)

    return apply


sigmoid = pointwise(lambda v: 1 / (1 + mpmath.exp(-v)))
gelu = pointwise(lambda v: v * mpmath.ncdf(v))
gelu_tanh = pointwise(
    lambda v: (
        v / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (v + mpmath.mpf("0.044715") * v**3)))
    )
)
softplus = pointwise(lambda v: mpmath.log(1 + mpmath.exp(v)))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardised(x, eps, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def over_windows(reduce, x, kernel, strides, pads, dilations=None, fill=0.0):
    """Calls reduce on each [channels, *kernel] window. Its result's axis comes first."""
    x = np.pad(x, [(0, 0), *pads], constant_values=fill)
    taps = [
        [range(start, start + k * d, d) for start in range(0, n - (k - 1) * d, s)]
        for n, k, s, d in zip(
            x.shape[1:], kernel, strides, dilations or [1] * len(kernel), strict=True
        )
    ]
    results = [reduce(x[np.ix_(range(len(x)), *window)]) for window in itertools.product(*taps)]
    return np.array(results).T.reshape(-1, *map(len, taps))


def conv(x, weight, bias, strides, pads, dilations=None, groups=1):
    def filtered(window):
        parts = np.split(window, groups)
        return [(w * parts[i * groups // len(weight)]).sum() for i, w in enumerate(weight)] + bias

    return over_windows(filtered, x, weight.shape[2:], strides, pads, dilations)


def pool(statistic, x, kernel, strides, pads, fill=0.0):
    return over_windows(lambda w: [statistic(c) for c in w], x, kernel, strides, pads, fill=fill)


def attention(sources, w, heads, causal=False):
    weights = np.split(w["in_proj_weight"], 3)
    biases = np.split(w.get("in_proj_bias", np.zeros(3)), 3)
    q, k, v = (
        np.split(x @ weight.T + bias, heads, axis=1)
        for x, weight, bias in zip(sources, weights, biases, strict=True)
    )
    rows = []
    for i in range(len(sources[0])):
        seen = slice(i + 1 if causal else None)
        scores = [k[h][seen] @ q[h][i] / np.sqrt(len(q[h][i])) for h in range(heads)]
        rows.append(np.concatenate([softmax(scores[h]) @ v[h][seen] for h in range(heads)]))
    return np.array(rows) @ w["out_proj.weight"].T + w.get("out_proj.bias", 0)
