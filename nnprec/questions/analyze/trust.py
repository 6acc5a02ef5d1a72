"""The reference is checked, not trusted: how many digits has it, and are they enough?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.errors import UserError
from nnprec.graph.primitives import ACCUMULATIONS, ELEMENTWISE
from nnprec.measure.batches import Sweep
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits_of
from nnprec.precision.table import Table
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64, Arithmetic, multiprecision
from nnprec.reference.model import ReferenceModel
from nnprec.reference.run import WHOLE_SECONDS, Reference, mpmath_seconds
from nnprec.results import ReferenceCheck

_MPMATH_SECONDS = 120.0  # to spend on a reference that was not asked for
_MARGIN = 2  # digits by which the reference must beat what it measures
_AS_GOOD_AS_EVER = 4  # digits that an arithmetic may lose before a better one is tried
_CANCELLED = 1e-7


@dataclass(frozen=True)
class Trust:
    check: ReferenceCheck
    caps: Array  # the reference's digits at each point
    enough: bool


def first_arithmetic(kind: str, dps: int, tables: Sequence[Table]) -> Arithmetic:
    wide = [
        keys.storage.name for table in tables for keys in table.layers if keys.storage.needs_pairs
    ]
    if kind == "float64" and wide:
        hint = "use auto, double-double or mpmath"
        raise UserError(f"float64 cannot judge {wide[0]}", place="--reference", hint=hint)
    if kind == "mpmath":
        return multiprecision(dps)
    return DOUBLE_DOUBLE if wide or kind == "double-double" else FLOAT64


def better_arithmetic(subject: ReferenceModel, kind: str) -> Arithmetic | None:
    """The next to try, if there is one that can be afforded and the user left the choice to us."""
    current = subject.reference.arithmetic
    affordable = mpmath_seconds(subject.program) * subject.model.evaluations <= _MPMATH_SECONDS
    if current is not FLOAT64 and not (current is DOUBLE_DOUBLE and affordable):
        return None
    if kind != "auto":
        cause = f"{kind} loses too many digits on this network to serve as its reference"
        raise UserError(cause, place="--reference", hint="use auto or mpmath")
    return DOUBLE_DOUBLE if current is FLOAT64 else multiprecision(subject.reference.dps)


def is_better_in_mpmath(subject: ReferenceModel, found: Sweep) -> bool:
    """Where mpmath has had to help, and can do it all at little cost."""
    return found.rescued > 0 and mpmath_seconds(subject.program) * subject.model.evaluations < 1


def assess(subject: ReferenceModel, found: Sweep) -> Trust:
    arithmetic = subject.reference.arithmetic
    in_mpmath = arithmetic.name == "mpmath"
    count = max(int(WHOLE_SECONDS / mpmath_seconds(subject.program)), in_mpmath)
    if count:
        evaluations = _hardest_evaluations(subject, found)[:count]
        caps = _agreement(subject, found, evaluations)
        samples = sum(len(subject.samples_in(range(i, i + 1))) for i in evaluations)
        method = f"{samples} sample{'s' * (samples > 1)} recomputed in mpmath"
        method += " with more digits" * in_mpmath
        enough = _suffices(caps, found, arithmetic)
    else:
        caps = np.full(len(subject.points), digits_of(subject.step_error, 1.0, arithmetic.digits))
        method = "values of single steps recomputed in mpmath"
        enough = arithmetic is not FLOAT64 or not _cancels(subject, found)
    verified = float(caps[len(subject.layers) :].min())
    if found.rescued:
        method += f"; in {found.rescued:,} it also carried values beyond float64's range"
    # An ill-conditioned output is no reason to doubt the layers before it.
    exact = max(verified, arithmetic.digits - _AS_GOOD_AS_EVER)
    check = ReferenceCheck(
        kind=arithmetic.name, verified_digits=verified, exact_digits=exact, method=method
    )
    return Trust(check, np.minimum(caps, exact), enough)


def _hardest_evaluations(subject: ReferenceModel, found: Sweep) -> list[int]:
    """Where the simulation did worst the reference may have too; and the first, for the rest."""
    worst = [
        int(sample) // subject.graph.rows
        for reading in found.readings
        for sample in reading.tally.worst_samples[1][len(subject.layers) :, 0]
    ]
    return list(dict.fromkeys([*worst[:1], 0, *worst[1:]]))[:3]


def _agreement(subject: ReferenceModel, found: Sweep, evaluations: list[int]) -> Array:
    reference, rows = subject.reference, subject.graph.rows
    judge = reference.in_mpmath
    if reference.arithmetic.name == "mpmath":
        judge = Reference(subject.program, multiprecision(2 * reference.dps))
    typical = found.norms / np.sqrt(subject.model.samples.count)
    caps = np.full(len(subject.points), reference.arithmetic.digits)
    for evaluation in evaluations:
        feed = subject.model.feed(range(evaluation, evaluation + 1))
        ours = reference.run(feed).of
        with np.errstate(all="ignore"):
            gauges = subject.gauges(
                judge.compute(feed, subject.judged_nodes), 1, None, subject.left_out(ours)
            )
            errors = {
                i: g.sample_norms(np.where(np.isnan(g.reference), 0.0, g.error(ours[i])))
                for i, g in gauges.items()
            }
        sizes = subject.by_point({i: gauge.norms for i, gauge in gauges.items()}, rows)
        agreed = digits_of(subject.by_point(errors, rows), np.maximum(sizes, typical[:, None]), 99)
        caps = np.minimum(caps, agreed.min(1))
    return caps


def _suffices(caps: Array, found: Sweep, arithmetic: Arithmetic) -> bool:
    """Where the true value is zero no reference has any digits, and none is needed."""
    sound = caps >= arithmetic.digits - _AS_GOOD_AS_EVER
    with np.errstate(divide="ignore"):
        best = np.max([-np.log10(r.tally.relative_errors()) for r in found.readings], axis=0)
    beaten = (caps >= best + _MARGIN) & ((best < 1) | (arithmetic is FLOAT64))
    return bool((sound | (beaten & (found.measured | (best < 1)))).all())


def _cancels(subject: ReferenceModel, found: Sweep) -> bool:
    """Whether some step leaves float64 too few digits, which no check of single steps shows."""
    inexact: set[int] = set()
    for node in subject.program.live:
        if node.op in ("add", "sub", "log") and not inexact.isdisjoint(node.args):
            operand = max(found.peaks.get(arg, 0.0) for arg in node.args)
            if found.peaks[node.index] < _CANCELLED * operand:
                return True
        plain = (
            node.op in ("add", "sub", "mul") or node.op not in ELEMENTWISE.keys() | ACCUMULATIONS
        )
        rounds = not plain and not (node.op in ELEMENTWISE and ELEMENTWISE[node.op].exact)
        if not node.integer and (rounds or not inexact.isdisjoint(node.args)):
            inexact.add(node.index)
    return False
