"""Where a dotted key, such as `layers.fc1.units`, lies in a model's file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args, get_origin

from nnprec.config.file import Config
from nnprec.config.layers import AnyLayer, LayerConfig, Repeat
from nnprec.config.section import Section
from nnprec.config.vary import KeyPart, KeyPath
from nnprec.errors import UserError, nearest, quoted
from nnprec.frontends.yaml.steps import named


class _NamedLayer(NamedTuple):
    name: str
    path: KeyPath
    config: LayerConfig


def names_a_layer(key: str) -> bool:
    first, _, rest = key.partition(".")
    return Config.key_for(first) == "layers" and bool(rest)


def key_path(config: Config | None, key: str) -> KeyPath:
    """The file need not have the key, but the schema must. Only a layer's key needs `config`."""
    if "" in key.split(".", 1) or key.endswith("."):
        raise UserError("a part of the key is empty")
    return _in_section(Config, config, key)


def _in_section(kind: type[Section], section: Section | None, key: str) -> KeyPath:
    if not key:
        return ()
    written, _, rest = key.partition(".")
    name = kind.known_key(written)
    here, held = KeyPart(name, kind), getattr(section, name, None)
    if not rest:
        return (here,)
    if name == "layers" and kind in (Config, Repeat):
        if isinstance(section, Config) and section.imported:
            raise UserError(f"{section.imported} has its own layers")
        return here, *_in_layers(held or (), rest)
    if isinstance(held, Section):
        return here, *_in_section(type(held), held, rest)
    for inner, by_glob in _sections(kind.model_fields[name].annotation):
        return here, *(_in_rules(inner, rest) if by_glob else _in_section(inner, None, rest))
    return here, KeyPart(rest)  # a mapping by the user's own names, such as columns


def _sections(annotation: Any, by_glob: bool = False) -> Iterator[tuple[type[Section], bool]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation, by_glob
    for argument in get_args(annotation):
        yield from _sections(argument, by_glob or get_origin(annotation) is dict)


def _in_rules(kind: type[Section], key: str) -> KeyPath:
    """As in `--set`, what follows the last dot is part of the glob unless it is a rule's key."""
    glob, _, last = key.rpartition(".")
    if glob and kind.key_for(last) in kind.model_fields:
        return KeyPart(glob), *_in_section(kind, None, last)
    return (KeyPart(key),)


def _in_layers(layers: Sequence[AnyLayer], key: str) -> KeyPath:
    """A layer in a block is BLOCK.LAYER, or LAYER alone if no other has that name."""
    found = list(_layers(layers))
    counts = Counter(own for own, _ in found)
    names = {own: x for own, x in found if counts[own] == 1} | {x.name: x for _, x in found}
    # Names may hold dots, so the longest that fits is meant.
    name = max((name for name in names if f"{key}.".startswith(f"{name}.")), key=len, default=None)
    if name is None:
        wanted, known = key.rpartition(".")[0] or key, [x.name for _, x in found]
        if several := [x.name for own, x in found if own == wanted]:
            raise UserError(f"several layers are named '{wanted}'", hint=f"use {quoted(several)}")
        hint = nearest(wanted, known) or (f"the layers are {quoted(known)}" if known else None)
        raise UserError(f"no layer is named '{wanted}'", hint=hint)
    layer, rest = names[name], key[len(name) + 1 :]
    if isinstance(layer.config, Repeat):
        first, _, inner = rest.partition(".")
        if first.isdecimal():
            hint = f"write {name}.{inner or 'LAYER.KEY'} for them all"
            raise UserError(f"the copies of '{name}' share their keys", hint=hint)
        if inner and Repeat.key_for(first) not in Repeat.model_fields:
            rest = f"layers.{rest}"
    return *layer.path, *_in_section(type(layer.config), layer.config, rest)


def _layers(layers: Sequence[AnyLayer]) -> Iterator[tuple[str, _NamedLayer]]:
    """Each layer at any depth, after the name that it has within its own block."""
    for index, (name, layer) in enumerate(named(layers)):
        here = KeyPart(index)
        yield name, _NamedLayer(name, (here,), layer)
        if activation := layer.activation:
            own = f"{name}.{activation.type}"
            yield own, _NamedLayer(own, (here, KeyPart("activation", type(layer))), activation)
        if isinstance(layer, Repeat):
            for own, inner in _layers(layer.layers):
                path = here, KeyPart("layers", Repeat), *inner.path
                yield own, _NamedLayer(f"{name}.{inner.name}", path, inner.config)
