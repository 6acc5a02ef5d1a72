"""The hazards. Each function builds a whole network, with the hazard or as its healthy twin.

Twins draw the same random numbers, and differ only where `dose.either` chooses. Whether a network
is in fact harmed is for the oracle to say.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.differential.evaluator import LOWEST, TYPES
from tests.differential.layers import RandomNetwork
from tests.differential.network import Part

LAST = [-1]
# How far below zero each activation's tail is.
TAILS = {"Sigmoid": 20, "Softmax": 20, "Softplus": 20, "Gelu": 8, "Relu": 2.5}


@dataclass(frozen=True)
class Dose:
    """Sizes that harm a dtype or, for the twin, that look alarming and do not."""

    rng: np.random.Generator
    dtype: str
    harmful: bool

    def either(self, harmful, healthy):
        return harmful if self.harmful else healthy

    def limit(self, name: str) -> float:
        return float(getattr(ml_dtypes.finfo(TYPES[self.dtype]), name))

    def decades(self, low: float, high: float) -> float:
        return 10 ** self.rng.uniform(low, high)

    def huge(self) -> float:
        largest = self.limit("max")
        return self.either(largest * self.decades(1, 4), largest ** self.rng.uniform(0.2, 0.6))

    def tiny(self) -> float:
        vanishing = self.limit("smallest_subnormal") * self.decades(-4, -1.5)
        return self.either(vanishing, self.limit("smallest_normal") ** self.rng.uniform(0.2, 0.5))

    def offset(self) -> float:
        """Added to values near 1, it takes from two digits to all of them."""
        reach = 1 / self.limit("eps")
        return self.either(self.decades(2.2, np.log10(reach) + 1.2), self.decades(-1, 0))


def fits(factor) -> bool:
    """Whether the model's float32 file can hold it."""
    return bool(np.all((np.abs(factor) < 1e37) & (np.abs(factor) > 1e-37)))


def scaled(net: RandomNetwork, x: str, factor) -> str:
    """In one step or two. Two may each fit the dtype where their product does not."""
    if net.one_of(True, False) and fits(factor):
        return net.add("Mul", x, factor)
    return net.add("Mul", net.add("Mul", x, np.sqrt(factor)), np.sqrt(factor))


def among(count: int, indices: np.ndarray, value: float, others: float) -> np.ndarray:
    return np.where(np.isin(np.arange(count), indices), value, others)


def rms_norm(net: RandomNetwork, x: str, epsilon: float) -> str:
    with net.module("norm", planted=True):
        mean_square = net.add("ReduceMean", net.add("Mul", x, x), LAST)
        return net.add("Div", x, net.add("Sqrt", net.add("Add", mean_square, epsilon)))


def nothing(net: RandomNetwork, dose: Dose) -> None:
    """No hazard, at two depths."""
    net.head(net.blocks(net.trunk(), dose.either(6, 0)))


def huge_constant(net: RandomNetwork, dose: Dose) -> None:
    """Values are scaled past the largest number, and back."""
    x, factor = net.trunk(), dose.huge()
    with net.module("scale", planted=True):
        x = scaled(net, scaled(net, x, factor), 1 / factor)
    net.head(x)


def tiny_constant(net: RandomNetwork, dose: Dose) -> None:
    """Values are scaled below the smallest number, and back."""
    x, root = net.trunk(), dose.tiny() ** 0.5
    with net.module("scale", planted=True):
        x = net.add("Mul", net.add("Mul", scaled(net, x, root**2), 1 / root), 1 / root)
    net.head(x)


def huge_bias(net: RandomNetwork, dose: Dose) -> None:
    """One feature of an output is as far below zero as a mask, and may also feed a sigmoid."""
    x, width = net.trunk(), net.between(3, 8)
    bias = among(width, net.some(width), -min(dose.huge(), 1e30), 0.0)
    with net.module("regression", planted=True):
        y = net.output(net.linear(x, width, bias=bias))
    if net.one_of(True, False):
        net.output(net.add("Sigmoid", y))


def huge_samples(net: RandomNetwork, dose: Dose) -> None:
    """A few samples' squares overflow in a norm, which leaves zeros and no infinity."""
    x = net.normal(net.samples, *net.sample_shape(net.one_of("vectors", "tokens")))
    chosen = net.some(net.samples)
    x[chosen] *= dose.huge() ** 0.5
    net.body = rms_norm(net, net.input("x", x), 1e-3)
    net.parts.append(Part(net.output(net.linear(net.body, biased=False)), 0, chosen))


def tiny_epsilon(net: RandomNetwork, dose: Dose) -> None:
    """An epsilon that float16 lacks. It matters only if some samples are all zeros."""
    x = net.normal(net.samples, *net.sample_shape(net.one_of("vectors", "tokens")))
    x[net.some(net.samples)] *= dose.either(0, 1)
    net.body = rms_norm(net, net.input("x", x), dose.decades(-12, -8))
    net.head(net.body)


def offset(net: RandomNetwork, dose: Dose) -> None:
    """An offset that a later step takes away again."""
    x, shift = net.trunk(net.one_of("vectors", "tokens")), dose.offset()
    remover = net.one_of("subtraction", "mean", "norm", "softmax")
    with net.module("shift", planted=True):
        x = net.linear(x, bias=shift) if net.one_of(True, False) else net.add("Add", x, shift)
    with net.module("centre", planted=True):
        if remover == "norm":
            x = net.layer_norm(x)
        elif remover == "softmax":
            x = net.add("Softmax", x, axis=-1)
        else:
            x = net.add("Sub", x, net.add("ReduceMean", x, LAST) if remover == "mean" else shift)
    net.head(x)


def offset_data(net: RandomNetwork, dose: Dose) -> None:
    """Data far from zero, as dates and pressures are, which the network standardises."""
    shape, spread = net.sample_shape(), dose.decades(-1, 0.5)
    mean = dose.offset() * spread * net.rng.uniform(0.5, 1, shape[-1])
    x = net.input("x", net.normal(net.samples, *shape) * spread + mean)
    with net.module("scaler", planted=True):
        net.body = net.add("Div", net.add("Sub", x, mean), spread)
    net.head(net.blocks(net.body, 2))


def tiny_weights(net: RandomNetwork, dose: Dose) -> None:
    """Some features of the last layer have tiny weights. The twin's may be dead: exactly zero."""
    x = net.trunk()
    width = net.width(x)
    chosen, gain = net.some(width), max(dose.tiny(), 1e-30) * dose.either(1, net.one_of(0, 1))
    with net.module("last", planted=True):
        y = net.output(net.linear(x, width, gains=among(width, chosen, gain, 1.0)))
    net.parts.append(Part(y, net.feature_axis(y), chosen))


def tiny_feature(net: RandomNetwork, dose: Dose) -> None:
    """Some positions on any axis of an output are scaled down."""
    y = net.linear(net.trunk())
    axis = net.between(1, len(net.shape(y)) - 1)
    count = net.shape(y)[axis]
    chosen = net.some(count)
    with net.module("scale", planted=True):
        y = scaled(net, y, net.along(y, axis, among(count, chosen, dose.tiny(), 1.0)))
    net.parts.append(Part(net.output(y), axis, chosen))


def drowned_feature(net: RandomNetwork, dose: Dose) -> None:
    """Small features pass through an offset that the others can bear."""
    x = net.trunk()
    width = net.width(x)
    chosen, gain = net.some(width), dose.limit("eps") * dose.decades(-1.5, -0.7)
    y = net.linear(x, width, gains=among(width, chosen, gain, 1.0))
    shift = dose.either(1.0, gain)
    with net.module("shift", planted=True):
        y = net.add("Sub", net.add("Add", y, shift), shift)
    net.parts.append(Part(net.output(y), net.feature_axis(y), chosen))


def tiny_samples(net: RandomNetwork, dose: Dose) -> None:
    """Some samples are tiny, in a network without biases, whose outputs are then tiny too."""
    samples = net.normal(net.samples, *net.sample_shape())
    chosen, factor = net.some(net.samples), dose.tiny()
    squared = net.one_of(True, False) or not fits(factor)
    samples[chosen] *= factor**0.5 if squared else factor
    x = net.input("x", samples)
    with net.module("layers", planted=True):
        if squared:
            x = net.add("Mul", x, net.add("Abs", x))
        for _ in range(net.between(0, 2)):
            x = net.activation(net.linear(x, biased=False), ("LeakyRelu", "Tanh"))
        net.parts.append(Part(net.output(net.linear(x, biased=False)), 0, chosen))


def masked(net: RandomNetwork, scores: str, keep: str | np.ndarray, fill: float) -> str:
    """The three ways in which exporters write a mask. `keep` holds ones and zeros."""
    style = net.one_of("added", "multiplied", "selected")
    with net.module("mask", planted=True):
        if style == "multiplied":
            return net.add("Add", scores, net.add("Mul", net.add("Sub", 1.0, keep), fill))
        fixed = not isinstance(keep, str)
        kept = keep > 0.5 if fixed else net.add("Greater", keep, 0.5)
        if style == "selected":
            return net.add("Where", kept, scores, fill)
        bias = np.where(kept, 0.0, fill) if fixed else net.add("Where", kept, 0.0, fill)
        return net.add("Add", scores, bias)


def attention(net: RandomNetwork, x: str, keep: str | np.ndarray, fill: float) -> str:
    width = net.width(x)
    with net.module("attention"):
        query, key = net.linear(x, width, gains=width**-0.5), net.linear(x, width)
        scores = net.add("MatMul", query, net.add("Transpose", key, perm=[0, 2, 1]))
        scores = masked(net, scores, keep, fill)
        with net.module("weights", planted=True):
            weights = net.add("Softmax", scores, axis=-1)
        return net.add("MatMul", weights, net.linear(x))


def padding(net: RandomNetwork, name: str, length: int) -> str:
    lengths = net.rng.integers(2, length + 1, (net.samples, 1))
    mask = net.input(name, (np.arange(length) < lengths).astype(np.int64))
    return net.add("Cast", mask, to=np.float32)


def attention_mask(net: RandomNetwork, dose: Dose) -> None:
    """A causal or a padding mask. In float16 -1e9 is infinite, and 0 times that is NaN."""
    x, fill = net.trunk("tokens"), dose.either(-1e9, net.one_of(-1e4, LOWEST))
    length = net.shape(x)[1]
    if net.one_of("causal", "padding", "padding") == "causal":
        net.head(attention(net, x, np.tri(length), fill))
        return
    keep = padding(net, "attention_mask", length)
    x = attention(net, x, net.add("Unsqueeze", keep, [1]), fill)
    if net.one_of(True, False):
        with net.module("pool"):
            weights = net.add("Unsqueeze", keep, [2])
            total = net.add("ReduceMean", net.add("Mul", x, weights), [1], keepdims=0)
            x = net.add("Div", total, net.add("ReduceMean", keep, [1]))
    net.head(x)


def masked_rows(net: RandomNetwork, dose: Dose) -> None:
    """Padded queries are masked whole, so their outputs are noise, or NaN.

    Noise is no harm at the positions that an input named `attention_mask` calls padding.
    """
    x, fill = net.trunk("tokens"), dose.either(-1e9, net.one_of(-1e4, LOWEST))
    name = dose.either(net.one_of("attention_mask", "gate"), "attention_mask")
    keep = padding(net, name, net.shape(x)[1])
    pairs = net.add("Mul", net.add("Unsqueeze", keep, [1]), net.add("Unsqueeze", keep, [2]))
    net.head(attention(net, x, pairs, fill))


def masked_classes(net: RandomNetwork, dose: Dose) -> None:
    """Forbidden classes. Their -1e9 is judged in plain values, and not in logits or a softmax."""
    scores = net.linear(net.vectors())
    width = net.shape(scores)[1]
    y = masked(net, scores, among(width, net.some(width), 0.0, 1.0), net.one_of(-1e4, -1e9, -1e9))
    form = dose.either("values", net.one_of("logits", "softmax"))
    net.output(net.add("Softmax", y, axis=-1) if form == "softmax" else y)
    if form == "logits":
        net.output_kinds[y] = form


def tail(net: RandomNetwork, dose: Dose) -> None:
    """Some features lie deep in an activation's tail: switched off, unless their log is taken."""
    x = net.trunk(net.one_of("vectors", "tokens"))
    width = net.width(x)
    kind = dose.either(net.one_of("Sigmoid", "Softmax"), net.one_of(*TAILS))
    depth = dose.either(-np.log(dose.tiny()), TAILS[kind] * dose.decades(0, 0.2))
    y = net.linear(x, width, bias=among(width, net.some(width), -depth, 0.0))
    with net.module("act", planted=True):
        y = net.add(kind, y, **({"axis": -1} if kind == "Softmax" else {}))
        net.output(net.add("Log", y) if dose.harmful else y)


def labels(net: RandomNetwork, dose: Dose) -> None:
    """An offset that the scores' digits hide decides the labels."""
    scores = net.linear(net.vectors())
    shift = dose.either(dose.decades(0, 1) / dose.limit("eps"), 0.25)
    with net.module("classifier", planted=True):
        scores = net.add("Add", scores, shift)
        if net.one_of("best", "best", "top") == "best":
            net.output(net.add("ArgMax", scores, axis=1, keepdims=0))
        else:
            net.output(net.add("TopK", scores, [2]))
    net.output(scores)


def routing(net: RandomNetwork, dose: Dose) -> None:
    """A mixture of experts, chosen by the top of sigmoid(scores) + a bias."""
    x, experts = net.vectors(), net.between(4, 12)
    shift = dose.either(dose.decades(-1, 0) / dose.limit("eps"), 0.0)
    scores, values = net.linear(x, experts), net.linear(x, experts)
    with net.module("router", planted=True):
        gates = net.add("Sigmoid", scores)
        biased = net.add("Add", gates, shift + 0.05 * net.normal(experts))
        chosen = net.add("TopK", biased, [net.between(1, 3)])
    mixture = net.add("GatherElements", net.add("Mul", gates, values), chosen, axis=1)
    net.output(net.linear(net.add("ReduceMean", mixture, LAST)))


def interpolation(net: RandomNetwork, dose: Dose) -> None:
    """A table is read between its entries, at floor(column + flow)."""
    flow = net.add("Tanh", net.linear(net.vectors()))
    last = dose.either(net.between(1000, 4000), 2)
    columns = net.rng.integers(max(1, last // 2), last + 1, net.shape(flow)[1]).astype(float)
    table = net.normal(4100)
    with net.module("warp", planted=True):
        position = net.add("Add", flow, columns)
        floor = net.add("Floor", position)
        fraction, index = net.add("Sub", position, floor), net.add("Cast", floor, to=np.int64)
        left, slope = net.add("Gather", table, index), net.add("Gather", np.diff(table), index)
        y = net.add("Add", left, net.add("Mul", fraction, slope))
    net.head(y)


def comparison(net: RandomNetwork, dose: Dose) -> None:
    """A threshold far from zero picks a branch. The twin's branches meet, so a flip is free."""
    x = net.linear(net.trunk())
    threshold = dose.either(dose.decades(-0.5, 0.5) / dose.limit("eps"), 1.0)
    other = net.add("Sub", net.add("Mul", x, 0.25), dose.either(3.0, 0.0))
    with net.module("switch", planted=True):
        above = net.add("Greater", net.add("Add", x, threshold), threshold)
    net.head(net.add("Where", above, x, other))


def phase(net: RandomNetwork, dose: Dose) -> None:
    """The sine of a large phase magnifies the phase's relative error by the phase."""
    frequency = dose.offset()
    with net.module("encoding", planted=True):
        x = net.trunk() if net.one_of(True, False) else net.input("x", net.normal(net.samples, 8))
        y = net.add(net.one_of("Sin", "Cos"), net.add("Mul", x, frequency))
    net.head(y)


HAZARDS = (
    nothing,
    huge_constant,
    tiny_constant,
    huge_bias,
    huge_samples,
    tiny_epsilon,
    offset,
    offset_data,
    tiny_weights,
    tiny_feature,
    drowned_feature,
    tiny_samples,
    attention_mask,
    masked_rows,
    masked_classes,
    tail,
    labels,
    routing,
    interpolation,
    comparison,
    phase,
)
