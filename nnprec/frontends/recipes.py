"""A recipe narrows only the operands of products. Elsewhere it is its wide storage format."""

from pathlib import Path

from nnprec.config import PrecisionConfig
from nnprec.files import reading
from nnprec.graph.nodes import Graph
from nnprec.numerics.scaled import ScaledFormat
from nnprec.precision.globs import matches
from nnprec.precision.keys import Precision
from nnprec.precision.mappings import operand_format
from nnprec.precision.recipes import RECIPES

PLAN_MARK = "From `nnprec plan`"  # the comment in every file that it writes


def is_idle(dtype: str, graph: Graph, glob: str = "*") -> bool:
    """Whether this is a recipe that narrows nothing in the layers of the glob."""
    if dtype not in RECIPES:
        return False
    narrowed = RECIPES[dtype].keys() & {"weights", "operands"}
    layers = (graph.layers[n.layer] for n in graph.nodes if n.role in narrowed)
    return not any(matches(layer.name, glob, layer.module) for layer in layers)


def is_plan(source: object) -> bool:
    """Whether a `precision:` block's source is a plan's own result, or a file with its comment."""
    if not isinstance(source, Path) or not source.is_file():  # a pipe cannot be read again
        return isinstance(source, Precision)
    with reading(source) as file:
        return PLAN_MARK.encode() in file.read()


def check_recipes(config: PrecisionConfig, graph: Graph, *, planned: bool) -> None:
    """Refuses a recipe that would silently stand for its storage format.

    For example, int8 on a softmax narrows nothing. Plans do that on purpose, so they are exempt.
    So is a file in which the recipe narrows some other layer: it may be a copied plan.
    """
    uses = [(dtype, "*", config) for dtype in config.dtype or ()]
    rules = [(rule.dtype, glob, rule) for glob, rule in (config.layers or {}).items() if rule.dtype]
    idle = [(use, is_idle(use[0], graph, use[1])) for use in (*uses, *rules)]
    working = {dtype for (dtype, _, _), is_so in idle if not is_so}
    for dtype, glob, section in (use for use, is_so in idle if is_so):
        is_option = (section.place("dtype") or "").startswith("--")
        if is_option or not (planned or dtype in working):
            where = "the model" if section is config else f"'{glob}'"
            key = "" if section is config else f"layers.{glob}."
            products = "products" if "operands" in RECIPES[dtype] else "the weights of products"
            cause = f"the recipe {dtype} narrows only {products}, and {where} has none"
            hint = (
                f"to round the values themselves, set {key}storage={_plain_format(dtype)}; "
                f"to keep them wide, write {RECIPES[dtype]['storage']} for {dtype}"
            )
            raise section.mistake("dtype", cause, hint)


def _plain_format(recipe: str) -> str:
    """One with as many bits and no scale."""
    format = operand_format(RECIPES[recipe]["weights"])
    if not isinstance(format, ScaledFormat):
        return format.name
    half = format.element.bits // 2
    return f"q{half}.{half}" if format.element.fixed else format.element.name
