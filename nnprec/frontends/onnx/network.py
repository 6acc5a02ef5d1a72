"""An ONNX file's graph, as plain data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnprec.errors import UserError
from nnprec.frontends.shared.batching import InputType
from nnprec.frontends.shared.dtypes import Constant

# How many of these operators' inputs matter for their values, and not just their shapes or types.
_VALUE_INPUTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


@dataclass(frozen=True, eq=False)
class OnnxStep:
    """One node. An omitted input, or an output that nothing uses, has the name ""."""

    name: str
    module: str
    operator: str  # with its domain, unless that is the default one
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    serialized: bytes = b""  # the node itself, kept only if we lack the operator
    captured: Sequence[str] = ()  # what its bodies call the last of its inputs

    @property
    def bodies(self) -> list["Body"]:
        return [each for each in self.attributes.values() if isinstance(each, Body)]

    @property
    def type(self) -> str:
        return self.operator.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class Body:
    """The graph inside a Loop or a Scan, or one branch of an If."""

    inputs: Sequence[str]
    constants: Mapping[str, Constant]
    steps: Sequence[OnnxStep]
    outputs: Sequence[str]


def nested_steps(steps: Iterable[OnnxStep]) -> Iterator[OnnxStep]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from nested_steps(body.steps)


@dataclass(frozen=True, eq=False)
class OnnxNetwork:
    files: list[Path]  # the model's own, then its external data
    opsets: Mapping[str, int]
    inputs: Mapping[str, InputType]
    constants: Mapping[str, Constant]
    steps: Sequence[OnnxStep]  # those that reach an output, in order
    outputs: Mapping[str, str]  # each output's value
    assumptions: Sequence[str]
    adjust: Callable[[OnnxStep], OnnxStep] | None = None  # for each step, once it is unrolled

    def varying(self, *, surely: bool = False) -> set[str]:
        """The values that depend on the inputs' own values, and not only on their shapes.

        Whether the results of control flow do shows only once it is unrolled: `surely` omits them.
        """
        names = set(self.inputs)
        for step in self.steps:
            if surely and step.bodies:
                continue
            if not names.isdisjoint(step.inputs[: _VALUE_INPUTS.get(step.operator)]):
                names.update(filter(None, step.outputs))
        return names

    def mistake(
        self, cause: str, step: OnnxStep | None = None, hint: str | None = None
    ) -> UserError:
        node = f": node '{step.name}' ({step.type})" if step else ""
        return UserError(cause, place=f"{self.files[0]}{node}", hint=hint)
