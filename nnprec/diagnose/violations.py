"""Explains a verdict: each miss gets its cause and a layer to blame. None is added or dropped."""

from dataclasses import replace

from nnprec.config.budget import Limits
from nnprec.diagnose.harm import is_costly
from nnprec.graph.nodes import Graph
from nnprec.results import Finding, Report, Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.verdict.rules import misses

_LIMITS = {*Limits.model_fields, "max_drop", "no_digits"}  # which no cause gives its name to
# The kind of finding that describes a miss of this kind, if it is not the root cause.
_DESCRIBED_BY = {"lost_feature": "feature_lost", "labels": "decision_flip"}


def violations(budget: Budget, report: Report, run: Run) -> list[Violation]:
    """Those with a cause first."""
    found = misses(budget, run, report.reference.verified_digits)
    feeding = _feeding(budget.graph) if found else {}
    explained = (_explained(budget, run, miss, feeding[miss.layer]) for miss in found)
    return sorted(explained, key=lambda each: each.rule == each.criterion)


def _explained(budget: Budget, run: Run, miss: Violation, feeding: int) -> Violation:
    """`feeding` has a bit for each layer that the failing one depends on."""
    numbers = {layer.name: number for number, layer in enumerate(budget.graph.layers)}
    upstream = {name for name, number in numbers.items() if feeding >> number & 1}
    if miss.criterion == "cannot_run":
        return replace(miss, blame=run.findings[0].layer if run.findings else None)
    causes = [x for x in run.findings if is_costly(x) and x.layer in upstream]
    errors = (finding.layer for finding in causes if finding.severity == "error")
    miss = replace(miss, blame=next(errors, None) or _costliest(budget, run, miss, upstream))
    cause = None if miss.criterion in _LIMITS else _cause(miss, causes)
    return replace(miss, rule=cause.code) if cause else miss


def _cause(miss: Violation, causes: list[Finding]) -> Finding | None:
    own = (finding for finding in causes if finding.code == _DESCRIBED_BY.get(miss.criterion))
    return next(own, causes[0] if causes else None)


def _costliest(budget: Budget, run: Run, miss: Violation, upstream: set[str]) -> str:
    layers = [layer for layer in run.layers if layer.name in upstream]
    if all(output.name != miss.layer for output in run.outputs):
        # Shares are the outputs', and say nothing of an inner layer or of integers.
        costs = {x.name: x.added_lost_digits or 0 for x in layers}
    else:
        costs = {x.name: x.error_share or 0 for x in layers}
    if miss.criterion == "max_drop" and budget.baseline:
        # The layer whose part of the error's variance grew most.
        before, growth = budget.baseline.runs[run.dtype].shares, 100 ** min(miss.value or 0, 99)
        costs = {name: share - before.get(name, 0) / growth for name, share in costs.items()}
    return max(reversed(costs), key=costs.__getitem__, default=miss.layer)


def _feeding(graph: Graph) -> dict[str, int]:
    """For each layer, the bits of those that it depends on, and its own."""
    feeds = [1 << number for number in range(len(graph.layers))]
    for node in graph.nodes:
        for argument in node.args:
            feeds[node.layer] |= feeds[graph.nodes[argument].layer]
    return {layer.name: bits for layer, bits in zip(graph.layers, feeds, strict=True)}
