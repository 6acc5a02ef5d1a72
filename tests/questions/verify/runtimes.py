"""Random networks, and a NumPy runtime for them that shares no code with nnprec.

It runs each network in several correct ways, and with planted mistakes.
"""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from tests.networks import write

TYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float8": ml_dtypes.float8_e4m3fn,
}
NARROWER = {"float32": "float16", "float16": "bfloat16", "bfloat16": "float8"}
MISTAKEN_FOR = {
    "relu": "leaky_relu",
    "gelu": "gelu_tanh",
    "gelu_tanh": "gelu",
    "silu": "gelu",
    "tanh": "hardtanh",
    "sigmoid": "hardsigmoid",
    "elu": "relu",
}
ORDERS = ("blas", "sequential", "pairwise")


@dataclass(frozen=True)
class Network:
    layers: list
    weights: dict
    data: np.ndarray

    def save(self, folder):
        return write(folder, self.layers, data=self.data, weights=self.weights)


def network(seed):
    """An MLP, residual blocks, a CNN or attention, for 1 to 300 samples and 1 to 50 outputs."""
    random = np.random.default_rng(seed)
    layers, weights = [], {}

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def add(type, tensors=None, **keys):
        name = f"{type}_{len(layers)}"
        layers.append({"type": type, "name": name, **keys})
        weights.update({f"{name}.{k}": x.astype(np.float32) for k, x in (tensors or {}).items()})
        return name

    def linear(*shape, gain=1.3):
        weight = random.normal(0, gain / math.sqrt(math.prod(shape[1:])), shape)
        return {"weight": weight, "bias": random.normal(0, pick(0.02, 0.1, 0.5), shape[0])}

    def dense(inputs, units, **keys):
        return add("dense", linear(units, inputs, **keys), units=units)

    def norm(type, width):
        tensors = {"weight": random.normal(1, 0.1, width), "bias": random.normal(0, 0.1, width)}
        if type == "rms_norm":
            del tensors["bias"]
        if type == "batch_norm":
            tensors["running_mean"] = random.normal(0, 0.3, width)
            tensors["running_var"] = random.uniform(0.2, 2, width)
        add(type, tensors, eps=1e-5)

    kind, activation = pick("mlp", "mlp", "residual", "cnn", "attention"), pick(*MISTAKEN_FOR)
    width = pick(16, 48, 96)
    if kind == "mlp":
        shape = (pick(5, 40, 300, 1500),)
        for inputs in [shape[0], *[width] * pick(0, 1, 4)]:
            dense(inputs, width)
            add(activation)
    elif kind == "residual":
        shape, type = (pick(20, 200),), pick("layer_norm", "rms_norm")
        stream = dense(shape[0], width, gain=pick(0.1, 1))
        for _ in range(pick(1, 3)):
            norm(type, width)
            dense(width, 2 * width)
            add(activation)
            stream = add("add", inputs=[stream, dense(2 * width, width)])
    elif kind == "cnn":
        shape, width = (3, 6, 6), 8 * 2 * 2
        for channels in (3, 8):
            add("conv2d", linear(8, channels, 3, 3), channels=8, kernel=3)
            norm("batch_norm", 8)
            add(activation)
        add("flatten")
    else:
        shape, width = (6, 16), 6 * 16
        norm("layer_norm", 16)
        tensors = {f"in_proj_{k}": x for k, x in linear(48, 16).items()}
        tensors |= {f"out_proj.{k}": x for k, x in linear(16, 16).items()}
        add("add", inputs=["input", add("attention", tensors, heads=2)])
        add("flatten")
    units = pick(1, 3, 10, 50)
    head = pick(None, "sigmoid") if units == 1 else pick(None, "softmax", "softmax", "log_softmax")
    dense(width, units, gain=pick(1, 8) if head else 1)  # 8 saturates it
    if head:
        add(head)
    size = (pick(1, 4, 32, 300), *shape)
    data = random.normal(size=size) if random.random() < 0.7 else random.random(size)
    return Network(layers, weights, data.astype(np.float32))


@dataclass(frozen=True)
class Runtime:
    dtype: str
    order: str = "blas"
    rounds: str = "layers"  # or "steps", as arrays of the dtype would, or "once", fully fused
    narrow: str = ""  # the layer that runs in a narrower dtype

    def __call__(self, net):
        return self.layers(net)[net.layers[-1]["name"]]

    def layers(self, net):
        x = self.stored(net.data)
        values = {"input": x}
        for layer in net.layers:
            name = layer["name"]
            own = Runtime(NARROWER[self.dtype], self.order) if name == self.narrow else self
            tensors = {
                key.removeprefix(f"{name}."): own.stored(tensor)
                for key, tensor in net.weights.items()
                if key.startswith(f"{name}.")
            }
            xs = [values[source] for source in layer.get("inputs", ())] or [x]
            with np.errstate(all="ignore"):
                x = own.layer(layer, tensors, *(xs if own is self else map(own.stored, xs)))
            values[name] = x = x if self.rounds == "once" else own.stored(x)
        return {name: self.stored(x) for name, x in values.items()}

    def stored(self, x):
        return x.astype(TYPES[self.dtype]).astype("f8" if self.dtype == "float64" else "f4")

    def step(self, x):
        return self.stored(x) if self.rounds == "steps" else x

    def sum(self, terms):
        if self.order == "sequential":
            return np.cumsum(terms, -1)[..., -1:]
        return np.ascontiguousarray(terms).sum(-1, keepdims=True)

    def linear(self, x, weight, bias=0):
        if self.order == "blas":
            return self.step(x @ weight.mT) + bias
        rows = np.moveaxis(weight, -2, 0)
        return self.step(np.concatenate([self.sum(x * w[..., None, :]) for w in rows], -1)) + bias

    def softmax(self, x):
        powers = self.step(np.exp(self.step(x - x.max(-1, keepdims=True))))
        return powers / self.step(self.sum(powers))

    def layer(self, layer, p, x, *others):
        r = self.step
        match layer["type"]:
            case "dense":
                return self.linear(x, p["weight"], p["bias"])
            case "conv2d":
                windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
                rows = np.moveaxis(windows, 1, 3).reshape(len(x), *windows.shape[2:4], -1)
                return np.moveaxis(self.linear(rows, p["weight"].reshape(8, -1), p["bias"]), 3, 1)
            case "attention":
                packed = r(self.linear(x, p["in_proj_weight"], p["in_proj_bias"]))
                q, k, v = packed.reshape(*x.shape[:2], 3, 2, 8).transpose(2, 0, 3, 1, 4)
                chances = r(self.softmax(r(self.linear(q, k) / math.sqrt(8))))
                mixed = self.linear(chances, v.mT).swapaxes(1, 2).reshape(x.shape)
                return self.linear(mixed, p["out_proj.weight"], p["out_proj.bias"])
            case "layer_norm" | "rms_norm":
                if layer["type"] == "layer_norm":
                    x = r(x - r(self.sum(x) / x.shape[-1]))
                variance = r(self.sum(r(x * x)) / x.shape[-1])
                x = r(x / r(np.sqrt(r(variance + layer["eps"]))))
                return r(x * p["weight"]) + p.get("bias", 0)
            case "batch_norm":
                p = {key: tensor[:, None, None] for key, tensor in p.items()}
                x = r(r(x - p["running_mean"]) / r(np.sqrt(r(p["running_var"] + layer["eps"]))))
                return r(x * p["weight"]) + p["bias"]
            case "add":
                return x + others[0]
            case "flatten":
                return x.reshape(len(x), -1)
            case "softmax":
                return self.softmax(x)
            case "log_softmax":
                x = r(x - x.max(-1, keepdims=True))
                return x - r(np.log(r(self.sum(r(np.exp(x))))))
            case "relu" | "leaky_relu":
                return np.where(x > 0, x, x * (layer["type"] != "relu") * 0.01)
            case "elu":
                return np.where(x > 0, x, r(np.exp(x)) - 1)
            case "tanh":
                return np.tanh(x)
            case "hardtanh":
                return np.clip(x, -1, 1)
            case "sigmoid":
                return 1 / r(1 + r(np.exp(-x)))
            case "hardsigmoid":
                return np.clip(x / 6 + 0.5, 0, 1)
            case "silu":
                return x / r(1 + r(np.exp(-x)))
            case "gelu":
                erf = np.frompyfunc(math.erf, 1, 1)(r(x / math.sqrt(2))).astype(x.dtype)
                return 0.5 * x * r(1 + r(erf))
            case "gelu_tanh":
                inner = r(math.sqrt(2 / math.pi) * r(x + r(0.044715 * r(x**3))))
                return 0.5 * x * r(1 + r(np.tanh(inner)))


def exact(net):
    return Runtime("float64")(net)


def correct_runs(net, dtype):
    runs = {order: Runtime(dtype, order)(net) for order in ORDERS}
    if dtype != "float32":
        runs |= {rounds: Runtime(dtype, rounds=rounds)(net) for rounds in ("steps", "once")}
    return runs


def mistaken_runs(net, dtype, seed):
    """Those that cost half a digit more than the worst order of summation."""
    random, runtime = np.random.default_rng(seed), Runtime(dtype)

    def some(names):
        return names[random.integers(len(names))]

    def with_layer(key, table):
        fitting = [layer for layer in net.layers if layer.get(key) in table]
        chosen = some(fitting or [None])
        layers = [{**x, key: table[x[key]]} if x is chosen else x for x in net.layers]
        return runtime(replace(net, layers=layers))

    def with_tensor(names, change):
        name = some(names)
        return runtime(replace(net, weights={**net.weights, name: change(net.weights[name])}))

    def swapped(x):
        order = np.arange(len(x))
        pair = random.permutation(len(x))[:2]
        order[pair] = pair[::-1]
        return x[order]

    runs = {
        "missing bias": with_tensor([k for k in net.weights if k.endswith("bias")], np.zeros_like),
        "wrong activation": with_layer("type", MISTAKEN_FOR),
        "wrong epsilon": with_layer("eps", {1e-5: some([0.0, 1e-3, 1e-2])}),
        "narrower layer": replace(runtime, narrow=some(net.layers)["name"])(net),
        "swapped weight rows": with_tensor(
            [k for k, x in net.weights.items() if x.ndim > 1], swapped
        ),
        "swapped samples": swapped(runtime(net)),
    }
    truth = exact(net)
    worst = max(np.linalg.norm(Runtime(dtype, order)(net) - truth) for order in ORDERS)
    return {k: y for k, y in runs.items() if not np.linalg.norm(y - truth) < 10**0.5 * worst}
