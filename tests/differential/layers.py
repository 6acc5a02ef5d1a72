"""The healthy, random layers between which hazards are planted. Their values stay near 1."""

import numpy as np

from tests.differential.network import Network

ACTIVATIONS = ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "Gelu", "Softplus")


class RandomNetwork(Network):
    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng = rng
        self.samples = round(2 ** rng.uniform(3, 8))
        self.body = ""  # the last hidden value before the hazard

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def some(self, count: int) -> np.ndarray:
        """At least one index, and fewer than half of them."""
        return self.rng.permutation(count)[: self.one_of(1, self.between(1, (count - 1) // 2))]

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape)

    def sample_shape(self, layout: str | None = None) -> tuple[int, ...]:
        side = self.between(3, 6)
        return {
            "vectors": (self.between(4, 32),),
            "tokens": (side, self.between(8, 16)),
            "images": (self.between(1, 4), side, side),
        }[layout or self.one_of("vectors", "vectors", "tokens", "images")]

    def width(self, x: str) -> int:
        """Hidden widths differ from every number of tokens, so that padding has one meaning."""
        return self.between(3, 8) if len(self.shape(x)) == 4 else self.between(8, 32)

    def feature_axis(self, x: str) -> int:
        return 1 if len(self.shape(x)) == 4 else len(self.shape(x)) - 1

    def along(self, x: str, axis: int, values: np.ndarray) -> np.ndarray:
        """`values`, shaped to broadcast along an axis of `x`."""
        return values.reshape(-1, *[1] * (len(self.shape(x)) - 1 - axis))

    def linear(self, x: str, width: int | None = None, *, gains=1.0, bias=0.0, biased=True) -> str:
        """A dense layer or a convolution: feature i is gains[i] * (about 1) + bias[i]."""
        width, rank = width or self.width(x), len(self.shape(x))
        fan_in = self.shape(x)[self.feature_axis(x)]
        size = float(np.sqrt(np.mean(self.exact[x] ** 2))) if biased else 1.0
        bias = 0.3 * self.normal(width) * gains * biased + bias
        if rank == 4:
            side = self.one_of(1, 3)
            kernel = self.normal(fan_in, side, side, width) * gains / (size * side * fan_in**0.5)
            with self.module("conv"):
                return self.add("Conv", x, np.moveaxis(kernel, 3, 0), bias, pads=[side // 2] * 4)
        weight = self.normal(fan_in, width) * gains / (size * fan_in**0.5)
        with self.module("fc"):
            if rank == 2:
                return self.add("Gemm", x, weight, *[bias] * biased)
            product = self.add("MatMul", x, weight)
            return self.add("Add", product, bias) if biased else product

    def activation(self, x: str, kinds=ACTIVATIONS) -> str:
        kind = self.one_of(*kinds)
        with self.module("act"):
            return self.add(kind, x, **({"alpha": 0.125} if kind == "LeakyRelu" else {}))

    def layer_norm(self, x: str) -> str:
        gain = self.rng.uniform(0.5, 1.5, self.shape(x)[-1])
        return self.add("LayerNormalization", x, gain, epsilon=2.0**-17)

    def block(self, x: str) -> str:
        with self.module("block"):
            y = self.activation(self.linear(x))
            if self.rng.random() < 0.25:
                y = self.add("Add", x, self.linear(y, self.shape(x)[self.feature_axis(x)]))
            if self.rng.random() < 0.25 and len(self.shape(y)) < 4:
                y = self.layer_norm(y)
        return y

    def blocks(self, x: str, most: int) -> str:
        for _ in range(self.between(0, most)):
            x = self.block(x)
        return x

    def trunk(self, layout: str | None = None) -> str:
        x = self.input("x", self.normal(self.samples, *self.sample_shape(layout)))
        self.body = self.blocks(x, 3)
        return self.body

    def vectors(self) -> str:
        """A trunk of any layout, flattened."""
        x = self.trunk()
        return x if len(self.shape(x)) == 2 else self.add("Flatten", x)

    def head(self, x: str) -> str:
        x = self.blocks(x, 1)
        if len(self.shape(x)) == 4 and self.rng.random() < 0.3:
            x = self.add("Flatten", self.add("GlobalAveragePool", x))
        return self.output(self.linear(x, self.one_of(1, 2, None, None, None, None)))
