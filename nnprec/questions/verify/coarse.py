"""A module that computes in a narrower type, though the error that it inherits hides its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.numerics.arrays import Array
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement

_NARROWER = {4: "fp8", 8: "bfloat16", 11: "float16"}  # by significant bits
_TELLING = 30  # different values, each of which would have so few bits once in 8 times at most


def with_coarse_rejected(
    judgements: Sequence[Judgement],
    arrays: Sequence[Observed],
    model: Model,
    simulation: Simulation,
) -> list[Judgement]:
    """Such a module's values lack their last bits, where the simulation's have them."""
    batch, found = simulation.program.batches(model.evaluations)[0], [*judgements]
    suspects = {}
    for position, each in enumerate(arrays):
        node = model.graph.nodes[each.node]
        if found[position].outcome == "ok" and each.module is not None and not node.integer:
            values, stored = each.read(batch), simulation.table.layers[node.layer].storage.precision
            if fits := [x for x in _NARROWER if x < stored and not len(_finer(values, x))]:
                suspects[position] = node.index, fits[0], stored
    nodes = {index for index, *_ in suspects.values()}
    simulated = simulation.run(model.feed(batch), 0, nodes) if nodes else dict[int, Array]()
    for position, (index, bits, stored) in suspects.items():
        if len(np.unique(_finer(simulated[index].real, bits))) >= _TELLING:
            message = (
                f"{arrays[position].name} has only {bits} significant bits, as in "
                f"{_NARROWER[bits]}, where a correct implementation gives {stored}"
            )
            found[position] = replace(found[position], outcome="too_coarse", message=message)
    return found


def _finer(values: Array, bits: int) -> Array:
    """The values that have more significant bits."""
    finite = values[np.isfinite(values)]
    return np.asarray(finite[np.ldexp(np.frexp(finite)[0], bits) % 1 != 0])
