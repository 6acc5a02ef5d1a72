"""Runs a network through PyTorch's real kernels, in each dtype."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.hardware.networks import Attention, Network, Step

# (x, weight, bias) to x @ weight.mT + bias, on matrices or equal stacks of them.
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
# The same on two matrices, given their largest magnitudes: x's and each row's of the weight.
ScaledProduct = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], Tensor]

ALIGNMENT = 32  # the 8-bit kernels refuse other sizes; padding with zeros changes no sum


def aligned(x: Tensor) -> Tensor:
    margins = [margin for size in reversed(x.shape) for margin in (0, -size % ALIGNMENT)]
    return functional.pad(x, margins).contiguous()


def fp8_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, peak: Tensor, peaks: Tensor, *, fast: bool
) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = [(p.max() / largest).float() for p in (peak, peaks)]
    a, b = (
        aligned(t.float() / scale).clamp(-largest, largest).to(torch.float8_e4m3fn)
        for t, scale in zip((x, weight), scales, strict=True)
    )
    bias = bias if bias is None else aligned(bias)
    y = torch._scaled_mm(a, b.mT, *scales, bias, out_dtype=x.dtype, use_fast_accum=fast)
    return y[: len(x), : len(weight)]


def int8_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, peak: Tensor, peaks: Tensor
) -> Tensor:
    scale, scales = (peak / 127).float(), (peaks / 127).float()
    a, b = (
        aligned(t).round().clamp(-128, 127).to(torch.int8)
        for t in (x / scale, weight / scales[:, None])
    )
    y = torch._int_mm(a, b.mT)[: len(x), : len(weight)] * (scale * scales)
    return y if bias is None else y + bias


@dataclass(frozen=True)
class Kernels:
    dtype: str  # what nnprec calls them
    storage: torch.dtype
    product: ScaledProduct | None = None


FLOATS = {name: Kernels(name, getattr(torch, name)) for name in ("float32", "float16", "bfloat16")}
KERNELS = FLOATS | {
    "tf32": Kernels("tf32", torch.float32),
    "fp8": Kernels("fp8", torch.bfloat16, partial(fp8_product, fast=False)),
    "fp8, fast": Kernels("fp8", torch.bfloat16, partial(fp8_product, fast=True)),
    "int8": Kernels("int8", torch.float32, int8_product),
}


@contextmanager
def switched(settings: object, name: str, value: bool) -> Iterator[None]:
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)


@contextmanager
def tf32(allowed: bool = True) -> Iterator[None]:
    """Left alone, PyTorch allows it in convolutions but not in matrix products."""
    with (
        switched(torch.backends.cuda.matmul, "allow_tf32", allowed),
        switched(torch.backends.cudnn, "allow_tf32", allowed),
    ):
        yield


def through_products(product: Product, step: Step, x: Tensor, *others: Tensor) -> Tensor:
    """PyTorch has 8-bit kernels for matrices only, so these layers are spelled out in those."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return product(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])

    match step:
        case nn.Linear():
            return linear(x, step.weight, step.bias)
        case nn.Conv2d():
            patches = functional.unfold(x, step.kernel_size, padding=step.padding).mT.flatten(0, 1)
            y = product(
                patches.unflatten(1, (step.groups, -1)).movedim(1, 0),
                step.weight.flatten(1).unflatten(0, (step.groups, -1)),
                step.bias.unflatten(0, (step.groups, -1)),
            )
            return y.movedim(0, 1).reshape(len(x), *x.shape[2:], -1).movedim(-1, 1)
        case Attention():
            q, k, v = (
                linear(x, *part).unflatten(2, (step.num_heads, -1)).movedim(2, 1).flatten(0, 1)
                for part in zip(
                    step.in_proj_weight.chunk(3), step.in_proj_bias.chunk(3), strict=True
                )
            )
            scores = product(q, k, None) * step.head_dim**-0.5 + step.mask(x)
            heads = product(scores.softmax(-1), v.mT, None).unflatten(0, (len(x), -1))
            return linear(heads.movedim(1, 2).flatten(2), step.out_proj.weight, step.out_proj.bias)
    return step(x, *others)


def run(
    network: Network, storage: torch.dtype, device: str, product: Product | None = None
) -> Tensor:
    x = torch.from_numpy(network.inputs).to(device, storage)
    moved = copy.deepcopy(network).to(device, storage)
    with torch.no_grad():
        return moved(x, partial(through_products, product)) if product else moved(x)


def calibrated(network: Network, scaled: ScaledProduct, device: str) -> Product:
    """For one pass, with static scales from the float64 one. Only weights have one a row."""
    peaks = []

    def recording(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = weight.abs().amax(-1)
        constant = bias is not None  # only attention's two inner products lack a bias
        peaks.append((x.abs().max(), rows if constant else rows.max().expand_as(rows)))
        return x @ weight.mT + (bias.unsqueeze(-2) if constant else 0)

    def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        peak, rows = peaks.pop(0)
        if x.ndim == 2:
            return scaled(x, weight, bias, peak, rows)
        biases = [None] * len(x) if bias is None else bias
        parts = zip(x, weight, biases, [peak] * len(x), rows, strict=True)
        return torch.stack([scaled(*part) for part in parts])

    spelled_out = run(network, torch.float64, device, recording)
    torch.testing.assert_close(spelled_out, run(network, torch.float64, device))
    return product


def digits(values: Tensor, reference: Tensor) -> float:
    """At most 16, which stands for no error at all."""
    error = (values.double() - reference).norm() / reference.norm()
    return round(-error.nan_to_num(1).clamp(1e-16, 1).log10().item(), 3)


def real_digits(network: Network, kernels: Kernels, device: str) -> float:
    product = kernels.product and calibrated(network, kernels.product, device)
    with tf32(kernels.dtype == "tf32"):
        outputs = run(network, kernels.storage, device, product)
    return digits(outputs, run(network, torch.float64, device))
