"""Fits the declared `noise` and `quantize` to the samples, and takes them out again."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.config.features import Features
from nnprec.config.input import InputConfig
from nnprec.data.grid import GridFit, TrueValues
from nnprec.engine.model import Model, Samples
from nnprec.errors import listed
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Array

_READ_AT_ONCE = 2**18  # values
_QUANTIZE = "`input.quantize`"  # every note about it has this


@dataclass(frozen=True)
class InputError:
    samples: Samples  # as the reference takes them
    noise: Mapping[str, Noise]  # of each input that errs
    assumptions: list[str]


def input_error(
    config: InputConfig, samples: Samples, inputs: Mapping[str, Features], seed: int
) -> InputError:
    """`inputs` are those that take the error."""
    noises, grids, notes = {}, {}, list[str]()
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
            notes += _notes(fit, features, f"'{name}'" if len(inputs) > 1 else "the input")
        if noise.is_random or noise.quantizer:
            noises[name] = noise
    return InputError(TrueValues(samples, grids, seed) if grids else samples, noises, notes)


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
        assumptions=tuple(note for note in model.assumptions if _QUANTIZE not in note),
    )


def _chunks(samples: Samples, name: str, features: Features) -> Iterator[Array]:
    length = max(1, _READ_AT_ONCE // math.prod(features.shape))
    for start in range(0, samples.count, length):
        yield samples.read(start, min(start + length, samples.count))[name]


def _notes(fit: GridFit, features: Features, whole: str) -> Iterator[str]:
    def some(chosen: Array) -> str:
        names = listed([features.name(int(i)) for i in np.flatnonzero(chosen)], 4)
        return whole if chosen.all() else f"{names} in {whole}"

    if fit.on_grid.any():
        yield (
            f"The values of {some(fit.on_grid)} already lie on the grid of {_QUANTIZE}, "
            "so the true values were taken to be uniform within half a step of them."
        )
    if (clipped := fit.clipped > 0).any():  # even one can outweigh the rounding of all the others
        part = np.format_float_positional(100 * fit.clipped[clipped].mean(), 2, False, False, "-")
        yield f"{part}% of the values of {some(clipped)} are clipped by the range of {_QUANTIZE}."
