"""The whole YAML file."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from nnprec.io.config.budget import BudgetConfig
from nnprec.io.config.document import read_document
from nnprec.io.config.input import InputConfig
from nnprec.io.config.layers import Layers
from nnprec.io.config.precision import PrecisionConfig
from nnprec.io.config.section import Section
from nnprec.io.config.train import TrainConfig
from nnprec.io.config.values import File, Name, Names


class Config(Section):
    """A network for nnprec, with its inputs, precision and budget."""

    name: Name | None = Field(None, description="The report's title. Default: the file's name.")
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] = Field(
        0, description="The same file and seed give the same report."
    )
    input: InputConfig = Field(default_factory=lambda: InputConfig.model_validate({}))
    weights: File | None = Field(
        None, description="A .safetensors or .npz file with PyTorch's names. Default: drawn."
    )
    layers: Layers | None = Field(None, description="The network, in order.")
    outputs: Names | None = Field(None, description="The output layers. Default: the last.")
    onnx: File | None = Field(None, description="An ONNX model, instead of layers.")
    precision: PrecisionConfig | None = None
    budget: BudgetConfig | None = None
    train: TrainConfig | None = None

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        for key in ("layers", "weights", "outputs"):
            if self.onnx and getattr(self, key):
                raise self.mistake(key, f"an ONNX model has its own {key}")
        return self


def read_config(path: Path) -> Config:
    return Config.model_validate(read_document(path), context={"folder": path.parent})
