"""Tells whether a sample's result depends on the batch that it is in.

No list of operators covers every way to mix samples. So this follows a small batch through the
primitives.
"""

from collections.abc import Iterator

import numpy as np

from nnprec.engine.model import Samples
from nnprec.frontends.onnx.lowering import Lowering
from nnprec.frontends.onnx.network import Network
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.reference.owners import SEVERAL, owners

TRIAL_ROWS = 3


def mixes_samples(single: Lowering, trial: Lowering, samples: Samples) -> bool:
    """From one network, lowered for a batch of one and for a batch of `TRIAL_ROWS`."""
    for name in _operands_from_shapes(single.network):  # such as 1 / batch, or table[:batch]
        one, several = single.float_constant(name), trial.float_constant(name)
        if not np.array_equal(np.unique(one), np.unique(several), equal_nan=True):
            return True
    rows = owners(trial.graph, samples, set(trial.graph.outputs.values()))
    for name, index in trial.graph.outputs.items():
        node, alone = trial.graph.nodes[index], single.graph.nodes[single.graph.outputs[name]]
        if node.constant:
            continue
        if node.size != TRIAL_ROWS * alone.size or (rows[index] == SEVERAL).any():
            return True
    return False


def _operands_from_shapes(network: Network) -> Iterator[str]:
    """The constants that are computed from shapes and then meet the samples."""
    varying, from_shapes = network.varying(), set[str]()
    for step in network.steps:
        if not varying.isdisjoint(step.outputs):
            static = OPERATORS[step.operator].static
            yield from (
                x for i, x in enumerate(step.inputs) if x in from_shapes and i not in static
            )
        elif step.operator in ("Shape", "Size") or not from_shapes.isdisjoint(step.inputs):
            from_shapes.update(filter(None, step.outputs))
