"""How far one array's error may lie from those of the simulated draws, and the verdict on it.

A squared error norm is a weighted sum of squared Gaussians. It is treated as a chi-squared variable
with the draws' mean and variance: one output has about one degree of freedom, a saturated softmax
hardly more, and a million independent values leave chance no room at all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnprec.harm import stands_out
from nnprec.measure.features import FeatureAxis
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits, relative_error
from nnprec.numerics.norms import norms, rms_quantile
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import ArrayOutcome, Examined, Judgement
from nnprec.questions.verify.runtime_errors import EVEN, EXACT, NORM, PEAK, RuntimeErrors

_SLACK = 2.0  # for what no draw models, such as unfused steps inside a layer; 0.3 digits
_SLACK_BESIDE_CHANCE = 1.15  # both are seldom at their worst together
# A feature's samples share errors that no draw varies, as of weights with a norm folded into them.
_SHARED_ERRORS = 2.0
_USUAL_SHARE = 0.1, 0.5  # the least and the most of its bound that a value's RMS error is taken as
_LEAST_FREEDOM = 0.5  # under 1, for the tails of a sample at the edge of saturation
# So many samples get more draws, unless they are so many times past their limit.
_MOST_RETRIED, _BEYOND_DOUBT = 16, 8.0
# Of the tight run's error, before and after a last rounding that runtimes may skip.
_TOO_ACCURATE = 0.4, 0.1
# The tight run must misround so many values for their count to be steady. A runtime that
# misrounds this small a part of that number has skipped roundings.
_STEADY_COUNT, _TOO_FEW_MISROUNDED = 30, 0.1


class _Rejection(NamedTuple):
    outcome: ArrayOutcome
    reason: str  # "" if the digits say it all
    sample: int | None = None
    parts: int = 1  # the samples or the features that look wrong


@dataclass(kw_only=True)
class ArrayCheck:
    """One array of floating-point or fixed-point values."""

    array: Observed
    errors: RuntimeErrors
    layer: str
    expected: float  # the simulation's digits
    cap: float  # the reference's
    rounding: float  # the relative error of one rounding to the layer's storage
    values: int  # in one sample
    axes: Sequence[FeatureAxis]
    chance: float  # of a false rejection, by each test
    defined: bool  # it is in fixed point, and the keys define its every bit
    names_samples: bool
    more_draws: Callable[[int], Array] | None  # as `SampleErrors.draws`, for one sample

    def __post_init__(self) -> None:
        self._found = found = self.errors.samples
        # In units of the reference's norm, squares neither overflow nor vanish.
        self._norm = float(norms(found.reference)[0])
        self._units = np.ones((3, 1))
        self._units[NORM] = self._norm or 1.0
        self._runtime, self._draws = found.runtime / self._units, self._usable(found.draws)
        if not self.array.output:  # where correct implementations overflow, so may this one
            self._runtime[:, ~np.isfinite(found.draws[:, NORM]).all(0)] = 0.0
        self._share = _share_of_bound(self._draws[:, EVEN], found.inexact)
        self._samples = len(found.reference)
        self._total = self.values * self._samples
        self._kept = self._digits(found.runtime[NORM])

    @np.errstate(all="ignore")
    def examined(self) -> Examined:
        if self.defined:
            least, rejection = self.expected, self._nonfinite() or self._wrong_bits()
            summary = f"has the simulation's bits in all {self._total:,} values"
        else:
            allowed = self._allowed()
            least = self._digits(allowed * self._units[NORM])
            summary = f"{self._comparison()}, and at least {least:.2f}"
            rejection = (
                self._nonfinite()
                or self._too_large(allowed)
                or self._bad_part()
                or self._evenly_large()
                or self._too_accurate()
            )
        outcome, reason, sample, _ = rejection or _Rejection("ok", "")
        judgement = Judgement(
            name=self.array.name,
            layer=self.layer,
            module=self.array.module,
            output=self.array.output,
            outcome=outcome,
            message=f"{self.array.name} {reason or summary}",
            digits=self._kept,
            expected_digits=self.expected,
            min_digits=least,
            sample=sample,
        )
        return Examined(judgement, reason, self._found.worst)

    def _allowed(self) -> float:
        """The largest relative error that passes."""
        draws = self._draws[:, NORM]
        floors = self.rounding * (self._found.reference / self._units[NORM])
        return self._overall_limit(draws) * float(norms(_usual(draws, floors))[0])

    def _nonfinite(self) -> _Rejection | None:
        broken = np.flatnonzero(~np.isfinite(self._runtime[NORM]))
        if not len(broken):
            return None
        first = int(broken[0])
        where = self._in(first)
        if len(broken) > 1:
            where = f" in {len(broken):,} samples, the first being sample {first}"
        return _Rejection("nonfinite", f"has a NaN or an infinity{where}", first)

    def _wrong_bits(self) -> _Rejection | None:
        counts, places = self._found.unequal, self._found.first_unequal
        if not counts.any():
            return None
        sample, steps = int(np.flatnonzero(counts)[0]), int(self._runtime[PEAK].max())
        reason = (
            f"differs from the bits that the keys define in {counts.sum():,.0f} of its "
            f"{self._total:,} values, by up to {steps:,} {'step' if steps == 1 else 'steps'}, "
            f"first at value {places[sample]:,}{self._in(sample)}"
        )
        return _Rejection("wrong_bits", reason, sample)

    def _too_large(self, allowed: float) -> _Rejection | None:
        """If it would pass without its worst tenth of the samples, one of those is named."""
        errors = np.sort(self._runtime[NORM])
        if norms(errors)[0] <= allowed:
            return None
        few_to_blame = len(errors) > 2 and norms(errors[: len(errors) * 9 // 10])[0] <= allowed
        if few_to_blame and (rejection := self._bad_sample()):
            return rejection
        return _Rejection("too_large", "")

    def _bad_part(self) -> _Rejection | None:
        """A bad feature spoils many samples, and a bad sample many features: name the fewer."""
        found = filter(None, [self._bad_sample(), *map(self._bad_feature, self.axes)])
        return min(found, key=lambda rejection: rejection.parts, default=None)

    def _bad_sample(self) -> _Rejection | None:
        """By each sample's worst value, and then by all its values together."""
        for size, what in ((PEAK, "a value's error"), (EVEN, "an error")):
            ratios, limits = self._by_sample(size, self._draws, slice(None))
            suspects = np.flatnonzero(ratios > limits)
            suspects = suspects[np.argsort(-(ratios / limits)[suspects], kind="stable")]
            for rank, sample in enumerate(suspects.tolist()):
                ratio, limit = ratios[sample], limits[sample]
                if self.more_draws and rank < _MOST_RETRIED and ratio < _BEYOND_DOUBT * limit:
                    more = self._usable(self.more_draws(sample))  # a few may all have been lucky
                    (ratio,), (limit,) = self._by_sample(size, more, slice(sample, sample + 1))
                if ratio > limit:
                    count = len(suspects) - rank
                    reason = f"has {what}{self._in(sample)} that is {_excess(ratio, limit, count)}"
                    return _Rejection("bad_sample", reason, sample, count)
        return None

    def _by_sample(self, size: int, draws: Array, samples: slice) -> tuple[Array, Array]:
        """Each one's error and its limit: in bounds for PEAK, and in usual errors for EVEN."""
        errors, draws = self._runtime[size, samples], draws[:, size]
        reach = _reach(_freedom(draws**2, self.values), self.chance / self._samples)
        if size == PEAK:
            return errors, _SLACK * np.maximum(_usual(draws, 0.0) * reach, 1.0)
        floors = self._share * self._found.inexact[samples]
        return relative_error(errors, _usual(draws, floors)), _SLACK * reach

    def _bad_feature(self, axis: FeatureAxis) -> _Rejection | None:
        found, part = self.errors.features, axis.part
        finite = np.isfinite(found.draws[:, part])  # where no correct implementation overflows
        errors = np.where(finite.all(0), found.runtime[part], 0.0)
        draws = np.where(finite, found.draws[:, part], 0.0)
        usual = _SHARED_ERRORS * _usual(draws, self._share * found.inexact[part])
        freedom = _freedom(draws**2, max(self._total // axis.length, 1))
        ratios = relative_error(errors, usual)
        limits = _SLACK * _reach(freedom, self.chance / len(found.runtime))
        if not (count := int((ratios > limits).sum())):
            return None
        worst = int((ratios / limits).argmax())
        excess = _excess(ratios[worst], limits[worst], count)
        reason = f"has an error in {axis.name(worst)} that is {excess}"
        return _Rejection("bad_feature", reason, None, count)

    def _evenly_large(self) -> _Rejection | None:
        """A few large or sensitive values can hide an error in all the rest."""
        draws, total = self._draws[:, EVEN], np.hypot.reduce
        usual = max(total(_usual(draws, 0.0)), total(self._share * self._found.inexact))
        ratio = float(relative_error(total(self._runtime[EVEN]), usual))
        if not ratio > (limit := self._overall_limit(draws)):
            return None
        reason = "has an error that, with small and large values counted alike, is "
        return _Rejection("too_large", reason + _excess(ratio, limit))

    def _too_accurate(self) -> _Rejection | None:
        if not self.array.output:
            return None
        found, freedom = self._found, self._overall_freedom(self._draws[:, NORM])
        best = self._digits(found.tight[1])
        # The part of its usual size that an error falls below with this chance, by Chernoff.
        by_luck = math.pow(self.chance, 1 / freedom) / math.sqrt(math.e)
        least = (np.minimum(by_luck, _TOO_ACCURATE) * norms(found.tight, 2)).max()
        if norms(found.runtime[NORM])[0] < least and stands_out(best, self.cap):
            reason = f"{self._comparison()}, and {best:.2f} with every layer fused"
            return _Rejection("too_accurate", reason)
        # One rounding at the end hides any accuracy, but leaves nearly every value exactly right.
        misrounded, fewest = found.misrounded.sum(1)
        # Values that rise and fall together, as those of equal samples do, are one piece of luck.
        independent = min(4 * freedom / self._total, 1)
        if fewest * independent >= _STEADY_COUNT and misrounded < _TOO_FEW_MISROUNDED * fewest:
            reason = (
                f"differs from the exact result, rounded once, in {misrounded:,.0f} of "
                f"{self._total:,} values, where a correct implementation does in {fewest:,.0f} "
                "even with every layer fused"
            )
            return _Rejection("too_accurate", reason)
        return None

    def _overall_freedom(self, draws: Array) -> float:
        return max(float(_freedom((draws**2).sum(1), self._total)), 1.0)

    def _overall_limit(self, draws: Array) -> float:
        """For all samples together, as a multiple of their usual error."""
        reach = _reach(np.asarray(self._overall_freedom(draws)), self.chance)
        return max(_SLACK, _SLACK_BESIDE_CHANCE * float(reach))

    def _usable(self, draws: Array) -> Array:
        """A draw that overflows, where the simulation itself does not, allows nothing."""
        return np.asarray(np.where(np.isfinite(draws[:, NORM, None]), draws, 0.0) / self._units)

    def _digits(self, errors: Array) -> float:
        return digits(float(norms(errors)[0]), self._norm, self.cap)

    def _comparison(self) -> str:
        correct = f"a correct implementation keeps about {self.expected:.2f}"
        return f"keeps {self._kept:.2f} digits, where {correct}"

    def _in(self, sample: int) -> str:
        return f" in sample {sample}" if self.names_samples else ""


def _usual(draws: Array, floors: Array | float) -> Array:
    """The RMS error of each sample or feature. `draws` has a row of error norms for each draw."""
    return np.asarray(np.maximum(np.sqrt((draws**2).mean(0)), floors))


def _share_of_bound(draws: Array, inexact: Array) -> float:
    """A value's usual error, in units of its bound. In those all values are alike, so all of them
    tell what a few draws of one sample or feature would understate.
    """
    share = relative_error(np.hypot.reduce(_usual(draws, 0.0)), np.hypot.reduce(inexact))
    return float(np.clip(share, *_USUAL_SHARE))


def _freedom(squares: Array, values: float) -> Array:
    """Degrees of freedom, 2 mean^2 / variance, from draws along the first axis.

    The variance of n draws is itself in doubt by sqrt(2 / (n - 1)), and is raised by 3 times that.
    """
    draws, mean = len(squares), squares.mean(0)
    spread = np.nan_to_num((squares / mean).var(0, ddof=1), nan=2.0)
    spread = np.maximum(spread, spread.mean()) * (1 + 3 * math.sqrt(2 / (draws - 1)))
    return np.asarray(np.clip(2 / spread, _LEAST_FREEDOM, values))


def _reach(freedom: Array, chance: float) -> Array:
    """The multiple of its RMS that a norm passes with this chance."""
    return rms_quantile(freedom, 1 - chance)


def _excess(ratio: float, limit: float, parts: int = 1) -> str:
    """In words, if so many samples or features look wrong in all."""
    if ratio > 1 / math.sqrt(EXACT):  # only an exact value's bound gives such a ratio
        text = "not 0, where a correct implementation is exact"
    else:
        times = f"{ratio:,.{1 if ratio < 100 else 0}f} times"
        text = f"{times} that of a correct implementation, where {limit:.1f} would pass"
    if parts > 1:
        text += f"; {parts - 1:,} more {'looks' if parts == 2 else 'look'} wrong"
    return text
