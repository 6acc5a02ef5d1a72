"""The gate: what a run must meet, and each way in which it does not. Nothing passes by default."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

from nnprec.config.budget import BudgetConfig, Limits
from nnprec.diagnose.harm import is_costly
from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.graph.nodes import Graph
from nnprec.graph.products import weighted_layers
from nnprec.precision.globs import matches
from nnprec.questions.budget.baseline import Baseline, BaselineRun
from nnprec.questions.budget.vector_limits import (
    FIGURES,
    figure_for,
    is_held,
    require_figures,
    require_outputs,
)
from nnprec.results import (
    MOST_LISTED_FEATURES,
    Finding,
    IntegerOutput,
    LayerResult,
    OutputResult,
    Report,
    Run,
    Violation,
)

MAX_DROP = 0.1


def output_layers(graph: Graph) -> dict[str, str]:
    """The layer that makes each floating-point output."""
    nodes = {tensor: graph.nodes[index] for tensor, index in graph.outputs.items()}
    return {tensor: graph.layers[n.layer].name for tensor, n in nodes.items() if not n.integer}


def limits_of(limits: Limits) -> dict[str, Any]:
    return {key: x for key in Limits.model_fields if (x := getattr(limits, key)) is not None}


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

    def terms(self) -> list[str]:
        """Each limit in words."""
        scopes = {"every output": self.config, **self.config.layers}
        terms = [
            f"{key} {_shown(limit)} for {scope}"
            for scope, limits in scopes.items()
            for key, limit in limits_of(limits).items()
        ]
        if self.baseline:
            terms.append(f"a drop of at most {self.max_drop:g} from {self.baseline.path.name}")
        return terms

    def violations(self, report: Report, run: Run) -> list[Violation]:
        """Root causes first. Every glob that matches a layer applies to it."""
        found = [
            Violation(
                dtype=run.dtype,
                layer=finding.layer,
                rule=finding.code,
                value=None,
                limit=None,
                blame=finding.layer,
                message=finding.message,
            )
            for finding in run.findings
            if is_costly(finding) and self._is_missed_by(run, finding)
        ]
        explained = bool(found)
        require_figures(self.config, run.outputs)
        for output in run.outputs:
            if not _known(output.digits, "digits", output) > 0 and not self._accepts(output):
                message = f"{_called(output)} keeps no digits"
                found.append(self._violation(run, output, "no_digits", 0, None, message))
            elif self._is_ruined(output) and not explained:
                message = f"{_called(output)} is ruined in some samples or positions"
                kept = output.worst_sample_digits or 0
                found.append(self._violation(run, output, "ruined", kept, None, message))
            found += self._missed(run, output, self.config)
            if self.baseline:
                found += self._dropped(report, run, output, self.baseline.runs[run.dtype])
        found += [each for y in run.integer_outputs for each in self._changed(run, y)]
        outputs = {output.name for output in run.outputs}
        layers = [*(layer for layer in run.layers if layer.name not in outputs), *run.outputs]
        for glob, limits in self.config.layers.items():
            matched = [layer for layer in layers if matches(layer.name, glob, layer.module)]
            if not matched:
                raise limits.mistake(None, f"the budget's glob '{glob}' matches no measured layer")
            for name in {layer.name for layer in matched if limits.vector_keys}:
                require_figures(limits, [layer for layer in matched if layer.name == name])
            found += [each for layer in matched for each in self._missed(run, layer, limits)]
        return list(dict.fromkeys(found))

    def _is_missed_by(self, run: Run, finding: Finding) -> bool:
        """An error fails if what it harms is below the budget's digits, or else if it is broken."""
        harm, config = finding.harm, self.config
        if harm is None:
            return True
        if harm.digits is None:  # labels, which a limit on their agreement takes over
            return config.min_agreement is None
        limits = (
            config.min_worst_sample_digits if harm.part == "sample" else None,
            config.min_digits,
        )
        limit = next((limit for limit in limits if limit is not None), None)
        if limit is None and harm.health:
            return not all(self._accepts(output) for output in run.outputs if output.health)
        return harm.digits < (1 if limit is None else limit)

    def _accepts(self, output: OutputResult) -> bool:
        """Logits or an embedding that work, or whose even loss the budget's own limits judge."""
        return output.health == "works" or (output.health == "degraded" and self._holds(output))

    def _is_ruined(self, output: OutputResult) -> bool:
        """A budget in digits alone is taken at its word."""
        in_digits = (self.config.min_digits, self.config.min_worst_sample_digits) != (None, None)
        return output.health == "ruined" and (self._holds(output) or not in_digits)

    def _holds(self, output: OutputResult) -> bool:
        rules = self.config.layers.items()
        own = (limits for glob, limits in rules if matches(output.name, glob, output.module))
        return any(is_held(limits, output) for limits in (self.config, *own))

    @property
    def _has_labels(self) -> bool:
        nodes = (self.graph.nodes[index] for index in self.graph.outputs.values())
        return any(node.integer and not node.constant for node in nodes)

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

    def _missed(self, run: Run, layer: LayerResult, limits: Limits) -> Iterator[Violation]:
        for key, limit, figure, wording in held_against(limits, layer):
            if key == "min_agreement" and figure is None:
                if self._has_labels:
                    continue
                cause = (
                    f"'{_called(layer)}' has no agreement: it is one value, which is no "
                    "probability and never changes its sign"
                )
                hint = "if it is a logit, say so with --output-kind logits"
                raise limits.mistake(key, cause, hint)
            value = _known(figure, key, layer)
            if not _meets(key, value, limit):
                said = wording.format(_apart(value, limit))
                message = f"{_called(layer)} {said}, and {key} is {_shown(limit)}"
                yield self._violation(run, layer, key, value, limit, message)

    def _changed(self, run: Run, output: IntegerOutput) -> Iterator[Violation]:
        """Labels are held to `min_agreement`, and quantities such as pixels to the other limits."""
        config, kept = self.config, output.digits
        held = [("min_agreement", config.min_agreement, output.agreement, "has an agreement of {}")]
        if kept is not None:
            largest = config.max_abs_error and max(config.max_abs_error)
            held = [
                ("min_digits", config.min_digits, kept, "keeps {} digits"),
                (
                    "min_worst_sample_digits",
                    config.min_worst_sample_digits,
                    kept,
                    "keeps {} digits",
                ),
                (
                    "max_lost_digits",
                    config.max_lost_digits,
                    run.start_digits - kept,
                    "loses {} digits",
                ),
                ("max_abs_error", largest or None, output.max_abs_error or 0, "is off by over {}"),
            ]
        for key, limit, value, wording in held:
            if limit is not None and not _meets(key, value, limit):
                said = wording.format(_apart(value, limit))
                message = f"{output.tensor} {said}, and {key} is {limit:g}"
                layer = LayerResult(name=output.name, type="")  # shares say nothing of integers
                yield self._violation(run, layer, key, value, limit, message)

    def _dropped(
        self, report: Report, run: Run, output: OutputResult, before: BaselineRun
    ) -> Iterator[Violation]:
        # An exact output has the digits of its reference, which may have been another one then.
        earlier = min(before.digits[output.tensor], report.reference.verified_digits)
        now = _known(output.digits, "max_drop", output)
        if not (drop := earlier - now) <= self.max_drop:
            message = (
                f"{_called(output)} fell by {_apart(drop, self.max_drop)} digits, from "
                f"{earlier:.2f} to {now:.2f}, and max_drop is {self.max_drop:g}"
            )
            # The layer to blame is the one whose part of the error's variance grew most.
            then = {name: share * 100**-drop for name, share in before.shares.items()}
            yield self._violation(run, output, "max_drop", drop, self.max_drop, message, then)

    def _violation(
        self,
        run: Run,
        layer: LayerResult,
        rule: str,
        value: float,
        limit: float | None,
        message: str,
        earlier_shares: Mapping[str, float] | None = None,
    ) -> Violation:
        return Violation(
            dtype=run.dtype,
            layer=layer.name,
            rule=rule,
            value=value,
            limit=limit,
            blame=self._blame(run, layer, earlier_shares or {}),
            message=message,
        )

    def _blame(self, run: Run, layer: LayerResult, earlier_shares: Mapping[str, float]) -> str:
        """Of the layers that feed this one: a root cause, or else the one that costs it most."""
        feeds = self._feeds.get(layer.name, 0)
        upstream = [x for x in run.layers if feeds & self._bits.get(x.name, 0)] or [layer]
        errors = (finding.layer for finding in run.findings if finding.severity == "error")
        if cause := next((name for name in errors if feeds & self._bits.get(name, 0)), None):
            return cause
        if isinstance(layer, OutputResult):
            costs = {x.name: (x.error_share or 0) - earlier_shares.get(x.name, 0) for x in upstream}
        else:  # shares are the output's, and say nothing of an inner layer
            costs = {x.name: x.added_lost_digits or 0 for x in upstream}
        return max(reversed(costs), key=costs.__getitem__)

    @cached_property
    def _bits(self) -> dict[str, int]:
        return {layer.name: 1 << index for index, layer in enumerate(self.graph.layers)}

    @cached_property
    def _feeds(self) -> dict[str, int]:
        """For each layer, the bits of those that it depends on, and its own."""
        nodes, feeds = self.graph.nodes, list(self._bits.values())
        for node in nodes:
            for argument in node.args:
                feeds[node.layer] |= feeds[nodes[argument].layer]
        return dict(zip(self._bits, feeds, strict=True))


def cheapest(runs: Iterable[Run], violations: Iterable[Violation]) -> Run | None:
    """The run with the fewest bytes that meets the budget; of equals, the most accurate."""
    failed = {violation.dtype for violation in violations}
    passing = (run for run in runs if run.dtype not in failed)
    return min(passing, key=lambda run: (run.bytes, -(run.output.digits or 0)), default=None)


class Held(NamedTuple):
    key: str
    limit: float
    figure: float | None
    wording: str  # with a place for the figure


def held_against(limits: Limits, layer: LayerResult) -> Iterator[Held]:
    """Each limit beside the figure that it applies to."""
    output = layer if isinstance(layer, OutputResult) else None
    for key, limit in limits_of(limits).items():
        if key == "min_digits" and layer.digits_interval:
            wording = "keeps {} digits at the low end of its interval"
            yield Held(key, limit, layer.digits_interval[0], wording)
        elif key in ("min_digits", "min_worst_sample_digits"):
            yield Held(key, limit, layer.worst_sample_digits, "keeps {} digits in its worst sample")
        elif key == "max_lost_digits":
            yield Held(key, limit, layer.lost_digits, "loses {} digits")
        elif key == "min_agreement":
            yield Held(key, limit, output.agreement if output else None, "has an agreement of {}")
        elif key in FIGURES:
            if (figure := figure_for(key, layer)) is not None:
                yield Held(key, limit, figure, FIGURES[key].wording)
        elif len(limit) == 1:
            yield Held(key, limit[0], layer.max_abs_error, "is off by up to {}")
        else:
            errors = (output.feature_max_abs_errors if output else None) or ()
            for feature, (own, error) in enumerate(zip_longest(limit, errors)):
                yield Held(key, own, error, f"is off by up to {{}} in feature {feature}")


def _meets(key: str, figure: float, limit: float) -> bool:
    return figure <= limit if key.startswith("max") else figure >= limit


def _shown(limit: float | tuple[float, ...]) -> str:
    numbers = ", ".join(f"{x:.12g}" for x in (limit if isinstance(limit, tuple) else (limit,)))
    return f"[{numbers}]" if ", " in numbers else numbers


def _known(figure: float | None, key: str, layer: LayerResult) -> float:
    if figure is None:
        raise UserError(f"`{key}` cannot be judged: '{layer.name}' has no such figure")
    return figure


def _called(layer: LayerResult) -> str:
    return (isinstance(layer, OutputResult) and layer.tensor) or layer.name


def _apart(value: float, limit: float) -> str:
    """With enough decimals to show on which side of the limit it is."""
    form = "f" if value == 0 or 0.1 <= abs(value) < 1e4 else "g"
    texts = [f"{value:.{places}{form}}" for places in range(2, 17)]
    return next((text for text in texts if (float(text) - limit) * (value - limit) > 0), texts[0])
