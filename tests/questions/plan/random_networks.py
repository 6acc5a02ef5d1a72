"""Tiny random networks in any units, each with a budget, for fixed-point planning.

Features are from 1e-4 to 1e5 in size, and may have offsets. A scaler takes those out, or the first
weights do, as training would have it, or nothing does.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

import nnprec
from nnprec.api.task import Task
from nnprec.diagnose.violations import violations
from nnprec.questions.analyze.analysis import checked_measurement

ACTIVATIONS = ["relu", "relu", "tanh", "sigmoid", "leaky_relu", "gelu", "silu", "elu", "softplus"]


@dataclass(frozen=True)
class Case:
    kind: str
    model: object
    options: dict  # for every command
    budget: dict
    lengths: tuple | None = None
    witness: str | None = None  # the single format that the budget was cut to fit


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def units(random, count):
    """Each feature's offset and spread."""
    low, high = np.sort(random.uniform(-4, 5, 2))
    std = 10 ** pick(random, np.zeros(count), *[random.uniform(low, high, count)] * 3)
    offsets = random.normal(size=count) * pick(random, 0, 0, 3, 30)
    return np.clip(std * offsets, -1e5, 1e5), std


def standard(random, *shape):
    shape = pick(random, 20, 64, 128, 200), *shape
    normal, uniform = random.normal(size=shape), random.uniform(-1.7, 1.7, shape)
    return pick(random, normal, uniform, np.exp(normal / 2) - 1)


def dense(random, inputs, outputs, gain=1.0):
    weight = random.normal(size=(outputs, inputs)) * gain / np.sqrt(inputs)
    return weight, random.normal(size=outputs) * gain * pick(random, 0, 0.3, 1)


def written(weight, bias):
    return {"type": "dense", "units": len(bias), "weight": weight.tolist(), "bias": bias.tolist()}


def first_layers(random, mean, std, weight, bias):
    """A dense layer that was made for standardised features."""
    match pick(random, "scaler", "scaler", "folded", "folded", "raw"):
        case "scaler":
            scaler = {"type": "standardize", "mean": mean.tolist(), "std": std.tolist()}
            return [scaler, written(weight, bias)]
        case "folded":
            return [written(weight / std, bias - weight @ (mean / std))]
    return [written(weight, bias)]


def sensor(random, x, std):
    """The keys of an input that may be noisy, or pass through a converter."""
    keys = {}
    if random.random() < 0.15:
        keys["noise"] = {"std": (std * 10 ** random.uniform(-4, -2)).tolist()}
    if random.random() < 0.15:
        spare = std * pick(random, 0.1, 3, 20)
        ends = np.stack([x.min(0) - spare, x.max(0) + spare], 1)
        keys["quantize"] = {"bits": pick(random, 12, 16), "range": ends.tolist()}
    return keys


def regressor(random):
    count, width = random.integers(3, 7), int(random.integers(2, 9))
    mean, std = units(random, count)
    x = mean + std * standard(random, count)
    layers = first_layers(random, mean, std, *dense(random, count, width))
    layers.append({"type": pick(random, *ACTIVATIONS), "name": "hidden"})
    match pick(random, "plain", "deep", "residual", "norm", "gate"):
        case "deep":
            layers += [written(*dense(random, width, width, 2)), pick(random, *ACTIVATIONS)]
        case "residual" | "gate" as kind:
            branch = {**written(*dense(random, width, width)), "name": "branch"}
            joint = "add" if kind == "residual" else "mul"
            layers += [branch, {"type": joint, "inputs": ["hidden", "branch"]}]
        case "norm":
            layers.append(pick(random, "layer_norm", "rms_norm", "batch_norm"))
    gain = pick(random, 1.0, 10 ** random.uniform(-3, 4))
    layers.append(written(*dense(random, width, pick(random, 1, 1, 3), gain)))
    return {"input": sensor(random, x, std), "layers": layers}, {"data": x}


def classifier(random):
    """Like those of wines or tumours: its last layer is fitted to overlapping classes."""
    count, width, classes = pick(random, 4, 13, 30), 8, pick(random, 2, 3, 5)
    mean, std = units(random, count)
    z = standard(random, count)
    labels = random.integers(classes, size=len(z))
    z = (z + random.normal(size=(classes, count))[labels]) / np.sqrt(2)
    weight, bias = dense(random, count, width)
    hidden = np.c_[np.maximum(z @ weight.T + bias, 0), np.ones(len(z))]
    fitted = np.linalg.lstsq(hidden, np.eye(classes)[labels] * pick(random, 3, 10), rcond=1e-3)[0]
    layers = first_layers(random, mean, std, weight, bias)
    layers += ["relu", written(fitted[:-1].T, fitted[-1])]
    layers += pick(random, [], [], ["softmax"], ["log_softmax"])
    return {"layers": layers}, {"data": mean + std * z}


def convolutional(random):
    channels, space = pick(random, 1, 3), pick(random, (12,), (5, 5))
    mean, std = (x.reshape(-1, *[1] * len(space)) for x in units(random, channels))
    conv = {"type": f"conv{len(space)}d", "channels": 2, "kernel": 3, "padding": 1}
    scaler = {"type": "standardize", "mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
    layers = [*pick(random, [scaler], [scaler], []), conv]
    layers.append({"type": pick(random, *ACTIVATIONS), "name": "hidden"})
    if random.random() < 0.4:
        layers += [{**conv, "name": "branch"}, {"type": "add", "inputs": ["hidden", "branch"]}]
    window = pick(random, {"kernel": 2}, {"kernel": 3, "stride": 2, "padding": 1})
    layers.append({"type": pick(random, "max_pool", "avg_pool"), **window})
    layers.append(pick(random, "flatten", "global_avg_pool", "global_max_pool"))
    layers.append({"type": "dense", "units": pick(random, 1, 3)})
    data = mean + std * standard(random, channels, *space)
    return {"layers": layers}, {"data": data, "seed": int(random.integers(1000))}


def masked(random):
    """A softmax with some places masked, before or after a temperature."""
    mean, std = units(random, 4)
    mask = {"type": "add", "constant": [0, 0, 0, pick(random, -1e4, -1e9, -3.4028e38), 0]}
    scale = {"type": "mul", "constant": pick(random, 0.125, 1.5)}
    layers = first_layers(random, mean, std, *dense(random, 4, 5))
    layers += [*pick(random, [mask], [scale, mask], [mask, scale]), "softmax"]
    layers.append(written(*dense(random, 5, 3)))
    return {"layers": layers}, {"data": mean + std * standard(random, 4)}


def recurrent(random):
    import torch
    from torch import nn

    class Recurrent(nn.Module):
        def __init__(self, cell, width, mean, std):
            super().__init__()
            self.cell, self.head = cell, nn.Linear(width, pick(random, 1, 3))
            self.register_buffer("mean", torch.tensor(mean).float())
            self.register_buffer("std", torch.tensor(std).float())
            self.scaled, self.last = random.random() < 0.6, random.random() < 0.6

        def forward(self, x):
            y, _ = self.cell((x - self.mean) / self.std if self.scaled else x)
            return self.head(y[:, -1] if self.last else y)

    torch.manual_seed(int(random.integers(1000)))
    count, both = pick(random, 1, 3), random.random() < 0.2
    kind, keys = pick(
        random,
        (nn.LSTM, {}),
        (nn.GRU, {}),
        (nn.RNN, {"nonlinearity": pick(random, "tanh", "relu")}),
    )
    cell = kind(count, 3, batch_first=True, bidirectional=both, **keys)
    gain = pick(random, 1, 1, 4)
    for parameter in cell.parameters():
        parameter.data *= gain
    mean, std = units(random, count)
    data = mean + std * standard(random, pick(random, 2, 4), count)
    return Recurrent(cell, 6 if both else 3, mean, std).eval(), {"data": data.astype(np.float32)}


KINDS = [*[regressor] * 4, classifier, classifier, convolutional, convolutional, masked, recurrent]


def judged(case, dtypes):
    """Each run with `check`'s verdict. The causes, which take most of its time, are left out."""
    if not dtypes:
        return
    task = Task.load(case.model, {**case.options, "dtype": dtypes}, budget=case.budget)
    with task.setup() as setup:
        checked = checked_measurement(task.job.model, task.chosen_precisions(), setup)
        runs = [*map(checked.run_without_causes, checked.measured_figures())]
    yield from ((run, not violations(task.budget(None), checked.report(runs), run)) for run in runs)


def draw(seed):
    """Half of the budgets are cut so fine that one single format only just passes."""
    random, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    model, options = kind(random)
    modes = [["rounding=down"], ["overflow=wrap"], ["rounding=down", "overflow=wrap"]]
    options["set"] = pick(random, *[[]] * 7, *modes)
    lengths = pick(random, *[None] * 5, (8, 16, 32), (8, 16), (16,))
    case = Case(kind.__name__, model, options, {}, lengths)
    layers = next(judged(case, ["float32"]))[0].layers
    key = pick(random, "max_abs_error", "max_abs_error", "min_digits", "min_worst_sample_digits")
    if kind is classifier and random.random() < 0.6:
        return replace(case, budget={"min_agreement": pick(random, 0.9, 0.98, 1)})
    digits = random.uniform(1, 5)
    error = layers[-1].magnitudes.high * 10**-digits if layers[-1].magnitudes else 0.01
    case = replace(case, budget={key: error if key == "max_abs_error" else digits})
    if random.random() < 0.5:
        return case
    bits = pick(random, *(lengths or (12, 16, 24, 32, 32)))
    peak = max(x.magnitudes.high for x in layers if x.magnitudes)
    whole = int(np.clip(np.frexp(peak)[1] + pick(random, 0, 1, 1, 2), 1, bits))
    witness = f"q{whole}.{bits - whole}"
    output = next(judged(case, [witness]))[0].output
    if not np.isfinite(output.max_abs_error):
        return case
    limits = {
        "max_abs_error": output.max_abs_error * 1.02 + 1e-12,
        "min_digits": max(output.digits_interval[0] - 0.02, 0.5),
        "min_worst_sample_digits": max(output.worst_sample_digits - 0.02, 0.5),
    }
    return replace(case, budget={key: limits[key]}, witness=witness)


def peak_in_range(case):
    """Of any layer, at the corners of the converter's range, which a plan must also hold."""
    keys = case.model.get("input", {}) if isinstance(case.model, dict) else {}
    if "quantize" not in keys:
        return 0
    corners = np.array([*itertools.product(*keys["quantize"]["range"])])
    run = nnprec.analyze(case.model, dtype="float64", data=corners).runs[0]
    return max(layer.magnitudes.high for layer in run.layers if layer.magnitudes)


def passing_format(case):
    """By `check`'s rules alone: the witness, or any format of the longest length."""
    bits, peak = max(case.lengths or [32]), peak_in_range(case)
    names = [case.witness, *(f"q{whole}.{bits - whole}" for whole in range(1, bits + 1))]
    names = [x for x in names if x and 2 ** (int(x[1:].split(".")[0]) - 1) > peak]
    return next((run.dtype for run, passed in judged(case, names) if passed), None)


def outcome(case):
    """`planned`, `impossible`, or else what is wrong. A crash is left to the caller."""
    options = {"budget": case.budget, **case.options}
    report = nnprec.plan(case.model, dtype="fixed", word_lengths=case.lengths, **options)
    report.to_text()
    if report.plan is None:
        single = passing_format(case)
        return f"no plan, though {single} passes" if single else "impossible"
    if not nnprec.check(case.model, precision=report, **options).passed:
        return "the plan fails check"
    return "planned"
