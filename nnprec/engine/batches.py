"""The samples of a training step. Its gradients sum over a batch, so each is one whole batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.model import LOSS_SCALE, Model, Samples
from nnprec.numerics.arrays import Array


@dataclass(frozen=True)
class Batches:
    """Of the user's samples, in order. Those that fill no whole batch are left out."""

    samples: Samples
    size: int
    targets: Samples | None = None  # whose only array is named `TARGETS`
    scale: float = 1.0

    @property
    def count(self) -> int:
        return self.samples.count // self.size

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        count = min(stop, self.count) - start
        rows = start * self.size, (start + count) * self.size
        arrays = {**self.samples.read(*rows), **(self.targets.read(*rows) if self.targets else {})}
        batches = {name: x.reshape(count, self.size, *x.shape[1:]) for name, x in arrays.items()}
        return batches | {LOSS_SCALE: np.full(count, self.scale)}

    def part(self, start: int, stop: int) -> Samples:
        rows = start * self.size, min(stop, self.count) * self.size
        targets = self.targets and self.targets.part(*rows)
        return replace(self, samples=self.samples.part(*rows), targets=targets)


def batches_of(model: Model) -> Batches:
    assert isinstance(model.samples, Batches)
    return model.samples


def with_loss_scale(model: Model, scale: float) -> Model:
    step = model.step and replace(model.step, loss_scale=scale)
    return replace(model, samples=replace(batches_of(model), scale=scale), step=step)
