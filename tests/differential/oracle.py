"""What the gate must say of a case, from the independent evaluator's arrays alone."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tests.differential.cases import Case, format_digits
from tests.differential.evaluator import INPUT, Arrays, evaluate, softmax

# The margins. A figure that is nearer than this to its limit decides nothing.
# In float32 the order of a sum shows in the result, and NumPy's order is not nnprec's.
DIGITS_MARGIN = {"float16": 0.1, "bfloat16": 0.1, "float32": 0.25}
LABELS_MARGIN = 0.02  # of the share that changes, and at least one label in float32
STANDARD_ERRORS = 2.5  # a budget is held to a 95% interval, which has 1.96 and is itself drawn
DESTROYED = 0.7  # digits, of a sample or feature: clearly under one, and under every budget drawn
LARGE_LOSS = 2.25  # digits: clearly the two that call for a finding and a tried remedy

MOST_CHANGED = 0.1  # of the labels, unless the budget has `min_agreement`

Verdict = Literal["pass", "fail", "close"]


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str


def ruling(fails: bool, passes: bool, reason: str) -> Ruling:
    return Ruling("fail" if fails else "pass" if passes else "close", reason)


@np.errstate(all="ignore")
def digits(error, size):
    """-log10(error / size), from 0 to 16. No error is 16, and a non-finite one is 0."""
    figure = np.nan_to_num(-np.log10(error / size), nan=0.0)
    return np.where(error == 0, 16.0, np.clip(figure, 0, 16))


def norms(x: np.ndarray, axis: int) -> np.ndarray:
    """Of each position on an axis."""
    return np.linalg.norm(np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1), axis=1)


class Output:
    """A floating-point output beside its truth, with zeros for what the rules leave out."""

    @np.errstate(all="ignore")
    def __init__(self, case: Case, name: str, values: np.ndarray, truth: np.ndarray) -> None:
        net, values = case.network, values.astype(np.float64)
        self.parts = [part for part in net.parts if part.output == name]
        judged = np.ones(truth.shape, bool)
        if net.output_kinds.get(name) == "logits":
            judged = (softmax(values, -1) != 0) | (softmax(truth, -1) != 0)
        self.finite = bool(np.isfinite(values[judged]).all())
        mask = net.inputs.get("attention_mask")
        if mask is not None and mask.shape == truth.shape[:2]:
            judged[mask == 0] = False
        self.error = np.where(judged, values - truth, 0)
        self.truth = np.where(judged, truth, 0)
        self.changed = values.argmax(-1) != truth.argmax(-1)

    def digits(self) -> float:
        whole = digits(np.linalg.norm(self.error), np.linalg.norm(self.truth))
        return float(whole) if self.finite else 0.0

    def lowest_digits(self) -> float:
        """Below any 95% bootstrap interval of `digits`."""
        error, size = norms(self.error, 0) ** 2, norms(self.truth, 0) ** 2
        picks = np.random.default_rng(0).integers(len(error), size=(1000, len(error)))
        resampled = digits(error[picks].sum(1) ** 0.5, size[picks].sum(1) ** 0.5)
        return min(np.quantile(resampled, 0.01), self.digits() - STANDARD_ERRORS * resampled.std())

    def worst(self, axis: int) -> float:
        """The worst sample or feature, against its own size or the median one, if that is larger.

        So it is no loss to be small by chance, or to be switched off by an activation.
        """
        sizes = norms(self.truth, axis)
        return float(digits(norms(self.error, axis), np.maximum(sizes, np.median(sizes))).min())

    def aimed_at(self) -> Iterator[tuple[str, np.ndarray]]:
        """The digits of the samples or features that a hazard was aimed at, against their own."""
        for _, axis, indices in self.parts:
            own = digits(norms(self.error, axis), norms(self.truth, axis))
            yield f"planted {'features' if axis else 'samples'}", own[indices]


class Oracle:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.truth = evaluate(case.network, "float64")
        self.actual = evaluate(case.network, case.dtype)
        self.margin = DIGITS_MARGIN[case.dtype]

    def compared(self, values: Arrays) -> Iterator[tuple[str, Output | np.ndarray]]:
        """Each output's errors or, for labels, which of them changed."""
        for name, truth in self.truth.items():
            if truth.dtype.kind == "f":
                yield name, Output(self.case, name, values[name], truth)
            else:
                yield name, values[name] != truth

    @cached_property
    def rulings(self) -> list[Ruling]:
        return [
            Ruling(verdict, f"{name}: {reason}")
            for name, output in self.compared(self.actual)
            for verdict, reason in (
                self.of_values(output) if isinstance(output, Output) else [self.of_labels(output)]
            )
        ]

    @property
    def verdict(self) -> Verdict:
        verdicts = {each.verdict for each in self.rulings}
        return next(each for each in ("fail", "close", "pass") if each in verdicts)

    def of_labels(self, changed: np.ndarray) -> Ruling:
        limit = 1 - self.case.budget.get("min_agreement", 1 - MOST_CHANGED)
        margin = max(LABELS_MARGIN, (self.case.dtype == "float32") / changed.size)
        share = changed.mean()
        reason = f"{share:.1%} of the labels change, and {limit:.0%} may"
        return ruling(share > limit + margin, share <= max(limit - margin, 0), reason)

    def against(self, what: str, figure: float, limit: float, lowest: float | None = None):
        lowest = figure if lowest is None else lowest
        reason = f"{what} {figure:.2f} (at least {lowest:.2f}), for a limit of {limit:.2f}"
        return ruling(figure < limit - self.margin, lowest > limit + self.margin, reason)

    def of_values(self, output: Output) -> Iterator[Ruling]:
        if not output.finite:
            yield Ruling("fail", "not finite")
            return
        budget, limit = self.case.budget, 1.0
        if "min_digits" in budget or "max_lost_digits" in budget:
            most = format_digits(self.case.dtype)
            limit = budget.get("min_digits") or most - budget["max_lost_digits"]
            yield self.against("digits", output.digits(), limit, output.lowest_digits())
        if "min_worst_sample_digits" in budget:
            limit = budget["min_worst_sample_digits"]
            yield self.against("worst sample's digits", output.worst(0), limit)
        if "max_abs_error" in budget:
            places = -math.log10(max(np.abs(output.error).max(), 1e-300))
            yield self.against("decimal places", places, -math.log10(budget["max_abs_error"]))
        if "min_agreement" in budget:
            yield self.of_labels(output.changed)

        # Under the limit, a sample or feature fails only if a finding of severity error put it
        # there. That is certain where the hazard destroyed it, and otherwise open.
        for what, own in output.aimed_at():
            reason = f"{what} keep {own.min():.2f} digits, for a limit of {limit:.2f}"
            yield ruling(own.min() < DESTROYED, own.min() > limit + self.margin, reason)
        worst = min(map(output.worst, range(output.truth.ndim)))
        reason = f"the worst sample or feature keeps {worst:.2f} digits, for a limit of {limit:.2f}"
        yield ruling(output.digits() == 0, worst > limit + self.margin, reason)

    def losses(self, wide: Collection[str] = (), wider: str = "float32") -> dict[str, float]:
        """The digits that each output and each planted part loses, with some layers kept wide.

        Labels lose the share of the format's digits that is the share of them that change.
        """
        most, kept = format_digits(self.case.dtype), {}
        for name, output in self.compared(
            evaluate(self.case.network, self.case.dtype, wide, wider)
        ):
            if isinstance(output, Output):
                kept[name] = output.digits()
                kept |= {f"{name}, {what}": np.median(own) for what, own in output.aimed_at()}
            else:
                kept[name] = most * (1 - output.mean())
        return {name: max(most - figure, 0.0) for name, figure in kept.items()}

    @cached_property
    def harm(self) -> tuple[str, float]:
        """What loses most, and how many digits."""
        return max(self.losses().items(), key=lambda item: item[1])

    @cached_property
    def wider(self) -> str:
        """float32, unless that is the dtype or, lacking the range, would itself lose the digits."""
        harmed, lost = self.harm
        layers = {INPUT, *(node.name for node in self.case.network.nodes)}
        enough = self.losses(layers, "float32")[harmed] <= min(lost / 2, 0.5)
        return "float32" if enough and self.case.dtype != "float32" else "float64"

    def recovered(self, layers: Collection[str]) -> float:
        """The digits of the harm that come back when these layers are kept wide."""
        harmed, lost = self.harm
        return lost - self.losses(layers, self.wider)[harmed]

    def __str__(self) -> str:
        harmed, lost = self.harm
        planted = self.recovered(self.case.network.planted)
        return "\n".join(
            [
                f"Oracle: {self.verdict}",
                *(f"  {verdict:5} {reason}" for verdict, reason in self.rulings),
                f"  {harmed} loses {lost:.2f} digits;"
                f" the planted layers in {self.wider} recover {planted:.2f}",
            ]
        )
