"""What the gate must say of a case, from the independent evaluator's arrays alone."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tests.differential.cases import Case, format_digits
from tests.differential.evaluator import INPUT, Arrays, evaluate, softmax
from tests.differential.network import Part

# The margins. A figure that is nearer than this to its limit decides nothing.
# In float32 the order of a sum shows in the result, and NumPy's order is not nnprec's.
DIGITS_MARGIN = {"float16": 0.1, "bfloat16": 0.1, "float32": 0.25}
LABELS_MARGIN = 0.02  # of the share that changes, and at least one label in float32
STANDARD_ERRORS = 2.5  # a budget is held to a 95% interval, which has 1.96 and is itself drawn
DESTROYED = 0.7  # digits, of a sample or feature: clearly under one, and under every budget drawn
LARGE_LOSS = 2.25  # digits: clearly the two that call for a finding and a tried remedy

MOST_CHANGED = 0.1  # of the labels, unless the budget has `min_agreement`
FLOOR = 1.0  # digits, unless the budget sets some, or a limit in the output's own units
APART = 1.0  # digits, by which a sample or feature stands out from its output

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
    def __init__(self, values, truth, parts: Collection[Part] = (), kind=None, mask=None) -> None:
        self.parts, values = parts, values.astype(np.float64)
        judged = np.ones(truth.shape, bool)
        if kind == "logits":
            judged = (softmax(values, -1) != 0) | (softmax(truth, -1) != 0)
        self.finite = bool(np.isfinite(values[judged]).all())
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

    def places(self) -> float:
        """The decimal places that the largest error leaves."""
        return -math.log10(max(np.abs(self.error).max(), 1e-300))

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


Compared = dict[str, Output | np.ndarray]  # each output's errors or, for labels, which changed


class Judge:
    """The documented rules of the verdict, applied to the outputs of a run."""

    def __init__(self, outputs: Compared, dtype: str, budget: dict[str, float]) -> None:
        self.outputs, self.dtype, self.budget = outputs, dtype, budget
        self.margin = DIGITS_MARGIN[dtype]

    @cached_property
    def rulings(self) -> list[Ruling]:
        return [
            Ruling(verdict, f"{name}: {reason}")
            for name, output in self.outputs.items()
            for verdict, reason in (
                self.of_values(output) if isinstance(output, Output) else [self.of_labels(output)]
            )
        ]

    @property
    def verdict(self) -> Verdict:
        verdicts = {each.verdict for each in self.rulings}
        return next(each for each in ("fail", "close", "pass") if each in verdicts)

    def of_labels(self, changed: np.ndarray) -> Ruling:
        limit = 1 - self.budget.get("min_agreement", 1 - MOST_CHANGED)
        margin = max(LABELS_MARGIN, (self.dtype == "float32") / changed.size)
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
        budget, kept = self.budget, output.digits()
        if "min_digits" in budget:
            yield self.against("digits", kept, budget["min_digits"], output.lowest_digits())
        if "max_lost_digits" in budget:
            yield self.against(
                "digits", kept, format_digits(self.dtype) - budget["max_lost_digits"]
            )
        if "min_worst_sample_digits" in budget:
            limit = budget["min_worst_sample_digits"]
            yield self.against("worst sample's digits", output.worst(0), limit)
        if "min_agreement" in budget:
            yield self.of_labels(output.changed)
        if "max_abs_error" in budget:
            yield self.against(
                "decimal places", output.places(), -math.log10(budget["max_abs_error"])
            )
        if limit := budget.get("min_digits") or budget.get("min_worst_sample_digits"):
            yield from self.of_parts(output, limit)
        elif "max_abs_error" not in budget:
            yield self.against("digits", kept, FLOOR)
            yield from self.of_parts(output, FLOOR)

    def of_parts(self, output: Output, limit: float) -> Iterator[Ruling]:
        """A sample or feature fails if it stands out, and is under the limit.

        Its digits depend on the size that it is held against. So it surely fails only if it is
        destroyed.
        """
        limit = min(limit, output.digits() - APART)
        worst = min(map(output.worst, range(output.truth.ndim)))
        parts = [(what, own.min()) for what, own in output.aimed_at()]
        for what, kept in [*parts, ("the worst samples or features", worst)]:
            reason = f"{what} keep {kept:.2f} digits, for a limit of {limit:.2f}"
            fails = kept < min(DESTROYED, limit - self.margin)
            yield ruling(fails, kept > limit + self.margin, reason)

    def __str__(self) -> str:
        rulings = (f"  {verdict:5} {reason}" for verdict, reason in self.rulings)
        return "\n".join([f"Oracle: {self.verdict}", *rulings])


class Oracle(Judge):
    """Judges a network, and finds what comes back when some of its layers are kept wide."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.truth = evaluate(case.network, "float64")
        super().__init__(self.compared(evaluate(case.network, case.dtype)), case.dtype, case.budget)

    def compared(self, values: Arrays) -> Compared:
        net, outputs = self.case.network, {}
        for name, truth in self.truth.items():
            if truth.dtype.kind == "f":
                parts = [part for part in net.parts if part.output == name]
                kind, mask = net.output_kinds.get(name), net.inputs.get("attention_mask")
                outputs[name] = Output(values[name], truth, parts, kind, mask)
            else:
                outputs[name] = values[name] != truth
        return outputs

    def losses(self, wide: Collection[str] = (), wider: str = "float32") -> dict[str, float]:
        """The digits that each output and each planted part loses, with some layers kept wide.

        Labels lose the share of the format's digits that is the share of them that change.
        """
        most, kept = format_digits(self.case.dtype), {}
        values = evaluate(self.case.network, self.case.dtype, wide, wider)
        for name, output in self.compared(values).items():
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
        return (
            f"{super().__str__()}\n  {harmed} loses {lost:.2f} digits;"
            f" the planted layers in {self.wider} recover {planted:.2f}"
        )
