"""What a model takes, and how it hands back its results."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from tests.frontends.torch.random_modules import C, L


class Plain(nn.Module):
    """`front` reads the samples, and `back` makes the result. `side` is a healthy result."""

    def __init__(self, front, back, pack):
        super().__init__()
        self.front, self.back, self.pack = front, back, pack
        self.side, self.table = nn.Linear(L, 3), nn.Embedding(10, L)

    @staticmethod
    def others(count):
        """The samples of the arguments after `x`."""
        return {}

    def finish(self, x, hidden):
        return self.pack(self.back(hidden), lambda: self.side(x[:, 0].tanh()))

    def forward(self, x):
        return self.finish(x, self.front(x))


class NumberEach(Plain):
    @staticmethod
    def others(count):
        return {"t": torch.rand(count)}

    def forward(self, x, t):
        hidden = self.front(x)
        return self.finish(x, hidden * (hidden.mean((1, 2)).tanh() - t + 2)[:, None, None])


class Timestep(Plain):
    @staticmethod
    def others(count):
        return {"timestep": torch.randint(1000, (count,))}

    def forward(self, x, timestep):
        waves = (timestep[:, None].float() * torch.logspace(-1, -3, L)).sin()
        return self.finish(x, self.front(x) + waves[:, None].to(x.dtype))


class Tokens(Plain):
    @staticmethod
    def others(count):
        return {"ids": torch.randint(10, (count, C)), "kind": torch.randint(10, (count,)).int()}

    def forward(self, x, kind, ids):
        return self.finish(x, self.front(x) + self.table(ids) * self.table(kind).unsqueeze(1))


class Lengths(Plain):
    @staticmethod
    def others(count):
        return {"lengths": torch.randint(2, C + 1, (count,))}

    def forward(self, x, lengths):
        real = torch.arange(C) < lengths[:, None]
        return self.finish(x, self.front(x) * real.unsqueeze(-1))


class Booleans(Plain):
    @staticmethod
    def others(count):
        return {"missing": torch.rand(count, C, L) < 0.2, "flip": torch.rand(count) < 0.5}

    def forward(self, x, missing=None, flip=None):
        hidden = self.front(x)
        if missing is not None:
            hidden = hidden.masked_fill(missing, 0)
        return self.finish(x, torch.where(flip.view(-1, 1, 1), -hidden, hidden))


class KeywordOnly(Plain):
    @staticmethod
    def others(count):
        return {"context": torch.randn(count, L)}

    def forward(self, x, unused=None, *, gain=0.5, context):
        return self.finish(x, self.front(x) + gain * context[:, None])


class AnyKeywords(Plain):
    @staticmethod
    def others(count):
        return {"weight": torch.rand(count, 1) + 0.5}

    def forward(self, x, **others):
        return self.finish(x, self.front(x) * others["weight"][..., None])


class Pixels(Plain):
    @staticmethod
    def others(count):
        return {"image": torch.randint(256, (count, C, L), dtype=torch.uint8)}

    def forward(self, x, image):
        return self.finish(x, self.front(x) + image.to(x.dtype) / 255)


class WritesItsInput(Plain):
    def forward(self, x):
        x *= 0.5
        return super().forward(x)


SIGNATURES = [
    *(NumberEach, Timestep, Tokens, Lengths, Booleans),
    *(KeywordOnly, AnyKeywords, Pixels, WritesItsInput),
]

Pair = namedtuple("Pair", "value prediction")


@dataclass
class Result:
    value: torch.Tensor
    prediction: torch.Tensor
    loss: torch.Tensor | None = None


# Each takes the result, and a function that makes the healthy one.
PACKINGS = {
    "tuple": lambda y, side: (side(), None, y),
    "named tuple": lambda y, side: Pair(side(), y),
    "nested": lambda y, side: {"a.b": side(), "a": {"b": [y]}, "name": "net", "layers": 3},
    "ordered dict": lambda y, side: OrderedDict([(0, side()), (1, y)]),
    "dataclass": lambda y, side: Result(side(), y),
    "namespace": lambda y, side: SimpleNamespace(value=side(), inner=Result(side(), y)),
    "normal": lambda y, side: (Normal(y, 1.0), side()),
    "independent": lambda y, side: Independent(Normal(y, torch.ones_like(y)), 1),
    "categorical": lambda y, side: (Categorical(logits=side()), y),
    "twice": lambda y, _: (y, y),
    "squeezed": lambda y, side: (y, side()[:, :1].squeeze()),
    "state first": lambda y, side: (y, side()[None]),
    "batch second": lambda y, _: y[None],
    "labels": lambda y, _: (y.argmax(-1), y),
    "widened": lambda y, _: y.float(),
    "with a loss": lambda y, side: {"loss": side().square().mean(), "prediction": y},
}
