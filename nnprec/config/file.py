"""The whole YAML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from nnprec.config.budget import BudgetConfig
from nnprec.config.document import from_python, read_document
from nnprec.config.edits import Edit, edited
from nnprec.config.input import InputConfig
from nnprec.config.layers import Layers
from nnprec.config.module import Module, module_source, names_module
from nnprec.config.precision import PrecisionConfig
from nnprec.config.section import Section
from nnprec.config.train import TrainConfig
from nnprec.config.values import File, Name, Names, Word, file_name
from nnprec.engine.model import OutputKind
from nnprec.numerics.arrays import Array

EVERY_OUTPUT = "*"


def _weights(value: Any, info: ValidationInfo) -> Path | dict[str, Array]:
    """Python callers may give a state dict."""
    if isinstance(value, Mapping) and all(isinstance(x, np.ndarray) for x in value.values()):
        return dict(value)
    return file_name(value, info)


def _by_output(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {EVERY_OUTPUT: value}


def _original(value: Any, info: ValidationInfo) -> Path | Mapping[str, Any]:
    """Any model. One that is not a file of its own gets the YAML's form."""
    if isinstance(value, Mapping):
        return value
    if callable(value) or names_module(str(value)):
        return {"module": module_source(value, info)}
    return file_name(value, info)


Original = Annotated[
    Path | Mapping[str, Any], PlainValidator(_original, json_schema_input_type=str)
]
WeightsOrFile = Annotated[
    Path | dict[str, Array], PlainValidator(_weights, json_schema_input_type=str)
]
OutputKinds = Annotated[
    dict[str, Word[OutputKind]],
    BeforeValidator(_by_output, json_schema_input_type=OutputKind | dict[str, OutputKind]),
]


class Config(Section):
    """A network for nnprec, with its inputs, precision and budget."""

    name: Name | None = Field(None, description="The report's title. Default: the file's name.")
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] = Field(
        0, description="The same file and seed give the same report."
    )
    input: InputConfig = Field(default_factory=InputConfig.empty)
    weights: WeightsOrFile | None = Field(
        None,
        description="A .safetensors or .npz file with PyTorch's names, an index of shards, "
        "or a model's folder. Default: drawn.",
    )
    layers: Layers | None = Field(None, description="The network, in order.")
    outputs: Names | None = Field(None, description="The output layers. Default: the last.")
    output_kind: OutputKinds | None = Field(
        None, description="values (the default), logits or embedding; for all outputs, or by name."
    )
    onnx: File | None = Field(None, description="An ONNX model, instead of layers.")
    module: Module | None = Field(
        None,
        description="A PyTorch model, instead of layers: FILE.py:NAME, which is run, or hf:NAME.",
    )
    original: Original | None = Field(
        None, description="The model that this one was converted or quantised from."
    )
    precision: PrecisionConfig | None = None
    budget: BudgetConfig | None = None
    train: TrainConfig | None = None

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        for key in ("layers", "weights", "outputs"):
            if self.imported and getattr(self, key):
                raise self.mistake(key, f"{self.imported} has its own {key}")
        if self.onnx and self.module is not None:
            raise self.mistake("module", "give `onnx` or `module`, not both")
        return self

    @property
    def imported(self) -> str:
        """In words, if the network is not written out in layers."""
        return "an ONNX model" if self.onnx else "a PyTorch model" * (self.module is not None)


def read_config(source: Path | Mapping[str, Any], edits: Sequence[Edit] = ()) -> Config:
    """A YAML file, or a mapping in its form, whose paths are relative to the current folder."""
    if isinstance(source, Mapping):
        return Config.model_validate(edited(from_python(source, "model", keyed=True), edits))
    document = edited(read_document(source), edits)
    return Config.model_validate(document, context={"folder": source.parent})
