"""The networks, each written once as nnprec's layers and built from those in PyTorch."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Layer = dict[str, Any]


@dataclass(frozen=True)
class Design:
    shape: tuple[int, ...]  # of all the inputs, samples first
    layers: list[Layer]
    positive: bool = False  # inputs are uniform on [0, 1], as pixels are, and not standard normal

    def named_layers(self) -> list[Layer]:
        return [{"name": f"layer{i}", **layer} for i, layer in enumerate(self.layers)]


def layer(type: str, **keys: Any) -> Layer:
    return {"type": type, **keys}


def dense(units: int, **keys: Any) -> Layer:
    return layer("dense", units=units, **keys)


def conv(channels: int, kernel: int = 3, **keys: Any) -> Layer:
    return layer("conv2d", channels=channels, kernel=kernel, padding=kernel // 2, **keys)


def mlp(activation: str, *widths: int) -> list[Layer]:
    return [part for width in widths for part in (dense(width), layer(activation))][:-1]


def residual(*branches: list[Layer]) -> list[Layer]:
    """Each branch's result is added to its input, starting from the network's."""
    layers, stream = [], "input"
    for i, (*inner, last) in enumerate(branches):
        skip = layer("add", name=f"skip{i}", inputs=[stream, f"branch{i}"])
        layers += [*inner, {**last, "name": f"branch{i}"}, skip]
        stream = f"skip{i}"
    return layers


RELU, LAYER_NORM, BATCH_NORM = layer("relu"), layer("layer_norm"), layer("batch_norm")
POOLED = [layer("global_avg_pool"), dense(16)]
GATED = [
    layer("rms_norm", name="norm", eps=1e-6),
    dense(512),
    layer("silu", name="gate"),
    dense(512, name="up", inputs=["norm"]),
    layer("mul", inputs=["gate", "up"]),
    dense(128),
]
STAGES = [conv(16), BATCH_NORM, RELU, layer("max_pool", kernel=2), conv(32), BATCH_NORM, RELU]
SEPARABLE = [conv(32, groups=32), BATCH_NORM, RELU, conv(64, 1), BATCH_NORM, RELU]
SELF_ATTENTION = [LAYER_NORM, layer("attention", heads=4, causal=True)]
FEED_FORWARD = [LAYER_NORM, *mlp("gelu", 512, 128)]

DESIGNS = {
    "MLP 16-16-16-4, tanh": Design((512, 16), mlp("tanh", 16, 16, 4)),
    "MLP 100-10-1, sigmoid": Design((1024, 100), mlp("sigmoid", 10, 1)),
    "MLP 784-256-128-10, ReLU": Design((256, 784), mlp("relu", 256, 128, 10), positive=True),
    "MLP 4096-512-64, GELU": Design((128, 4096), mlp("gelu", 512, 64)),
    "MLP 8192-128-16, ReLU": Design((128, 8192), mlp("relu", 128, 16), positive=True),
    "MLP of 16 layers, tanh": Design((256, 64), mlp("tanh", *[64] * 16)),
    "4 residual blocks, layer norm": Design((128, 128), residual(*[FEED_FORWARD] * 4)),
    "SwiGLU, RMS norm": Design((128, 128), GATED),
    "softmax of 1,000": Design((128, 256), [*mlp("relu", 256, 1000), layer("softmax")]),
    "log-softmax of 10": Design((256, 64), [*mlp("relu", 64, 10), layer("log_softmax")]),
    "CNN, batch norm, pools": Design((64, 3, 16, 16), [*STAGES, *POOLED], positive=True),
    "ResNet block, 128 channels": Design(
        (16, 128, 8, 8), residual([conv(128), BATCH_NORM, RELU, conv(128), BATCH_NORM])
    ),
    "depthwise separable CNN": Design((16, 32, 12, 12), SEPARABLE),
    "attention, 128 tokens": Design((8, 128, 128), [layer("attention", heads=2)]),
    "causal transformer block": Design((16, 32, 128), residual(SELF_ATTENTION, FEED_FORWARD)),
}


class Attention(nn.MultiheadAttention):
    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__(width, heads, batch_first=True)
        self.causal = causal

    def mask(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        return x.new_full((length, length), -math.inf if self.causal else 0).triu(1)

    def forward(self, x: Tensor) -> Tensor:
        mask = self.mask(x) if self.causal else None
        return super().forward(x, x, x, None, False, mask, is_causal=self.causal)[0]


Step = Callable[..., Tensor]

# For each type: its PyTorch step, from an example of its input and the layer's keys.
STEPS: dict[str, Callable[..., Step]] = {
    "dense": lambda x, units: nn.Linear(x.shape[-1], units),
    "conv2d": lambda x, channels, kernel, **keys: nn.Conv2d(x.shape[1], channels, kernel, **keys),
    "attention": lambda x, **keys: Attention(x.shape[-1], **keys),
    "layer_norm": lambda x: nn.LayerNorm(x.shape[-1]),
    "rms_norm": lambda x, eps: nn.RMSNorm(x.shape[-1], eps),
    "batch_norm": lambda x: nn.BatchNorm2d(x.shape[1]).eval(),
    "max_pool": lambda x, kernel: nn.MaxPool2d(kernel),
    "global_avg_pool": lambda x: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    "softmax": lambda x: nn.Softmax(-1),
    "log_softmax": lambda x: nn.LogSoftmax(-1),
    "relu": lambda x: nn.ReLU(),
    "gelu": lambda x: nn.GELU(),
    "silu": lambda x: nn.SiLU(),
    "tanh": lambda x: nn.Tanh(),
    "sigmoid": lambda x: nn.Sigmoid(),
    "add": lambda x: torch.add,
    "mul": lambda x: torch.mul,
}


class Network(nn.Module):
    """A design with float32 weights and inputs, drawn by NumPy so that all machines agree."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        random = np.random.default_rng(0)
        draw = random.random if design.positive else random.standard_normal
        self.inputs = draw(design.shape).astype(np.float32)
        self.sources: dict[str, list[str]] = {}
        examples = {"input": torch.from_numpy(self.inputs[:1])}
        for keys in design.named_layers():
            name, kind = keys.pop("name"), keys.pop("type")
            self.sources[name] = keys.pop("inputs", [*examples][-1:])
            args = [examples[source] for source in self.sources[name]]
            setattr(self, name, STEPS[kind](args[0], **keys))
            examples[name] = getattr(self, name)(*args)
        for name, weight in self.weights().items():
            weight[...] = drawn_weight(name, weight.shape, random)
        self.eval().requires_grad_(False)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: t.numpy() for name, t in self.state_dict().items() if t.is_floating_point()}

    def forward(self, x: Tensor, call: Step = lambda step, *args: step(*args)) -> Tensor:
        values = {"input": x}
        for name, sources in self.sources.items():
            values[name] = x = call(getattr(self, name), *(values[s] for s in sources))
        return x


def drawn_weight(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if len(shape) > 1:
        return random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
    if name.endswith(("weight", "running_var")):
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, 0.1, shape)


def fingerprint(*arrays: np.ndarray) -> str:
    """Shows that two machines drew the same values."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
