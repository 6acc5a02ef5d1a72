"""One matrix product on operands that its format holds exactly, so only the sums round."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from benchmarks.hardware.kernels import digits, switched, tf32

FAN_INS = (256, 1024, 4096, 16384)
SIDE = 64  # of the block of results that is measured
FULL_SIDE = 4096  # enough to fill the GPU; in smaller products, cuBLAS may split each sum


def widening(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.mT, out_dtype=torch.float32)


def single(x: Tensor, weight: Tensor, *, as_tf32: bool) -> Tensor:
    with tf32(as_tf32):
        return x.float() @ weight.float().mT


def fp8(x: Tensor, weight: Tensor, *, fast: bool) -> Tensor:
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x, weight.mT, one, one, out_dtype=torch.float32, use_fast_accum=fast)


def narrow(x: Tensor, weight: Tensor) -> Tensor:
    with switched(torch.backends.cuda.matmul, "allow_fp16_accumulation", True):
        return x @ weight.mT


@dataclass(frozen=True)
class Accumulator:
    operands: torch.dtype
    multiply: Callable[[Tensor, Tensor], Tensor]  # x @ weight.mT
    keys: tuple[str, ...] = ()  # what a user would set to simulate it
    format: str = ""  # in which the matrix unit takes the operands, if not their own


ACCUMULATORS = {
    "float32": Accumulator(torch.float32, partial(single, as_tf32=False)),
    "tf32": Accumulator(torch.float16, partial(single, as_tf32=True), format="tf32"),
    "float16": Accumulator(torch.float16, widening),
    "bfloat16": Accumulator(torch.bfloat16, widening),
    "fp8": Accumulator(torch.float8_e4m3fn, partial(fp8, fast=False)),
    "fp8, fast": Accumulator(torch.float8_e4m3fn, partial(fp8, fast=True), ("order=sequential",)),
    "float16, float16 sums": Accumulator(torch.float16, narrow, ("accumulate=float16",)),
}


def cases() -> Iterator[tuple[str, str, int]]:
    return product(ACCUMULATORS, ("mixed", "positive"), FAN_INS)


def operands(name: str, signs: str, fan_in: int) -> Tensor:
    """The inputs and the weight, stacked: normal values or their magnitudes, in float32."""
    values = np.random.default_rng(0).standard_normal((2, SIDE, fan_in))
    values = np.abs(values) if signs == "positive" else values
    return torch.from_numpy(values).to(ACCUMULATORS[name].operands).float()


def measured_block(name: str, pair: Tensor, side: int, device: str) -> Tensor:
    accumulator = ACCUMULATORS[name]
    x, weight = pair.to(device).repeat(1, side // SIDE, 1).to(accumulator.operands)
    return accumulator.multiply(x, weight)[:SIDE, :SIDE].cpu()


def block_digits(block: Tensor, pair: Tensor) -> float:
    return digits(block, pair[0].double() @ pair[1].double().mT)
