"""A module's runs as plain data: the kernels that eager PyTorch launches, in each mode."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from nnprec.config.document import as_array
from nnprec.frontends.shared.dtypes import DType
from nnprec.numerics.arrays import Shape
from nnprec.numerics.formats import Format

INPUT, STORED = "input", "stored"  # the operators of a trace's leaves
CONTIGUOUS, CHANNELS_LAST, STRIDED = "contiguous", "channels last", "strided"

Step = dict[str, int]  # one kernel's position in the trace of each mode that runs it


@dataclass(frozen=True)
class Cast:
    """A rounding that a value suffers between the kernel that makes it and one that reads it."""

    module: str
    format: Format
    of_parameter: bool = False  # `module.to` made it, and no code of the model's
    line: str = field(default="", compare=False)
    backward: bool = False


@dataclass(frozen=True)
class Value:
    kernel: int  # its position in the trace
    result: int = 0
    casts: tuple[Cast, ...] = ()


@dataclass(frozen=True)
class Result:
    shape: Shape
    dtype: DType  # of each part, if it is complex
    is_complex: bool = False

    @property
    def held(self) -> Shape:
        """The shape in the graph, where a complex number's parts lie along a last axis."""
        return (*self.shape, 2) if self.is_complex else self.shape


@dataclass(frozen=True, eq=False)
class Kernel:
    operator: str  # as `add.Tensor`
    arguments: Mapping[str, Any]  # by the schema's names, with its defaults; tensors are `Value`s
    results: Sequence[Result | None]
    format: Format  # that it reads and writes
    module: str = ""
    line: str = ""  # of the user's code
    backward: bool = False  # in a training step's backward pass
    keywords: frozenset[str] = frozenset()  # the arguments that have no position
    numbers: tuple[float, ...] = ()  # those that are operands, and not sizes or axes
    is_view: bool = False  # it rounds nothing, and has no result to report
    view_of_parameter: bool = False
    mixed: bool = False  # it does not round operands that are wider than its format
    wide_state: bool = False  # it is recurrent, and its state and results stay in float32
    layout: str = CONTIGUOUS  # of its first operand

    @property
    def kind(self) -> str:
        """The operator with no namespace or overload."""
        return self.operator.rpartition("::")[2].partition(".")[0].strip("_")


@dataclass(frozen=True)
class KernelTrace:
    kernels: list[Kernel] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    module_outputs: dict[str, Value] = field(default_factory=dict)  # if they were asked for


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from values_in(item)


def with_values(argument: Any, change: Callable[[Value], Any]) -> Any:
    if isinstance(argument, tuple):
        return tuple(with_values(item, change) for item in argument)
    return change(argument) if isinstance(argument, Value) else argument


def type_name(torch_type: object) -> str:
    return str(torch_type).removeprefix("torch.")


@cache
def numpy_type(torch_type: object) -> DType:
    """ml_dtypes has PyTorch's narrow types, by the same names."""
    name = type_name(torch_type)
    return np.dtype(getattr(ml_dtypes, name, name))


def merged(traces: Mapping[str, KernelTrace]) -> list[Step]:
    """Lines up the traces, in an order that suits every mode, so that one graph can serve them all.

    Mostly they differ only in their types, and the first mode's kernel stands for a step's others.
    Where the code asks for the type and takes another path, as T5 clamps in float16, both are kept.
    """
    steps: list[Step] = []
    for mode, trace in traces.items():
        known = [next(traces[m].kernels[i] for m, i in step.items()) for step in steps]
        joined, ours, theirs = list[Step](), 0, 0
        for first, second, length in _runs(known, trace.kernels):
            joined += [*steps[ours:first], *({mode: i} for i in range(theirs, second))]
            for i, j in enumerate(range(second, second + length), first):
                if _same_values(known[i], trace.kernels[j]):
                    joined.append(steps[i] | {mode: j})
                else:
                    joined += [steps[i], {mode: j}]
            ours, theirs = first + length, second + length
        steps = joined
    return steps


def _runs(first: Sequence[Kernel], second: Sequence[Kernel]) -> Sequence[tuple[int, int, int]]:
    """Where the two agree: each run's two starts and its length. The last one is empty."""
    ours, theirs = [*map(_signature, first)], [*map(_signature, second)]
    if ours == theirs:
        return [(0, 0, len(ours)), (len(ours), len(ours), 0)]
    return SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()


def _signature(kernel: Kernel) -> Hashable:
    arguments = [
        with_values(x, lambda _: ...) for n, x in kernel.arguments.items() if n != "tensor"
    ]
    shapes = tuple(result and result.shape for result in kernel.results)
    return kernel.operator, kernel.module, kernel.backward, repr(arguments), shapes


def _same_values(first: Kernel, second: Kernel) -> bool:
    """`torch.tensor(x, dtype=h.dtype)` is one constant, though each mode has rounded it."""
    if first.operator != STORED or first.arguments["tensor"] is second.arguments["tensor"]:
        return True
    ours, theirs = (as_array(kernel.arguments["tensor"]) for kernel in (first, second))
    if not first.arguments["tensor"].is_floating_point():
        return np.array_equal(ours, theirs)
    with np.errstate(all="ignore"):
        rounded, extreme = (
            ours.astype(theirs.dtype).astype(float),
            abs(ours) == first.format.largest,
        )
    expected = np.where(extreme, np.sign(ours) * second.format.largest, rounded)
    return np.array_equal(expected, theirs.astype(float), equal_nan=True)
