"""Random modules of a few steps that keep the shape (batch, 8, 16), and how nnprec does on one."""

import math
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import nnprec
from nnprec.errors import UserError
from tests.frontends.torch.real import ON_A_CPU, real_digits

CHANNELS, LENGTH = 8, 16
C, L = CHANNELS, LENGTH


class Step(nn.Module):
    """A function of the input, a parameter of its shape, and other modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.weight = nn.Parameter(torch.randn(C, L))
        self.register_buffer("order", torch.randperm(L))

    def forward(self, x):
        return self.function(self, x, *self.parts)


def _write_views(m, x):
    y = x.clone()
    y[:, 1:5, ::2] *= 0.3
    y[:, 0] = m.weight[0]
    y.transpose(1, 2)[:, 3].add_(x[..., 0])
    return y


def _write_masked(_, x):
    y = x * 1.1
    y[y < -1] = -1.0
    return y


def _write_buffer(m, x):
    m.order.add_(1).remainder_(L)
    return x[..., m.order]


def _top(_, x):
    values, index = x.topk(2)
    return x.scatter(-1, index, values * 1.05)


def _without_autocast(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return (x.float() @ m.weight.float().mT @ m.weight.float() / L).to(x.dtype)


def _cells(_, x, cell):
    state, steps = None, []
    for row in x.unbind(1):
        state = cell(row, state)
        steps.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(steps, 1)


def _batch_norm():
    norm = nn.BatchNorm1d(C)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_()
    return norm


def _image(module):
    return Step(lambda _, x, f: f(x.unflatten(2, (4, 4))).flatten(2), module)


def _resized(mode, **options):
    def resize(_, x):
        large = F.interpolate(x[:, None], scale_factor=1.7, mode=mode, **options)
        return F.interpolate(large, (C, L), mode=mode, **options)[:, 0]

    return Step(resize)


def _recurrent(kind, width=L, **options):
    return Step(lambda _, x, f: f(x)[0], kind(L, width, batch_first=True, **options))


_FUNCTIONS = {
    "add": lambda m, x: x + m.weight,
    "scale": lambda m, x: x * m.weight * 0.7 - 0.1,
    "divide": lambda m, x: x / (m.weight.abs() + 1),
    "powers": lambda _, x: (x.pow(2) + 1).rsqrt() + (x.abs() + 0.5) ** 1.3,
    "logarithms": lambda _, x: x.abs().log1p() + (-x.square()).exp(),
    "trigonometry": lambda _, x: x.sin() + torch.atan2(x, x.cos() + 2),
    "lerp": lambda m, x: torch.lerp(x, m.weight.to(x.dtype), 0.3).addcmul(x, x.tanh(), value=0.2),
    "addcdiv": lambda _, x: torch.addcdiv(x, x, x.abs() + 1),
    "where": lambda m, x: torch.where(m.weight > 0, x, 0.2 * x).clamp(-3, 3),
    "softmax": lambda _, x: x.softmax(-1) * 4,
    "log_softmax": lambda _, x: x.log_softmax(1) + 2,
    "masked softmax": lambda m, x: x.masked_fill(m.order < 3, torch.finfo(x.dtype).min).softmax(-1),
    "moments": lambda _, x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.1),
    "extremes": lambda _, x: x - x.amax(1, keepdim=True) + x.min(2, keepdim=True)[0] * 0.1,
    "logsumexp": lambda _, x: x - x.logsumexp(-1, keepdim=True),
    "normalize": lambda _, x: F.normalize(x, dim=-1) * 4,
    "cosine": lambda m, x: x * F.cosine_similarity(x, m.weight[None], -1)[..., None],
    "cumsum": lambda _, x: x.cumsum(-1) / 3,
    "across samples": lambda _, x: x - x.mean(0),
    "matmul": lambda m, x: x @ m.weight.mT @ x / L,
    "einsum": lambda m, x: torch.einsum("bcl,dl->bcd", x, m.weight).repeat(1, 1, 2) / 4,
    "baddbmm": lambda _, x: torch.baddbmm(x, x @ x.mT, x, beta=0.5, alpha=0.02),
    "attention": lambda _, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[
        :, 0
    ],
    "moves": lambda _, x: torch.cat(x.flip(1).roll(3, 2).chunk(2, -1)[::-1], -1).triu(-3),
    "index": lambda m, x: x[:, :, m.order] + x.index_select(2, m.order.flip(0)),
    "gather": lambda m, x: x.gather(2, m.order.expand_as(x)),
    "index_add": lambda m, x: x.index_add(2, m.order, x),
    "sort": lambda _, x: x.sort(-1)[0],
    "unfold": lambda _, x: F.pad(x, (1, 1), "reflect").unfold(2, 3, 1).sum(-1) / 2,
    "pads": lambda _, x: F.pad(x, (2, -2), value=0.3) + F.pad(x, (0, 3), "circular")[..., 3:],
    "mse": lambda m, x: F.mse_loss(x, m.weight.expand_as(x), reduction="none").sqrt(),
    "huber": lambda m, x: F.smooth_l1_loss(x, m.weight.expand_as(x), reduction="none"),
    "cross entropy": lambda m, x: (
        x * F.cross_entropy(x, (m.order % C).expand(len(x), L), reduction="none")[:, None] / 3
    ),
    "binary entropy": lambda m, x: F.binary_cross_entropy_with_logits(
        x, m.weight.sigmoid().expand_as(x), reduction="none"
    ),
    "in float32": lambda _, x: (x.float() * 1.3).sinh().asinh().to(x.dtype),
    "in place": lambda m, x: (x * 1.5).add_(m.weight).relu_().sub_(0.3),
    "top": _top,
    "write views": _write_views,
    "write masked": _write_masked,
    "write buffer": _write_buffer,
    "without autocast": _without_autocast,
}
_MODULES = {
    "linear": lambda: nn.Linear(L, L),
    "glu": lambda: nn.Sequential(nn.Linear(L, 2 * L), nn.GLU()),
    "bilinear": lambda: Step(lambda _, x, f: f(x, x.flip(2)), nn.Bilinear(L, L, L)),
    "conv": lambda: nn.Conv1d(C, C, 3, padding="same", dilation=2, groups=2),
    "conv2d": lambda: _image(nn.Conv2d(C, C, 3, padding=1, padding_mode="replicate")),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose1d(C, C, 4, 2, 1), nn.AvgPool1d(2)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(C, C, 1)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(L, L)),
    "max pool": lambda: _image(nn.MaxPool2d(3, 1, 1)),
    "adaptive pool": lambda: nn.Sequential(nn.AdaptiveAvgPool1d(23), nn.AdaptiveMaxPool1d(L)),
    "shuffle": lambda: _image(nn.Sequential(nn.PixelShuffle(2), nn.Tanh(), nn.PixelUnshuffle(2))),
    "nearest": lambda: _resized("nearest"),
    "bilinear resize": lambda: _resized("bilinear"),
    "bicubic resize": lambda: _resized("bicubic", align_corners=True),
    "batch norm": _batch_norm,
    "layer norm": lambda: nn.LayerNorm(L),
    "rms norm": lambda: nn.RMSNorm(L, 1e-6),
    "group norm": lambda: nn.GroupNorm(2, C),
    "instance norm": lambda: nn.InstanceNorm1d(C, affine=True),
    "local norm": lambda: nn.LocalResponseNorm(3, 0.3),
    "lstm": lambda: _recurrent(nn.LSTM, L // 2, bidirectional=True),
    "gru": lambda: _recurrent(nn.GRU, num_layers=2),
    "rnn": lambda: _recurrent(nn.RNN),
    "lstm cell": lambda: Step(_cells, nn.LSTMCell(L, L)),
    "gru cell": lambda: Step(_cells, nn.GRUCell(L, L)),
    "multihead": lambda: Step(
        lambda _, x, f: f(x, x, x)[0], nn.MultiheadAttention(L, 2, batch_first=True)
    ),
    "encoder": lambda: nn.TransformerEncoderLayer(L, 2, 32, batch_first=True),
    "decoder": lambda: Step(
        lambda _, x, f: f(x, x.flip(1)), nn.TransformerDecoderLayer(L, 2, 32, batch_first=True)
    ),
}
_ACTIVATIONS = """
    ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh
    Hardswish Hardsigmoid Softplus Softsign Tanhshrink Softshrink Dropout
"""
REFUSED = {
    "branch": lambda _, x: x if x.sum() > 0 else -x,
    "random": lambda _, x: x + torch.randn_like(x),
    "special": lambda _, x: torch.lgamma(x),
    "picked": lambda _, x: x + x[x > 0].mean(),
}
STEPS = {
    **{name: lambda f=f: Step(f) for name, f in (_FUNCTIONS | REFUSED).items()},
    **_MODULES,
    **{name: getattr(nn, name) for name in _ACTIVATIONS.split()},
}


@dataclass
class Outcome:
    steps: list[str]
    refusal: UserError | None = None
    gaps: dict[str, float] = field(default_factory=dict)  # nnprec's digits minus PyTorch's


def draw(seed):
    chance = random.Random(seed)
    return chance.choices([*STEPS], k=chance.randint(2, 5))


def outcome(steps, seed=0):
    """Any other exception than a refusal is what exit 3 reports."""
    torch.manual_seed(seed)
    module = nn.Sequential(
        *(STEPS[name]() for name in ["linear", *steps])
    )  # a recipe needs a product
    inputs = {"input": torch.randn(32, C, L)}
    try:
        nnprec.analyze(module, data=inputs, dtype=["autocast-bfloat16", "fp8"], samples=4)
        report = nnprec.analyze(module, data=inputs, dtype=ON_A_CPU, device="cpu")
    except UserError as error:
        return Outcome(steps, error)
    gaps = {}
    for run in report.runs:
        try:
            real = real_digits(module, inputs, run.dtype)
        except RuntimeError:  # the CPU lacks some 16-bit kernels
            continue
        gaps[run.dtype] = run.output.digits - real if math.isfinite(real) else 0.0
    return Outcome(steps, gaps=gaps)
