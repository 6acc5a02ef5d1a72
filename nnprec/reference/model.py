"""A model under study: its reference, the points at which it is measured, and a first look."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from nnprec.engine.model import Model, OutputKind
from nnprec.engine.program import Program
from nnprec.errors import UserError
from nnprec.numerics.arrays import Array
from nnprec.reference.arithmetic import Arithmetic
from nnprec.reference.judged import JudgedValues
from nnprec.reference.masks import Masks, improbable
from nnprec.reference.owners import sample_orders
from nnprec.reference.padding import Padding
from nnprec.reference.run import WHOLE_SECONDS, Reference, mpmath_seconds
from nnprec.reference.sizes import Sizes
from nnprec.reference.spot_check import spot_check
from nnprec.results import Omission

_MOST_MPMATH_HOURS = 2
_PILOT_WORK = 1e7
_PILOT_EVALUATIONS = 64
_QUANTILE_VALUES = 1024


@dataclass(frozen=True)
class Point:
    """A layer's results, or one of the model's outputs."""

    layer: int
    nodes: tuple[int, ...]
    tensor: str | None = None


class ReferenceModel:
    def __init__(self, model: Model, program: Program, arithmetic: Arithmetic, dps: int) -> None:
        self.model, self.program, self.graph = model, program, model.graph
        hours = mpmath_seconds(program) * model.evaluations / 3600
        if arithmetic.name == "mpmath" and hours > _MOST_MPMATH_HOURS:
            hint = "use fewer --samples, or double-double, which mpmath checks"
            raise UserError(
                f"mpmath would take about {hours:,.0f} hours", place="--reference", hint=hint
            )
        self.reference = Reference(program, arithmetic, dps)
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
        self._masks, self._padding = Masks(program, self._logits), Padding(self.graph)
        self.sizes = [Sizes(self.graph, point.nodes[0]) for point in self.outputs]
        self._pilot()

    def _pilot(self) -> None:
        """The first few samples set the scales that all batches must share."""
        count = min(max(int(_PILOT_WORK / self.program.work), 1), _PILOT_EVALUATIONS)
        count = min(count, self.model.evaluations)
        values = self.reference.run(self.model.feed(range(count)))
        gauges = self.gauges(values.of, count)
        self.typical_peaks = {i: float(np.sort(x)[len(x) // 2]) for i, x in values.peaks.items()}
        self._typical = {i: float(np.median(gauge.norms)) or 1.0 for i, gauge in gauges.items()}
        self.scales = {index: self._typical[index] for index in self.output_nodes}
        self.quantiles = {i: _quantiles(gauge.live_reference) for i, gauge in gauges.items()}
        large = mpmath_seconds(self.program) > WHOLE_SECONDS
        self.step_error = spot_check(self.reference, values, self.model.seed) if large else 0.0

    def kind(self, output: Point) -> OutputKind:
        return self.model.output_kinds.get(output.tensor or "", "values")

    def left_out(self, values: Mapping[int, Array]) -> dict[Omission, dict[int, Array]]:
        """Where, by reason and node, going by all the reference's values for one batch."""
        with np.errstate(invalid="ignore"):
            classes = {i: x for i in self._logits if (x := improbable(values[i].real)).any()}
            masked = self._masks.find(values, classes)
        inner = {index: where for index, where in masked.items() if index not in self.output_nodes}
        padding = self._padding.find(values)
        classes = {i: x & ~padding[i] if i in padding else x for i, x in classes.items()}
        return {"masked": inner, "padding": padding, "improbable": classes}

    def gauges(
        self,
        values: Mapping[int, Array],
        evaluations: int,
        nodes: Collection[int] | None = None,
        left_out: Mapping[Omission, Mapping[int, Array]] | None = None,
    ) -> dict[int, JudgedValues]:
        """Of all layers and outputs, unless `nodes` are given."""
        samples = evaluations * self.graph.rows
        left_out = self.left_out(values) if left_out is None else left_out
        return {
            i: JudgedValues(
                self.graph.nodes[i], values[i], samples, self.orders.get(i)
            ).leaving_out(
                {reason: where[i] for reason, where in left_out.items() if i in where},
                output=i in self.output_nodes,
            )
            for i in (self.judged_nodes if nodes is None else nodes)
        }

    def output_sizes(
        self, values: Mapping[int, Array], gauges: Mapping[int, JudgedValues]
    ) -> list[tuple[JudgedValues, list[Array]]]:
        """Each output's gauge, and what `Sizes.find` gives for the values that it judges."""
        own = (gauges[point.nodes[0]] for point in self.outputs)
        return [
            (
                gauge,
                [gauge.live(np.broadcast_to(x, gauge.reference.shape)) for x in sizes.find(values)],
            )
            for gauge, sizes in zip(own, self.sizes, strict=True)
        ]

    def by_point(self, norms: Mapping[int, Array], samples: int) -> Array:
        """Nodes' norms as (points, samples)."""
        table = np.zeros((len(self.points), samples))
        for row, point in zip(table, self.points, strict=True):
            for position, index in enumerate(point.nodes):
                row[:] = (
                    np.hypot(row, norms[index][:samples]) if position else norms[index][:samples]
                )
        return table

    def scale(self, point: Point) -> float:
        """The typical norm of one sample."""
        return math.hypot(*(self._typical[index] for index in point.nodes))

    def size(self, point: Point) -> int:
        return sum(self.graph.nodes[index].size for index in point.nodes)

    def typical_value(self, output: int) -> float:
        return self.scales[output] / math.sqrt(self.graph.nodes[output].size / self.graph.rows)

    def samples_in(self, batch: range) -> range:
        rows = self.graph.rows
        return range(batch.start * rows, min(batch.stop * rows, self.model.samples.count))


def _quantiles(values: Array) -> tuple[float, float] | None:
    """The 1st percentile and the median of the nonzero magnitudes."""
    some = np.abs(values.flat[:: values.size // _QUANTILE_VALUES | 1])
    some = np.sort(some[some > 0])
    return (float(some[len(some) // 100]), float(some[len(some) // 2])) if len(some) else None
