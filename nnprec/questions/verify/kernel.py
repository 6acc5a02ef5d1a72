"""The verdict on one call of a kernel. It does none of the work that only a report would need."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.data.stored import Stored
from nnprec.engine import blas
from nnprec.engine.effort import Allowance
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.harm import is_broken
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array, with_extremes_of
from nnprec.numerics.digits import digits
from nnprec.precision.keys import Precision
from nnprec.precision.rules import Round
from nnprec.precision.table import build_table
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.verify.devices import explaining_devices
from nnprec.questions.verify.jury import Jury, Standard
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.reference.model import ReferenceModel
from nnprec.witness.confirmation import confirm

# A suite makes thousands of assertions.
_STANDARD = Standard(Allowance.KERNEL_DRAWS, chance=1e-5, every_step=False)


@dataclass(frozen=True)
class Mismatch:
    judgement: Judgement
    index: tuple[int, ...]  # of the value that is furthest from its usual error
    actual: float
    exact: float


class KernelCheck:
    """For a model with one sample."""

    @blas.single_threaded()
    @np.errstate(all="ignore")
    def __init__(self, reference: ReferenceModel, simulation: Simulation) -> None:
        self._model, self._feed = reference.model, reference.model.feed(range(1))
        self._reference, self._simulation = reference, simulation
        self._jury = Jury(reference, simulation, _STANDARD)
        self._cap, nodes = reference.arithmetic.digits, set(reference.graph.outputs.values())
        self._truth = reference.judged_values(reference.trace(self._feed), nodes)
        self._simulated = simulated = simulation.run(self._feed, 0, nodes)
        self._expected = {  # digits, by node
            i: digits(truth.sample_norms(truth.error(simulated[i]))[0], truth.norms[0], self._cap)
            for i, truth in self._truth.items()
        }

    @classmethod
    @blas.single_threaded()
    @np.errstate(all="ignore")
    def of(cls, model: Model, precision: Precision) -> "KernelCheck":
        reference = Setup().reference(_with_own_extremes(model, precision), [precision])
        confirm(reference)
        return cls(reference, *simulations_of(reference, [precision]))

    def is_hopeless(self, outputs: Iterable[str]) -> bool:
        """Whether a correct kernel keeps under a digit of any of these."""
        nodes = (self._model.graph.nodes[self._model.graph.outputs[name]] for name in outputs)
        return any(self._expected[node.index] < 1 for node in nodes if not node.integer)

    @np.errstate(all="ignore")
    def is_ruined(self, outputs: Iterable[str]) -> bool:
        """Whether that goes for most of its values, and not only for a few."""
        return any(self._ruins(self._model.graph.outputs[name]) for name in outputs)

    @blas.single_threaded()
    @np.errstate(all="ignore")
    def mismatches(self, actual: Mapping[str, Array]) -> dict[str, Mismatch]:
        """By output. A kernel may be as accurate as it likes."""
        graph, observed = self._model.graph, []
        for name, values in actual.items():
            node = graph.nodes[graph.outputs[name]]
            stored = Stored.holding(values if node.constant else values[None], "actual")
            observed.append(Observed("it", node.index, True, stored, node.shape, None))
        judgements = self._jury.judge(observed, self._expected, self._cap)
        found = {}
        for name, each, judgement in zip(actual, observed, judgements, strict=True):
            if judgement.outcome not in ("ok", "too_accurate"):
                found[name] = self._mismatch(judgement, each)
            elif (
                judgement.digits is not None
                and is_broken(judgement.digits)
                and self._ruins(each.node)
            ):
                message = (
                    "it cannot be told from a wrong kernel, since a correct one keeps no digit"
                )
                judgement = replace(judgement, outcome="no_digits", message=message)
                found[name] = self._mismatch(judgement, each)
        return found

    def excused_by(
        self, other: "KernelCheck", actual: Mapping[str, Array], found: Iterable[str]
    ) -> set[str]:
        """The outputs that pass in the other's arithmetic, or that have its very bits."""
        if [*self._expected.values()] == [*other._expected.values()]:  # it is the same
            return set()
        still, outputs = other.mismatches(actual), other._model.graph.outputs
        return {
            name
            for name in found
            if name not in still
            or (
                not self.is_hopeless([name])
                and (other._simulated[outputs[name]] == actual[name].astype(float)).all()
            )
        }

    @blas.single_threaded()
    def explained_by(self, actual: Mapping[str, Array], found: Mapping[str, Mismatch]) -> list[str]:
        """The devices on which there would be no mismatch."""
        rejected = [(self._model.graph.outputs[name], x.judgement) for name, x in found.items()]

        def passes(other: Simulation) -> bool:
            return not KernelCheck(self._reference, other).mismatches(actual)

        return explaining_devices(self._reference, self._simulation, rejected, passes)

    def _ruins(self, index: int) -> bool:
        truth = self._truth[index]
        sizes, errors = np.abs(truth.live_reference), np.abs(truth.error(self._simulated[index]))
        kept = (errors <= sizes / 10)[(sizes > 0) | (errors != 0)]
        hopeless = self._expected[index] < 1 and not truth.node.integer
        return hopeless and bool(2 * kept.sum() <= kept.size)

    def _mismatch(self, judgement: Judgement, observed: Observed) -> Mismatch:
        truth, values = self._truth[observed.node], observed.read(range(1))
        worst = int(self._jury.worst_places[observed.node][0])
        place = tuple(map(int, np.unravel_index(worst, truth.node.shape)))
        return Mismatch(judgement, place, values.flat[worst], truth.reference.real.flat[worst])


def _with_own_extremes(model: Model, precision: Precision) -> Model:
    """A model's `finfo(dtype).min` is float32's in the reference. A kernel's is its own type's."""
    graph, nodes = model.graph, [*model.graph.nodes]
    for index, rule in build_table(graph, precision, dynamic=True).rules.items():
        for node in graph.ancestors([index]) if isinstance(rule, Round) and rule.extreme else ():
            if extreme := node.attrs.get("extreme"):
                value = with_extremes_of(rule.rounding.format, np.asarray(node.value), extreme)
                attrs = {**node.attrs, "value": value, "extreme": 0.0}
                nodes[node.index] = replace(node, attrs=attrs)
    return replace(model, graph=replace(graph, nodes=tuple(nodes)))
