"""How an operator's function is declared, and how it is called with inputs and attributes.

A function has the operator's name. Its positional parameters are the operator's inputs, and its
keyword parameters are the attributes. An input annotated `Ints` or `Array` instead of `Tensor` must
be known at import. A keyword parameter named `call` receives the `Call`. Bad operands raise
ValueError. PyTorch's front end declares its operators so too, but calls them by their schemas.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from types import NoneType
from typing import Any, TypeVar, get_args

import numpy as np

from nnprec.frontends.shared.dtypes import DType
from nnprec.graph.builder import Builder
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array

Ints = Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    builder: Builder
    dtype: DType  # of the first output
    outputs: int
    known: Callable[[Tensor], Array]  # the value of a constant tensor

    def indices(self, values: Array | Ints | int) -> Tensor:
        return self.builder.literal(np.asarray(values), integer=True)


@dataclass(frozen=True, eq=False)
class Operator:
    function: Callable[..., Tensor | Sequence[Tensor]]
    namespace: str
    returns: DType | int  # the first output's type, or the input that has it
    extends: Callable[..., Any] | None = None  # whose attributes it also takes, as `**attributes`

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        own = inspect.signature(self.function).parameters.values()
        others = inspect.signature(self.extends).parameters.values() if self.extends else ()
        inherited = (x for x in others if x.kind == x.KEYWORD_ONLY)
        return {x.name: x for x in (*own, *inherited) if x.kind != x.VAR_KEYWORD}

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [each for each in self.parameters.values() if each.kind != each.KEYWORD_ONLY]

    @cached_property
    def static(self) -> dict[int, inspect.Parameter]:
        """The inputs that must be known at import, by position."""
        return {i: each for i, each in enumerate(self.inputs) if not _takes(each, Tensor)}

    def __call__(
        self, call: Call, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        self._check_signature(inputs, attributes)
        arguments: list[Any] = list(inputs)
        for position, (parameter, x) in enumerate(zip(self.inputs, inputs, strict=False)):
            if x is not None and position in self.static:
                value = call.known(x)
                arguments[position] = value if _takes(parameter, Array) else [*map(int, value.flat)]
        extra = {"call": call} if "call" in self.parameters else {}
        results = self.function(*arguments, **attributes, **extra)
        return [results] if isinstance(results, Tensor) else results

    def _check_signature(
        self, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> None:
        for name in attributes.keys() - self.parameters.keys():
            raise ValueError(f"its attribute '{name}' is not supported")
        for name, each in self.parameters.items():
            needed = each.kind == each.KEYWORD_ONLY and each.default is each.empty
            if needed and name != "call" and name not in attributes:
                raise ValueError(f"its attribute '{name}' is missing")
        variadic = self.inputs[0].kind == inspect.Parameter.VAR_POSITIONAL
        expected = self.inputs * len(inputs) if variadic else self.inputs
        for parameter, x in zip_longest(expected, inputs):
            if parameter is None:
                raise ValueError(f"it has {len(inputs)} inputs, but takes {len(expected)} at most")
            optional = parameter.default is not parameter.empty or _takes(parameter, NoneType)
            if x is None and not optional and parameter.name not in attributes:
                raise ValueError(f"its input '{parameter.name}' is missing")


class Registry(dict[str, Operator]):
    """A front end's operators, as NAME or NAMESPACE.NAME."""

    def operator(
        self,
        *names: str,
        namespace: str = "",
        returns: DType | int = 0,
        extends: Callable[..., Any] | None = None,
    ) -> Callable[[Function], Function]:
        """Registers a function under its own name, or else under the `names`."""

        def register(function: Function) -> Function:
            for name in names or [function.__name__]:
                key = f"{namespace}.{name}" if namespace else name
                self[key] = Operator(function, namespace, returns, extends)
            return function

        return register


def choose(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} '{value}' is not supported, only {', '.join(choices)}")
    return value


def primitive(name: str) -> Callable[[Tensor], Tensor]:
    """The function of an operator that is one step of the graph."""

    def function(x: Tensor) -> Tensor:
        return x.apply(name)

    return function


def _takes(parameter: inspect.Parameter, kind: object) -> bool:
    return kind in (parameter.annotation, *get_args(parameter.annotation))
