"""Setting one key of a document before it is validated, as its author would in an editor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nnprec.config.document import Block, Items, Text, place_of
from nnprec.config.section import Section, shown
from nnprec.errors import UserError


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
    place: str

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
