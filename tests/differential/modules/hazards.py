"""The hazards. Each plants itself in a draft of a model, or plants its healthy twin.

Whether a model is in fact harmed is for the oracle to say.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from tests.differential.hazards import Dose
from tests.differential.network import Part
from tests.frontends.torch.random_modules import C, L, Step

FEATURES = 5  # of the result that a hazard reaches. No other result has as many.


@dataclass
class Draft:
    x: torch.Tensor
    head: nn.Linear
    parts: list[Part] = field(default_factory=list)

    def rare_samples(self, dose: Dose) -> np.ndarray:
        """Late ones, which a look at the first few would miss."""
        rare = len(self.x) - 1 - dose.rng.choice(len(self.x) // 4, 2, replace=False)
        self.parts.append(Part("result", 0, rare))
        return rare


def after_a_layer(function) -> nn.Module:
    """So that the hazard meets 16-bit values under autocast too."""
    return nn.Sequential(nn.Linear(L, L), Step(function))


def rms_norm(x):
    return x * (x * x).mean(-1, keepdim=True).rsqrt()


def no_hazard(draft: Draft, dose: Dose):
    return nn.Sequential(nn.Linear(L, L), dose.either(nn.Tanh, nn.SiLU)())


def large_squares(draft: Draft, dose: Dose):
    block = after_a_layer(lambda _, x: rms_norm(x))
    block[0].weight.data *= math.sqrt(dose.huge())
    return block


def large_exponents(draft: Draft, dose: Dose):
    gain = dose.either(math.log(dose.limit("max")), 1.5)
    return after_a_layer(lambda _, x: (gain * x).exp() / (gain * x).exp().sum(-1, keepdim=True) * 4)


def mask_constant(draft: Draft, dose: Dose):
    ways = [
        lambda x, hidden, low: x.masked_fill(hidden, low),
        lambda x, hidden, low: x + hidden.to(x.dtype) * low,
        lambda x, hidden, low: torch.where(hidden, torch.full_like(x, low), x),
    ]
    mask, low = ways[dose.rng.integers(len(ways))], dose.either(-1e9, -1e4)
    return after_a_layer(lambda m, x: mask(x, m.order < 4, low).softmax(-1) * 8)


def offset(draft: Draft, dose: Dose):
    block = after_a_layer(lambda _, x: x - x.mean(-1, keepdim=True))
    block[0].bias.data += dose.offset()
    return block


def variance(draft: Draft, dose: Dose):
    shift = math.sqrt(dose.offset())

    def by_moments(_, x):
        y = x + shift
        return x * (y.square().mean(-1, keepdim=True) - y.mean(-1, keepdim=True).square())

    return after_a_layer(by_moments)


def small_steps(draft: Draft, dose: Dose):
    step = dose.either(dose.limit("eps") * dose.decades(-1, 1), 0.3)

    def integrate(_, x):
        state = torch.ones_like(x)
        for _ in range(6):
            state += step * x
        return (state - 1) / (6 * step)

    return after_a_layer(integrate)


def many_updates(draft: Draft, dose: Dose):
    repeats = dose.either(12, 1)

    def pool(_, x):
        updates = x[:, :2].sigmoid().flatten(1).repeat(1, repeats)
        index = torch.zeros(updates.shape[1], dtype=torch.long)
        total = x.new_zeros(len(x), 1).index_add_(1, index, updates)
        return x * total[..., None] / (L * repeats)

    return after_a_layer(pool)


def small_feature(draft: Draft, dose: Dose):
    feature, size = dose.rng.integers(FEATURES), max(dose.tiny(), 1e-44)
    draft.head.weight.data[feature] *= size
    draft.head.bias.data[feature] *= size
    draft.parts.append(Part("result", -1, np.array([feature])))
    return nn.Linear(L, L)


def rare_spike(draft: Draft, dose: Dose):
    draft.x[draft.rare_samples(dose)] *= math.sqrt(dose.huge())
    return after_a_layer(lambda _, x: rms_norm(x))


def rare_offset(draft: Draft, dose: Dose):
    draft.x[draft.rare_samples(dose)] += dose.offset()
    return nn.Sequential(nn.LayerNorm((C, L)), nn.Linear(L, L))


HAZARDS = [
    *(no_hazard, large_squares, large_exponents, mask_constant, offset, variance),
    *(small_steps, many_updates, small_feature, rare_spike, rare_offset),
]
