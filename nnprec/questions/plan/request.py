"""What the user asks of a plan besides its budget: rules to keep, and word lengths."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from nnprec.errors import UserError
from nnprec.graph.cache import caches
from nnprec.graph.nodes import Graph
from nnprec.numerics.formats import EXACT
from nnprec.precision.cache import CACHE_KEY
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import Keys, Precision

Rules = Mapping[str, Keys]  # by glob

FIXED = "fixed"  # the dtype that asks for word lengths
_SHORTEST, _LONGEST = 2, 53  # that a Q format can be
_ANY_LENGTH = tuple(range(_SHORTEST, 33))


def kept_rules(rules: Rules, asked: Collection[str]) -> Rules:
    """Those `asked` for with `--set`. A file's may be an earlier plan, so its formats give way.

    The cache's does not, since no plan chooses it.
    """

    def chooses(keys: Keys) -> bool:
        return any(keys.get(x, EXACT.name) != EXACT.name for x in ("dtype", "storage", "weights"))

    kept: dict[str, Keys] = {}
    for glob, keys in rules.items():
        if glob in asked or not chooses(keys):
            kept[glob] = keys
        elif CACHE_KEY in keys:
            kept[glob] = {CACHE_KEY: keys[CACHE_KEY]}
    return kept


def keys_by_layer(rules: Rules, graph: Graph) -> list[Keys]:
    """Each layer's own rule, or no keys. A plan's file may give only attention a cache."""
    precision, cached = Precision({}, rules), {cast.owner for cast in caches(graph)}
    globs = (precision.rule_for(layer.name, layer.module) for layer in graph.layers)
    own = ({} if glob is None else rules[glob] for glob in globs)
    return [
        {key: x for key, x in keys.items() if key != CACHE_KEY or index in cached}
        for index, keys in enumerate(own)
    ]


def with_kept(planned: Rules, kept: Rules, graph: Graph, writer: GlobWriter) -> Rules:
    """Only one rule applies to a layer, so a kept one with no dtype must repeat the plan's."""
    if not kept:
        return planned
    layers: dict[tuple[tuple[str, object], ...], list[str]] = {}
    both = zip(keys_by_layer(planned, graph), keys_by_layer(kept, graph), strict=True)
    for layer, (chosen, own) in zip(graph.layers, both, strict=True):
        if keys := own if "dtype" in own else {**chosen, **own}:
            layers.setdefault(tuple(keys.items()), []).append(layer.name)
    rules = [(glob, dict(keys)) for keys, names in layers.items() for glob in writer.cover(names)]
    return general_first(rules, writer)


def general_first(rules: Iterable[tuple[str, Keys]], writer: GlobWriter) -> Rules:
    """A name is also a glob for the layers under it, and the last match wins."""
    return dict(sorted(rules, key=lambda rule: -len(writer.matched(rule[0]))))


@dataclass(frozen=True)
class WordRequest:
    """For a fixed-point plan."""

    keys: Keys  # for every layer, besides its formats
    lengths: tuple[int, ...]  # in bits, rising
    kept: Sequence[Keys]  # each layer's own keys, which the plan must not change
    hls: bool = False  # the plan is for hls4ml, whose sigmoid and tanh are tables
    accumulator_bits: int | None = None  # the plan is for C, in which no step may need more

    @classmethod
    def of(cls, keys: Keys, lengths: object, kept: Sequence[Keys]) -> Self:
        if own := keys.keys() & {"storage", "weights"}:
            raise UserError(f"a fixed-point plan chooses the formats, so `{min(own)}` has no place")
        others = {key: value for key, value in keys.items() if key != "dtype"}
        request = cls(others, _ANY_LENGTH if lengths is None else _parsed(lengths), kept)
        if not any(request.chooses(layer, "storage") for layer in range(len(kept))):
            raise UserError("every layer has a format of its own, so nothing is left to plan")
        return request

    def chooses(self, layer: int, key: str) -> bool:
        """Whether the plan sets a layer's `storage` or `weights`."""
        return self.kept[layer].keys().isdisjoint(("dtype", key))

    @property
    def typical(self) -> Precision:
        """To choose the reference's arithmetic by, before any range is known."""
        return Precision({"dtype": "q8.8", **self.keys})


def _parsed(given: object) -> tuple[int, ...]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = [word.strip() for item in items for word in str(item).split(",")]
    known = {str(bits): bits for bits in range(_SHORTEST, _LONGEST + 1)}
    if not words or not all(word in known for word in words):
        cause = f"expected whole numbers of bits from {_SHORTEST} to {_LONGEST}, such as 8,16,32"
        raise UserError(cause, place="--word-lengths")
    return tuple(sorted({known[word] for word in words}))
