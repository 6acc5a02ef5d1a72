"""One run of a module as plain data: the kernels that eager PyTorch launches, in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnprec.frontends.shared.dtypes import DType
from nnprec.numerics.arrays import Shape
from nnprec.numerics.formats import Format

INPUT, STORED = "input", "stored"  # the operators of a trace's leaves
CONTIGUOUS, CHANNELS_LAST, STRIDED = "contiguous", "channels last", "strided"


@dataclass(frozen=True)
class Cast:
    """A rounding that a value suffers between the kernel that makes it and one that reads it."""

    module: str
    format: Format
    of_parameter: bool = False  # `module.to` made it, and no code of the model's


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
    keywords: frozenset[str] = frozenset()  # the arguments that have no position
    numbers: tuple[float, ...] = ()  # those that are operands, and not sizes or axes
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


def numpy_type(torch_type: object) -> DType:
    """ml_dtypes has PyTorch's narrow types, by the same names."""
    import ml_dtypes

    name = str(torch_type).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))
