"""From the evidence on one array to its outcome, with the reason in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnprec.analysis.digits import digits, relative_error
from nnprec.analysis.results import LayerResult
from nnprec.analysis.verification import limits
from nnprec.analysis.verification.evidence import Evidence
from nnprec.analysis.verification.limits import Excess, positive_median
from nnprec.analysis.verification.results import Judgement, Outcome
from nnprec.io.observed import Observed
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms

_ONE_DIGIT = 0.1
_SUSPECTS = 16  # samples that get a closer look; any more condemn the array as they are
_BEYOND_DOUBT = 8.0  # times the limit
# Of the tightest implementation's error, before and after a last rounding that runtimes may skip.
_FAR_BELOW = (0.4, 0.1)
_TELLING_STRAYS = 30  # values that the tightest implementation must get wrong, to go by them
_FEW_STRAYS = 0.1  # of those

_Reason = tuple[Outcome, str, int | None]


@dataclass
class Case:
    observed: Observed
    evidence: Evidence
    simulated: LayerResult
    rounding: float  # the relative error of one rounding to the layer's storage
    values: int  # in one sample
    chance: float  # of a false rejection, by each test
    cap: float  # the reference's digits
    more_draws: Callable[[int], Array] | None  # as `Evidence.loose`, for one sample

    def __post_init__(self) -> None:
        found = self.evidence
        # In units of the reference's norm, squares neither overflow nor vanish.
        self._norm = float(norms(found.reference)[0])
        self._unit = self._norm or 1.0
        self._reference = found.reference / self._unit
        self._errors, self._draws = found.runtime / self._unit, self._usable(found.loose)
        if not self.observed.output:  # where correct implementations overflow, so may this one
            self._errors[:, ~np.isfinite(found.loose[:, 0]).all(0)] = 0.0
        self._floors = self.rounding * self._reference
        self._total = self.values * len(self._reference)

    def judgement(self) -> Judgement:
        kept = self._digits(self.evidence.runtime[0])
        expected = self.simulated.digits or 0.0
        with np.errstate(all="ignore"):
            figures = self._errors[0], self._draws[:, 0], self._floors, self._total, self.chance
            whole = limits.overall(*figures)
            usual = math.sqrt(np.maximum((self._draws[:, 0] ** 2).mean(0), self._floors**2).sum())
            allowed = usual * whole.limit
            if self.observed.output:  # a sum that stagnates in one order excuses nothing
                allowed = min(allowed, max(_ONE_DIGIT, limits.SLACK * 10**-expected))
            least = digits(allowed * self._unit, self._norm, self.cap)
            keeps = f"keeps {kept:.2f} digits"
            outcome, message, sample = (
                self._nonfinite()
                or self._too_large(allowed, keeps, expected, least)
                or self._typically_large(limits.evenly(*figures))
                or self._bad_sample()
                or self._too_accurate(keeps, expected)
                or ("ok", f"{keeps}, and a correct implementation about {expected:.2f}", None)
            )
        return Judgement(
            name=self.observed.name,
            layer=self.simulated.name,
            output=self.observed.output,
            outcome=outcome,
            message=f"{self.observed.name} {message}",
            digits=kept,
            expected_digits=expected,
            min_digits=least,
            sample=sample,
        )

    def _usable(self, loose: Array) -> Array:
        """A draw that overflows, where the simulation itself does not, allows nothing."""
        return np.where(np.isfinite(loose[:, :1]), loose, 0.0) / self._unit

    def _digits(self, errors: Array) -> float:
        return digits(float(norms(errors)[0]), self._norm, self.cap)

    def _nonfinite(self) -> _Reason | None:
        broken = np.flatnonzero(~np.isfinite(self._errors[0]))
        if not len(broken):
            return None
        where = f"{len(broken):,} samples, the first being sample" if len(broken) > 1 else "sample"
        return "nonfinite", f"has a NaN or an infinity in {where} {broken[0]}", int(broken[0])

    def _too_large(
        self, allowed: float, keeps: str, expected: float, least: float
    ) -> _Reason | None:
        errors = self._errors[0]
        if norms(errors)[0] <= allowed:
            return None
        worst = int(errors.argmax())
        alone = len(errors) > 2 and np.hypot.reduce(np.delete(errors, worst)) <= allowed
        if alone and (reason := self._bad_sample()):
            return reason
        correct = f"a correct implementation keeps about {expected:.2f}, and at least {least:.2f}"
        return "too_large", f"{keeps}, where {correct}", None

    def _typically_large(self, excess: Excess) -> _Reason | None:
        if not excess:
            return None
        message = f"has an error that, counting every sample alike, is {_times(excess)}"
        return self._bad_sample() or ("too_large", message, None)

    def _bad_sample(self) -> _Reason | None:
        """By each sample's norm, and then by its largest error, which one bad value decides."""
        chance = self.chance / len(self._reference)
        for kind, what in enumerate(("an error", "one value's error")):
            errors, draws = self._errors[kind], self._draws[:, kind]
            floors = self._sample_floors(draws) if kind == 0 else self._peak_floors(draws)
            ratios, bounds = limits.by_sample(errors, draws, floors, self.values, chance)
            suspects = np.flatnonzero(ratios > bounds)
            suspects = suspects[np.argsort(-(ratios / bounds)[suspects], kind="stable")]
            for rank, sample in enumerate(suspects.tolist()):
                excess = Excess(ratios[sample], bounds[sample])
                doubtful = rank < _SUSPECTS and excess.ratio < _BEYOND_DOUBT * excess.limit
                if doubtful and self.more_draws:  # a few draws may all have been lucky
                    more, part = self._usable(self.more_draws(sample))[:, kind], [sample]
                    closer = limits.by_sample(errors[part], more, floors[part], self.values, chance)
                    excess = Excess(closer[0][0], closer[1][0])
                if excess:
                    others = len(suspects) - rank - 1
                    likewise = f"; {others:,} more look{'s' * (others == 1)} wrong" * (others > 0)
                    message = f"has {what} in sample {sample} that is {_times(excess)}{likewise}"
                    return "bad_sample", message, sample
        return None

    def _sample_floors(self, draws: Array) -> Array:
        """A saturated sample that no draw disturbed is still allowed the others' error."""
        usual = np.sqrt((draws**2).mean(0))
        relative = float(relative_error(norms(usual)[0], norms(self._reference)[0]))
        sizes = np.maximum(self._reference, positive_median(self._reference))
        floors = sizes * max(min(relative, 1.0), self.rounding)
        return np.asarray(np.maximum(floors, positive_median(usual)))

    def _peak_floors(self, draws: Array) -> Array:
        spread = self._sample_floors(self._draws[:, 0])
        squares = (self._draws[:, 0] ** 2).sum()
        return spread * (math.sqrt((draws**2).sum() / squares) if squares else 1.0)

    def _too_accurate(self, keeps: str, expected: float) -> _Reason | None:
        if not self.observed.output:
            return None
        found, draws = self.evidence, self._draws[:, 0]
        best = self._digits(found.tight[1])
        correct = f"a correct implementation keeps about {expected:.2f}"
        correct += f", and {best:.2f} with every layer fused"
        ratios = np.minimum(limits.least_ratio(draws, self._total, self.chance), _FAR_BELOW)
        least = (ratios * norms(found.tight, 2)).max()
        if norms(found.runtime[0])[0] < least and best < self.cap - 1:
            return "too_accurate", f"{keeps}, where {correct}", None
        # One rounding at the end hides any accuracy, but leaves nearly every value exactly right.
        strays, fewest = found.strays.sum(1)
        independent = float(limits.freedom((draws**2).sum(1), self._total)) / self._total
        if fewest * min(4 * independent, 1) >= _TELLING_STRAYS and strays < _FEW_STRAYS * fewest:
            share = f"{strays:,.0f} of its {self._total:,} values"
            message = (
                f"is the exact result rounded once in all but {share}, where a correct "
                f"implementation misses {fewest:,.0f} even with every layer fused"
            )
            return "too_accurate", message, None
        return None


def _times(excess: Excess) -> str:
    if math.isinf(excess.ratio):
        return "not 0, where a correct implementation is exact"
    ratio = f"{excess.ratio:,.{1 if excess.ratio < 100 else 0}f}"
    return f"{ratio} times that of a correct implementation, where {excess.limit:.1f} would pass"
