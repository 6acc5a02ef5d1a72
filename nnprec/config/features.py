"""Numbers that may differ by feature, which is a place along a sample's first axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Discriminator, Field, Tag

from nnprec.config.section import Section
from nnprec.config.values import Number
from nnprec.errors import listed, nearest, quoted
from nnprec.numerics.arrays import Array, Shape

T = TypeVar("T")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return "names"
    return "list" if isinstance(value, list | tuple) else "one"


def _form_of_pairs(value: Any) -> str:
    form = _form(value)
    return "one" if form == "list" and all(_form(item) == "one" for item in value) else form


def _pair(value: Any) -> Any:
    value = _plain(value)
    if _form(value) != "list" or len(value) != 2:
        raise ValueError("two numbers, as in [0, 5], or a list or mapping of such pairs")
    return value


_Forms = (
    Annotated[T, Tag("one")]
    | Annotated[list[T], Field(min_length=1), Tag("list")]
    | Annotated[dict[str, T], Field(min_length=1), Tag("names")]
)
_Pair = Annotated[tuple[Number, Number], BeforeValidator(_pair)]

ByFeature = Annotated[_Forms[T], Discriminator(_form), BeforeValidator(_plain)]
Ranges = Annotated[_Forms[_Pair], Discriminator(_form_of_pairs), BeforeValidator(_plain)]


@dataclass(frozen=True)
class Features:
    """Those of one input, or of what one layer reads."""

    shape: Shape  # one sample's
    names: tuple[str, ...] = ()
    sample: str = "a sample"  # as messages call it

    def numbers(self, section: Section, key: str) -> Array | float:
        """A key's one number, or an array that broadcasts against a sample."""
        value = self._in_order(section, key)
        return self.along_first_axis(value) if isinstance(value, list) else float(value)

    def pairs(self, section: Section, key: str) -> tuple[Array | float, Array | float]:
        value = self._in_order(section, key)
        if isinstance(value, list):
            value = map(self.along_first_axis, zip(*value, strict=True))
        first, second = value
        return first, second

    def along_first_axis(self, values: ArrayLike) -> Array:
        return np.array(values, np.float64).reshape(-1, *[1] * (len(self.shape) - 1))

    def name(self, position: int) -> str:
        return f"'{self.names[position]}'" if self.names else f"feature {position}"

    def first_of(self, faulty: Array | bool, *values: Array | float) -> tuple[str, list[float]]:
        """For a message: which feature is the first at fault, and its own of these values."""
        position = int(np.argmax(faulty))
        own = [float(np.broadcast_to(x, np.shape(faulty)).flat[position]) for x in values]
        return f" for {self.name(position)}" if np.ndim(faulty) else "", own

    def _in_order(self, section: Section, key: str) -> Any:
        value = getattr(section, key)
        if isinstance(value, dict):
            return self._by_name(section, key, value)
        if isinstance(value, list) and (len(value),) != self.shape[:1]:
            cause = f"`{key}` is a list of {len(value):,}, but {self.sample} has the shape"
            hint = "a list has one item for each feature, along the first axis"
            raise section.mistake(key, f"{cause} {list(self.shape)}", hint)
        return value

    def _by_name(self, section: Section, key: str, given: Mapping[str, Any]) -> list[Any]:
        """Letter case counts only where it tells columns apart, as in `columns`."""
        if not self.names:
            cause = f"`{key}` goes by name, but the features of {self.sample} have no names"
            hint = "give a list; only a CSV header or `input.columns` names the input's features"
            raise section.mistake(key, cause, hint)
        found: dict[str, Any] = {}
        for written, value in given.items():
            alike = [name for name in self.names if name.casefold() == written.casefold()]
            if not alike:
                hint = nearest(written, self.names) or f"the input's are {quoted(self.names)}"
                raise section.mistake(key, f"`{key}` names an unknown column '{written}'", hint)
            name = written if written in alike else alike[0]
            if name in found:
                raise section.mistake(key, f"`{key}` names '{name}' twice")
            found[name] = value
        if missing := [f"'{name}'" for name in self.names if name not in found]:
            raise section.mistake(key, f"`{key}` has nothing for {listed(missing, 5)}")
        return [found[name] for name in self.names]
