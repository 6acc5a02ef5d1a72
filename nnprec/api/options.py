"""The options that the commands share, and the checks on their values."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from numpy.typing import ArrayLike

from nnprec.config.document import as_array, as_path, is_array
from nnprec.config.input import Data
from nnprec.config.overrides import Settings
from nnprec.engine.executor import Progress
from nnprec.errors import UserError, nearest
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import DEFAULT_DPS
from nnprec.report.planning import Planning
from nnprec.report.presentable import writer_for

File = str | PathLike[str]
# A mapping has the YAML file's form. A callable is a PyTorch module, or a function of tensors.
ModelSource = File | Mapping[str, Any] | Callable[..., Any]
Arrays = File | ArrayLike | Mapping[str, ArrayLike]  # PyTorch's tensors are arrays too
_REFERENCES = ("auto", "float64", "double-double", "mpmath")
_DPS_RANGE = range(20, 1001)


class Options(TypedDict, total=False):
    """The options that the commands share, under the same names. None is the default."""

    dtype: object  # a name, a dtype of NumPy's or PyTorch's, or a list of them
    set: Settings | None
    device: object  # a name, or PyTorch's device
    precision: File | Mapping[str, Any] | Planning | None
    original: ModelSource | None  # for analyze, compare and check
    gradients: bool | None  # likewise
    train: Settings | None  # keys of `train:`, with `gradients` and for train
    data: Arrays | None
    text: File | Iterable[str] | None  # a file with one sample a line, or the samples
    tokens: int | None
    calibration: Arrays | None
    exclude_columns: str | Sequence[str] | None
    weights: File | Mapping[str, ArrayLike] | None
    output_kind: Settings | None
    samples: int | None
    seed: int | None
    reference: str | None
    dps: int | None
    report: File | Sequence[File] | None
    scheduler: object  # a Dask scheduler's address, or a client
    progress: Progress | None


def checked_reports(options: Options) -> list[Path]:
    """The files of `report`, once the options that every command takes are found good."""
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
    reports, progress = paths(options.get("report"), "--report"), options.get("progress")
    for path in reports:
        writer_for(path)
    if progress is not None and not callable(progress):
        raise UserError("expected a function of (stage, done, total)", place="progress")
    return reports


def refuse_options(options: Options, command: str, *keys: str) -> None:
    for key in keys:
        if options.get(key) is not None and options.get(key) is not False:
            raise UserError(f"{command} has no such option", place=key)


def wants_gradients(options: Options) -> bool:
    given: object = options.get("gradients")
    if given is not None and not isinstance(given, bool):
        raise UserError(f"expected True or False, not {type(given).__name__}", place="gradients")
    return bool(given)


def has_train_keys(options: Options) -> bool:
    return bool(settings(options.get("train")))


def several(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not (
        isinstance(given, str | bytes | Mapping) or getattr(given, "ndim", None) == 0
    ):
        return list(given)
    return [] if given is None else [given]


def dtype_words(given: object) -> list[str]:
    """As they were typed, for a plan whose `dtype` names no format of ours."""
    words = (word.strip() for each in several(given) for word in str(each).split(","))
    return [*filter(None, words)]


def settings(given: Any) -> Settings:
    return given if isinstance(given, Mapping) else several(given)


def paths(given: object, option: str) -> list[Path]:
    return [as_path(path, option) for path in several(given)]


def output_path(given: File | None, option: str, *endings: str) -> Path | None:
    path = None if given is None else as_path(given, option)
    if path is not None and path.suffix.lower() not in endings:
        raise UserError(f"the file's name must end in {endings[0]}", place=str(path))
    return path


def file_or_mapping(given: object, place: str, wanted: str) -> Path | Mapping[str, Any]:
    if isinstance(given, str | PathLike):
        return as_path(given, place)
    if isinstance(given, Mapping):
        return given
    raise UserError(f"expected {wanted}, not {type(given).__name__}", place=place)


def model_source(given: object, place: str = "model") -> Path | Mapping[str, Any]:
    if callable(given) and not isinstance(given, type):
        return {"module": given}
    return file_or_mapping(given, place, "a file, a mapping, a module or a function of tensors")


def file_or_arrays(given: object, place: str) -> Data | None:
    if given is None:
        return None
    if isinstance(given, list | tuple) or is_array(given):
        return _array(given, place)
    source = file_or_mapping(given, place, "a file's name, an array, or arrays by name")
    if isinstance(source, Path):
        return source
    return {str(name): _array(x, f"{place}: '{name}'") for name, x in source.items()}


def file_or_lines(given: object) -> Path | list[str] | None:
    if given is None or isinstance(given, str | PathLike):
        return None if given is None else as_path(given, "text")
    lines = several(given)
    for line in lines:
        if not isinstance(line, str):
            cause = f"expected a file's name or a list of strings, not {type(line).__name__}"
            raise UserError(cause, place="text")
    return lines


def _array(given: object, place: str) -> Array:
    if isinstance(given, list | tuple):  # NumPy cannot read every tensor in a list by itself
        given = [as_array(item, place) if is_array(item) else item for item in given]
    elif not (is_array(given) or isinstance(given, Real)):
        raise UserError(f"expected an array, not {type(given).__name__}", place=place)
    return as_array(given, place)


def checked_reference(given: str | None) -> str:
    name = "auto" if given is None else str(given).strip().lower().replace("_", "-")
    if name not in _REFERENCES:
        hint = nearest(name, _REFERENCES) or f"use {', '.join(_REFERENCES)}"
        raise UserError(f"unknown reference '{given}'", place="--reference", hint=hint)
    return name


def checked_dps(given: int | None) -> int:
    if given is not None and (not isinstance(given, Real) or given not in _DPS_RANGE):
        cause = f"must be from {_DPS_RANGE[0]} to {_DPS_RANGE[-1]:,}, not {given}"
        raise UserError(cause, place="--dps")
    return int(given or DEFAULT_DPS)


def checked_digits(given: float, option: str) -> float:
    if not isinstance(given, Real) or not 0 <= given <= sys.float_info.max:
        raise UserError(f"must be a finite number, 0 or more, not {given}", place=option)
    return float(given)
