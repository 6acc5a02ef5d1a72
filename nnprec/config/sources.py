"""The config that a MODEL stands for: a YAML file's, or one that only names a model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnprec.config.document import from_python
from nnprec.config.edits import Edit, edited
from nnprec.config.file import Config, read_config
from nnprec.config.model_kinds import other_kind
from nnprec.config.module import names_module


def own_config(source: Path | Mapping[str, Any], edits: Sequence[Edit] = ()) -> Config:
    """Before any option."""
    if _is_onnx(source):
        return Config.model_validate(edited({"onnx": source}, edits))
    if isinstance(source, Path) and names_module(str(source)):
        document = from_python({"module": str(source)}, str(source))
        return Config.model_validate(edited(document, edits))
    if isinstance(source, Path) and (other := other_kind(source)):
        raise other
    return read_config(source, edits)


def is_yaml(source: object) -> bool:
    return not (_is_onnx(source) or names_module(str(source)))


def _is_onnx(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".onnx"
