"""The reference is checked, not trusted: how many digits has it, and are they enough?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.effort import Allowance, affordable, mpmath_work
from nnprec.errors import UserError
from nnprec.graph.nodes import Graph, Node
from nnprec.harm import FLOOR
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits_of
from nnprec.precision.keys import Resolved
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64, Arithmetic, multiprecision
from nnprec.reference.model import ReferenceModel
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.yardstick import held_against
from nnprec.results import ReferenceCheck

_MARGIN = 2  # digits by which the reference must beat what it measures
_USUAL_LOSS = 4  # digits that an arithmetic may lose before a better one is tried
_MOST_CHECKED = 3  # evaluations
_CANCELLED = 1e-7  # of its operands: such a result keeps 9 of float64's digits, or fewer


@dataclass(frozen=True)
class ReferenceDigits:
    check: ReferenceCheck
    caps: Array  # the reference's digits at each point
    enough: bool


def first_arithmetic(kind: str, dps: int, layers: Sequence[Resolved]) -> Arithmetic:
    wide = [keys.storage.name for keys in layers if keys.storage.needs_pairs]
    if kind == "float64" and wide:
        hint = "use auto, double-double or mpmath"
        raise UserError(f"float64 cannot judge {wide[0]}", place="--reference", hint=hint)
    if kind == "mpmath":
        return multiprecision(dps)
    return DOUBLE_DOUBLE if wide or kind == "double-double" else FLOAT64


def better_arithmetic(reference: ReferenceModel, kind: str) -> Arithmetic | None:
    """The next to try, if there is one that can be afforded and the user left the choice to us."""
    current = reference.arithmetic
    within_reach = is_affordable_in_mpmath(reference, Allowance.MPMATH_IF_NEEDED)
    if current is not FLOAT64 and not (current is DOUBLE_DOUBLE and within_reach):
        return None
    if kind != "auto":
        cause = f"{kind} loses too many digits on this network to serve as its reference"
        raise UserError(cause, place="--reference", hint="use auto or mpmath")
    return DOUBLE_DOUBLE if current is FLOAT64 else multiprecision(reference.dps)


def is_affordable_in_mpmath(reference: ReferenceModel, allowance: Allowance) -> bool:
    work = mpmath_work(reference.program) * reference.model.evaluations
    return bool(affordable(allowance, work, 1))


def check_reference(
    reference: ReferenceModel,
    norms: Array,
    peaks: Mapping[int, float],
    worst_samples: Sequence[int],
    best_digits: Array,
    rescued: int,
) -> ReferenceDigits:
    """From a pass over all samples. `best_digits` are the most that any run keeps, by point."""
    reference.executor.announce("Checking the reference")
    arithmetic, model = reference.arithmetic, reference.model
    work, in_mpmath = mpmath_work(reference.program), bool(arithmetic.dps)
    if count := affordable(Allowance.MPMATH_CHECK, work, _MOST_CHECKED, 1 if in_mpmath else 0):
        # Where a simulation did worst the reference may have too. The first stands for the rest.
        worst = [sample // model.graph.rows for sample in worst_samples]
        batches = [range(i, i + 1) for i in dict.fromkeys([*worst[:1], 0, *worst[1:]])][:count]
        caps = _agreement(reference, norms / np.sqrt(model.samples.count), batches)
        samples = sum(len(model.samples_in(batch)) for batch in batches)
        method = f"{samples} {'samples' if samples > 1 else 'sample'} recomputed in mpmath"
        if in_mpmath:
            method += " with more digits"
        # Where the true value is zero no reference has any digits, and none is needed.
        beaten = (caps >= best_digits + _MARGIN) & ((best_digits < FLOOR) | (arithmetic is FLOAT64))
        enough = bool(((caps >= arithmetic.digits - _USUAL_LOSS) | beaten).all())
    else:
        caps = np.full(len(norms), digits_of(reference.pilot.step_error, 1.0, arithmetic.digits))
        method = "values of single steps recomputed in mpmath"
        enough = arithmetic is not FLOAT64 or not _cancels(reference, peaks)

    verified = float(caps[reference.points.at_outputs].min())
    if rescued:
        method += f"; in {rescued:,} it also carried values beyond float64's range"
    # An ill-conditioned output is no reason to doubt the layers before it.
    exact = max(verified, arithmetic.digits - _USUAL_LOSS)
    check = ReferenceCheck(
        kind=arithmetic.name, verified_digits=verified, exact_digits=exact, method=method
    )
    return ReferenceDigits(check, np.minimum(caps, exact), enough)


@np.errstate(all="ignore")
def _agreement(reference: ReferenceModel, typical: Array, batches: list[range]) -> Array:
    """The digits in which the reference agrees with mpmath, or with mpmath at twice the digits."""
    finer = multiprecision(2 * reference.arithmetic.dps or reference.dps)
    runner, rows = ReferenceRunner(reference.program, finer), reference.graph.rows
    caps = np.full(len(typical), reference.arithmetic.digits)
    for batch in batches:
        trace = reference.trace(reference.model.feed(batch))
        wanted = reference.points.nodes
        exact = trace.recomputed(runner, wanted)
        errors, sizes = {}, {}
        for index, ours in reference.judged_values(trace, wanted).items():
            reasons = dict(ours.left_out)
            reasons.pop("infinite", None)  # which is for the exact values to say
            true = replace(ours, reference=finer.lower(exact[index]))
            true = true.leaving_out(reasons, hopeless=False)
            unjudged = np.isnan(true.reference)
            unjudged = unjudged | (np.isnan(ours.reference) & np.isinf(true.reference))
            error = np.where(unjudged, 0.0, true.error(ours.reference))
            errors[index], sizes[index] = true.sample_norms(error), true.norms
        against = held_against(reference.points.by_point(sizes, rows), typical[:, None])
        kept = digits_of(reference.points.by_point(errors, rows), against, np.inf)
        caps = np.minimum(caps, kept.min(1))
    return caps


def _cancels(reference: ReferenceModel, peaks: Mapping[int, float]) -> bool:
    """Whether some step leaves float64 too few digits, which no check of single steps shows."""
    inexact: set[int] = set()
    for node in reference.program.live:
        if node.op in ("add", "sub", "log") and not inexact.isdisjoint(node.args):
            operand = max(peaks.get(arg, 0.0) for arg in node.args)
            if peaks[node.index] < _CANCELLED * operand and not _shifts_one(reference.graph, node):
                return True
        # Stored values have so few bits that float64 adds or multiplies two of them exactly.
        exact = not node.args or node.primitive.exact or node.op in ("add", "sub", "mul")
        if not node.integer and (not exact or not inexact.isdisjoint(node.args)):
            inexact.add(node.index)
    return False


def _shifts_one(graph: Graph, node: Node) -> bool:
    """Whether it is x - max(x) for rows of one, as with one key. Any arithmetic gives 0."""

    def source(index: int) -> Node:
        found = graph.nodes[index]
        while found.op in ("cast", "reshape", "select"):  # the last is for rows that see no key
            found = graph.nodes[found.args[-1]]
        return found

    if node.op != "sub" or (largest := source(node.args[1])).op != "max":
        return False
    return largest.size == node.size and source(largest.args[0]) is source(node.args[0])
