"""The fewest converter bits with which a run meets its budget.

A prediction only chooses what to try. Every answer was simulated, and judged as `check` would judge
a file that declares those bits.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from nnprec.data.input_error import features_of, sample_spans, with_input_error
from nnprec.engine.effort import SECOND, Allowance, affordable
from nnprec.frontends.loading import within_domain
from nnprec.graph.noise import Converter, Noise
from nnprec.numerics.arrays import Array
from nnprec.precision.input_error import InputError
from nnprec.predict.inputs import stored_inputs
from nnprec.predict.prediction import predict
from nnprec.prove.search import MOST_POINTS
from nnprec.reference.model import ReferenceModel
from nnprec.results import MOST_LISTED_FEATURES, ConverterBits, Limit, Obstacle

Bits = tuple[int, ...]  # by feature, for one input after another
Meets = Callable[[ReferenceModel], bool]  # simulates the run on that reference's model

_MOST_BITS = 32  # no converter is made with more
_BISECTION = 8  # runs, at most
_READINGS = 3  # in a run: the reference, the simulation, and the input's error alone
_SETTING_UP = SECOND / 50  # a run's work apart from its steps
_SWEEPS = 3  # over the features, that it usually takes until none can lose a bit


class ConverterSearch:
    """For a model whose inputs have a declared error."""

    def __init__(self, reference: ReferenceModel, limits: Sequence[Limit]) -> None:
        self._reference, self._limits = reference, limits
        model, nodes = reference.model, reference.graph.nodes
        names = {index: name for name, index in reference.graph.inputs.items()}
        steps = (nodes[stored.args[0]] for stored in stored_inputs(reference.program))
        self._noises: dict[str, Noise] = {
            names[step.args[0]]: step.attrs["noise"] for step in steps if step.op == "noise"
        }
        self._features = {name: features_of(model, name) for name in self._noises}
        self._count = sum(each.count for each in self._features.values())
        self._work = _READINGS * reference.program.batch_work(model.evaluations) + _SETTING_UP
        if model.box:  # each run then searches it
            self._work += _READINGS * reference.program.work * MOST_POINTS

    def fewest_bits(self, meets: Meets) -> ConverterBits:
        if not affordable(Allowance.SHARED_BITS, _BISECTION * self._work, 1):
            return ConverterBits(budget=[*self._limits], obstacle="effort")

        @cache
        def suffice(bits: Bits) -> bool:
            return meets(self._with(self._converting(bits)))

        shared = self._shared(lambda bits: suffice((bits,) * self._count))
        listed = self._count <= MOST_LISTED_FEATURES
        lows, highs = (self._by_feature(end).tolist() for end in ("low", "high"))
        declared = self._by_feature("bits").astype(int).tolist()
        return ConverterBits(
            budget=[*self._limits],
            shared=shared,
            by_feature=None if shared is None else self._separate(shared, suffice),
            obstacle=self._obstacle(meets) if shared is None else None,
            declared=declared if listed and self._is_declared else None,
            ranges=[*zip(lows, highs, strict=True)] if listed else None,
            spans_samples=not self._is_declared,
        )

    def _shared(self, suffice: Callable[[int], bool]) -> int | None:
        """So many suffice, and one fewer do not. The declared ones are tried first."""
        declared = int(self._by_feature("bits").max())
        enough = next(filter(suffice, (declared, max(declared, _MOST_BITS))), None)
        return enough and bisect_left(range(enough), True, lo=1, key=suffice)

    def _separate(self, shared: int, suffice: Callable[[Bits], bool]) -> list[int] | None:
        """Together they suffice, and no longer if any one feature loses a bit."""
        runs = 2 * _BISECTION + _SWEEPS * self._count
        if not affordable(Allowance.SEPARATE_BITS, runs * self._work, 1):
            return None
        # Each bit that a feature loses makes its variance 4 times larger. The cheapest go first.
        variances = self._variances(shared)
        losses = sorted(
            (variance * 4.0**lost, lost, feature)
            for feature, variance in enumerate(variances)
            for lost in range(1, shared)
        )

        def after(count: int) -> Bits:
            losers = [feature for _, _, feature in losses[:count]]
            return tuple(shared - losers.count(feature) for feature in range(self._count))

        too_many = bisect_left(
            range(len(losses) + 1), True, lo=1, key=lambda n: not suffice(after(n))
        )
        bits, before = after(too_many - 1), None
        while bits != before:  # a dearer loss may still fit, since the prediction is not the budget
            before = bits
            for i in sorted(range(self._count), key=lambda i: variances[i] / 4.0 ** bits[i]):
                fewer = (*bits[:i], bits[i] - 1, *bits[i + 1 :])
                if bits[i] > 1 and suffice(fewer):
                    bits = fewer
        return [*bits]

    def _variances(self, shared: int) -> list[float]:
        """At the outputs, of each feature's rounding to so many bits, without any noise."""
        noises = self._converting((shared,) * self._count)
        reference = self._with({x: replace(noises[x], std=0.0, relative=0.0) for x in noises})
        (found,) = predict(reference, [InputError().table(reference.graph)], forward=False)
        # Only the order of the trials depends on them, so any will do if the features differ.
        return [*map(float, np.resize(found.features, self._count))]

    def _obstacle(self, meets: Meets) -> Obstacle:
        if not meets(self._with(dict.fromkeys(self._noises, Noise()))):
            return "arithmetic"
        unconverted = {name: Noise(x.std, x.relative) for name, x in self._noises.items()}
        return "range" if meets(self._with(unconverted)) else "noise"

    @property
    def _is_declared(self) -> bool:
        return all(noise.converter for noise in self._noises.values())

    @cached_property
    def _converters(self) -> dict[str, Converter]:
        """The declared ones, or else ones that span the samples."""
        converters = {}
        for name, noise in self._noises.items():
            if noise.converter:
                converters[name] = noise.converter
                continue
            spans = map(_round_ends, *sample_spans(self._reference.model, name))
            low, high = map(self._features[name].along_first_axis, zip(*spans, strict=True))
            converters[name] = Converter(_MOST_BITS, low, high)
        return converters

    def _by_feature(self, field: str) -> Array:
        return np.concatenate(
            [
                np.broadcast_to(np.ravel(getattr(converter, field)), self._features[name].count)
                for name, converter in self._converters.items()
            ]
        )

    def _converting(self, bits: Bits) -> dict[str, Noise]:
        noises, start = {}, 0
        for name, features in self._features.items():
            own = features.along_first_axis(bits[start : start + features.count])
            noises[name] = self._noises[name].through(replace(self._converters[name], bits=own))
            start += features.count
        return noises

    def _with(self, noises: Mapping[str, Noise]) -> ReferenceModel:
        model = within_domain(with_input_error(self._reference.model, noises))
        return self._reference.of_model(model)


def _round_ends(least: float, most: float) -> tuple[float, float]:
    """A range around them that can be typed: each end moves by under a tenth of its width."""
    place = math.floor(math.log10(most - least or abs(most) or 1.0)) - 1
    low, high = math.floor(least / 10.0**place), math.ceil(most / 10.0**place)
    return float(f"{low}e{place}"), float(f"{max(high, low + 1)}e{place}")
