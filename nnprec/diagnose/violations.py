"""Explains a verdict: each miss gets its cause and a layer to blame. None is added or dropped."""

from dataclasses import replace

from nnprec.config.budget import Limits
from nnprec.diagnose.severity import is_costly
from nnprec.graph.nodes import Graph
from nnprec.results import Finding, Report, Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.verdict.rules import misses

_LIMITS = {*Limits.model_fields, "max_drop"}  # the user's own, which keep their names
# The kind of finding that describes a miss of this kind, if it is not the root cause.
_DESCRIBED_BY = {"lost_feature": "feature_lost", "labels": "decision_flip"}


def violations(budget: Budget, report: Report, run: Run) -> list[Violation]:
    """Those with a cause first. A finding gives its name to one miss of each layer."""
    found = misses(budget, run, report.reference.verified_digits)
    feeding, names = _feeding(budget.graph) if found else {}, [*budget.graph.modules]
    explained, used = [], set[tuple[str, str]]()
    for miss in found:
        upstream = {name for i, name in enumerate(names) if feeding[miss.layer] >> i & 1}
        causes = [x for x in run.findings if is_costly(x) and _bears_on(x, miss, upstream)]
        # Each gradient depends on the whole forward pass, so experiments say more than the graph.
        own = [x for x in causes if x.harm and miss.layer in x.harm.outputs]
        causes = own or causes
        errors = (finding.layer for finding in causes if own or finding.severity == "error")
        miss = replace(miss, blame=next(errors, None) or _costliest(budget, run, miss, upstream))
        cause = None if miss.criterion in _LIMITS else _cause(miss, causes)
        if cause and cause.code != miss.criterion and (miss.layer, cause.code) not in used:
            used.add((miss.layer, cause.code))
            message = f"{miss.message}. {cause.message}"
            miss = replace(miss, rule=cause.code, message=message, statement=miss.message)
        explained.append(miss)
    return sorted(explained, key=lambda each: each.rule == each.criterion)


def _bears_on(finding: Finding, miss: Violation, upstream: set[str]) -> bool:
    """Code that cannot run may be anywhere, and says nothing of the simulated figures."""
    if "cannot_run" in (finding.code, miss.criterion):
        return finding.code == miss.criterion
    return finding.layer in upstream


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
