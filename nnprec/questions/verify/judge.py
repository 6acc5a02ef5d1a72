"""From one array's errors to its outcome, with the reason in words."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.measure.features import FeatureAxis
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.questions.verify import limits
from nnprec.questions.verify.limits import Excess, positive_median, usual
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement, Outcome
from nnprec.questions.verify.runtime_errors import EVEN, NORM, PEAK, RuntimeErrors

_SUSPECTS = 16  # samples that get a closer look; any more condemn the array as they are
_BEYOND_DOUBT = 8.0  # times the limit
# Of the tightest implementation's error, before and after a last rounding that runtimes may skip.
_FAR_BELOW = (0.4, 0.1)
_FLUSHED = 2.0**-126  # libraries' functions give 0 for what is under float32's normal range
# A feature's samples share errors that no draw varies, as of weights with a norm folded into them.
_SHARED_ERRORS = 2.0
_TELLING_STRAYS = 30  # values that the tightest implementation must get wrong, to go by them
_FEW_STRAYS = 0.1  # of those

_Reason = tuple[Outcome, str, int | None]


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
    more_draws: Callable[[int], Array] | None  # as `RuntimeErrors.loose`, for one sample

    def __post_init__(self) -> None:
        found = self.runtime_errors
        # In units of the reference's norm, squares neither overflow nor vanish.
        self._norm = float(norms(found.reference)[0])
        self._units = np.full((3, 1), self._norm or 1.0)
        self._units[EVEN] = positive_median(found.loose[:, EVEN].ravel()) or self._units[NORM]
        self._reference = found.reference / self._units[NORM]
        self._errors, self._draws = found.runtime / self._units, self._usable(found.loose)
        if not self.observed.output:  # where correct implementations overflow, so may this one
            self._errors[:, ~np.isfinite(found.loose[:, NORM]).all(0)] = 0.0
        self._total = self.values * len(self._reference)
        self._kept = self._digits(found.runtime[NORM])

    def judgement(self) -> Judgement:
        with np.errstate(all="ignore"):
            allowed = self._allowed()
            least = self._digits(allowed * self._units[NORM])
            outcome, message, sample = (
                self._nonfinite()
                or self._too_large(allowed, least)
                or self._bad_sample()
                or self._evenly_large()
                or self._bad_feature()
                or self._too_accurate()
                or ("ok", f"{self._comparison()}, and at least {least:.2f}", None)
            )
        return Judgement(
            name=self.observed.name,
            layer=self.layer,
            module=self.observed.module,
            output=self.observed.output,
            outcome=outcome,
            message=f"{self.observed.name} {message}",
            digits=self._kept,
            expected_digits=self.expected,
            min_digits=least,
            sample=sample,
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
        return "nonfinite", f"has a NaN or an infinity in {where} {broken[0]}", int(broken[0])

    def _too_large(self, allowed: float, least: float) -> _Reason | None:
        errors = np.sort(self._errors[NORM])
        if norms(errors)[0] <= allowed:
            return None
        most = max(len(errors) * 9 // 10, 1)
        few_to_blame = len(errors) > 2 and norms(errors[:most])[0] <= allowed
        if few_to_blame and (reason := self._bad_sample()):
            return reason
        return "too_large", f"{self._comparison()}, and at least {least:.2f}", None

    def _evenly_large(self) -> _Reason | None:
        """A few sensitive samples, or large probabilities, can hide an error in all the rest."""
        floors = self.rounding * self.runtime_errors.reference / self._units[EVEN]
        errors, draws = self._errors[EVEN], self._draws[:, EVEN]
        if excess := limits.evenly(errors, draws, floors, self._total, self.chance):
            message = f"has an error that, with small and large counted alike, is {excess}"
            return "too_large", message, None
        return None

    def _bad_sample(self) -> _Reason | None:
        """By each sample's norm, and then by its largest error, which one bad value decides."""
        chance = self.chance / len(self._reference)
        for kind, what in ((NORM, "an error"), (PEAK, "a value's error")):
            errors, draws, floors = self._errors[kind], self._draws[:, kind], self._floors(kind)
            ratios, bounds = limits.by_part(errors, draws, floors, self.values, chance)
            suspects = np.flatnonzero(ratios > bounds)
            suspects = suspects[np.argsort(-(ratios / bounds)[suspects], kind="stable")]
            for rank, sample in enumerate(suspects.tolist()):
                excess = Excess(ratios[sample], bounds[sample])
                doubtful = rank < _SUSPECTS and excess.ratio < _BEYOND_DOUBT * excess.limit
                if doubtful and self.more_draws:  # a few draws may all have been lucky
                    more, part = self._usable(self.more_draws(sample))[:, kind], [sample]
                    closer = limits.by_part(errors[part], more, floors[part], self.values, chance)
                    excess = Excess(closer[0][0], closer[1][0])
                if excess:
                    likewise = _likewise(len(suspects) - rank - 1)
                    message = f"has {what} in sample {sample} that is {excess}{likewise}"
                    return "bad_sample", message, sample
        return None

    def _floors(self, kind: int) -> Array:
        finest = self._finest(self.runtime_errors.operand, self.values)
        floors = limits.part_floors(self._draws[:, NORM], self._reference, finest, self.rounding)
        total = float(norms(usual(self._draws[:, NORM], 0.0))[0])
        part = norms(usual(self._draws[:, kind], 0.0))[0] / total if total else 1.0
        # One rounding's error is bounded, so a second raises the peak more than the norm.
        least = self.runtime_errors.last_place / self._units[PEAK] if kind == PEAK else 0.0
        return np.asarray(np.maximum(floors * part, least))

    def _finest(self, operand: Array, values: float) -> Array:
        """A saturated result is no finer than the operand it came from, as in x (1 + erf)."""
        finest = np.maximum(self.rounding * operand, _FLUSHED * math.sqrt(values))
        return np.asarray(finest / self._units[NORM])

    def _bad_feature(self) -> _Reason | None:
        """A large feature hides any error in the small ones beside it from every sample's norm."""
        found, unit = self.runtime_errors.features, self._units[NORM]
        for axis in self.axes:
            part = axis.part
            errors, draws = found.runtime[part] / unit, found.loose[:, part] / unit
            errors[~np.isfinite(draws).all(0)] = 0.0  # where correct implementations overflow
            draws[~np.isfinite(draws)] = 0.0
            values = max(self._total // axis.length, 1)
            finest = self._finest(found.operand[part], values)
            floors = limits.part_floors(draws, found.reference[part] / unit, finest, self.rounding)
            floors = np.maximum(floors, usual(draws, 0.0) * _SHARED_ERRORS)
            chance = self.chance / len(found.runtime)
            ratios, bounds = limits.by_part(errors, draws, floors, values, chance)
            if count := int((ratios > bounds).sum()):
                worst = int((ratios / bounds).argmax())
                where = axis.name(worst)
                excess = Excess(ratios[worst], bounds[worst])
                message = f"has an error in {where} that is {excess}{_likewise(count - 1)}"
                return "bad_feature", message, None
        return None

    def _too_accurate(self) -> _Reason | None:
        if not self.observed.output:
            return None
        found, draws = self.runtime_errors, self._draws[:, NORM]
        best = self._digits(found.tight[1])
        ratios = np.minimum(limits.least_ratio(draws, self._total, self.chance), _FAR_BELOW)
        least = (ratios * norms(found.tight, 2)).max()
        if norms(found.runtime[NORM])[0] < least and best < self.cap - 1:
            message = f"{self._comparison()}, and {best:.2f} with every layer fused"
            return "too_accurate", message, None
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
            return "too_accurate", message, None
        return None


def _likewise(others: int) -> str:
    return f"; {others:,} more look{'s' * (others == 1)} wrong" * (others > 0)
