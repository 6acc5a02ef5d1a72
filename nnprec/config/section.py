"""The base of every block of keys, and the kinds of value that keys take.

A block is lenient about spelling, and exact about where a mistake is. A ValueError from a value's
validator says what the value should have been.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nnprec.config.document import from_option, place_of
from nnprec.errors import OptionPlace, UserError, nearest
from nnprec.limits import MAX_AXES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Array

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "a name",
    "tuple": "a list",
    "dict": "keys and values",
    "model": "keys and values",
}

_PLAIN_NUMBERS = "write numbers with a decimal point, a plain minus and no thousands separator"

T = TypeVar("T")


def spelled(text: Any) -> Any:
    """`Nearest-Even` is `nearest_even`."""
    return re.sub(r"[-\s]+", "_", text.strip().lower()) if isinstance(text, str) else text


def shown(value: Any) -> str:
    """A user's value as a message quotes it."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if hasattr(value, "shape"):
        return "an array"
    text = "" if value is None else str(value)
    if len(text) > 60:
        text = f"{text[:60]}..."
    return f"'{text}'" if text else "empty"


def _allow_shorthand(schema: dict[str, Any], section: Any) -> None:
    if section.shorthand:
        keys = {k: schema.pop(k) for k in [*schema] if k not in ("title", "description")}
        schema["anyOf"] = [keys, keys["properties"][section.shorthand]]


class Section(BaseModel):
    """Validation raises UserError, with the line of the key or value at fault."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
        json_schema_extra=_allow_shorthand,
    )

    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for
    spellings: ClassVar[Mapping[str, str]] = {}  # other names for keys

    _places: dict[str | None, str | None] = PrivateAttr(default_factory=dict)

    def place(self, key: str | None = None) -> str | None:
        """`file:line` of a key or of the whole block, or the option that set it."""
        return self._places.get(key) or self._places.get(None)

    def is_option(self, key: str) -> bool:
        """Whether the key comes from the command line, and not from a file."""
        return isinstance(self.place(key), OptionPlace)

    def mistake(self, key: str | None, cause: str, hint: str | None = None) -> UserError:
        return UserError(cause, place=self.place(key), hint=hint)

    def overridden(self, other: Self) -> Self:
        """With the keys that `other` was given."""
        copy = self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})
        copy._places = {**self._places, **other._places, None: self.place()}
        return copy

    def with_options(self, **options: object) -> Self:
        """Options by their keys' names. None leaves a key alone."""
        section = self
        for key, value in options.items():
            if value is not None:
                option = from_option("--" + key.replace("_", "-"), key, value)
                section = section.overridden(section.model_validate(option))
        return section

    @classmethod
    def empty(cls) -> Self:
        return cls.model_validate({})

    @classmethod
    def key_for(cls, written: str) -> str:
        """In our spelling."""
        key: str = spelled(written)
        return cls.spellings.get(key, key)

    @classmethod
    def known_key(cls, written: str) -> str:
        key = cls.key_for(written)
        if key not in cls.model_fields:
            hint = nearest(key, [*cls.model_fields, *cls.spellings])
            if ":" in key:
                hint = "put a space after the colon"
            elif key.isdigit():  # `{std: 0,5}` has the keys std and 5
                hint = _PLAIN_NUMBERS
            hint = hint or f"the keys here are {', '.join(cls.model_fields)}"
            raise UserError(f"unknown key {shown(written)}", place=place_of(written), hint=hint)
        return key

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        places: dict[str | None, str | None]
        if cls.shorthand and not isinstance(given, Mapping | Section | None):
            places, values = {None: place_of(given)}, {cls.shorthand: given}
        elif isinstance(given, Mapping):
            places, values = cls._known_keys(given)
        else:
            return validate(given)
        for key, field in cls.model_fields.items():
            if field.is_required() and key not in values:
                raise UserError(f"`{key}` is missing", place=places[None], hint=field.description)
        try:
            section = validate(values)
        except _BadValue as bad:
            bad.error.place = bad.error.place or places.get(bad.key) or places[None]
            raise bad.error from None
        section._places = places
        return section

    @classmethod
    def _known_keys(
        cls, given: Mapping[str, Any]
    ) -> tuple[dict[str | None, str | None], dict[str, Any]]:
        places: dict[str | None, str | None] = {None: place_of(given)}
        values = {}
        for written, value in given.items():
            key = cls.known_key(written)
            if key in values:
                raise UserError(f"the key '{key}' is given twice", place=place_of(written))
            places[key], values[key] = place_of(written), value
        return places, values

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_value(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        key = str(info.field_name)
        try:
            return validate(value)
        except UserError as error:
            raise _BadValue(key, error) from None
        except ValidationError as error:
            raise _BadValue(key, _explained(key, value, error)) from None


class _BadValue(Exception):
    """Carries a mistake past pydantic, to the section that knows where its key is."""

    def __init__(self, key: str, error: UserError) -> None:
        self.key, self.error = key, error


def _explained(key: str, written: Any, error: ValidationError) -> UserError:
    first = error.errors()[0]
    kind, given, context = first["type"], first["input"], first.get("ctx", {})
    if isinstance(given, str) and isinstance(written, str) and given == spelled(written):
        given = written
    if kind in ("too_short", "string_too_short"):
        cause = f"`{key}` is empty"
    elif kind in ("too_long", "string_too_long"):
        cause = f"`{key}` is longer than the limit of {context['max_length']}"
    else:
        expected = _EXPECTED.get(kind.partition("_")[0]) or str(
            context.get("error", first["msg"].removeprefix("Input should be "))
        )
        for bound, words in (("ge", "at least"), ("le", "at most"), ("gt", "above")):
            if bound in context:
                expected = f"{words} {context[bound]:,.10g}"
        cause = f"`{key}` must be {expected}, not {shown(given)}"
    is_styled = kind.endswith("_parsing") and re.search(r"\d[,' ]\d|[\u2212\u2013]\d", str(given))
    return UserError(cause, place=place_of(given), hint=_PLAIN_NUMBERS if is_styled else None)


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
