"""A model with its reference: where it is measured, and which of its values are judged."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.effort import SECOND, Allowance, Shortcuts, affordable, mpmath_work
from nnprec.engine.executor import Batch, Executor
from nnprec.engine.model import Model, OutputKind, evaluations_in
from nnprec.engine.program import SMALL_CONSTANT, Program
from nnprec.engine.stages import Stage
from nnprec.engine.vector_outputs import vector_kind
from nnprec.errors import UserError
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak
from nnprec.reference.arithmetic import Arithmetic
from nnprec.reference.calibration import Calibration
from nnprec.reference.causality import predicted_tokens
from nnprec.reference.judged import JudgedValues
from nnprec.reference.masks import Masks, improbable
from nnprec.reference.owners import sample_orders
from nnprec.reference.padding import Padding
from nnprec.reference.runner import ReferenceRunner, StageValues
from nnprec.reference.size_walks import SizeWalks, sizes_of
from nnprec.reference.spot_check import SpotCheck
from nnprec.reference.trace import Trace
from nnprec.results import Omission

_PILOT_EVALUATIONS = 64
_QUANTILE_VALUES = 1024


@dataclass(frozen=True)
class Point:
    """A layer's results, or one of the model's outputs."""

    layer: int
    nodes: tuple[int, ...]
    tensor: str | None = None


@dataclass(frozen=True)
class JudgedStage(StageValues):
    """Outputs, constants and shared masks are judged last, in stages with no steps."""

    judged: dict[int, JudgedValues]
    masked: set[int]  # the nodes that hold masked values


class ReferenceModel:
    def __init__(
        self, model: Model, program: Program, arithmetic: Arithmetic, dps: int, executor: Executor
    ) -> None:
        self.model, self.program, self.graph, self.dps = model, program, model.graph, dps
        self.executor, self.shortcuts = executor, Shortcuts()
        self.calibration = Calibration(model, program, executor)
        self.layers = [
            Point(index, tuple(layer.results))
            for index, layer in enumerate(self.graph.layers)
            if layer.results or index == 0
        ]
        ends = [(self.graph.nodes[index], name) for name, index in self.graph.outputs.items()]
        self.outputs = [
            Point(n.layer, (n.index,), name) for n, name in ends if not n.integer and n.size
        ]
        self.integer_outputs = [
            Point(n.layer, (n.index,), name)
            for n, name in ends
            if n.integer and n.size and not n.constant
        ]
        self.points = self.layers + self.outputs
        self.output_nodes = {point.nodes[0] for point in self.outputs}
        self.all_output_nodes = self.output_nodes | {p.nodes[0] for p in self.integer_outputs}
        self.judged_nodes = program.results | self.all_output_nodes
        self.orders = sample_orders(model, self.judged_nodes)
        self._logits = {p.nodes[0] for p in self.outputs if self.kind(p) == "logits"}
        self._logits -= {p.nodes[0] for p in self.outputs if self.kind(p) != "logits"}
        self._masks, self._padding = Masks(program, self._logits), Padding(model, program)
        self.sizes = [sizes_of(self.graph, point.nodes[0]) for point in self.outputs]
        self._plans: dict[int, tuple[list[Stage], list[Node]]] = {}
        self._constant_peaks: dict[int, float] = {}
        self._use(arithmetic)
        self.tokens = predicted_tokens(model, self.runner, self._padding)

    def in_arithmetic(self, arithmetic: Arithmetic) -> "ReferenceModel":
        other = copy(self)
        other._use(arithmetic)
        return other

    def on_recorded_inputs(self) -> "ReferenceModel":
        """With the input's noise and levels, so that only the arithmetic errs against it."""
        other = copy(self)
        other.model = replace(self.model, recorded=True)
        other._use(self.arithmetic)
        return other

    def kind(self, output: Point) -> OutputKind:
        return self.model.output_kinds.get(output.tensor or "", "values")

    @property
    def logits(self) -> list[int]:
        """The positions of the outputs that have a KL divergence."""
        kinds = (vector_kind(self.model, point.tensor or "") for point in self.outputs)
        return [position for position, kind in enumerate(kinds) if kind == "logits"]

    def trace(
        self, feed: Mapping[int, Array], remember: bool = False, erring: bool = False
    ) -> Trace:
        stages, _ = self._plan(evaluations_in(feed))
        runner = self.runner.for_erring_input() if erring or self.model.recorded else self.runner
        return Trace(runner, stages, feed, remember)

    def judge(
        self, trace: Trace, nodes: Collection[int] | None = None, batch: Batch | None = None
    ) -> Iterator[JudgedStage]:
        """Runs a trace, and judges all layers and outputs unless `nodes` are given."""
        count = evaluations_in(trace.feed)
        late, fates = self._plan(count)[1], dict[int, Array]()
        wanted = set(self.judged_nodes if nodes is None else nodes)
        waiting = {node.index for node in late}
        padding = self._padding.find(trace.feed)

        def judged(
            found: StageValues, steps: Sequence[Node], own: set[int]
        ) -> Iterator[JudgedStage]:
            masked = self._masks.find(steps, found.values, fates, count)
            masked = {i: where for i, where in masked.items() if i not in self.output_nodes}
            values = {i: self._judged(i, found.values[i], count, masked, padding) for i in own}
            yield JudgedStage(**vars(found), judged=values, masked=set(masked))
            values.clear()

        for number, found in enumerate(trace):
            steps = [node for node in found.stage.nodes if node.index not in waiting]
            own = wanted.intersection(node.index for node in steps) - self.all_output_nodes
            wanted -= own
            yield from judged(found, steps, own)
            if batch:
                batch.done = number / len(trace.stages) / (1 + trace.remember)  # it comes back
        found = replace(found, stage=Stage((), found.stage.kept), peaks={})
        constants = (wanted & self.program.frozen) - waiting - self.all_output_nodes
        for index in sorted(i for i in constants if self.graph.nodes[i].size > SMALL_CONSTANT):
            wanted.remove(index)
            yield from judged(found, (), {index})
        yield from judged(found, late, wanted)

    def size_walks(self, trace: Trace) -> SizeWalks:
        return SizeWalks(self.graph, self.sizes, trace)

    def judged_values(self, trace: Trace, nodes: Collection[int]) -> dict[int, JudgedValues]:
        return {i: x for found in self.judge(trace, nodes) for i, x in found.judged.items()}

    def by_point(self, norms: Mapping[int, Array], samples: int) -> Array:
        """Nodes' norms as (points, ..., samples)."""
        lead = next(iter(norms.values())).shape[:-1]
        table = np.zeros((len(self.points), *lead, samples))
        for row, point in zip(table, self.points, strict=True):
            for position, index in enumerate(point.nodes):
                own = norms[index][..., :samples]
                row[:] = np.hypot(row, own) if position else own
        return table

    def scale(self, point: Point) -> float:
        """The typical norm of one sample."""
        return math.hypot(*(self._typical[index] for index in point.nodes))

    def size(self, point: Point) -> int:
        return sum(self.graph.nodes[index].size for index in point.nodes)

    def constant_peak(self, index: int) -> float:
        """A stored tensor's largest finite magnitude."""
        if index not in self._constant_peaks:
            self._constant_peaks[index] = peak(np.asarray(self.graph.nodes[index].value, float))
        return self._constant_peaks[index]

    def typical_value(self, output: int) -> float:
        return self.scales[output] / math.sqrt(self.graph.nodes[output].size / self.graph.rows)

    def _use(self, arithmetic: Arithmetic) -> None:
        work, evaluations = mpmath_work(self.program), self.model.evaluations
        if arithmetic.dps and not affordable(Allowance.MPMATH_ON_REQUEST, work * evaluations, 1):
            cause = f"mpmath would take about {work * evaluations / SECOND / 3600:,.0f} hours"
            hint = "use fewer --samples, or double-double, which mpmath checks"
            raise UserError(cause, place="--reference", hint=hint)
        self.arithmetic = arithmetic
        self.runner = ReferenceRunner(self.program, arithmetic, self.dps)
        self._pilot(spot_checked=not affordable(Allowance.MPMATH_CHECK, work, 1))

    @np.errstate(all="ignore")
    def _pilot(self, spot_checked: bool) -> None:
        """The first few samples set the scales that all batches must share."""
        self.executor.announce("Looking at the first samples")
        most = min(_PILOT_EVALUATIONS, self.model.evaluations)
        feed = self.model.feed(range(affordable(Allowance.PILOT, self.program.work, most, 1)))
        check = SpotCheck(self.program, self.dps, self.model.seed) if spot_checked else None
        self.typical_peaks: dict[int, float] = {}
        self.quantiles: dict[int, tuple[float, float] | None] = {}
        self._typical: dict[int, float] = {}
        trace = self.trace(feed)
        for found in self.judge(trace):
            self.typical_peaks |= {
                i: float(np.sort(x)[len(x) // 2]) for i, x in found.peaks.items()
            }
            self._typical |= {i: float(np.median(x.norms)) or 1.0 for i, x in found.judged.items()}
            self.quantiles |= {i: _quantiles(x.live_reference) for i, x in found.judged.items()}
            for index in found.values.keys() - self._constant_peaks.keys():
                if self.graph.nodes[index].is_parameter:  # while it is at hand
                    self._constant_peaks[index] = peak(found.values[index])
            if check:
                check.check(found)
        self.scales = {index: self._typical[index] for index in self.output_nodes}
        if check and trace.original and self.program.original:  # whose values are the reference
            check = SpotCheck(self.program.original, self.dps, self.model.seed)
            for values in trace.original:
                check.check(values)
        self.step_error = check.worst if check else 0.0

    def _plan(self, evaluations: int) -> tuple[list[Stage], list[Node]]:
        """The stages, which also keep what the late masks need; and those masks' nodes."""
        if evaluations not in self._plans:
            stages = self.program.stages(evaluations)
            late = self._masks.late(stages)
            needed = {i for node in late for i in (node.index, *node.args)} - self.program.frozen
            stages = [
                replace(x, kept=x.kept | {i for i in needed if i <= x.nodes[-1].index})
                for x in stages
            ]
            self._plans[evaluations] = stages, late
        return self._plans[evaluations]

    def _judged(
        self,
        index: int,
        value: Array,
        evaluations: int,
        masked: Mapping[int, Array],
        padding: Mapping[int, Array],
    ) -> JudgedValues:
        reasons: dict[Omission, Mapping[int, Array]] = {"masked": masked, "padding": padding}
        left_out = {reason: where[index] for reason, where in reasons.items() if index in where}
        if index in self._logits and (classes := improbable(value.real)).any():
            left_out["improbable"] = classes & ~padding[index] if index in padding else classes
        samples, order = evaluations * self.graph.rows, self.orders.get(index)
        judged = JudgedValues(self.graph.nodes[index], value, samples, order)
        return judged.leaving_out(left_out, output=index in self.output_nodes)


def _quantiles(values: Array) -> tuple[float, float] | None:
    """The 1st percentile and the median of the nonzero magnitudes."""
    some = np.abs(values.flat[:: values.size // _QUANTILE_VALUES | 1])
    some = np.sort(some[some > 0])
    return (float(some[len(some) // 100]), float(some[len(some) // 2])) if len(some) else None
