"""Gradient hazards, written as people write them, each beside a twin that is written safely.

A comment `# planted` marks each line that a finding may name. Real PyTorch is the oracle.
"""

import torch
from torch import nn
from torch.nn import functional as F

from tests.diagnose.real_steps import Planted, normal, regression


class Softplus(nn.Module):
    def forward(self, x):
        return torch.where(x > 8, x, torch.log1p(torch.exp(x)))  # planted


class SafeSoftplus(nn.Module):
    def forward(self, x):
        return torch.where(x > 8, x, torch.log1p(torch.exp(x.clamp(max=8))))


class Swish(nn.Module):
    def forward(self, x):
        gate = 1 / (1 + torch.exp(-x))  # planted
        return x * gate


class Magnitude(nn.Module):
    def __init__(self, eps=0.0):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        real, imaginary = (x / 1000).chunk(2, -1)
        power = real**2 + imaginary**2  # planted
        return 1000 * torch.sqrt(power + self.eps).repeat(1, 2)


class Hypot(nn.Module):
    def forward(self, x):
        return torch.hypot(*x.float().chunk(2, -1)).to(x.dtype).repeat(1, 2)


class GeM(nn.Module):
    """Generalised mean pooling, as image retrieval has it."""

    def __init__(self, floor=1e-6):
        super().__init__()
        self.floor = floor

    def forward(self, x):
        cubes = x.view(len(x), -1, 2).clamp(min=self.floor).pow(3)  # planted
        return cubes.mean(-1).pow(1 / 3).repeat(1, 2)


class Angles(nn.Module):
    """The angle between each row and a slightly moved copy, as a margin loss takes it."""

    def __init__(self, limit=1.0, shift=0.05):
        super().__init__()
        self.limit, self.shift = limit, nn.Parameter(shift * torch.randn(16))

    def forward(self, x):
        cosine = (F.normalize(x, dim=-1) * F.normalize(x + self.shift, dim=-1)).sum(-1)  # planted
        angle = torch.acos(cosine.clamp(-self.limit, self.limit))  # planted
        return x + angle[:, None]


class PositiveRoot(nn.Module):
    def forward(self, x):
        return torch.where(x > 1, x.sqrt(), x)  # planted


class SafePositiveRoot(nn.Module):
    def forward(self, x):
        return torch.where(x > 1, x.clamp(min=1).sqrt(), x)


class Distances(nn.Module):
    """Each row's to all the others, and so to itself."""

    def __init__(self, eps=0.0):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        squares = (x[:, None] - x[None]).pow(2).sum(-1)
        distances = (squares + self.eps).sqrt()  # planted
        return x * distances.mean(-1, keepdim=True) / 4


class RMSNorm(nn.Module):
    """The slope of rsqrt is its cube, which overflows long before the result does."""

    def __init__(self, wide=False):
        super().__init__()
        self.wide, self.weight = wide, nn.Parameter(torch.ones(16))

    def forward(self, x):
        small = (x / 40).float() if self.wide else x / 40
        scale = torch.rsqrt(small.pow(2).mean(-1, keepdim=True) + 1e-6)  # planted
        return self.weight * (small * scale).to(x.dtype)


class LayerScale(nn.Module):
    """A branch that starts almost switched off, so that its gradients are tiny."""

    def __init__(self):
        super().__init__()
        self.inner, self.gamma = nn.Linear(16, 16), nn.Parameter(torch.full((16,), 1e-5))

    def forward(self, x):
        branch = self.inner(x)
        return x + self.gamma * branch  # planted


class Normalised(nn.Module):
    """The smaller the values, the larger the gradient that passes back."""

    def forward(self, x):
        return F.layer_norm(x / 400, [16], eps=1e-8)  # planted


class _Compressed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if gradient.dtype == torch.float64:  # as gradcheck needs
            return gradient, None
        return gradient.to(ctx.dtype).to(gradient.dtype), None  # planted


class Compress(nn.Module):
    """Gradients cross from one device to another in 16 bits."""

    def __init__(self, dtype=torch.float16):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return _Compressed.apply(x, self.dtype) * 1e-5


class _Differenced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        ctx.save_for_backward(x)
        ctx.step = step
        return torch.sin(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        rise = torch.sin(x + ctx.step) - torch.sin(x - ctx.step)  # planted
        return gradient * rise / (2 * ctx.step), None


class Differenced(nn.Module):
    """A step with no formula for its slope."""

    def __init__(self, step=1e-3):
        super().__init__()
        self.step = step

    def forward(self, x):
        return _Differenced.apply(x, self.step)


class SoftCap(nn.Module):
    def __init__(self, offset=6.0):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return torch.tanh(x + self.offset)  # planted


class Confidence(nn.Module):
    """Cross entropy from probabilities, for labels of 0."""

    def forward(self, x):
        p = torch.sigmoid(4 * x + 6)  # planted
        return -torch.log((1 - p).clamp(min=1e-7)) / 4


class ConfidenceFromLogits(nn.Module):
    def forward(self, x):
        return F.softplus(4 * x + 6) / 4


class Entropy(nn.Module):
    def forward(self, x):
        p = torch.softmax(8 * x, -1)  # planted
        return x - torch.where(p > 0, p * p.log(), 0.0)


class EntropyFromLogits(nn.Module):
    def forward(self, x):
        return x - torch.softmax(8 * x, -1) * torch.log_softmax(8 * x, -1)


class Segments(nn.Module):
    """Thousands of tokens share one row of a table, whose gradient is their sum."""

    def __init__(self, dtype=None):
        super().__init__()
        self.table, self.dtype = nn.Embedding(2, 16), dtype

    def forward(self, x):
        rows = torch.zeros(len(x), dtype=torch.long)
        table = self.table.weight.to(self.dtype or x.dtype)
        return x + F.embedding(rows, table).to(x.dtype)  # planted


class Decay(nn.Module):
    """In bfloat16, x * 0.999 is x."""

    def __init__(self, rate=0.999, steps=200):
        super().__init__()
        self.rate, self.steps = rate, steps

    def forward(self, x):
        for _ in range(self.steps):
            x = x * self.rate  # planted
        return x


def _in(part, twin, dtype, *codes, **others):
    return Planted(regression(part), regression(twin), dtype, codes, **others)


_WIDE, _MANY = normal(64, scale=10), normal(2048)
_HALF = "autocast-float16"

HAZARDS = {
    "exp in the unused branch": _in(Softplus, SafeSoftplus, "float16", "overflow", data=_WIDE),
    "a sigmoid spelt out": _in(Swish, nn.SiLU, "float16", "overflow", data=_WIDE),
    "sqrt of squares that underflow": _in(Magnitude, Hypot, "float16", "underflow"),
    "pow of cubes that underflow": _in(GeM, lambda: GeM(0.1), "float16", "underflow"),
    "acos of a cosine that rounds to 1": _in(
        Angles, lambda: Angles(0.99, 1.0), "bfloat16", "saturation", "invalid"
    ),
    "sqrt in the unused branch": _in(PositiveRoot, SafePositiveRoot, "float32", "invalid"),
    "a distance of 0": _in(Distances, lambda: Distances(1e-2), "bfloat16", "invalid"),
    "the slope of rsqrt overflows": _in(RMSNorm, lambda: RMSNorm(True), "float16", "overflow"),
    "no loss scale": _in(LayerScale, LayerScale, _HALF, "underflow", twin_scale=2**16),
    "too large a loss scale": _in(
        Normalised, Normalised, "float16", "overflow", scale=2**16, twin_scale=2**8
    ),
    "a backward in float16": _in(
        Compress, lambda: Compress(torch.bfloat16), "float32", "underflow"
    ),
    "a backward that cancels": _in(
        Differenced, lambda: Differenced(0.25), "bfloat16", "cancellation"
    ),
    "tanh rounds to 1": _in(SoftCap, lambda: SoftCap(0.0), "bfloat16", "saturation"),
    "a probability rounds to 1": _in(Confidence, ConfidenceFromLogits, "bfloat16", "saturation"),
    "log of a probability that underflows": _in(Entropy, EntropyFromLogits, "float16", "underflow"),
    "an embedding's sum stagnates": _in(
        Segments, lambda: Segments(torch.float32), "bfloat16", "stagnation", data=_MANY
    ),
    "a decay rounds away": _in(Decay, lambda: Decay(0.999**200, 1), "bfloat16", "stagnation"),
}
