"""Runs the reference on inputs that were changed on purpose, to see what depends on what."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trace import Trace

UNMOVED = 1e-9  # a relative change that is more than the reference's own rounding


def outputs_of(
    runner: ReferenceRunner, feeds: Sequence[Mapping[int, Array]], outputs: Collection[int]
) -> Iterator[dict[int, Array]]:
    """For each feed of one evaluation. They run together as far as memory allows."""
    program, runner = runner.program, runner.for_erring_input()
    for batch in program.batches(len(feeds)):
        feed = {index: np.concatenate([feeds[i][index] for i in batch]) for index in feeds[0]}
        found: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for stage in Trace(runner, program.stages(len(batch)), feed, remember=False):
                found |= {i: stage.values[i].real for i in outputs if i in stage.values}
        for row in range(len(batch)):
            yield {index: values[row] for index, values in found.items()}
