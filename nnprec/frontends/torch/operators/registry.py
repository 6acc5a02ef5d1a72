"""The ATen operators that have a lowering of their own. PyTorch decomposes the others into these.

A function is registered under an operator's name, as `max`, or under one overload's, as `max.dim`.
Outside ATen the namespace comes first, as in `prims::iota`. It takes the schema's positional
arguments in order, and those of its keyword arguments that it names. A `Scalar` may arrive as a
`Tensor`. It may also name `call`; `shape` and `is_complex`, of its first result; all the results'
`shapes`; `layout`, of its first operand; its operands' `types`; `wide`, the modes in which a
recurrent state is float32; and `mixed`, those in which a norm's weights are wider than its input.

Its results need not have the axes of length 1, so `keepdim` can be ignored. Those that it cannot
give are None, or left off the end. It is not called if they are all empty. A result that
comes straight from `stored_on` has the layer's type on those targets, and stays wide on the others.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.registry import Call, Operator, Registry
from nnprec.graph.nodes import Role, Trait
from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.rules import KernelArithmetic
from nnprec.precision.modes import CPU, CUDA, on

OPERATORS = Registry()
operator = OPERATORS.operator
# For calls with a complex operand or result, and for operators that only such code calls.
COMPLEX_OPERATORS = Registry()
complex_operator = COMPLEX_OPERATORS.operator


def registered(overload: str, registry: Registry) -> Operator | None:
    return registry.get(overload) or registry.get(overload.partition(".")[0])


def as_tensor(x: Operand, call: Call) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, int) and not is_float(call.dtype):
        return call.indices(x)
    return call.builder.scalar(float(x) if isinstance(x, int) else x)


# How an operator says what its kernel does on each kind of device. The facts for a CPU were
# measured, and those for CUDA were read in PyTorch's source.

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


def total_stored_on(*targets: str, skip: Iterable[str] = ()) -> Callable[[Tensor], Tensor]:
    """As `stored_on`, for a sum. It errs as a narrow accumulator does, so it is no yardstick."""
    store = stored_on(*targets, skip=skip)
    return lambda x: x.builder.mark(store(x), Trait.STORED_TOTAL)


def as_saved(x: Tensor) -> Tensor:
    """Reads a statistic of the forward pass as it was stored, which may be in float32."""
    return x.builder.cast(x, Role.READ, only=frozenset())


@contextmanager
def in_registers(beside: Tensor) -> Iterator[None]:
    """What `kernel_has` says of the layer's sums and products does not hold of those in here."""
    builder, first = beside.builder, len(beside.builder.nodes)
    yield
    for node in builder.nodes[first:]:
        if node.primitive.accumulates:
            builder.mark(builder.tensor(node.index), Trait.IN_REGISTERS)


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
