"""`--vary KEY=A,B,C`: keys and their values, and the edits that put them into a document.

An edit is made before validation, as the file's author would make it in an editor.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral, Real
from typing import Any

from nnprec.config.document import Block, Items, Text, from_python, is_array, place_of, read_value
from nnprec.config.section import Section, shown
from nnprec.errors import OptionPlace, UserError

MAX_RUNS = 256
_LONGEST = 200  # characters in a value, which labels a run

# Quoted text hides its commas and brackets. A quote inside a word is only a letter.
_MARK = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|[][{}<>,]""")

Vary = str | Sequence[str] | Mapping[str, object]  # "KEY=A,B", several such, or {KEY: values}


@dataclass(frozen=True)
class VariedValue:
    written: Any  # as a document holds it, for the key's type to read
    typed: Any  # as YAML would type it, for the report


@dataclass(frozen=True)
class VariedKey:
    key: str
    values: Sequence[VariedValue]


def parse_vary(items: Iterable[object]) -> list[VariedKey]:
    return [_varied(key.strip(), values) for item in items for key, values in _pairs(item)]


def flow(value: Any) -> str:
    """A typed value in YAML's one-line form: `{std: [0.1, 2]}`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def too_many_runs() -> UserError:
    cause = f"the values and dtypes make more than the limit of {MAX_RUNS} runs"
    return UserError(cause, place="--vary")


def _pairs(item: object) -> Iterator[tuple[str, object]]:
    if isinstance(item, Mapping):
        yield from ((str(key), values) for key, values in item.items())
    elif not isinstance(item, str):
        raise UserError(f"expected KEY=A,B,C or a mapping, not {shown(item)}", place="--vary")
    else:
        key, equals, values = item.partition("=")
        if not (key.strip() and equals):
            hint = "as in input.noise.std=0.01,0.1"
            raise UserError("expected KEY=A,B,C", place=f"--vary {item}", hint=hint)
        yield key, values


def _varied(key: str, given: object) -> VariedKey:
    place = f"--vary {key}"
    if isinstance(given, str):
        values = [_from_text(text.strip(), place) for text in _split(given)]
    else:
        listed = _plain(given, place) if is_array(given) else given
        if isinstance(listed, Mapping) or not isinstance(listed, Iterable):
            raise UserError(f"expected a list of values, not {shown(given)}", place=place)
        values = [_from_object(item, place) for item in islice(listed, MAX_RUNS + 1)]
    if not values:
        raise UserError("there are no values", place=place)
    if len(values) > MAX_RUNS:
        raise too_many_runs()
    for index, value in enumerate(values):
        text = flow(value.typed)
        if len(text) > _LONGEST:
            raise UserError(f"a value may have at most {_LONGEST} characters", place=place)
        if any(x.typed == value.typed or flow(x.typed) == text for x in values[:index]):
            raise UserError(f"the value {shown(text)} is given twice", place=place)
    return VariedKey(key, values)


def _split(text: str) -> Iterator[str]:
    """At the commas outside brackets and quotes."""
    depth = start = 0
    for mark in _MARK.finditer(text):
        if mark[0] in "[{<":
            depth += 1
        elif mark[0] in "]}>":
            depth -= 1
        elif mark[0] == "," and depth <= 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def _from_text(text: str, place: str) -> VariedValue:
    if not text:
        raise UserError("a value is empty", place=place, hint="null stands for no value")
    return VariedValue(*read_value(text, OptionPlace(f"{place}={text}")))


def _from_object(item: object, place: str) -> VariedValue:
    from_python(item, place)  # refuses what no document can hold
    typed = _plain(item, place)
    return VariedValue(from_python(typed, OptionPlace(f"{place}={flow(typed)}")), typed)


def _plain(item: Any, place: str) -> Any:
    """In JSON's types. A path or a dtype is its name."""
    if hasattr(item, "tolist") and not isinstance(item, type):
        item = item.tolist()
    if isinstance(item, Mapping):
        return {str(key): _plain(value, place) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value, place) for value in item]
    if isinstance(item, bool | None):
        return item
    if isinstance(item, Real):
        return int(item) if isinstance(item, Integral) else float(item)
    return str(from_python(item, place))


@dataclass(frozen=True)
class KeyPart:
    """A key or a list's index, and the section that has it, if it is a section's."""

    name: str | int
    section: type[Section] | None = field(default=None, compare=False)


KeyPath = tuple[KeyPart, ...]


@dataclass(frozen=True)
class Edit:
    path: KeyPath
    value: Any  # as a document holds it
    place: OptionPlace

    @property
    def is_of_precision(self) -> bool:
        return self.path[0].name == "precision"


def edited(document: Any, edits: Sequence[Edit]) -> Any:
    """A copy. The keys that were there keep their order, which decides between globs."""
    for edit in edits:
        document = _with_value(document, edit.path, edit)
    return document


def _with_value(held: Any, path: KeyPath, edit: Edit) -> Any:
    if not path:
        return edit.value
    name, section = path[0].name, path[0].section
    place = place_of(held) or edit.place
    if isinstance(name, int):
        items = Items(held).at(place)
        items[name] = _with_value(held[name], path[1:], edit)
        return items
    if not isinstance(held, dict | None):
        if not (section and section.shorthand):
            cause = f"the file has {shown(held)} here, which has no key '{name}'"
            hint = f"write it as a mapping, with a value for '{name}' and for each of the others"
            raise UserError(cause, place=edit.place, hint=hint)
        held = {Text(section.shorthand).at(place): held}
    keys = dict(held or {})
    written = next(
        (key for key in keys if (section.key_for(key) if section else key) == name), None
    )
    value = _with_value(keys.get(written), path[1:], edit)
    # A message about this key must point at the edit, not at the line that it replaces.
    key = written if written and path[1:] else Text(name).at(edit.place)
    keys = {key if other == written else other: x for other, x in keys.items()}
    return Block({**keys, key: value}).at(place)
