"""Which GPUs' matrix units would explain a rejection, where the user has named none."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose
from nnprec.harm import is_broken
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms
from nnprec.numerics.rules import Accumulator
from nnprec.precision.devices import DEVICES, device_of
from nnprec.precision.rules import Accumulate
from nnprec.questions.verify.results import Judgement
from nnprec.reference.model import ReferenceModel

# A unit that adds less than this to the error could turn a verdict only by the luck of the draws.
_TELLING_GROWTH = 1.2


@np.errstate(all="ignore")
def explaining_devices(
    reference: ReferenceModel,
    simulation: Simulation,
    rejected: Sequence[tuple[int, Judgement]],
    passes: Callable[[Simulation], bool],
) -> list[str]:
    """`rejected` has each rejected array's node. `passes` judges them all against a simulation."""
    precision, nodes = simulation.table.precision, {index for index, _ in rejected}
    named = any(keys.device == "cpu" or device_of(keys.device) for keys in simulation.table.layers)
    if named or not rejected or not all(_may_be_truncation(x) for _, x in rejected):
        return []
    precisions = [replace(precision, keys={**precision.keys, "device": name}) for name in DEVICES]
    others = dict(zip(DEVICES, simulations_of(reference, precisions), strict=True))
    units = {name: _units(other) for name, other in others.items()}
    distinct = {units[name]: other for name, other in others.items() if units[name]}
    if not distinct:
        return []
    usual, *errors = _loose_errors(reference, [simulation, *distinct.values()], nodes)
    explains = {
        key: (error > _TELLING_GROWTH * usual).any() and passes(other)
        for (key, other), error in zip(distinct.items(), errors, strict=True)
    }
    return [name for name in DEVICES if explains.get(units[name])]


def _may_be_truncation(judgement: Judgement) -> bool:
    too_large = judgement.outcome in ("too_large", "bad_sample", "bad_feature")
    return judgement.outcome == "wrong_integers" or (too_large and not is_broken(judgement.digits))


def _units(simulation: Simulation) -> frozenset[tuple[int, Accumulator]]:
    rules = simulation.table.rules.items()
    sums = ((index, rule.accumulator) for index, rule in rules if isinstance(rule, Accumulate))
    return frozenset(each for each in sums if each[1].unit)


def _loose_errors(
    reference: ReferenceModel, simulations: Sequence[Simulation], nodes: Collection[int]
) -> list[Array]:
    """For one draw of each simulation, each node's error in the first batch."""
    feed = reference.model.feed(reference.program.batches(reference.model.evaluations)[0])
    truth = reference.judged_values(reference.trace(feed), nodes)
    runs = (Loose.draws(each, 1)[0].run(feed, 0, nodes) for each in simulations)
    return [np.array([norms(truth[i].error(run[i]))[0] for i in nodes]) for run in runs]
