"""A recipe narrows only the operands of products. Elsewhere it is its wide storage format."""

from itertools import product
from pathlib import Path

from nnprec.config.precision import PrecisionConfig
from nnprec.errors import UserError
from nnprec.files import as_text, reading
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.products import spared_layers, weightless_products
from nnprec.numerics.scaled import SCALED_FORMATS, ScaledFormat
from nnprec.precision.globs import matches
from nnprec.precision.keys import OPERAND_KEYS, RECIPES, Precision, merged, recipe_of
from nnprec.precision.mappings import fields_of, operand_format

PLAN_MARK = "From `nnprec plan`"  # the comment in every file that it writes


def check_recipes(config: PrecisionConfig, graph: Graph, *, planned: bool) -> None:
    """Refuses a recipe that would silently stand for its storage format.

    For example, int8 on a softmax narrows nothing. Plans do that on purpose, so they are exempt.
    So is a file in which the recipe narrows some other layer: it may be a copied plan.
    """
    _check_mappings(config)
    uses = [(dtype, None, config) for dtype in config.dtype or ()]
    rules = [(rule.dtype, glob, rule) for glob, rule in (config.layers or {}).items() if rule.dtype]
    attention = any(x.attention for x in (config, *(config.layers or {}).values()))
    idle = [(use, is_idle(use[0], graph, use[1], attention)) for use in (*uses, *rules)]
    working = {dtype for (dtype, _, _), is_so in idle if not is_so}
    for dtype, glob, section in (use for use, is_so in idle if is_so):
        if section.is_option("dtype") or not (planned or dtype in working):
            where = "the model" if section is config else f"'{glob}'"
            key = "" if section is config else f"layers.{glob}."
            products = "products" if "operands" in RECIPES[dtype] else "the weights of products"
            cause = f"the recipe {dtype} narrows only {products}, and {where} has none"
            hint = (
                f"to round the values themselves, set {key}storage={_plain_format(dtype)}; "
                f"to keep them wide, write {RECIPES[dtype]['storage']} for {dtype}"
            )
            if _casts(dtype, graph, glob):
                cause = f"the recipe {dtype} narrows nothing in {where}"
                hint = (
                    "products without weights need attention=true, "
                    "and a language model's head needs a layer rule"
                )
            raise section.mistake("dtype", cause, hint)


def is_plan(source: object) -> bool:
    """Whether a `precision:` block's source is a plan's own result, or a file with its comment."""
    if not isinstance(source, Path) or not source.is_file():  # a pipe cannot be read again
        return isinstance(source, Precision)
    with reading(source) as file:
        return PLAN_MARK in as_text(file.read(), source)


def is_idle(dtype: str, graph: Graph, glob: str | None = None, attention: bool = False) -> bool:
    """Whether this is a recipe that narrows nothing, in the model or in the layers of a rule."""
    if dtype not in RECIPES:
        return False
    casts = _casts(dtype, graph, glob)
    if RECIPES[dtype]["weights"] not in SCALED_FORMATS:
        return not casts
    weightless = set() if attention else weightless_products(graph)
    spared = set() if glob else spared_layers(graph)
    return all(cast.index in weightless or cast.layer in spared for cast in casts)


def _casts(recipe: str, graph: Graph, glob: str | None) -> list[Node]:
    """The operands that the recipe has a format for."""
    roles = RECIPES[recipe].keys() & OPERAND_KEYS
    casts = ((node, graph.layers[node.layer]) for node in graph.nodes if node.role in roles)
    return [cast for cast, layer in casts if matches(layer.name, glob or "*", layer.module)]


def _check_mappings(config: PrecisionConfig) -> None:
    """A mapping may change a recipe's own format, so it can be judged only beside its dtype."""
    for glob, section in (("", config), *(config.layers or {}).items()):
        rules = {glob: section.given()} if glob else {}
        for dtype, key in product(
            config.dtype or ["float32"], section.given().keys() & OPERAND_KEYS
        ):
            keys = Precision({"dtype": dtype, **config.given()}, rules).keys_for(glob)
            if not fields_of(keys[key]):
                continue
            try:
                operand_format(merged(recipe_of(keys["dtype"]), keys)[key], key)
            except UserError as error:
                raise section.mistake(key, error.cause, error.hint) from None


def _plain_format(recipe: str) -> str:
    """One with as many bits and no scale."""
    format = operand_format(RECIPES[recipe]["weights"])
    if not isinstance(format, ScaledFormat):
        return format.name
    half = format.element.bits // 2
    return f"q{half}.{half}" if format.element.fixed else format.element.name
