"""The kinds of value that keys take. A ValueError here says what the value should have been."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from nnprec.config.section import spelled
from nnprec.limits import MAX_AXES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Array

T = TypeVar("T")


def _whole(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"0\d\d|\d+\.000", value):  # 1,024 or 1.000
        raise ValueError("written with no thousands separator")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        return float(value)
    return value


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return value if isinstance(value, list | tuple | None) else [value]


def numbers(value: Any) -> Array:
    def number(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [number(part) for part in item]
        if isinstance(item, np.ndarray) and np.can_cast(item.dtype, np.float64):
            return item
        return float(str(item).lower().replace(".inf", "inf"))

    try:
        array = np.array(number(value), np.float64)
    except ValueError:
        array = np.array(np.nan)
    if not array.size or np.isnan(array).any():
        raise ValueError("a number, or lists of numbers that have equal lengths")
    return array


def file_name(value: Any, info: ValidationInfo) -> Path:
    """Relative to the YAML file that names it."""
    if not isinstance(value, str | Path) or value == "":
        raise ValueError("a file name")
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / (Path(value).expanduser() if str(value).startswith("~/") else value)


def one_or_more(item: Any) -> BeforeValidator:
    """Lets a bare item stand for a list of one."""
    return BeforeValidator(_listed, json_schema_input_type=item | list[item])


WHOLE = BeforeValidator(_whole)  # `1e6` is a whole number too

Word = Annotated[T, BeforeValidator(spelled)]  # one of a Literal's words, in any letter case
Name = Annotated[str, Field(min_length=1, max_length=500)]
Names = Annotated[tuple[Name, ...], one_or_more(str | int)]
Count = Annotated[int, Field(ge=1, le=MAX_VALUES_PER_SAMPLE), WHOLE]
Counts = Annotated[tuple[Count, ...], Field(min_length=1, max_length=MAX_AXES), one_or_more(int)]
Number = Annotated[float, Field(ge=-1e300, le=1e300)]
Magnitude = Annotated[float, Field(ge=0, le=1e300)]
Positive = Annotated[float, Field(gt=0, le=1e300)]
Numbers = Annotated[Array, PlainValidator(numbers, json_schema_input_type=float | list[Any])]
File = Annotated[Path, PlainValidator(file_name, json_schema_input_type=str)]
