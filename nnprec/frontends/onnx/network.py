"""An ONNX file's graph, as plain data."""

from collections.abc import Mapping, Sequence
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

    @property
    def type(self) -> str:
        return self.operator.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class OnnxNetwork:
    files: list[Path]  # the model's own, then its external data
    opsets: Mapping[str, int]
    inputs: Mapping[str, InputType]
    constants: Mapping[str, Constant]
    steps: Sequence[OnnxStep]  # those that reach an output, in order
    outputs: Mapping[str, str]  # each output's value
    assumptions: Sequence[str]

    def varying(self) -> set[str]:
        """The values that depend on the inputs' own values, and not only on their shapes."""
        names = set(self.inputs)
        for step in self.steps:
            if not names.isdisjoint(step.inputs[: _VALUE_INPUTS.get(step.operator)]):
                names.update(filter(None, step.outputs))
        return names

    def mistake(
        self, cause: str, step: OnnxStep | None = None, hint: str | None = None
    ) -> UserError:
        node = f": node '{step.name}' ({step.type})" if step else ""
        return UserError(cause, place=f"{self.files[0]}{node}", hint=hint)
