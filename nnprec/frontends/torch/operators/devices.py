"""How an operator says what its kernel does on each kind of device.

The facts for a CPU were measured, and those for CUDA were read in PyTorch's source.
"""

from collections.abc import Callable, Iterable

import torch

from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.rules import KernelArithmetic
from nnprec.precision.modes import CPU, CUDA, on

BOTH = CPU, CUDA

NARROW_NUMBERS = KernelArithmetic(numbers="storage")
NARROW_STEPS = KernelArithmetic(numbers="storage", steps="storage")
NARROW_SUMS = KernelArithmetic(sums="storage", order="sequential")
IN_SEQUENCE = KernelArithmetic(order="sequential")
TF32_PRODUCTS = KernelArithmetic(products="tf32")


def kernel_has(beside: Tensor, arithmetic: KernelArithmetic, *targets: str) -> None:
    """Says how the current layer computes on these targets."""
    layer = beside.builder.layers[beside.builder.current]
    layer.kernels = {**layer.kernels, **dict.fromkeys(targets, arithmetic)}


def stored_on(*targets: str, skip: Iterable[str] = ()) -> Callable[[Tensor], Tensor]:
    """Rounds a value inside a layer, where those targets' kernels keep it in the layer's type."""
    attrs = {"only": frozenset(targets), "skip": frozenset(skip)}
    return lambda x: x if x.integer else x.builder.cast(x.builder.load(x), Role.RESULT, **attrs)


def cpu_with_onednn() -> list[str]:
    """The 16-bit targets for which this processor has oneDNN's kernels. Those sum in float32."""
    names = {"bfloat16": "bf16", "float16": "fp16"}
    if not torch.backends.mkldnn.is_available():
        return []
    checks = {x: getattr(torch.ops.mkldnn, f"_is_mkldnn_{names[x]}_supported") for x in names}
    return on(CPU, *(name for name, is_supported in checks.items() if is_supported()))


def cpu_without_onednn() -> list[str]:
    """PyTorch's own plain kernels run there."""
    return [x for x in on(CPU, "bfloat16", "float16") if x not in cpu_with_onednn()]
