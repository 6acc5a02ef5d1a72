"""A host program's memory over many API calls, which should stay flat.

Usage: python -m benchmarks.host_memory [CALLS]. Exits with 1 if the process keeps growing.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from statistics import median

import psutil
import torch
from torch import nn

import nnprec
from tests.networks import mlp

MOST_GROWTH = 50  # MB, from the second fifth of the calls to the last. The first loads the code.
NETWORK = {"input": {"shape": 256}, "layers": mlp(512, 512, 10)}


def perceptron(width: int, layers: int) -> tuple[nn.Module, torch.Tensor]:
    """A new one for each call, as a search over models would make."""
    steps = (step for _ in range(layers) for step in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*steps).eval(), torch.randn(8, width)


def check(width: int, layers: int) -> None:
    module, x = perceptron(width, layers)
    nnprec.check(module, data=x, dtype="float16", min_digits=2)


def analyze() -> None:
    module = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval()
    nnprec.analyze(module, data=torch.randn(4, 16, 128), dtype="bfloat16")


def plan() -> None:
    module, x = perceptron(256, 2)
    nnprec.plan(module, data=x, min_digits=3)


def verify() -> None:
    module, x = perceptron(512, 2)
    nnprec.verify(module, data=x, dtype="float32", outputs=module(x).detach())


def assert_close(scale: float) -> None:
    x = torch.randn(256, 1024).bfloat16()
    with suppress(AssertionError):
        nnprec.assert_close(scale * x.tanh(), torch.tanh, x)


CALLS: list[Callable[[], object]] = [
    lambda: check(2048, 6),  # 100 MB
    lambda: check(64, 2),
    analyze,
    plan,
    verify,
    lambda: assert_close(1.0),
    lambda: assert_close(1.1),
    lambda: nnprec.analyze(NETWORK, dtype="float16", samples=32),
    lambda: nnprec.compare(NETWORK, dtype="float16,int8", samples=32),
    lambda: check(1024, 2),
]


def main(count: int) -> bool:
    sizes = []
    for call in islice(cycle(CALLS), count):
        call()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    step, medians = count // 5, []
    for start in range(0, 5 * step, step):
        part = sizes[start : start + step]
        medians.append(median(part))
        print(f"Calls {start + 1} to {start + step}: {medians[-1]:.0f} MB, {max(part):.0f} at most")
    growth = medians[-1] - medians[1]
    print(f"The process grew by {growth:.0f} MB. The goal is {MOST_GROWTH} at most.")
    return growth <= MOST_GROWTH


if __name__ == "__main__":
    sys.exit(0 if main(int(sys.argv[1]) if sys.argv[1:] else 300) else 1)
