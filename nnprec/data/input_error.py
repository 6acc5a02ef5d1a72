"""Fits the declared `noise` and `quantize` to the samples, and takes them out again."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.config.input import Features, InputConfig
from nnprec.data.grid import GridFit, TrueValues
from nnprec.engine.model import Model, Samples
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Array
from nnprec.results import QuantizeNote

_READ_AT_ONCE = 2**18  # values


@dataclass(frozen=True)
class ErringSamples:
    samples: Samples  # as the reference takes them
    noise: Mapping[str, Noise]  # of each input that errs
    assumptions: list[QuantizeNote]


def input_error(
    config: InputConfig, samples: Samples, inputs: Mapping[str, Features], seed: int
) -> ErringSamples:
    """`inputs` are those that take the error."""
    noises, grids, notes = {}, {}, list[QuantizeNote]()
    for name, features in inputs.items():
        noise = Noise()
        if config.noise:
            std, relative = (features.numbers(config.noise, key) for key in ("std", "relative"))
            noise = Noise(std, relative)
        if config.quantize:
            quantizer = config.quantize.quantizer(features)
            noise = replace(noise, quantizer=quantizer)
            chunks = _chunks(samples, name, features)
            fit = GridFit.of(quantizer, chunks, math.prod(features.shape[:1]))
            if fit.too_fine.any():
                which, _ = features.first_of(fit.too_fine)
                cause = f"the step{which} is too fine for float64, at the size of the samples"
                raise config.mistake("quantize", cause)
            if fit.on_grid.any():
                grids[name] = quantizer, features.along_first_axis(fit.on_grid) > 0
            notes += _notes(fit, features, name if len(inputs) > 1 else None)
        if noise.is_random or noise.quantizer:
            noises[name] = noise
    return ErringSamples(TrueValues(samples, grids, seed) if grids else samples, noises, notes)


def without_input_error(model: Model) -> Model:
    """The model on the samples as they were given, and exact."""
    nodes = tuple(
        replace(node, attrs={"noise": Noise()}) if node.op == "noise" else node
        for node in model.graph.nodes
    )
    return replace(
        model,
        graph=replace(model.graph, nodes=nodes),
        samples=model.samples.recorded if isinstance(model.samples, TrueValues) else model.samples,
        assumptions=tuple(x for x in model.assumptions if not isinstance(x, QuantizeNote)),
    )


def _chunks(samples: Samples, name: str, features: Features) -> Iterator[Array]:
    length = max(1, _READ_AT_ONCE // math.prod(features.shape))
    for start in range(0, samples.count, length):
        yield samples.read(start, min(start + length, samples.count))[name]


def _notes(fit: GridFit, features: Features, input: str | None) -> Iterator[QuantizeNote]:
    def some(chosen: Array) -> tuple[str, ...]:
        return () if chosen.all() else tuple(features.name(int(i)) for i in np.flatnonzero(chosen))

    if fit.on_grid.any():
        yield QuantizeNote(some(fit.on_grid), input)
    if (clipped := fit.clipped > 0).any():  # even one can outweigh the rounding of all the others
        yield QuantizeNote(some(clipped), input, float(fit.clipped[clipped].mean()))
