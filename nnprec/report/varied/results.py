"""The data of `compare --vary`: what differs from value to value is kept with each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnprec.config.vary import flow
from nnprec.errors import listed
from nnprec.report.grouping import grouped
from nnprec.results import FanInRule, ReferenceCheck, Report, Run, Violation

Varied = Mapping[str, Any]  # a value for each key


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The report's own fields, as they are for the runs that have these values."""

    varied: dict[str, Any]
    name: str
    samples: int
    seed: int
    fingerprint: str
    input_error: str
    assumptions: list[str]
    shortcuts: list[str]
    quantised: bool
    original: str | None
    fan_in_rule: FanInRule | None
    reference: ReferenceCheck
    budget: list[str]
    min_digits: float | None  # the budget's, for every output
    cheapest: str | None


@dataclass(frozen=True, kw_only=True)
class VariedViolation(Violation):
    varied: dict[str, Any]


class Outcome(NamedTuple):
    """What one choice of values gave."""

    varied: dict[str, Any]
    report: Report
    budget: list[str]
    min_digits: float | None
    misses: Sequence[Violation]


class Point(NamedTuple):
    """A run, beside the report that it would be in by itself."""

    run: Run
    report: Report
    budget: list[str]
    met: bool | None  # whether it meets the budget; None without a budget


def by_dtype(points: Sequence[Point]) -> dict[str, list[Point]]:
    """Where the dtype itself changes with the value, the runs are one group with no name."""
    groups = grouped(points, lambda point: point.run.dtype)
    choices = len({assigned(point.run.varied) for point in points})
    return groups if all(len(x) == choices for x in groups.values()) else {"": list(points)}


def series(points: Sequence[Point]) -> tuple[str, dict[str, list[Point]]]:
    """The key with the most values, and by name the groups of runs that differ only in that."""
    choices = [point.run.varied for point in points]
    key = max(choices[0], key=lambda each: len({flow(choice[each]) for choice in choices}))
    return key, along(points, key)


def along(points: Sequence[Point], key: str) -> dict[str, list[Point]]:
    return {
        ", ".join(filter(None, (dtype, rest))): group
        for dtype, own in by_dtype(points).items()
        for rest, group in grouped(own, lambda x: assigned(_without(x.run.varied, key))).items()
    }


def deciding(some: Sequence[Varied], every: Sequence[Varied]) -> Sequence[Varied]:
    """`some` of `every` choice, without the keys that they have at all values."""
    for key in every[0]:
        rests = {assigned(rest): rest for rest in (_without(choice, key) for choice in some)}
        if len(some[0]) > 1 and len(rests) * len({flow(x[key]) for x in every}) == len(some):
            some = list(rests.values())
    return some


def _without(varied: Varied, key: str) -> Varied:
    return {other: value for other, value in varied.items() if other != key}


def assigned(varied: Varied) -> str:
    """`seed=1, input.noise=0.1`."""
    return ", ".join(f"{key}={flow(value)}" for key, value in varied.items())


def named(choices: Sequence[Varied], limit: int | None = None) -> str:
    """`seed=1, 2 and 3`; with several keys, `(seed, input.noise)=(1, 0.1) and (2, 0.1)`."""
    form = "({})" if len(choices[0]) > 1 else "{}"
    values = [form.format(", ".join(map(flow, choice.values()))) for choice in choices]
    return f"{form.format(', '.join(choices[0]))}={listed(values, limit)}"
