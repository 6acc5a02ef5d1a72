"""Holds a runtime's arrays against draws of the correct implementations."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose
from nnprec.measure.features import feature_axes
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.questions.verify.firmware import FixedPoint
from nnprec.questions.verify.integers import judge_integers
from nnprec.questions.verify.judge import Case
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.questions.verify.runtime_errors import NORM, RuntimeErrors, gather
from nnprec.reference.model import ReferenceModel

_FEWEST_DRAWS, _MOST_DRAWS = 6, 48


class Standard(NamedTuple):
    """What is asked of a runtime."""

    allowance: Allowance  # for the draws
    chance: float  # of a false rejection by each test, for all outputs and for all layers
    every_step: bool  # as for `Bounds`


class Jury:
    def __init__(self, reference: ReferenceModel, simulation: Simulation, standard: Standard):
        self._reference, self._simulation, self._standard = reference, simulation, standard
        self.worst_places: dict[int, Array] = {}  # by node, as `RuntimeErrors.worst`
        allowance = standard.allowance
        work = reference.program.batch_work(reference.model.evaluations)
        self._count = affordable(allowance, work, _MOST_DRAWS, _FEWEST_DRAWS)
        reference.shortcuts.note(allowance, self._count, _MOST_DRAWS)
        self._fixed = FixedPoint.of(simulation)
        self._loose = self._fixed.draws(Loose.draws(simulation, _MOST_DRAWS))

    def judge(
        self, arrays: Sequence[Observed], expected: Mapping[int, float], cap: float
    ) -> list[Judgement]:
        """`expected` has the simulation's digits by node, and `cap` is the reference's."""
        reference, simulation = self._reference, self._simulation
        graph, program = reference.graph, reference.program
        observed = [each for each in arrays if not graph.nodes[each.node].integer]
        held = program.values // 8 + program.width
        batches = program.batches(reference.model.evaluations, held=held)
        errors_of = partial(
            gather, reference, simulation, self._standard.every_step, self._fixed, observed
        )
        errors = errors_of(self._loose[: self._count], batches)
        pairs = zip(observed, errors, strict=True)
        if any(each.output and _stagnates(found, expected[each.node]) for each, found in pairs):
            # An order in which sums stagnate is not a correct one.
            self._loose = self._fixed.draws(Loose.draws(simulation, _MOST_DRAWS, any_order=False))
            errors = errors_of(self._loose[: self._count], batches)

        @cache
        def closer_look(evaluation: int) -> list[Array]:
            return [x.loose for x in errors_of(self._loose, [range(evaluation, evaluation + 1)])]

        def more_draws(position: int, sample: int) -> Array:
            evaluation, row = divmod(sample, graph.rows)
            return closer_look(evaluation)[position][..., row : row + 1]

        inner = sum(not each.output for each in observed)
        judgements = []
        for position, (each, found) in enumerate(zip(observed, errors, strict=True)):
            node = graph.nodes[each.node]
            case = Case(
                each,
                found,
                graph.layers[node.layer].name,
                expected[each.node],
                rounding=10 ** -simulation.table.layers[node.layer].storage.digits,
                values=max(node.size // graph.rows, 1),
                axes=feature_axes(node, graph.rows),
                chance=self._standard.chance / (len(observed) - inner if each.output else inner),
                cap=cap,
                defined=each.node in self._fixed.defined,
                more_draws=partial(more_draws, position) if self._count < _MOST_DRAWS else None,
            )
            self.worst_places[each.node] = found.worst
            judgements.append(case.judgement())
        for position, each in enumerate(arrays):
            if graph.nodes[each.node].integer:
                judgement, self.worst_places[each.node] = judge_integers(
                    reference, simulation, each, self._loose[: self._count], batches
                )
                judgements.insert(position, judgement)
        return judgements


def _stagnates(runtime_errors: RuntimeErrors, expected: float) -> bool:
    """Whether a loose implementation keeps under a digit, where the simulation does far better."""
    error, size = norms(runtime_errors.loose[0, NORM]), norms(runtime_errors.reference)
    return digits(error[0], size[0], math.inf) < min(1, expected - 0.5)
