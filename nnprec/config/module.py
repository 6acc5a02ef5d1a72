"""The `module:` key, which names a PyTorch model. PyTorch is never imported."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo

from nnprec.config.values import file_name

_HUB = "hf:"
_PYTHON = re.compile(r"(.+\.py)(?::(.*))?", re.IGNORECASE | re.DOTALL)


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


ModuleSource = PythonName | HubName | Callable[..., Any]


def names_module(text: str) -> bool:
    return text.lower().startswith(_HUB) or bool(_PYTHON.fullmatch(text))


def module_source(value: Any, info: ValidationInfo) -> ModuleSource:
    """Python callers may give a module, or a function of tensors."""
    if callable(value) or isinstance(value, PythonName | HubName):
        source: ModuleSource = value
        return source
    text = str(value)
    if text.lower().startswith(_HUB) and (name := text[len(_HUB) :].strip()):
        folder = file_name(name, info)
        return HubName(str(folder) if folder.is_dir() else name)
    if (match := _PYTHON.fullmatch(text)) and match[2]:
        return PythonName(file_name(match[1], info), match[2])
    raise ValueError(
        "FILE.py:NAME, which names a module or a function that returns one, or hf:NAME"
    )


Module = Annotated[ModuleSource, PlainValidator(module_source, json_schema_input_type=str)]
