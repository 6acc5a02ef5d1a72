"""Turns a seed into a case: a way to build a module and its samples, a dtype and a budget."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tests.differential.cases import draw_budget, format_digits
from tests.differential.hazards import Dose
from tests.differential.modules.blocks import BLOCKS
from tests.differential.modules.hazards import FEATURES, HAZARDS, Draft
from tests.differential.modules.holders import AROUND_A_BLOCK, AROUND_A_MODEL
from tests.differential.modules.interfaces import PACKINGS, SIGNATURES, Plain
from tests.differential.modules.oracle import Oracle, call
from tests.differential.network import Part
from tests.differential.oracle import Output
from tests.frontends.torch.random_modules import REFUSED, STEPS, C, L, Step

ROUND = 2 * len(HAZARDS)  # this many seeds in a row give every hazard and its twin
DTYPES = [*["float16"] * 3, *["bfloat16"] * 2, "float32", "autocast-float16", "autocast-bfloat16"]
SAMPLES = [*[24] * 8, *[40] * 8, *[100] * 3, 1100]  # none is the length of another axis

# The odd ways, by where they go. Each group is listed as often as it is to be drawn.
WAYS = {
    "block": BLOCKS,
    "holder": {each.__name__: each for each in AROUND_A_BLOCK},
    "model": {each.__name__: each for each in AROUND_A_MODEL},
    "signature": {each.__name__: each for each in SIGNATURES},
    "packing": PACKINGS,
    "layer": {name: step for name, step in STEPS.items() if name not in REFUSED},
}
GROUPS = [*["block"] * 6, *["holder"] * 3, "model", *["signature", "packing", "layer"] * 2]


class Built(NamedTuple):
    module: nn.Module
    inputs: dict[str, torch.Tensor]
    parts: list[Part]


@dataclass(frozen=True)
class Case:
    seed: int
    ways: tuple[tuple[str, str], ...]  # each one's group and name
    samples: int
    dtype: str
    declared: bool  # the user has converted the module and the samples to the dtype
    in_training: bool  # the user has not called `eval()`
    used: bool  # the user has run the module, which fills its caches
    device: str | None
    budget: dict[str, float]

    @property
    def hazard(self):
        return HAZARDS[self.seed // 2 % len(HAZARDS)]

    @property
    def format(self) -> str:
        return self.dtype.removeprefix("autocast-")

    def chosen(self, group: str) -> list:
        return [WAYS[group][name] for each, name in self.ways if each == group]

    def build(self) -> Built:
        """Afresh each time, since a deep copy's closures would still reach the first module."""
        pair, twin = divmod(self.seed, 2)
        torch.manual_seed(pair)
        torch.compiler.reset()
        draft = Draft(torch.randn(self.samples, C, L), nn.Linear(L, FEATURES))
        front = self.hazard(draft, Dose(np.random.default_rng(pair), self.format, not twin))
        for hold in self.chosen("holder"):
            front = hold(front)
        blocks = [make() for make in self.chosen("block") + self.chosen("layer")]
        pool = Step(lambda _, x: x.mean(1)) if pair % 2 else nn.Identity()
        signature = [Plain, *self.chosen("signature")][-1]
        pack = [lambda y, _: y, *self.chosen("packing")][-1]
        module = signature(front, nn.Sequential(*blocks, pool, draft.head), pack)
        inputs = {"x": draft.x, **signature.others(self.samples)}
        for hold in self.chosen("model"):
            module = hold(module)
        if not self.in_training:
            module.eval()
        if self.used:
            call(module, {name: x[:6] for name, x in inputs.items()})
        if self.declared:
            stored = getattr(torch, self.dtype)
            module.to(stored)
            inputs = {n: x.to(stored) if x.is_floating_point() else x for n, x in inputs.items()}
        return Built(module, inputs, draft.parts)

    def __str__(self) -> str:
        twin = " (healthy twin)" if self.seed % 2 else ""
        states = [name for name in ("declared", "in_training", "used") if getattr(self, name)]
        return (
            f"Case {self.seed}: {self.hazard.__name__}{twin} in {self.dtype} {states}\n"
            f"  budget {self.budget}; {self.samples} samples, device {self.device}\n"
            f"  {'; '.join(f'{group}: {name}' for group, name in self.ways)}"
        )


def near_the_truth(rng: np.random.Generator, case: Case) -> dict[str, float] | None:
    """A limit from 0.15 to 0.6 digits to either side of what PyTorch really gives."""
    outputs = [each for each in Oracle(case).outputs.values() if isinstance(each, Output)]
    if not outputs or not all(each.finite for each in outputs):
        return None
    gap = float(rng.choice([-1, 1]) * rng.uniform(0.15, 0.6))
    kept = min(each.digits() for each in outputs) + gap
    if kept < 1:
        return None
    budgets = [
        {"min_digits": round(kept, 2)},
        {"min_worst_sample_digits": round(max(min(x.worst(0) for x in outputs) + gap, 1), 2)},
        {"max_lost_digits": round(max(format_digits(case.format) - kept, 0), 2)},
        {"max_abs_error": float(f"{10 ** -(min(x.places() for x in outputs) + gap):.3g}")},
    ]
    return budgets[rng.integers(len(budgets))]


def draw(seed: int) -> Case:
    """An even seed has the hazard, and the next seed is its healthy twin."""
    rng = np.random.default_rng([seed // 2, 1])
    groups = rng.choice(GROUPS, rng.integers(2, 4), replace=False)
    dtype = str(rng.choice(DTYPES))
    is_autocast = dtype.startswith("autocast")  # which is CUDA's, unless the device is a CPU
    case = Case(
        seed,
        ways=tuple((str(group), str(rng.choice([*WAYS[group]]))) for group in groups),
        samples=int(rng.choice(SAMPLES)),
        dtype=dtype,
        declared=rng.random() < 0.15 and not is_autocast,
        in_training=rng.random() < 0.4,
        used=rng.random() < 0.3,
        device="cpu" if rng.random() < 0.8 or is_autocast else None,
        budget={},
    )
    near = near_the_truth(rng, case) if rng.random() < 0.5 else None
    return replace(case, budget=near or draw_budget(rng, case.format, labels=False))
