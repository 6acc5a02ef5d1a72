"""A second set of gradient hazards, in whole models and losses. See `gradient_hazards.py`."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.diagnose.real_steps import Planted, normal, regression


class Scored(nn.Module):
    """A ReLU network and its criterion."""

    def __init__(self, criterion, gain=1.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        self.criterion, self.gain = criterion, gain

    def forward(self, x, y):
        return self.criterion(self.gain * self.body(x), y)


class Focal(nn.Module):
    def __init__(self, gamma=0.5):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, y):
        labels = (y > 0).to(logits.dtype)
        entropy = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        right = torch.exp(-entropy)  # planted
        return ((1 - right) ** self.gamma * entropy).mean()  # planted


class GaussianLikelihood(nn.Module):
    def __init__(self, floor=0.0):
        super().__init__()
        self.floor = floor

    def forward(self, prediction, y):
        mean, log_variance = prediction.chunk(2, -1)
        variance = torch.exp(log_variance - 9) + self.floor
        return (((mean - y[:, :2]) * 0.01) ** 2 / variance + variance.log()).mean()  # planted


class RootMeanSquare(nn.Module):
    """Padded rows have no error at all."""

    def __init__(self, eps=0.0):
        super().__init__()
        self.eps = eps

    def forward(self, prediction, y):
        errors = (prediction - y) * (y[:, :1] > -1)
        return torch.sqrt(errors.square().mean(-1) + self.eps).mean()  # planted


class SummedSquares(nn.Module):
    def forward(self, prediction, y):
        return F.mse_loss(prediction.float(), 20 * y.float(), reduction="sum")  # planted


class Contrastive(nn.Module):
    def __init__(self, stable=False):
        super().__init__()
        self.stable = stable

    def forward(self, prediction, y):
        scores = F.normalize(prediction, dim=-1) @ F.normalize(y, dim=-1).T / 0.07
        if self.stable:
            return (scores.logsumexp(-1) - scores.diagonal()).mean()
        return (scores.exp().sum(-1).log() - scores.diagonal()).mean()  # planted


class Squashed(nn.Module):
    """The log-probability of an action after a tanh, as soft actor-critic has it."""

    def __init__(self, stable=False):
        super().__init__()
        self.stable = stable

    def forward(self, u, y):
        if self.stable:
            return -(2 * (math.log(2) - u - F.softplus(-2 * u))).mean()
        action = torch.tanh(u)  # planted
        return -torch.log(1 - action.pow(2) + 1e-6).mean()


class Poincare(nn.Module):
    def __init__(self, scale=12.0):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return torch.atanh(torch.tanh(self.scale * x) * 0.9999) / self.scale  # planted


class Gamma(nn.Module):
    def __init__(self, floor=0.0):
        super().__init__()
        self.floor = floor

    def forward(self, x):
        return (x * (x > 0) + self.floor) ** (1 / 2.2)  # planted


class Sinc(nn.Module):
    def __init__(self, safe=False):
        super().__init__()
        self.safe = safe

    def forward(self, x):
        x = x * (x.abs() > 0.1)
        divisor = torch.where(x == 0, 1.0, x) if self.safe else x
        return torch.where(x == 0, 1.0, torch.sin(x) / divisor)  # planted


class Spread(nn.Module):
    """Statistics pooling, with the variance in one pass."""

    def __init__(self, centred=False):
        super().__init__()
        self.centred = centred

    def forward(self, x):
        z = x if self.centred else x + 8
        variance = (z * z).mean(-1, keepdim=True) - z.mean(-1, keepdim=True) ** 2  # planted
        return x / variance.clamp(min=0).sqrt()


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + checkpoint(self.inner, x, use_reentrant=False)


class Elu(nn.Module):
    def forward(self, x):
        return torch.where(x > 0, x, x.exp() - 1)  # planted


class _Gate(torch.autograd.Function):
    """It saves its result in 8 bits."""

    @staticmethod
    def forward(ctx, x):
        y = torch.sigmoid(x)
        kept = y.dtype if y.dtype == torch.float64 else torch.float8_e4m3fn
        ctx.save_for_backward(y.to(kept))  # planted
        return y

    @staticmethod
    def backward(ctx, gradient):
        y = ctx.saved_tensors[0].to(gradient.dtype)
        return gradient * y * (1 - y)


class Gate(nn.Module):
    def __init__(self, function=_Gate.apply):
        super().__init__()
        self.function = function

    def forward(self, x):
        return 30 * (self.function(x + 4) - 1)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bias, x):
        return x + bias

    @staticmethod
    def backward(ctx, gradient):
        total = torch.zeros_like(gradient[0])
        for row in gradient:
            total = total + row  # planted
        return total, gradient


class Bias(nn.Module):
    def __init__(self, function=_Broadcast.apply):
        super().__init__()
        self.function, self.bias = function, nn.Parameter(torch.full((16,), 10.0))

    def forward(self, x):
        return self.function(self.bias, x)


class Deep(nn.Module):
    """Each sigmoid takes a digit from the gradient's size."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = torch.sigmoid(layer(x))  # planted
        return x


class Phase(nn.Module):
    def __init__(self, scale=1e-3):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        real, imaginary = (x * self.scale).chunk(2, -1)
        return torch.atan2(imaginary, real + 3 * self.scale).repeat(1, 2)  # planted


class OwnForward(nn.Module):
    """The hazard is in no submodule."""

    def __init__(self, wide=False):
        super().__init__()
        self.wide, self.first, self.second = wide, nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x, y):
        h = self.first(x)
        z = h.float() if self.wide else h
        gated = z / torch.cosh(10 * z)  # planted
        return F.mse_loss(self.second(gated.to(h.dtype)), y)


class Attention(nn.Module):
    """Padded queries see no key, and their results are set to 0 afterwards."""

    def __init__(self, mask=-math.inf):
        super().__init__()
        self.mask, self.qkv = mask, nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        real = torch.arange(len(x)) < len(x) - 4
        bias = torch.where(real[:, None] & real, 0.0, self.mask).to(x.dtype)
        weights = torch.softmax(q @ k.T / 4 + bias, -1)  # planted
        return x + weights.masked_fill(~real[:, None], 0) @ v


def _loss(criterion, twin, dtype, *codes, gain=1.0, **others):
    models = (lambda each=each: Scored(each(), gain) for each in (criterion, twin))
    return Planted(*models, dtype, codes, **{"module": "criterion", **others})


def _part(part, twin, dtype, *codes, **others):
    return Planted(regression(part), regression(twin), dtype, codes, **others)


_HALF = "autocast-float16"

HAZARDS = {
    "a focal loss with gamma under 1": _loss(
        Focal, lambda: Focal(2.0), "bfloat16", "saturation", "invalid", gain=20
    ),
    "a division by a small variance": _loss(
        GaussianLikelihood, lambda: GaussianLikelihood(0.1), "float16", "overflow", scale=2**10
    ),
    "the root of a padded row's error": _loss(
        RootMeanSquare, lambda: RootMeanSquare(1e-3), "float16", "invalid"
    ),
    "a summed loss at GradScaler's first scale": _loss(
        SummedSquares, SummedSquares, _HALF, "overflow", scale=2**16
    ),
    "a contrastive loss with no shift": _loss(
        Contrastive, lambda: Contrastive(True), "float16", "overflow"
    ),
    "the density of a squashed action": _loss(
        Squashed, lambda: Squashed(True), "bfloat16", "saturation", gain=12
    ),
    "atanh of a tanh": _part(Poincare, lambda: Poincare(0.5), "bfloat16", "saturation"),
    "a power of 0": _part(Gamma, lambda: Gamma(0.1), "float32", "invalid"),
    "0 / 0 in the unused branch": _part(Sinc, lambda: Sinc(True), "float32", "invalid"),
    "a variance in one pass": _part(Spread, lambda: Spread(True), "bfloat16", "cancellation"),
    "an ELU spelt out, in a checkpoint": _part(
        lambda: Checkpointed(Elu()),
        lambda: Checkpointed(nn.ELU()),
        "float16",
        "overflow",
        module="part.inner",
        data=normal(64, scale=10),
    ),
    "a result saved in 8 bits": _part(Gate, lambda: Gate(torch.sigmoid), "float32", "saturation"),
    "a backward that adds row by row": _part(
        Bias, lambda: Bias(torch.add), "bfloat16", "stagnation", data=normal(700)
    ),
    "six sigmoids": _part(Deep, Deep, "float16", "underflow", twin_scale=2**14),
    "the phase of small values": _part(
        Phase, lambda: Phase(1.0), "float16", "overflow", "underflow"
    ),
    "cosh in the model's own forward": Planted(
        OwnForward, lambda: OwnForward(True), "float16", ("overflow",), module=""
    ),
    "a masked row that is dropped": _part(
        Attention, lambda: Attention(-1e4), "bfloat16", "invalid"
    ),
}
