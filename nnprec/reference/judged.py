"""Which of the reference's values are judged, and how another reading's are compared with them.

A value is left out if nothing that the user reads can depend on it: a masked score, a padded
position, a class with no probability, or an infinity that both readings have.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nnprec.engine.evaluate import Stage
from nnprec.engine.executor import Batch
from nnprec.engine.model import Model, evaluations_in
from nnprec.engine.program import SMALL_CONSTANT, Program
from nnprec.graph.nodes import Node
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.norms import differences, norms, peak, peaks
from nnprec.reference.gradients import GradientTerms, LastSums
from nnprec.reference.masks import VANISHING, Masks, improbable
from nnprec.reference.owners import sample_orders
from nnprec.reference.points import Points
from nnprec.reference.runner import StageValues
from nnprec.reference.sequences import Padding
from nnprec.reference.trace import Trace
from nnprec.results import Omission


class Tile(NamedTuple):
    """Where a part of an output lies in it."""

    whole: Node
    rows: slice  # on the last axis but one


@dataclass(frozen=True)
class JudgedValues:
    node: Node
    reference: Array
    samples: int  # in the batch, with those that pad a fixed batch size
    order: Array | slice | None  # of one evaluation's flat values by sample, if there is one
    left_out: Mapping[Omission, Array] = field(default_factory=dict)  # where, for each reason
    hidden: Array | None = None  # where, for any reason
    norms: Array = field(default_factory=lambda: np.zeros(0))  # of each sample's reference
    terms: Array | float = 0.0  # likewise, had they not cancelled, in a backward pass
    tile: Tile | None = None

    @property
    def whole(self) -> Node:
        return self.tile.whole if self.tile else self.node

    def part_of(self, whole: Array) -> Array:
        """Of an array for a whole output, what lies in this tile."""
        return whole[..., self.tile.rows, :] if self.tile else whole

    def of_first(self, evaluations: int, rows: int) -> "JudgedValues":
        """The batch's first evaluations, which have so many `rows` of samples each."""
        if (samples := evaluations * rows) == self.samples:
            return self
        first = ... if self.node.constant else slice(evaluations)
        return replace(
            self,
            reference=self.reference[first],
            samples=samples,
            left_out={reason: where[first] for reason, where in self.left_out.items()},
            hidden=None if self.hidden is None else self.hidden[first],
            norms=self.norms[:samples],
            terms=np.broadcast_to(self.terms, self.norms.shape)[:samples],
        )

    def leaving_out(self, left_out: Mapping[Omission, Array], hopeless: bool) -> "JudgedValues":
        """The truth, ready for use. A `hopeless` output has only infinities, and cannot pass.

        Nor can a gradient with any, since one is enough to ruin an update.
        """
        shape, reference = self.reference.shape, self.reference
        left_out = {reason: np.broadcast_to(where, shape) for reason, where in left_out.items()}
        hidden = reduce(np.logical_or, left_out.values()) if left_out else None
        sizes = self.sample_norms(reference if hidden is None else np.where(hidden, 0.0, reference))
        if np.isinf(sizes).any() and not np.isfinite(reference).all():
            hidden = np.zeros(shape, bool) if hidden is None else hidden
            left_out["infinite"] = np.isinf(reference) & ~hidden
            hidden = hidden | ~np.isfinite(reference)
            sizes = self.sample_norms(np.where(hidden, 0.0, reference))
            if self.node.is_gradient or hopeless:
                reference = np.where(np.isinf(reference), np.nan, reference)
        return replace(self, reference=reference, left_out=left_out, hidden=hidden, norms=sizes)

    @property
    def uncancelled(self) -> Array:
        """The `norms` or, for a gradient that is small because its terms cancel, theirs."""
        return np.maximum(self.norms, self.terms)

    @property
    def live_reference(self) -> Array:
        return self.live(self.reference.real)

    @cached_property
    def dwarfing(self) -> Array:
        """A tenth of the largest value in each evaluation, or in its tile."""
        return (
            SMALL * peaks(self.live_reference, 1 if self.node.constant else len(self.reference))[0]
        )

    @cached_property
    def dwarfed(self) -> Array:
        """The nonzero values below that."""
        values = self.live_reference
        limits = self.dwarfing.reshape(-1, *[1] * (values.ndim - 1))
        return np.asarray((values < limits) & (values > -limits) & (values != 0)).reshape(
            values.shape
        )

    def live(self, values: Array) -> Array:
        return values if self.hidden is None else np.where(self.hidden, 0.0, values)

    def error(self, value: Array) -> Array:
        return self.without_left_out(deviation(value, self.reference), value)

    def error_figures(self, value: Array, samples: int) -> tuple[Array, float, float]:
        """The errors' norms by sample, the largest, and their sum over the first `samples`."""
        shape = self.reference.shape
        is_plain = shape == value.shape == (self.samples, *self.node.shape) and not self.left_out
        is_real = not (np.iscomplexobj(value) or np.iscomplexobj(self.reference))
        if is_plain and is_real and (found := differences(value, self.reference, self.samples)):
            return found[0], found[1], float(found[2][:samples].sum())
        error = self.error(value)
        return self.sample_norms(error), peak(error), self.total(error, samples)

    def without_left_out(self, error: Array, value: Array | None = None) -> Array:
        """A value is left out only if the reason for it holds in the simulation too."""
        if not self.left_out:
            return error
        if value is None:  # a predicted error: near a huge mask it is no finer than this
            value = self.reference.real + error * (1 - 1e-9)
        for reason, where in self.left_out.items():
            error = np.where(where & self._holds(reason, value.real), 0.0, error)
        return error

    def _holds(self, reason: Omission, value: Array) -> Array:
        match reason:
            case "masked":
                return np.asarray(value * np.sign(self.reference.real) > VANISHING)
            case "padding":  # pooling multiplies it by 0, and 0 x inf is NaN
                return np.asarray(np.isfinite(value))
            case "improbable":
                return improbable(value)
            case "infinite":
                return np.asarray(value == self.reference.real)

    def count(self, where: Array, samples: int) -> float:
        """In the batch's first samples, since any others only fill a fixed batch size."""
        rows = self.by_sample(where)
        share = 1 if self.node.constant else self.samples // len(rows)
        counts = np.repeat(np.count_nonzero(rows, 1) / share, self.samples // len(rows))
        return float(counts[:samples].sum())

    def total(self, values: Array, samples: int) -> float:
        """Their sum over the batch's first samples, each of which has all of a constant."""
        if self.node.constant or self.order is None or samples == self.samples:
            share = samples if self.node.constant else samples / self.samples
            return float(values.sum(dtype=float)) * share
        return float(self.by_sample(values)[:samples].sum(dtype=float))

    def by_sample(self, values: Array) -> Array:
        """A row for each sample or, where they cannot be told apart, for each evaluation.

        A constant has a single row. Any probes come first.
        """
        lead = values.shape[: values.ndim - len(self.node.shape)]
        rows = values.reshape(math.prod(lead), self.node.size)
        if not lead or self.order is None:
            return rows
        parts = self.samples // lead[-1]
        return rows[:, self.order].reshape(len(rows) * parts, self.node.size // parts)

    def sample_norms(self, values: Array) -> Array:
        return np.asarray(self.probe_norms(values)[0])

    def probe_norms(self, values: Array) -> Array:
        """As (probes, samples), with a single row if the values have no axis of probes."""
        lead = values.shape[: values.ndim - len(self.node.shape)]
        if self.order is None or (isinstance(self.order, slice) and lead[-1:] == (self.samples,)):
            sizes = norms(values, math.prod(lead))  # a row for each evaluation, with no copy
        else:
            sizes = norms(rows := self.by_sample(values), len(rows))
        sizes = sizes.reshape(lead[0] if len(lead) > 1 else 1, -1)
        share = self.samples // sizes.shape[1]
        if share == 1:
            return sizes
        return np.repeat(sizes if self.node.constant else sizes / math.sqrt(share), share, 1)


@dataclass(frozen=True)
class JudgedStage(StageValues):
    """Outputs, constants and shared masks are judged last, in stages with no steps."""

    judged: dict[int, JudgedValues]
    masked: set[int]  # the nodes that hold masked values


Rider = Callable[[JudgedStage], None]  # is shown each stage of another's pass over the first batch


class Selection:
    """Finds, stage by stage, whose sample each value is, and which values are left out."""

    def __init__(self, model: Model, program: Program, points: Points) -> None:
        self.points, self._program, self._graph = points, program, model.graph
        self._orders = sample_orders(model, points.nodes | program.tiles.keys())
        self._logits = {point.node for point in points.outputs if point.kind == "logits"}
        self._logits -= {point.node for point in points.outputs if point.kind != "logits"}
        self._tiles = dict(tiles_of(program))
        parts = {i for index in self._logits for i in program.parts_of(index)}
        self._masks, self.padding = Masks(program, parts), Padding(model, program)
        self._sums = LastSums.of_step(model.graph)
        self._plans: dict[tuple[int, bool], tuple[list[Stage], list[Node]]] = {}

    def stages(self, evaluations: int, whole: bool) -> list[Stage]:
        return self._plan(evaluations, whole)[0]

    def judge(
        self, trace: Trace, nodes: Collection[int] | None = None, batch: Batch | None = None
    ) -> Iterator[JudgedStage]:
        count, outputs = evaluations_in(trace.feed), self._program.ends
        wanted = set(self.points.nodes if nodes is None else nodes)
        late = self._plan(count, whole=not wanted.isdisjoint(self._program.tiles))[1]
        fates, infinite = dict[int, Array](), set[int]()
        waiting = {node.index for node in late}
        padding, terms = self.padding.find(trace.feed), GradientTerms(self._sums, count)

        def judged(
            found: StageValues, steps: Sequence[Node], own: set[int]
        ) -> Iterator[JudgedStage]:
            masked = self._masks.find(steps, found.values, fates, count)
            masked = {i: where for i, where in masked.items() if i not in self.points.output_nodes}
            values = {
                i: self._judged(i, found.values[i], count, masked, padding, infinite) for i in own
            }
            terms.note(found)
            for i in filter(terms.knows, own):
                values[i] = replace(values[i], terms=terms.of(i, values[i].norms))
            yield JudgedStage(**vars(found), judged=values, masked=set(masked))
            values.clear()

        for number, found in enumerate(trace):
            steps = [node for node in found.stage.nodes if node.index not in waiting]
            own = wanted.intersection(node.index for node in steps) - outputs
            wanted -= own
            yield from judged(found, steps, own)
            if batch:  # a trace that remembers is read once more, backwards
                batch.done = number / len(trace.stages) / (2 if trace.remember else 1)
        found = replace(found, stage=Stage((), found.stage.kept), peaks={})
        constants = (wanted & self._program.frozen) - waiting - outputs
        for index in sorted(i for i in constants if self._graph.nodes[i].size > SMALL_CONSTANT):
            wanted.remove(index)
            yield from judged(found, (), {index})
        yield from judged(found, late, wanted)

    def _plan(self, evaluations: int, whole: bool) -> tuple[list[Stage], list[Node]]:
        """The stages, which also keep what the late masks need; and those masks' nodes."""
        if (evaluations, whole) not in self._plans:
            stages = self._program.stages(evaluations, whole)
            late = self._masks.late(stages)
            needed = {i for node in late for i in (node.index, *node.args)} - self._program.frozen
            stages = [
                replace(x, kept=x.kept | {i for i in needed if i <= x.nodes[-1].index})
                for x in stages
            ]
            self._plans[evaluations, whole] = stages, late
        return self._plans[evaluations, whole]

    def _judged(
        self,
        index: int,
        value: Array,
        evaluations: int,
        masked: Mapping[int, Array],
        padding: Mapping[int, Array],
        infinite: set[int],
    ) -> JudgedValues:
        """`infinite` gathers the batch's outputs and tiles that hold nothing but infinities."""
        samples, order = evaluations * self._graph.rows, self._orders.get(index)
        tile = self._tiles.get(index)
        judged = JudgedValues(self._graph.nodes[index], value, samples, order, tile=tile)
        left_out: dict[Omission, Array] = {"masked": masked[index]} if index in masked else {}
        if (padded := padding.get(judged.whole.index)) is not None:
            left_out["padding"] = padded = judged.part_of(padded)
        if judged.whole.index in self._logits and (classes := improbable(value.real)).any():
            left_out["improbable"] = classes if padded is None else classes & ~padded
        is_output = index in self.points.output_nodes or index in self._program.tiles
        if is_output and np.isinf(value.flat[0]) and np.isinf(value).all():
            infinite.add(index)
        parts = tile.whole.tiles if tile else [index]
        return judged.leaving_out(left_out, hopeless=infinite.issuperset(parts))


def tiles_of(program: Program) -> Iterator[tuple[int, Tile]]:
    """Of all the outputs, each with its own node."""
    nodes = program.graph.nodes
    for output, tiles in program.tiles.items():
        edges = accumulate((nodes[index].shape[-2] for index in tiles), initial=0)
        for index, rows in zip(tiles, pairwise(edges), strict=True):
            yield index, Tile(nodes[output], slice(*rows))
