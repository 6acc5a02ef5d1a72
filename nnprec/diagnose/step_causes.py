"""The causes in one batch of a training step, where harm goes by whether the gradients still work.

Every backward pass cancels, and some slopes of every ReLU flip. Training averages such noise away,
so while it breaks nothing it is left in, as part of the ordinary error.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nnprec.diagnose.hazards import (
    Hazard,
    Subnormals,
)
from nnprec.diagnose.intervention import Excerpt
from nnprec.diagnose.origins import faults_of_the_formula, first_origin
from nnprec.diagnose.ranges import format_at
from nnprec.diagnose.search import Search
from nnprec.diagnose.severity import DIGIT, ERROR, WARNING, digits_lost, is_harmed
from nnprec.diagnose.suspects import CLEARLY, Cause, Harmed, Suspects
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Quantize
from nnprec.results import Code, Severity

Kind = Sequence[Hazard]  # with one code, in the order of the step


def causes_in_batch(suspects: Suspects) -> list[Cause]:
    if faults := _beyond_repair(suspects):
        return [_of_fault(suspects, fault) for fault in faults]
    if not _is_worse(suspects, suspects.totals, suspects.errors_with(()), WARNING):
        return []
    limits, decisions = suspects.watch()

    causes, noise, ordinary = list[Cause](), list[Hazard](), suspects.error_with(())
    for kind in filter(None, (_repaired(suspects, "cancellation", "amplification"), decisions)):
        cause = _cause_beside(suspects, kind, noise)
        causes += [cause] if cause else []
        if cause is None or cause.severity != "error":
            noise += kind
        if all(each.severity == "info" for each in causes):
            ordinary = suspects.error_with(noise)

    codes: list[Code] = ["stagnation", "saturation", "invalid"]
    kinds = [*limits, *filter(None, (_repaired(suspects, code) for code in codes))]
    found = [_cause_beside(suspects, kind, noise) for kind in kinds]
    if math.isinf(suspects.total) and not any(map(_makes_nan, [*causes, *found])):
        # It takes two kinds, as where a sigmoid rounds to 1 and the log's epsilon underflows.
        for place, kind in enumerate(kinds):
            others = [hazard for other in kinds if other is not kind for hazard in other]
            if _makes_nan(joint := _cause_beside(suspects, kind, [*noise, *others])):
                found[place] = joint
    causes += filter(None, found)
    ordinary = max(min(ordinary, suspects.total), suspects.excerpt.figures.simulation.unit_error)
    return [x if x.severity == "info" else replace(x, ordinary=ordinary) for x in causes]


def _beyond_repair(suspects: Suspects) -> list[Hazard]:
    """A NaN that the reference has too, or one from a value that is past even float64."""
    excerpt = suspects.excerpt
    faults = faults_of_the_formula(excerpt)
    if faults or math.isfinite(suspects.error_with(())) or math.isfinite(suspects.total):
        return faults
    origin = first_origin(excerpt, excerpt.unchanged)
    return [origin] if origin else []


def _of_fault(suspects: Suspects, fault: Hazard) -> Cause:
    inf = math.inf
    broken = [Harmed(int(i), inf, inf) for i in np.flatnonzero(np.isinf(suspects.totals))]
    return Cause(fault, "error", suspects.sample, inf, inf, inf, outputs=broken)


def _repaired(suspects: Suspects, *codes: Code) -> list[Hazard]:
    found = (hazard for hazard in suspects.repaired.values() if hazard.code in codes)
    return sorted(found, key=lambda hazard: hazard.node.index)


def _makes_nan(cause: Cause | None) -> bool:
    return cause is not None and math.isinf(cause.error)


def _broken(suspects: Suspects, errors: Array, usual: Array) -> Array:
    """By output: whether it no longer works, and is clearly worse than usual."""
    return np.asarray(errors > np.maximum(suspects.excerpt.usable_errors, CLEARLY * usual))


def _is_worse(suspects: Suspects, errors: Array, usual: Array, digits: float) -> bool:
    """Whether some output breaks, or the worst loses this many digits."""
    ordinary = max(usual.max(), suspects.excerpt.figures.simulation.unit_error)
    lost = digits_lost(errors.max(), ordinary)
    return bool(_broken(suspects, errors, usual).any() or lost >= digits)


def _cause_beside(suspects: Suspects, kind: Kind, beside: Sequence[Hazard]) -> Cause | None:
    """The hazard at which their harm first comes within half a digit of that of the whole kind."""

    def errors(left_in: Collection[Hazard]) -> Array:
        return np.minimum(suspects.errors_with([*beside, *left_in]), suspects.totals)

    unit = suspects.excerpt.figures.simulation.unit_error
    usual, found, digits = errors(()), errors(kind), WARNING
    ordinary = np.maximum(usual, unit)
    if kind[0].magnifies:
        # As in a forward pass, the first digit does not count, unless under one is left.
        usual, digits = np.maximum(usual, min(DIGIT * unit, SMALL / DIGIT)), ERROR
    if not _is_worse(suspects, found, usual, digits):
        return None
    broken = _broken(suspects, found, usual)

    def suffice(left_in: Collection[Hazard]) -> bool:
        own = errors(left_in)
        as_grave = _broken(suspects, own, usual).any() == broken.any()
        near = not is_harmed(found.max(), own.max())
        return as_grave and near and _is_worse(suspects, own, usual, digits)

    first, error = Search[Hazard](suffice).tipping_point(kind), float(found.max())
    harmed = broken if broken.any() else is_harmed(found, usual.max())
    if math.isinf(error):
        harmed = np.isinf(found)
        first = _with_pole(suspects, first, [*beside, *kind[: kind.index(first) + 1]])
    first = _with_subnormals(suspects.excerpt, first)
    order = (int(i) for i in (-found).argsort(kind="stable") if harmed[i])
    outputs = [Harmed(i, float(found[i]), float(ordinary[i])) for i in order]
    mild: Severity = "info" if first.code == "decision_flip" else "warning"
    severity: Severity = "error" if broken.any() else mild
    without = float(ordinary.max())
    return Cause(first, severity, suspects.sample, error, without, suspects.total, outputs=outputs)


def _with_pole(suspects: Suspects, hazard: Hazard, left_in: Collection[Hazard]) -> Hazard:
    """A hazard that leaves its own result finite makes a NaN at some later step."""
    if hazard.too_large or hazard.code == "invalid":
        return hazard
    excerpt = suspects.excerpt
    origin = first_origin(excerpt, suspects.leaving_in(left_in))
    if origin is None:
        return hazard
    layers = excerpt.figures.reference.graph.layers
    own, later = layers[hazard.node.layer], layers[origin.node.layer]
    if hazard.code == "cancellation" and (own is later or own.backward):
        # A step of the formula itself, as 1 - x is of acos: it is the operand that has moved.
        actual = first_origin(excerpt, excerpt.unchanged)
        return actual if actual and actual.code == "invalid" else replace(origin, code="invalid")
    return replace(hazard, pole=origin.node)


def _with_subnormals(excerpt: Excerpt, hazard: Hazard) -> Hazard:
    """An underflow's `size` is that of its largest value, which is often just under the limit."""
    table = excerpt.figures.simulation.table
    rule, format = table.rules.get(hazard.node.index), format_at(table, hazard.node)
    if hazard.code != "underflow" or isinstance(rule, Quantize) or format.fixed:
        return hazard
    sizes = np.abs(excerpt.trace(hazard.node.index).real)
    small = sizes[(sizes > 0) & (sizes < format.smallest_normal)]
    if not small.size:  # only its terms are
        return hazard
    part = small.size / np.count_nonzero(sizes)
    return replace(hazard, subnormals=Subnormals(float(part), float(np.median(small))))
