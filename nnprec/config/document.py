"""YAML as plain texts, lists and mappings that remember where they were written.

Scalars stay text until a key's type reads them, so `name: 010` and `eps: 1e-6` both mean what they
say. An option's value is converted to the same texts, and validated in the same way. A caller's
tensors become NumPy arrays, without PyTorch being imported.
"""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from numbers import Number
from os import PathLike, fsdecode
from pathlib import Path
from typing import Any, Self

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from nnprec.errors import OptionPlace, UserError
from nnprec.files import read_at_most
from nnprec.numerics.arrays import Array

_MAX_BYTES = 2**20
_MAX_DEPTH = 32
_MAX_VALUES = 200_000  # with aliases expanded

_TAG = "tag:yaml.org,2002:"


class Placed:
    place: str | None = None

    def at(self, place: str | None) -> Self:
        self.place = place
        return self


class Text(Placed, str):
    pass


class Items(Placed, list[Any]):
    pass


class Block(Placed, dict[str, Any]):
    pass


def place_of(value: object) -> str | None:
    return value.place if isinstance(value, Placed) else None


def from_option(option: str, key: str, value: object) -> Block:
    """One key as a command-line option sets it."""
    block: Block = from_python({key: value}, OptionPlace(option))
    return block


def from_python(value: Any, place: str, *, keyed: bool = False, depth: int = 0) -> Any:
    """A caller's value as if it were read from a file. With `keyed`, places name their keys."""

    def part(item: Any, step: str) -> Any:
        return from_python(item, place + step if keyed else place, keyed=keyed, depth=depth + 1)

    if depth > _MAX_DEPTH:
        raise UserError(f"the value is nested more than {_MAX_DEPTH} levels deep", place=place)
    if isinstance(value, Mapping):
        pairs = [[part(x, f"[{pair[0]!r}]") for x in pair] for pair in value.items()]
        return _block(pairs, place)
    if isinstance(value, list | tuple):
        return Items(part(item, f"[{i}]") for i, item in enumerate(value)).at(place)
    if value is None or (callable(value) and not isinstance(value, type)):  # a module
        return value
    if isinstance(value, PathLike):
        return as_path(value, place)
    if is_array(value) and not isinstance(value, np.generic | type):
        return as_array(value, place)
    return _text(_written(value, place), place)


def as_path(value: object, place: str) -> Path:
    if not isinstance(value, str | PathLike):
        raise UserError(f"expected a file's name, not {type(value).__name__}", place=place)
    if "\0" in (name := fsdecode(value)):
        raise UserError("a file's name cannot hold a null character", place=place)
    return Path(name)


def _written(value: object, place: str) -> str:
    """As YAML would spell it. A dtype is its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | Number):
        return str(value)
    if repr(type(value)) == "<class 'torch.dtype'>":
        return str(value).removeprefix("torch.")
    if isinstance(value, np.dtype | type):
        with suppress(TypeError):
            return np.dtype(value).name
    raise UserError(f"cannot take a value of the type {type(value).__name__}", place=place)


def _text(text: str, place: str) -> Text:
    if any("\ud800" <= character <= "\udfff" or character == "\0" for character in text):
        raise UserError("an escape here is not a character of text", place=place)
    return Text(text).at(place)


def read_document(path: Path) -> Block:
    root = _compose(read_at_most(path, _MAX_BYTES, "a YAML file"), path)
    document = root and _convert(root, path, count(), 0)
    if not isinstance(document, Block):
        cause = "expected YAML keys and values" if document else "the file is empty"
        raise UserError(cause, place=str(path), hint="`nnprec init` prints an example")
    return document


def read_value(text: str, place: str) -> tuple[Any, Any]:
    """An option's YAML value: as a document holds it, and as YAML types it, in JSON's types."""
    try:
        root = _compose(text.encode(), Path())
        if root is None:
            raise UserError("the value is only a comment", hint="put quotes round it")
        written = from_python(_convert(root, Path(), count(), 0), place)
        with warnings.catch_warnings(action="ignore"):
            typed = json.dumps(YAML(typ="safe", pure=True).load(text), default=str)
    except UserError as error:
        error.place = place
        raise
    except (YAMLError, ValueError, TypeError, LookupError):
        raise UserError("not a valid YAML value", place=place) from None
    return written, json.loads(typed)


def _compose(content: bytes, path: Path) -> Node | None:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = _MAX_DEPTH
    try:
        with warnings.catch_warnings(action="ignore"):  # an anchor may be defined again
            root: Node | None = yaml.compose(content)
    except MaxDepthExceededError as error:
        raise _too_deep(f"{path}:{error.problem_mark.line + 1}") from None
    except MarkedYAMLError as error:
        cause = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f", {error.context} from line {error.context_mark.line + 1}"
        hint = None
        if "'\\t'" in cause:
            hint = "YAML is indented with spaces, not tabs"
        elif "escape" in cause:
            hint = "a backslash in double quotes is an escape, so give a path single quotes"
        elif "alias" in cause:
            hint = 'put quotes round a glob that starts with a star, as in "*.norm"'
        elif "\N{NO-BREAK SPACE}".encode() in content:
            hint = "the file has a no-break space, which YAML does not take for a space"
        raise UserError(cause, place=f"{path}:{error.problem_mark.line + 1}", hint=hint) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        cause = "not valid YAML: " + str(error).partition("\n")[0]
        raise UserError(cause, place=str(path), hint="it must be text, saved as UTF-8") from None
    return root


def _convert(node: Node, path: Path, seen: Iterator[int], depth: int) -> Any:
    place = f"{path}:{node.start_mark.line + 1}"
    tag = str(node.tag)
    if depth > _MAX_DEPTH:
        raise _too_deep(place)
    if next(seen) > _MAX_VALUES:
        raise UserError(f"the file expands to more than {_MAX_VALUES:,} values", place=place)
    if not tag.startswith(_TAG) or "python" in tag:
        raise UserError(f"the tag '{tag}' is not supported", place=place)
    if isinstance(node, SequenceNode):
        return Items(_convert(item, path, seen, depth + 1) for item in node.value).at(place)
    if isinstance(node, MappingNode):
        pairs = [[_convert(part, path, seen, depth + 1) for part in pair] for pair in node.value]
        return _block(pairs, place)
    return None if tag == _TAG + "null" else _text(node.value, place)


def _block(pairs: list[list[Any]], place: str) -> Block:
    own: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, Text):
            raise UserError("a key must be plain text", place=place_of(key) or place)
        if key in own:
            raise UserError(f"the key '{key}' is given twice", place=key.place)
        own[key] = value
    merged = own.pop("<<", [])
    inherited: dict[str, Any] = {}
    for source in merged if isinstance(merged, list) else [merged]:
        if not isinstance(source, dict):
            raise UserError("`<<` merges only mappings", place=place)
        inherited |= {k: v for k, v in source.items() if k not in inherited and k not in own}
    return Block(inherited | own).at(place)


def _too_deep(place: str) -> UserError:
    return UserError(f"the file is nested more than {_MAX_DEPTH} levels deep", place=place)


def is_array(value: object) -> bool:
    """NumPy's, PyTorch's or any other library's."""
    return hasattr(value, "__array__")


def as_array(value: Any, place: str | None = None) -> Array:
    """With the same values and type. A tensor may be on any device, and may require a gradient."""
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    try:
        return _from_torch(torch, value) if torch and torch.is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"not an array: {error}".splitlines()[0], place=place) from None


def _from_torch(torch: Any, tensor: Any) -> Array:
    import ml_dtypes

    # NumPy lacks bfloat16 and fp8. ml_dtypes has them by PyTorch's names, and with the same bits.
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if narrow is None:
        return np.asarray(tensor.numpy(force=True))
    codes = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.asarray(codes.numpy(force=True).view(narrow))
