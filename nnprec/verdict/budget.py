"""What a run must meet."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from nnprec.config.budget import BudgetConfig, Limits
from nnprec.engine.model import Model
from nnprec.graph.nodes import Graph
from nnprec.graph.products import weighted_layers
from nnprec.precision.globs import matches
from nnprec.results import MOST_LISTED_FEATURES, Limit, OutputResult
from nnprec.verdict.baseline import Baseline
from nnprec.verdict.limits import limits_of, require_outputs

MAX_DROP = 0.1


def output_layers(graph: Graph) -> dict[str, str]:
    """The layer that makes each floating-point output."""
    nodes = {tensor: graph.nodes[index] for tensor, index in graph.outputs.items()}
    return {tensor: graph.layers[n.layer].name for tensor, n in nodes.items() if not n.integer}


@dataclass(frozen=True)
class Budget:
    """Limits that suit this model: any that could never be judged is refused on creation."""

    model: Model
    config: BudgetConfig
    baseline: Baseline | None = None
    max_drop: float = MAX_DROP

    def __post_init__(self) -> None:
        judged = [layer for layer in self.graph.layers if layer.results]
        outputs = output_layers(self.graph).values()
        self._require_features(self.config, outputs)
        require_outputs(self.config, self.model, output_layers(self.graph), "no output")
        for glob, limits in self.config.layers.items():
            matched = [x.name for x in judged if matches(x.name, glob, x.module)]
            if not matched:
                raise limits.mistake(None, f"no layer with digits to judge matches '{glob}'")
            for hidden in self._unjudged(glob, matched):
                cause = (
                    f"'{glob}' matches '{hidden}', which has no result that the original has too"
                )
                raise limits.mistake(
                    None, cause, "set the limit on a later layer, or on the output"
                )
            if not limits_of(limits):
                raise limits.mistake(None, f"the budget for '{glob}' sets no limit")
            if limits.min_agreement is not None:
                self._require_agreement(limits, matched)
            self._require_features(limits, matched)
            for layer in matched if limits.vector_keys else ():
                require_outputs(limits, self.model, self._tensors(layer), f"no output of '{layer}'")

    @property
    def graph(self) -> Graph:
        return self.model.graph

    def __bool__(self) -> bool:
        return bool(limits_of(self.config) or self.config.layers or self.baseline)

    def limits(self) -> list[Limit]:
        """All of them, for a report to state."""
        scopes = [(None, self.config), *self.config.layers.items()]
        found = [Limit(key, x, glob) for glob, own in scopes for key, x in limits_of(own).items()]
        if self.baseline:
            found.append(Limit("max_drop", self.max_drop, baseline=self.baseline.path.name))
        return found

    def limits_for(self, output: OutputResult) -> list[Limits]:
        """Those for every output, and those of the globs that match this one's layer."""
        rules = self.config.layers.items()
        return [self.config, *(x for glob, x in rules if matches(output.name, glob, output.module))]

    def _unjudged(self, glob: str, matched: Collection[str]) -> Iterator[str]:
        """The layers with weights that a glob matches, and that no row of its own stands for."""
        for layer in (self.graph.layers[index] for index in sorted(weighted_layers(self.graph))):
            if matches(layer.name, glob, layer.module) and layer.part_of not in ("", *matched):
                yield layer.name

    def _tensors(self, layer: str) -> list[str]:
        return [tensor for tensor, name in output_layers(self.graph).items() if name == layer]

    def _widths(self, layer: str) -> list[int]:
        """The last axis of each output that the layer makes."""
        tensors = self._tensors(layer)
        return [(1, *self.graph.nodes[self.graph.outputs[x]].shape)[-1] for x in tensors]

    def _require_agreement(self, limits: Limits, layers: Iterable[str]) -> None:
        for layer in layers:
            if not self._tensors(layer):
                cause = f"only outputs have an agreement, and '{layer}' is not one"
                raise limits.mistake("min_agreement", cause)

    def _require_features(self, limits: Limits, layers: Iterable[str]) -> None:
        count = len(limits.max_abs_error or ())
        for layer in layers if count > 1 else ():
            widths = self._widths(layer)
            if not widths:
                cause = f"only outputs take a list by feature, and '{layer}' is not one"
            elif set(widths) != {count}:
                cause = (
                    f"{count:,} limits are given, but the last axis of '{layer}' has {widths[0]:,}"
                )
            elif count > MOST_LISTED_FEATURES:
                cause = f"a list may have at most {MOST_LISTED_FEATURES:,} limits"
            else:
                continue
            raise limits.mistake("max_abs_error", cause)
