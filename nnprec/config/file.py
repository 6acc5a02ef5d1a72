"""The config that a MODEL stands for: a whole YAML file, or one that only names a model."""

import os
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from nnprec.config.budget import BudgetConfig
from nnprec.config.document import from_python, read_document
from nnprec.config.input import InputConfig
from nnprec.config.layers import Layers
from nnprec.config.precision import PrecisionConfig
from nnprec.config.section import File, Name, Names, Section, Word, file_name
from nnprec.config.train import TrainConfig
from nnprec.config.vary import Edit, edited
from nnprec.engine.model import OutputKind
from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.numerics.arrays import Array

_HUB, _GGUF = "hf:", ".gguf"
_PYTHON = re.compile(r"(.+\.py)(?::(.*))?", re.IGNORECASE | re.DOTALL)

EVERY_OUTPUT = "*"

_OWN_FILE = "give FILE.py:NAME, where NAME is your module or a function that loads it"
_TF2ONNX = "convert it to ONNX: python -m tf2onnx.convert {} --output model.onnx"

# Files that nnprec does not read, by their endings: what they are, and the way to a model.
_KINDS = {
    ".pt .pth .pt2 .ptl .torchscript": ("a saved PyTorch model or its weights", _OWN_FILE),
    ".ckpt .tar": ("a training checkpoint", f"for PyTorch, {_OWN_FILE}; otherwise export to ONNX"),
    ".safetensors .bin .msgpack": (
        "a file of weights, with no layers",
        f"for a Hugging Face folder, give hf:FOLDER; otherwise {_OWN_FILE}",
    ),
    ".joblib .pkl .pickle .sav .skops": (
        "a pickled model, such as scikit-learn's",
        f"convert scikit-learn's with skl2onnx.to_onnx; for PyTorch, {_OWN_FILE}",
    ),
    ".keras .h5 .hdf5": (
        "a Keras model",
        'convert it to ONNX: keras.saving.load_model(FILE).export("model.onnx", format="onnx")',
    ),
    ".tflite .lite": ("a TensorFlow Lite model", _TF2ONNX.format("--tflite FILE")),
    ".pb": ("a TensorFlow graph", _TF2ONNX.format("--saved-model FOLDER")),
    ".ggml": ("a model in llama.cpp's old format", "give it as a .gguf file"),
    ".ort .engine .plan .trt .pte .mlmodel .mlpackage .rknn .hef .dlc": (
        "a model that is compiled for one runtime",
        "give the ONNX file or the PyTorch module that it was made from",
    ),
    ".pdmodel .pdiparams": ("a PaddlePaddle model", "convert it to ONNX with paddle2onnx"),
    ".npy .npz .csv .tsv": ("a file of data", "give the model first, and this after --data"),
}


@dataclass(frozen=True)
class PythonName:
    """`file.py:name`."""

    file: Path
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"


@dataclass(frozen=True)
class HubName:
    """`hf:NAME` or `hf:FOLDER`."""

    name: str

    def __str__(self) -> str:
        return _HUB + self.name


@dataclass(frozen=True)
class GgufName:
    """`FILE.gguf`, or any part of a split one."""

    file: Path

    def __str__(self) -> str:
        return str(self.file)


ModuleSource = PythonName | HubName | GgufName | Callable[..., Any]


def names_module(text: str) -> bool:
    lower = text.lower()
    return lower.startswith(_HUB) or lower.endswith(_GGUF) or bool(_PYTHON.fullmatch(text))


def _module_source(value: Any, info: ValidationInfo) -> ModuleSource:
    """Python callers may give a module, or a function of tensors."""
    if callable(value) or isinstance(value, PythonName | HubName | GgufName):
        source: ModuleSource = value
        return source
    text = str(value)
    if text.lower().startswith(_HUB) and (name := text[len(_HUB) :].strip()):
        folder = file_name(name, info)
        return HubName(str(folder) if folder.is_dir() else name)
    if text.lower().endswith(_GGUF):
        return GgufName(file_name(text, info))
    if (match := _PYTHON.fullmatch(text)) and match[2]:
        return PythonName(file_name(match[1], info), match[2])
    raise ValueError(
        "FILE.py:NAME, which names a module or a function that returns one, hf:NAME or FILE.gguf"
    )


Module = Annotated[ModuleSource, PlainValidator(_module_source, json_schema_input_type=str)]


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
        return {"module": _module_source(value, info)}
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
        description="A PyTorch model, instead of layers: FILE.py:NAME, which is run, hf:NAME "
        "or FILE.gguf.",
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
        if self.onnx:
            return "an ONNX model"
        if isinstance(self.module, GgufName):
            return "a GGUF file"
        return "" if self.module is None else "a PyTorch model"


def read_config(source: Path | Mapping[str, Any], edits: Sequence[Edit] = ()) -> Config:
    """A YAML file, or a mapping in its form, whose paths are relative to the current folder."""
    if isinstance(source, Mapping):
        return Config.model_validate(edited(from_python(source, "model", keyed=True), edits))
    document = edited(read_document(source), edits)
    return Config.model_validate(document, context={"folder": source.parent})


def own_config(source: Path | Mapping[str, Any], edits: Sequence[Edit] = ()) -> Config:
    """Before any option."""
    if _is_onnx(source):
        return Config.model_validate(edited({"onnx": source}, edits))
    if isinstance(source, Path) and names_module(str(source)):
        document = from_python({"module": str(source)}, str(source))
        return Config.model_validate(edited(document, edits))
    if isinstance(source, Path) and (other := _other_kind(source)):
        raise other
    return read_config(source, edits)


def is_yaml(source: object) -> bool:
    return not (_is_onnx(source) or names_module(str(source)))


def _is_onnx(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".onnx"


def _other_kind(path: Path) -> UserError | None:
    """For a file that people take for a MODEL. None is loaded, as most can run code."""
    ending = path.suffix.lower()
    found = next((x for endings, x in _KINDS.items() if ending in endings.split()), None)
    if _has(path, "saved_model.pb"):
        found = "a TensorFlow SavedModel", _KINDS[".pb"][1]
    elif _has(path, "config.json") or _has(path, "adapter_config.json"):
        found = "a Hugging Face folder", f"give it as hf:{path}"
    elif not found and _is_binary(path):
        found = "a binary file", "unpack it if it is an archive, or save it as UTF-8 if it is YAML"
    if not found:
        return None
    what, hint = found
    cause = f"this is {what}, and MODEL must be a YAML, ONNX or GGUF file, FILE.py:NAME or hf:NAME"
    return UserError(cause, place=str(path), hint=hint)


def _is_binary(path: Path) -> bool:
    """Git's test, but for UTF-16. A pipe can be read only once, so it is left to the parser."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    with reading(path) as file:
        start = file.read(8000)
    return b"\0" in start and not start.startswith((BOM_UTF16_LE, BOM_UTF16_BE))


def _has(folder: Path, name: str) -> bool:
    return os.path.isfile(folder / name)  # noqa: PTH113 (Path's raises on a name that is too long)
