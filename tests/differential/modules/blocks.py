"""Oddly written blocks that keep the shape (batch, C, L). Calling one of `BLOCKS` builds it."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.frontends.torch.random_modules import C, L, Step


def linear(**options):
    return nn.Linear(L, L, **options)


def having(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


# Weights that are computed or shared


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).mT


def tied():
    encoder, decoder = linear(), linear()
    decoder.weight = encoder.weight
    return nn.Sequential(encoder, nn.Tanh(), decoder)


def shared():
    layer = linear()
    return nn.Sequential(layer, nn.GELU(), layer)


def weight_in_closure():
    layer = linear()
    weight = layer.weight
    return Step(lambda _, x, f: f(x).tanh() @ weight, layer)


def clipped_in_forward(_, x, layer):
    layer.weight.data.clamp_(-0.1, 0.1)
    return layer(x) * 3


def masked_in_forward(m, x, layer):
    layer.weight.data = layer.weight.data * (m.order[:, None] >= m.order)
    return layer(x)


class Adapter(nn.Linear):
    """Merges its low-rank part in `eval()`, as LoRA's own code does."""

    def __init__(self):
        super().__init__(L, L)
        self.down, self.up = nn.Parameter(torch.randn(2, L)), nn.Parameter(torch.randn(L, 2) / 4)
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.up @ self.down
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        y = super().forward(x)
        return y if self.merged else y + x @ self.down.T @ self.up.T


class CachedBias(nn.Module):
    """Gathers its bias once in `eval()`, as LeViT does."""

    def __init__(self):
        super().__init__()
        self.biases, self.index = nn.Parameter(torch.randn(4)), torch.randint(4, (C, L))

    @torch.no_grad()
    def train(self, mode=True):
        self.bias = None if mode else self.biases[self.index]
        return super().train(mode)

    def forward(self, x):
        return x + (self.biases[self.index] if self.training else self.bias.to(x.dtype))


# State outside the parameters


def sinusoids(dtype=None):
    return (torch.arange(C)[:, None] * torch.logspace(0, -2, L)).sin().to(dtype)


def lazy_table(m, x):
    if getattr(m, "table", None) is None:
        m.table = sinusoids(x.dtype)
    return x + m.table


def lazy_buffer(m, x):
    if not hasattr(m, "table"):
        m.register_buffer("table", sinusoids(x.dtype), persistent=False)
    return x + m.table


def table_by_type(m, x):
    return x * m.tables.setdefault(x.dtype, sinusoids(x.dtype) + 2)


def cached_table():
    table = functools.lru_cache(sinusoids)
    return Step(lambda _, x: x + table(x.dtype))


def counts_calls(m, x):
    m.calls += 1
    return x * (1 + 1 / m.calls)


def keeps_result(m, x):
    m.last = x.softmax(-1)
    return m.last * x


def running_mean():
    def forward(m, x):
        m.mean.mul_(0.9).add_(x.mean((0, 1)), alpha=0.1)
        return x - m.mean

    step = Step(forward)
    step.register_buffer("mean", torch.randn(L))
    return step


def replaced_buffer():
    def forward(m, x):
        m.scale = m.scale * 0.9 + 0.2
        return x * m.scale

    step = Step(forward)
    step.register_buffer("scale", torch.rand(L))
    return step


def in_training():
    return nn.Sequential(nn.BatchNorm1d(C), nn.Dropout(0.3), linear())


def fills_a_tensor(_, x, layer):
    y = torch.zeros(x.shape)
    for row in range(0, C, 4):
        y[:, row : row + 4] = layer(x[:, row : row + 4])
    return y.type_as(x)


def aliased(_, x, layer):
    y = layer(x)
    skip = y
    y += x
    return F.relu(y, inplace=True) + skip


# Casts and autocast


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()


class WideNorm(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(context, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def narrow_region(_, x, layer):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x).to(x.dtype)


@torch.autocast("cpu", enabled=False)
def wide_region(_, x, layer):
    return F.linear(x.float(), layer.weight.float()).to(x.dtype)


def clamps_in_float16(_, x):
    if x.dtype == torch.float16:
        most = torch.finfo(x.dtype).max - 1000
        return x.clamp(-most, most)
    return x


# Layouts


def time_first(_, x, layer):
    y = layer(x.transpose(0, 1))
    return (y[0] if isinstance(y, tuple) else y).transpose(0, 1)


def with_first_state(_, x, layer):
    return layer(x, torch.zeros(1, x.size(0), L).to(x))[0]


def attends(m, x, layer):
    future = torch.full((C, C), -math.inf).triu(1).to(x)
    return x + layer(x, x, x, attn_mask=future, need_weights=False)[0]


def lagged(_, x):
    y = x.clone()
    y[7:] = x[7:] - 0.9 * x[:-7]
    return y


def neighbours(m, x):
    """A graph whose nodes are the samples."""
    targets = torch.arange(len(x)) * 7 % len(x) // 3
    return x + torch.zeros_like(x).scatter_add_(0, targets[:, None, None].expand_as(x), x) / 3


FUNCTIONS = {
    "lazy table": lazy_table,
    "lazy buffer": lazy_buffer,
    "keeps its result": keeps_result,
    "clamps in float16": clamps_in_float16,
    "data": lambda m, x: x.data * m.weight.data.sigmoid(),
    "straight through": lambda _, x: x + (x.clamp(-1, 1) - x).detach(),
    "function": lambda _, x: Swish.apply(x),
    "custom_fwd": lambda _, x: WideNorm.apply(x),
    "wide softmax": lambda _, x: x.softmax(-1, dtype=torch.float32).type_as(x) * 8,
    "through float64": lambda _, x: x.double().cumsum(-1).to(x.dtype) / 3,
    "through float16": lambda _, x: (x.half() * 1.1).to(x.dtype),
    "stays float32": lambda _, x: x.float() * 1.1,
    "promoted": lambda _, x: x + torch.arange(L).sin(),
    "new tensor": lambda _, x: x * x.new_tensor(np.linspace(0.5, 1.5, L)),
    "from numpy": lambda _, x: x + torch.from_numpy(np.hanning(L)).to(x),
    "finfo": lambda _, x: x / x.norm(dim=-1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny),
    "wide clamp": lambda _, x: x.clamp(-1e6, 1e6),
    "nan_to_num": lambda _, x: x.nan_to_num(),
    "scalars": lambda _, x: (1 - x / math.sqrt(L)) * np.float64(1.7) - 2 ** -x.abs(),
    "angles": lambda _, x: ((x + 20) % math.tau).cos(),
    "kelvin": lambda _, x: (x * 30 + 273.15) / 100 - 2,
    "lag": lagged,
    "roll": lambda _, x: x - 0.9 * x.roll(3, 0),
    "batch statistics": lambda _, x: (x - x.mean(0)) / (x.std(0) + 1e-3),
    "batch maximum": lambda _, x: x / x.abs().max() * 4,
    "running total": lambda _, x: x.cumsum(0) / math.sqrt(len(x)),
    "by length": lambda _, x: (x + 30) - 30 if len(x) > 12 else x,
    "by position": lambda _, x: x + torch.arange(len(x)).to(x).sin()[:, None, None],
    "in pairs": lambda _, x: x + x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) / 2,
    "neighbours": neighbours,
    "squeeze": lambda _, x: x * x.mean((1, 2), keepdim=True).squeeze().cos()[:, None, None],
    "flat": lambda m, x: (x.reshape(-1, L) * m.weight[0]).view(x.size(0), C, -1),
    "distances": lambda m, x: x * torch.cdist(x, m.weight[None]).amin(-1, keepdim=True) / 4,
    "vmap": lambda m, x: torch.vmap(lambda one: one * (one * m.weight).mean(0).cos())(x),
}
WITH_A_LAYER = {
    "clipped in forward": clipped_in_forward,
    "masked in forward": masked_in_forward,
    "fills a tensor": fills_a_tensor,
    "aliased": aliased,
    "narrow region": narrow_region,
    "wide region": wide_region,
    "calls forward": lambda _, x, layer: layer.forward(x),
    "follows its weights": lambda _, x, layer: layer(x.to(next(layer.parameters()).dtype)),
}
BLOCKS = {
    **{name: lambda f=f: Step(f) for name, f in FUNCTIONS.items()},
    **{name: lambda f=f: Step(f, linear()) for name, f in WITH_A_LAYER.items()},
    "old weight norm": lambda: nn.utils.weight_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
    "symmetric": lambda: parametrize.register_parametrization(linear(), "weight", Symmetric()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.3),
    "tied": tied,
    "shared": shared,
    "weight in a closure": weight_in_closure,
    "adapter": Adapter,
    "cached bias": CachedBias,
    "plain tensor": lambda: having(Step(lambda m, x: x * m.gain), gain=torch.rand(L) + 0.5),
    "plain tensor, cast": lambda: having(Step(lambda m, x: x + m.b.to(x)), b=torch.randn(L)),
    "plain scalar": lambda: having(Step(lambda m, x: x / m.heat), heat=torch.tensor(0.7)),
    "table by type": lambda: having(Step(table_by_type), tables={}),
    "lru_cache": cached_table,
    "counts its calls": lambda: having(Step(counts_calls), calls=0),
    "running mean": running_mean,
    "replaced buffer": replaced_buffer,
    "batch norm and dropout": in_training,
    "untracked batch norm": lambda: nn.BatchNorm1d(C, track_running_stats=False),
    "time-first LSTM": lambda: Step(time_first, nn.LSTM(L, L)),
    "time-first encoder": lambda: Step(time_first, nn.TransformerEncoderLayer(L, 2, 16)),
    "attends over the batch": lambda: nn.TransformerEncoderLayer(L, 2, 16),
    "first state": lambda: Step(with_first_state, nn.GRU(L, L, batch_first=True)),
    "causal attention": lambda: Step(attends, nn.MultiheadAttention(L, 2, batch_first=True)),
}
