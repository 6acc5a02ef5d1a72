"""From one array's errors to its outcome, with the reason in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnprec.measure.features import FeatureAxis
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.questions.verify import limits
from nnprec.questions.verify.limits import Excess, usual
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement, Outcome
from nnprec.questions.verify.runtime_errors import EVEN, NORM, PEAK, RuntimeErrors

_SUSPECTS = 16  # samples that get a closer look; any more condemn the array as they are
_BEYOND_DOUBT = 8.0  # times the limit
# Of the tightest implementation's error, before and after a last rounding that runtimes may skip.
_FAR_BELOW = (0.4, 0.1)
# A feature's samples share errors that no draw varies, as of weights with a norm folded into them.
_SHARED_ERRORS = 2.0
_TELLING_STRAYS = 30  # values that the tightest implementation must get wrong, to go by them
_FEW_STRAYS = 0.1  # of those


class _Reason(NamedTuple):
    outcome: Outcome
    message: str
    sample: int | None = None
    parts: int = 1  # the samples or the features that look wrong


@dataclass
class Case:
    observed: Observed
    runtime_errors: RuntimeErrors
    layer: str
    expected: float  # the simulation's digits
    rounding: float  # the relative error of one rounding to the layer's storage
    values: int  # in one sample
    axes: Sequence[FeatureAxis]
    chance: float  # of a false rejection, by each test
    cap: float  # the reference's digits
    defined: bool  # it is in fixed point, and the keys define its every bit
    more_draws: Callable[[int], Array] | None  # as `RuntimeErrors.loose`, for one sample

    def __post_init__(self) -> None:
        found = self.runtime_errors
        # In units of the reference's norm, squares neither overflow nor vanish.
        self._norm = float(norms(found.reference)[0])
        self._units = np.ones((3, 1))
        self._units[NORM] = self._norm or 1.0
        self._reference = found.reference / self._units[NORM]
        self._errors, self._draws = found.runtime / self._units, self._usable(found.loose)
        if not self.observed.output:  # where correct implementations overflow, so may this one
            self._errors[:, ~np.isfinite(found.loose[:, NORM]).all(0)] = 0.0
        self._share = limits.share_of_bound(self._draws[:, EVEN], found.inexact)
        self._total = self.values * len(self._reference)
        self._kept = self._digits(found.runtime[NORM])

    def judgement(self) -> Judgement:
        with np.errstate(all="ignore"):
            allowed = self._allowed()
            least = self._digits(allowed * self._units[NORM])
            if self.defined:
                least, reason = self.expected, self._nonfinite() or self._bits()
            else:
                reason = (
                    self._nonfinite()
                    or self._too_large(allowed, least)
                    or self._bad_part()
                    or self._evenly_large()
                    or self._too_accurate()
                    or _Reason("ok", f"{self._comparison()}, and at least {least:.2f}")
                )
        return Judgement(
            name=self.observed.name,
            layer=self.layer,
            module=self.observed.module,
            output=self.observed.output,
            outcome=reason.outcome,
            message=f"{self.observed.name} {reason.message}",
            digits=self._kept,
            expected_digits=self.expected,
            min_digits=least,
            sample=reason.sample,
        )

    def _usable(self, loose: Array) -> Array:
        """A draw that overflows, where the simulation itself does not, allows nothing."""
        return np.asarray(np.where(np.isfinite(loose[:, NORM, None]), loose, 0.0) / self._units)

    def _digits(self, errors: Array) -> float:
        return digits(float(norms(errors)[0]), self._norm, self.cap)

    def _comparison(self) -> str:
        correct = f"a correct implementation keeps about {self.expected:.2f}"
        return f"keeps {self._kept:.2f} digits, where {correct}"

    def _allowed(self) -> float:
        """The largest relative error that passes."""
        draws, floors = self._draws[:, NORM], self.rounding * self._reference
        limit = limits.overall_limit(draws, self._total, self.chance)
        return limit * float(norms(usual(draws, floors))[0])

    def _nonfinite(self) -> _Reason | None:
        broken = np.flatnonzero(~np.isfinite(self._errors[NORM]))
        if not len(broken):
            return None
        where = f"{len(broken):,} samples, the first being sample" if len(broken) > 1 else "sample"
        message = f"has a NaN or an infinity in {where} {broken[0]}"
        return _Reason("nonfinite", message, int(broken[0]))

    def _bits(self) -> _Reason:
        counts, places = self.runtime_errors.unequal
        if not counts.any():
            return _Reason("ok", f"has the simulation's bits in all {self._total:,} values")
        sample, steps = int(np.flatnonzero(counts)[0]), int(self._errors[PEAK].max())
        message = (
            f"differs from the bits that the keys define in {counts.sum():,.0f} of its "
            f"{self._total:,} values, by up to {steps:,} {'step' if steps == 1 else 'steps'}, "
            f"first at value {places[sample]:,.0f} in sample {sample}"
        )
        return _Reason("wrong_bits", message, sample)

    def _too_large(self, allowed: float, least: float) -> _Reason | None:
        errors = np.sort(self._errors[NORM])
        if norms(errors)[0] <= allowed:
            return None
        most = max(len(errors) * 9 // 10, 1)
        few_to_blame = len(errors) > 2 and norms(errors[:most])[0] <= allowed
        if few_to_blame and (reason := self._bad_sample()):
            return reason
        return _Reason("too_large", f"{self._comparison()}, and at least {least:.2f}")

    def _evenly_large(self) -> _Reason | None:
        """A few large or sensitive values can hide an error in all the rest."""
        floors = self._share * self.runtime_errors.inexact
        errors, draws = self._errors[EVEN], self._draws[:, EVEN]
        if excess := limits.evenly(errors, draws, floors, self._total, self.chance):
            message = f"has an error that, with small and large values counted alike, is {excess}"
            return _Reason("too_large", message)
        return None

    def _bad_part(self) -> _Reason | None:
        """A bad feature spoils many samples, and a bad sample many features: name the fewer."""
        reasons = filter(None, [self._bad_sample(), *map(self._bad_feature, self.axes)])
        return min(reasons, key=lambda reason: reason.parts, default=None)

    def _bad_sample(self) -> _Reason | None:
        """By each sample's worst value, and then by all its values together."""
        for kind, what in ((PEAK, "a value's error"), (EVEN, "an error")):
            ratios, bounds = self._by_sample(kind, self._draws, slice(None))
            suspects = np.flatnonzero(ratios > bounds)
            suspects = suspects[np.argsort(-(ratios / bounds)[suspects], kind="stable")]
            for rank, sample in enumerate(suspects.tolist()):
                excess = Excess(ratios[sample], bounds[sample])
                doubtful = rank < _SUSPECTS and excess.ratio < _BEYOND_DOUBT * excess.limit
                if doubtful and self.more_draws:  # a few draws may all have been lucky
                    more = self._usable(self.more_draws(sample))
                    (ratio,), (limit,) = self._by_sample(kind, more, slice(sample, sample + 1))
                    excess = Excess(ratio, limit)
                if excess:
                    count = len(suspects) - rank
                    message = f"has {what} in sample {sample} that is {excess}{_likewise(count)}"
                    return _Reason("bad_sample", message, sample, count)
        return None

    def _by_sample(self, kind: int, draws: Array, samples: slice) -> tuple[Array, Array]:
        errors, chance = self._errors[kind, samples], self.chance / len(self._reference)
        if kind == PEAK:
            return limits.by_value(errors, draws[:, kind], self.values, chance)
        floors = self._share * self.runtime_errors.inexact[samples]
        return limits.by_part(errors, draws[:, kind], floors, self.values, chance)

    def _bad_feature(self, axis: FeatureAxis) -> _Reason | None:
        found, part = self.runtime_errors.features, axis.part
        finite = np.isfinite(found.loose[:, part])  # where no correct implementation overflows
        errors = np.where(finite.all(0), found.runtime[part], 0.0)
        draws = np.where(finite, found.loose[:, part], 0.0)
        floors = _SHARED_ERRORS * usual(draws, self._share * found.inexact[part])
        values, chance = max(self._total // axis.length, 1), self.chance / len(found.runtime)
        ratios, bounds = limits.by_part(errors, draws, floors, values, chance)
        if not (count := int((ratios > bounds).sum())):
            return None
        worst = int((ratios / bounds).argmax())
        excess = Excess(ratios[worst], bounds[worst])
        message = f"has an error in {axis.name(worst)} that is {excess}{_likewise(count)}"
        return _Reason("bad_feature", message, None, count)

    def _too_accurate(self) -> _Reason | None:
        if not self.observed.output:
            return None
        found, draws = self.runtime_errors, self._draws[:, NORM]
        best = self._digits(found.tight[1])
        ratios = np.minimum(limits.least_ratio(draws, self._total, self.chance), _FAR_BELOW)
        least = (ratios * norms(found.tight, 2)).max()
        if norms(found.runtime[NORM])[0] < least and best < self.cap - 1:
            message = f"{self._comparison()}, and {best:.2f} with every layer fused"
            return _Reason("too_accurate", message)
        # One rounding at the end hides any accuracy, but leaves nearly every value exactly right.
        strays, fewest = found.strays.sum(1)
        # Values that rise and fall together, as those of equal samples do, are one piece of luck.
        independent = min(4 * limits.overall_freedom(draws, self._total) / self._total, 1)
        if fewest * independent >= _TELLING_STRAYS and strays < _FEW_STRAYS * fewest:
            message = (
                f"differs from the exact result, rounded once, in {strays:,.0f} of "
                f"{self._total:,} values, where a correct implementation does in {fewest:,.0f} "
                "even with every layer fused"
            )
            return _Reason("too_accurate", message)
        return None


def _likewise(count: int) -> str:
    """Of the other parts, if so many look wrong in all."""
    if count == 1:
        return ""
    return "; 1 more looks wrong" if count == 2 else f"; {count - 1:,} more look wrong"
