"""The options that the commands share, and the checks on their values."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from nnprec.engine.precision import DEFAULT_DPS
from nnprec.engine.progress import Progress
from nnprec.errors import UserError, nearest
from nnprec.io.config.input import Data

File = str | PathLike[str]
REFERENCES = ("auto", "float64", "double-double", "mpmath")
DPS_RANGE = range(20, 1001)


class Options(TypedDict, total=False):
    """The options that the commands share, under the same names. None is the default."""

    dtype: str | Sequence[str] | None
    set: Mapping[str, object] | str | Sequence[str] | None  # {key: value}, or "key=value"
    precision: File | None
    data: Data | str | None  # a file, an array, or arrays by input name
    exclude_columns: str | Sequence[str] | None
    weights: File | None
    samples: int | None
    seed: int | None
    reference: str | None
    dps: int | None
    report: File | Sequence[File] | None
    progress: Progress | None


def several(given: Any) -> list[Any]:
    if isinstance(given, str | PathLike):
        return [given]
    return [] if given is None else list(given)


def paths(given: File | Sequence[File] | None) -> list[Path]:
    return [Path(path) for path in several(given)]


def require_ending(path: File | None, *endings: str) -> None:
    if path is not None and Path(path).suffix.lower() not in endings:
        raise UserError(f"the file's name must end in {endings[0]}", place=str(path))


def checked_reference(given: str | None) -> str:
    name = "auto" if given is None else given.strip().lower().replace("_", "-")
    if name not in REFERENCES:
        hint = nearest(name, REFERENCES) or f"use {', '.join(REFERENCES)}"
        raise UserError(f"unknown reference '{given}'", place="--reference", hint=hint)
    return name


def checked_dps(given: int | None) -> int:
    if given is not None and given not in DPS_RANGE:
        cause = f"must be from {DPS_RANGE[0]} to {DPS_RANGE[-1]:,}, not {given}"
        raise UserError(cause, place="--dps")
    return int(given or DEFAULT_DPS)


def checked_digits(given: float, option: str) -> float:
    if not 0 <= given < math.inf:
        raise UserError(f"must be a finite number, 0 or more, not {given}", place=option)
    return float(given)
