"""The user's own layer rules, which a plan leaves as they are."""

from collections.abc import Collection, Iterable, Mapping

from nnprec.graph.nodes import Graph
from nnprec.numerics.formats import EXACT
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import Keys, Precision

Rules = Mapping[str, Keys]  # by glob


def kept_rules(rules: Rules, asked: Collection[str]) -> Rules:
    """Those `asked` for with `--set`. A file's may be an earlier plan, so its formats give way."""

    def chooses(keys: Keys) -> bool:
        return any(keys.get(x, EXACT.name) != EXACT.name for x in ("dtype", "storage", "weights"))

    return {glob: keys for glob, keys in rules.items() if glob in asked or not chooses(keys)}


def keys_by_layer(rules: Rules, graph: Graph) -> list[Keys]:
    """Each layer's own rule, or no keys."""
    precision = Precision({}, rules)
    globs = (precision.rule_for(layer.name, layer.module) for layer in graph.layers)
    return [{} if glob is None else rules[glob] for glob in globs]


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
