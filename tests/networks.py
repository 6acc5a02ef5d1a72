"""A suite of varied networks, and a short way to analyse one."""

import json
from itertools import pairwise

import numpy as np

import nnprec


def write(folder, layers, *, data=None, weights=None, shape=None, name="net", **keys):
    """JSON is YAML too."""
    config = {"input": {**keys.pop("input", {})}, "layers": layers, **keys}
    if data is not None:
        np.save(folder / f"{name}.npy", np.asarray(data, float))
        config["input"]["data"] = f"{name}.npy"
        shape = np.shape(data)[1:]
    config["input"]["shape"] = list(np.atleast_1d(shape).tolist())
    if weights:
        np.savez(folder / f"{name}.npz", **weights)
        config["weights"] = f"{name}.npz"
    (folder / f"{name}.yaml").write_text(json.dumps(config))
    return folder / f"{name}.yaml"


def run_of(path, dtype, *settings, **options):
    return nnprec.analyze(path, dtype=dtype, set=settings, **options).runs[0]


def dense(units, activation=None, **keys):
    return {"type": "dense", "units": units, "activation": activation, **keys}


def mlp(*widths, activation="relu", **keys):
    return [*(dense(w, activation, **keys) for w in widths[:-1]), dense(widths[-1], **keys)]


def repeat(times, *layers):
    return {"type": "repeat", "name": "block", "times": times, "layers": list(layers)}


def skip(source):
    return {"type": "add", "inputs": ["input", source]}


def normal(std):
    return {"init": {"type": "normal", "std": std}}


def trained(widths, seed, classify):
    """A tanh MLP fitted by plain gradient descent to a random teacher."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(256, widths[0]))
    target = np.sin(x @ random.normal(size=(widths[0], widths[-1])) / widths[0] ** 0.5 * 2)
    target = np.eye(widths[-1])[target.argmax(1)] if classify else target
    params = [[random.normal(size=(b, a)) / a**0.5, np.zeros(b)] for a, b in pairwise(widths)]
    for _ in range(400):
        seen = [x]
        for w, b in params[:-1]:
            seen.append(np.tanh(seen[-1] @ w.T + b))
        out = seen[-1] @ params[-1][0].T + params[-1][1]
        if classify:
            out = np.exp(out - out.max(1, keepdims=True))
            out /= out.sum(1, keepdims=True)
        slope = (out - target) / len(x)
        for param, below in zip(params[::-1], seen[::-1], strict=True):
            step, bias_step = slope.T @ below, slope.sum(0)
            slope = slope @ param[0] * (1 - below**2)
            param[0] -= (0.5 if classify else 0.1) * step
            param[1] -= (0.5 if classify else 0.1) * bias_step
    layers = [dense(w, "tanh", name=f"fc{i}") for i, w in enumerate(widths[1:])]
    layers[-1]["activation"] = "softmax" if classify else None
    weights = {f"fc{i}.weight": w for i, (w, _) in enumerate(params)}
    weights |= {f"fc{i}.bias": b for i, (_, b) in enumerate(params)}
    return {"layers": layers, "data": x, "weights": weights}


def drawn(shape, layers, **keys):
    return lambda: {"shape": shape, "layers": layers, **keys}


_UNIFORM = {"distribution": {"type": "uniform", "low": 0, "high": 1}}
_OFFSET = {"distribution": {"type": "normal", "mean": 5, "std": 1}}
_CONV = {"type": "conv2d", "channels": 6, "kernel": 3, "padding": "same", "activation": "relu"}

SUITE = {
    "linear": drawn(100, mlp(10, 1, activation=None)),
    "sign weights": drawn(100, mlp(10, 1, activation=None, init="sign", bias=False)),
    "wide": drawn(1024, mlp(48, 48, 1, activation="tanh")),
    "positive inputs": drawn(300, mlp(32, 4), input=_UNIFORM),
    "deep relu": drawn(24, mlp(*[24] * 12, 4, init="he")),
    "deep tanh": drawn(24, mlp(*[24] * 12, 4, activation="tanh", init="xavier")),
    "deep sigmoid": drawn(16, mlp(*[16] * 8, 2, activation="sigmoid")),
    "saturating tanh": drawn(32, [*mlp(32, 32, activation="tanh", **normal(1)), "tanh"]),
    "saturating sigmoid": drawn(32, [*mlp(32, 8, activation="sigmoid", **normal(2)), "sigmoid"]),
    "confident softmax": drawn(32, [*mlp(32, 10, **normal(0.5)), "softmax"]),
    "log softmax": drawn(32, [*mlp(32, 10, activation="elu"), "log_softmax"]),
    "logsumexp": drawn(32, [*mlp(32, 20, activation="softplus"), "logsumexp"]),
    "leaky": drawn(48, mlp(32, 32, 8, activation="leaky_relu")),
    "gelu": drawn(48, mlp(32, 32, 8, activation="gelu")),
    "gelu_tanh and silu": drawn(32, [dense(32, "gelu_tanh"), dense(32, "silu"), dense(4)]),
    "residual": drawn(24, [repeat(6, dense(24, "relu"), dense(24, name="out"), skip("out"))]),
    "pre-norm": drawn(
        24, [repeat(4, "rms_norm", dense(48, "gelu"), dense(24, name="out"), skip("out"))]
    ),
    "post-norm": drawn(
        24, [repeat(4, dense(24, "relu"), dense(24, name="out"), skip("out"), "layer_norm")]
    ),
    "offset norm": drawn(
        64, [{"type": "layer_norm", "variant": "one_pass"}, dense(8)], input=_OFFSET
    ),
    "batch norm": drawn(32, [dense(32), "batch_norm", "relu", dense(16), "l2_normalize"]),
    "gated": drawn(
        32,
        [
            dense(32, "silu", name="gate"),
            dense(32, name="up", inputs=["input"]),
            {"type": "mul", "name": "both", "inputs": ["gate.silu", "up"]},
            {"type": "concat", "inputs": ["both", "input"]},
            "mean",
        ],
    ),
    "noisy": drawn(32, mlp(32, 4, activation="tanh"), input={"noise": {"std": 1e-3}}),
    "cnn": drawn(
        [2, 8, 8], [_CONV, {"type": "max_pool", "kernel": 2}, _CONV, "global_avg_pool", dense(4)]
    ),
    "attention": drawn(
        [6, 16],
        [
            "layer_norm",
            {"type": "attention", "name": "attn", "heads": 2, "causal": True},
            skip("attn"),
        ],
    ),
    "trained classifier": lambda: trained([12, 32, 32, 4], seed=1, classify=True),
    "trained regressor": lambda: trained([8, 32, 16, 1], seed=2, classify=False),
}


def gaps(run):
    """Between predicted and measured digits, wherever a layer keeps 1.5 digits or more."""
    return {
        layer.name: abs((layer.predicted_digits or 0) - layer.digits)
        for layer in run.layers
        if layer.digits >= 1.5
    }
