"""`input.range`: the box of inputs for which an answer must hold."""

from collections.abc import Mapping

import numpy as np

from nnprec.config.input import Features, InputConfig
from nnprec.data.stored import first_index
from nnprec.engine.model import Box, Samples
from nnprec.errors import UserError
from nnprec.numerics.arrays import Array

_READ_AT_ONCE = 2**12  # samples


def ends_of(config: InputConfig, features: Features) -> tuple[Array, Array]:
    """The lowest and the highest sample."""
    low, high = features.pairs(config, "range")
    if np.any(low > high):
        which, ends = features.first_of(low > high, low, high)
        cause = f"`range`{which} must rise from low to high, not [{ends[0]:g}, {ends[1]:g}]"
        raise config.mistake("range", cause)
    return np.broadcast_to(low, features.shape), np.broadcast_to(high, features.shape)


def box_around(config: InputConfig, samples: Samples, inputs: Mapping[str, Features]) -> Box:
    """Refuses samples outside the range. An end, as the data's type stores it, is inside."""
    given = {name: ends_of(config, features) for name, features in inputs.items()}
    box = dict(given)
    for start in range(0, samples.count, _READ_AT_ONCE):
        for name, read in samples.read(start, min(start + _READ_AT_ONCE, samples.count)).items():
            x = read.real
            with np.errstate(over="ignore"):
                low, high = (
                    end.astype(x.dtype) if x.dtype.kind not in "iub" else end for end in given[name]
                )
            if (outside := (x < low) | (x > high)).any():
                raise _outside(config, inputs[name], given[name], x, outside, start)
            x = x.astype(np.float64)
            box[name] = np.minimum(box[name][0], x.min(0)), np.maximum(box[name][1], x.max(0))
    return box


def _outside(
    config: InputConfig,
    features: Features,
    ends: tuple[Array, Array],
    x: Array,
    outside: Array,
    start: int,
) -> UserError:
    sample, *place = first_index(outside)
    low, high = (float(end[*place]) for end in ends)
    which = f" for {features.name(place[0])}" if place else ""
    cause = (
        f"sample {start + sample} has {float(x[sample, *place]):.9g}{which}, "
        f"which is outside its `range` of [{low:.9g}, {high:.9g}]"
    )
    return config.mistake("range", cause, "widen the range: what is proved holds only inside it")
