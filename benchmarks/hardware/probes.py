"""Products whose results show single bits of a GPU's arithmetic."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.hardware.accumulators import Accumulator
from benchmarks.hardware.kernels import tf32

DROPPED = 13  # the bits of float32 that tf32 lacks
HALF = 1 << DROPPED - 1
SIDES = (16, 64, 256, 1024, 4096)


def pointwise(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv2d(x.mT[None, :, :, None], weight[:, :, None, None])[0, :, :, 0].mT


# Each multiplies x by the identity, so it returns x as the kernel converted it.
ROUTES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear, input": lambda x, one: functional.linear(x, one),
    "linear, weight": lambda x, one: functional.linear(one, x).mT,
    "matmul, left": lambda x, one: x @ one,
    "matmul, right": lambda x, one: one @ x,
    "conv2d, input": pointwise,
    "conv2d, weight": lambda x, one: pointwise(one, x).mT,
}


def tf32_conversion(route: str, side: int, device: str) -> str:
    """The one rule that explains every result, on ties, their neighbours and other values."""
    random = np.random.default_rng(0)
    drawn = random.standard_normal((side, side), np.float32).view(np.uint32)
    tails = np.array([1, HALF - 1, HALF, HALF, HALF + 1, 2 * HALF - 1], np.uint32)
    bits = drawn >> DROPPED << DROPPED | random.choice(tails, drawn.shape)
    increments = {
        "truncated": 0,
        "ties away": HALF,
        "ties to even": HALF - 1 + (bits >> DROPPED & 1),
    }
    rules = {rule: bits + step >> DROPPED << DROPPED for rule, step in increments.items()}
    x = torch.from_numpy(bits.view(np.float32)).to(device)
    with tf32():
        seen = ROUTES[route](x, torch.eye(side, device=device)).cpu().numpy().view(np.uint32)
    rules["not converted"] = bits
    return next((rule for rule, wanted in rules.items() if np.array_equal(seen, wanted)), "other")


def accumulator_bits(accumulator: Accumulator, device: str) -> dict[str, int | bool]:
    """How far below the largest term a small one still counts, and whether sums are truncated."""
    side, large = 256, 128.0
    factors = 2.0 ** torch.arange(7, -7, -1, dtype=torch.float64)  # all normal in e4m3
    count, small = len(factors), torch.outer(factors, factors)

    def sums(*terms: tuple[Tensor | float, Tensor | float]) -> Tensor:
        pair = torch.zeros(2, side, side)
        for k, (left, right) in enumerate(terms):
            pair[0, :count, k], pair[1, :count, k] = left, right
        x, weight = pair.to(device).to(accumulator.operands)
        return accumulator.multiply(x, weight)[:count, :count].cpu().double()

    survives = sums((large, large), (factors, factors), (large, -large)) == small
    exact = large**2 + 1.75 * small
    up, down = (sums((s * large, large), (s * 1.75 * factors, factors)) for s in (1, -1))
    return {
        "bits": int((large**2 / small[survives].min()).log2()) + 1,
        "truncates": bool((up <= exact).all() and (down >= -exact).all()),
    }
