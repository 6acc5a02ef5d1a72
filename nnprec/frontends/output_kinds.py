"""What each output holds, from `output_kind` in the file and in the options."""

from collections.abc import Mapping

from nnprec.config.budget import VECTOR_KEYS, BudgetConfig
from nnprec.config.document import from_option
from nnprec.config.file import EVERY_OUTPUT, Config
from nnprec.config.overrides import Settings
from nnprec.engine.model import Model, OutputKind
from nnprec.errors import nearest, quoted
from nnprec.graph.nodes import Graph, Trait


def output_kinds(config: Config, option: Settings, model: Model) -> dict[str, OutputKind]:
    """Each item of the option is KIND, NAME=KIND or a mapping. Later ones win."""
    graph = model.graph
    items = option if isinstance(option, list | tuple) else [option]
    names = [name for name, index in graph.outputs.items() if not graph.nodes[index].integer]
    kinds = dict(model.output_kinds)  # what its front end knows
    for source in (config, *map(_as_config, items)):
        given = dict(source.output_kind or {})
        if every := given.pop(EVERY_OUTPUT, None):
            kinds = dict.fromkeys(names, every)
        if stray := next((name for name in given if name not in names), None):
            cause = f"no floating-point output is named '{stray}'"
            hint = nearest(stray, names) or f"they are {quoted(names)}"
            raise source.mistake("output_kind", cause, hint)
        kinds |= given
    if len(names) == 1 and not kinds and config.budget:  # a limit such as `max_kl` says what it is
        scopes = (config.budget, *config.budget.layers.values())
        if key := next((key for limits in scopes for key in limits.vector_keys), None):
            kinds[names[0]] = VECTOR_KEYS[key]
    if config.budget:
        _refuse_probabilities(config.budget, kinds, graph)
    return kinds


def _refuse_probabilities(
    budget: BudgetConfig, kinds: Mapping[str, OutputKind], graph: Graph
) -> None:
    """A second softmax would flatten them, and any divergence would look tiny."""
    for limits in (budget, *budget.layers.values()):
        for key in (key for key in limits.vector_keys if VECTOR_KEYS[key] == "logits"):
            for name in (name for name, kind in kinds.items() if kind == "logits"):
                steps = graph.lineage(graph.outputs[name], ("cast", "reshape", "transpose"))
                if any(Trait.PROBABILITY in node.traits for node in steps):
                    cause = f"`{key}` needs logits, and '{name}' holds probabilities"
                    hint = "leave out the last softmax or sigmoid, or use max_abs_error"
                    raise limits.mistake(key, cause, hint)


def _as_config(item: object) -> Config:
    if isinstance(item, str):
        name, _, kind = item.rpartition("=")
        item = {name.strip() or EVERY_OUTPUT: kind}
    return Config.model_validate(from_option("--output-kind", "output_kind", item))
