"""Gives a model its cache of keys and values, and refuses a `kv_cache` that could not apply."""

from dataclasses import replace

from nnprec.config.precision import PrecisionConfig
from nnprec.config.section import Section
from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.graph.cache import caches, with_caches
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics.formats import Format
from nnprec.numerics.scaled import ScaledFormat
from nnprec.precision.cache import CACHE_KEY
from nnprec.precision.globs import matches
from nnprec.precision.keys import cache_formats


def with_cache(model: Model, config: PrecisionConfig) -> Model:
    """The model itself, unless some key asks for a cache."""
    if not (sections := _with_the_key(config)):
        return model
    if model.step:
        refuse_cache_in_training(config)
    graph, first = with_caches(model.graph), next(iter(sections.values()))
    if not (casts := caches(graph)):
        hint = "attention is a product of queries and keys, a softmax, and a product with values"
        raise first.mistake(CACHE_KEY, "`kv_cache` needs attention, and the model has none", hint)
    layers = [graph.layers[cast.owner] for cast in casts]
    (precision, *_) = config.precisions(["float32"])
    for glob, section in sections.items():
        if glob is None:
            continue
        own = [x for x in layers if matches(x.name, glob, x.module)]
        if not own:
            cause = f"`kv_cache` needs attention, and '{glob}' has none"
            raise section.mistake(CACHE_KEY, cause, f"the first is in '{layers[0].name}'")
        last = [precision.rule_for(x.name, x.module) for x in own]
        if sections.keys().isdisjoint(last):
            cause = f"`kv_cache` does nothing in '{glob}', since the later rule '{last[0]}' wins"
            raise section.mistake(CACHE_KEY, cause, "set it in that rule, or for all layers")
    for cast, layer in zip(casts, layers, strict=True):
        try:
            formats = cache_formats(precision.keys_for(layer.name, layer.module))
            _check_blocks(graph, cast, formats.get(cast.attrs["part"]))
        except UserError as error:
            section = sections.get(precision.rule_for(layer.name, layer.module), first)
            raise section.mistake(CACHE_KEY, error.cause, error.hint) from None
    return replace(model, graph=graph)


def refuse_cache_in_training(config: PrecisionConfig | None) -> None:
    for section in _with_the_key(config or PrecisionConfig.empty()).values():
        hint = "attention=true narrows the products inside attention"
        raise section.mistake(CACHE_KEY, "a training step has no cache of keys and values", hint)


def _with_the_key(config: PrecisionConfig) -> dict[str | None, Section]:
    """The block itself, under None, and its rules by glob."""
    scopes = ((None, config), *(config.layers or {}).items())
    return {glob: section for glob, section in scopes if section.kv_cache}


def _check_blocks(graph: Graph, cast: Node, format: Format | ScaledFormat | None) -> None:
    """No engine ends a block early, or lets it run on into the next head."""
    width, part = cast.shape[-1], cast.attrs["part"]
    if isinstance(format, ScaledFormat) and format.block and width % format.block:
        cause = (
            f"{format.name} has blocks of {format.block}, which do not divide the {width} "
            f"channels of a head's {part} in '{graph.layers[cast.owner].name}'"
        )
        hint = "use int8, or a mapping such as {element: int4, group: token}"
        raise UserError(cause, hint=hint)
