"""What a run must meet. A limit that this model could never be held to is refused at once."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import product

from nnprec.config.budget import KEYS, VECTOR_KEYS, BudgetConfig, Limits
from nnprec.engine.model import Model, token_inputs, vector_kind
from nnprec.graph.nodes import Graph
from nnprec.graph.products import weighted_layers
from nnprec.precision.globs import matches
from nnprec.results import MOST_LISTED_FEATURES, Limit, OutputResult
from nnprec.verdict.baseline import Baseline
from nnprec.verdict.limits import no_perplexity

MAX_DROP = 0.1


def output_layers(graph: Graph) -> dict[str, str]:
    """The layer that makes each floating-point output."""
    nodes = {tensor: graph.nodes[index] for tensor, index in graph.outputs.items()}
    return {tensor: graph.layers[n.layer].name for tensor, n in nodes.items() if not n.integer}


@dataclass(frozen=True)
class Budget:
    model: Model
    config: BudgetConfig
    baseline: Baseline | None = None
    max_drop: float = MAX_DROP

    def __post_init__(self) -> None:
        outputs = output_layers(self.graph)
        _require_features(self.config, self.graph, outputs.values())
        _require_box(self.config, self.model, outputs.values())
        _require_kinds(self.config, self.model, outputs, "no output")
        for glob, limits in self.config.layers.items():
            _require_layers(glob, limits, self.model)

    @property
    def graph(self) -> Graph:
        return self.model.graph

    def __bool__(self) -> bool:
        return bool(self.config.given or self.config.layers or self.baseline)

    def limits(self) -> list[Limit]:
        """All of them, for a report to state."""
        scopes = [(None, self.config), *self.config.layers.items()]
        found = [Limit(key, x, glob) for glob, own in scopes for key, x in own.given.items()]
        if self.baseline:
            found.append(Limit("max_drop", self.max_drop, baseline=self.baseline.path.name))
        return found

    def limits_for(self, output: OutputResult) -> list[Limits]:
        """Those for every output, and those of the globs that match this one's layer."""
        rules = self.config.layers.items()
        return [self.config, *(x for glob, x in rules if matches(output.name, glob, output.module))]


def _require_layers(glob: str, limits: Limits, model: Model) -> None:
    graph = model.graph
    matched = [x.name for x in graph.layers if x.results and matches(x.name, glob, x.module)]
    if not matched:
        raise limits.mistake(None, f"no layer with digits to judge matches '{glob}'")
    # A converted model's layer may have no row of its own, and then only its heir can stand for it.
    for layer in (graph.layers[index] for index in sorted(weighted_layers(graph))):
        if matches(layer.name, glob, layer.module) and layer.part_of not in ("", *matched):
            cause = (
                f"'{glob}' matches '{layer.name}', which has no result that the original has too"
            )
            raise limits.mistake(None, cause, "set the limit on a later layer, or on the output")
    if not limits.given:
        raise limits.mistake(None, f"the budget for '{glob}' sets no limit")
    if limits.min_agreement is not None:
        outputs = output_layers(graph).values()
        if inner := next((name for name in matched if name not in outputs), None):
            cause = f"only outputs have an agreement, and '{inner}' is not one"
            raise limits.mistake("min_agreement", cause)
    _require_features(limits, graph, matched)
    _require_box(limits, model, matched)
    for name in matched:
        _require_kinds(limits, model, _tensors(graph, name), f"no output of '{name}'")


def _require_features(limits: Limits, graph: Graph, layers: Iterable[str]) -> None:
    lists = {key: len(x) for key, x in limits.given.items() if KEYS[key].by_feature and len(x) > 1}
    for layer, (key, count) in product(layers, lists.items()):
        widths = [(1, *graph.nodes[graph.outputs[x]].shape)[-1] for x in _tensors(graph, layer)]
        if not widths:
            cause = f"only outputs take a list by feature, and '{layer}' is not one"
        elif set(widths) != {count}:
            cause = f"{count:,} limits are given, but the last axis of '{layer}' has {widths[0]:,}"
        elif count > MOST_LISTED_FEATURES:
            cause = f"a list may have at most {MOST_LISTED_FEATURES:,} limits"
        else:
            continue
        raise limits.mistake(key, cause)


def _require_box(limits: Limits, model: Model, layers: Iterable[str]) -> None:
    if limits.max_proved_error is None:
        return
    if model.step:
        raise limits.mistake("max_proved_error", "gradients have no proved error")
    if not model.box:
        hint = "give the inputs' ends, as in `input: {range: [0, 5]}`"
        raise limits.mistake("max_proved_error", "a proof needs `input.range`", hint)
    outputs = output_layers(model.graph).values()
    if other := next((name for name in (*layers, *model.levels) if name not in outputs), None):
        cause = f"only floating-point outputs have a proved error, and '{other}' is not one"
        raise limits.mistake("max_proved_error", cause)


def _require_kinds(limits: Limits, model: Model, outputs: Collection[str], scope: str) -> None:
    """As far as the graph shows. `scope` is the subject of "... is logits", such as "no output"."""
    for key in limits.vector_keys:
        kind, nodes = VECTOR_KEYS[key], model.graph.nodes
        if kind == "embedding" and any(nodes[model.graph.outputs[x]].is_gradient for x in outputs):
            continue  # which are directions too
        if not any(model.output_kinds.get(name) == kind for name in outputs):
            hint = f"say which is, with --output-kind {next(iter(outputs), 'NAME')}={kind}"
            cause = f"`{key}` is for an output_kind of {kind}, and {scope} has it"
            raise limits.mistake(key, cause, hint if outputs else "name an output's layer")
        if not any(vector_kind(model, name) == kind for name in outputs):
            cause = f"`{key}` needs a last axis of two or more values that depend on the sample"
            raise limits.mistake(key, cause, "use min_digits or max_abs_error")
        if key == "max_perplexity_ratio" and not any(token_inputs(model, x) for x in outputs):
            raise no_perplexity(limits)


def _tensors(graph: Graph, layer: str) -> list[str]:
    return [tensor for tensor, name in output_layers(graph).items() if name == layer]
