"""Where the outputs' error arises: each step's part of its variance, from one backward pass."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np

from nnprec.engine.evaluate import Stage, Walk
from nnprec.engine.model import evaluations_in
from nnprec.engine.program import Program
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import INPUT_LAYER, Graph, Node, Role
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.float64 import FUNCTIONS, product
from nnprec.numerics.native_product import Native
from nnprec.numerics.norms import softmax
from nnprec.numerics.rounding import round_array
from nnprec.predict.derivatives import push
from nnprec.predict.probes import Probes, output_variance
from nnprec.predict.roundings import rounding_error
from nnprec.predict.steps import StepErrors
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.trace import Trace
from nnprec.results import Source, SourceShare

_BY_ROLE: dict[Role, Source] = {
    Role.INPUT: "input",
    Role.READ: "operands",
    Role.OPERANDS: "operands",
    Role.PARAMETER: "storage",
    Role.WEIGHTS: "weights",
    Role.CONSTANT: "compute",
    Role.RESULT: "result",
    Role.CODES: "codes",
    Role.CACHE: "cache",
    Role.MODE: "compute",
}


class SlopeReader(Protocol):
    def add(self, node: Node, slopes: Array, peaks: Mapping[int, Array]) -> None: ...


class Variances:
    """At the outputs, by the node of origin, and summed over the probes and the samples."""

    def __init__(self, steps: StepErrors, draws: int, price_reads: bool) -> None:
        self.by_node: dict[int, float] = defaultdict(float)
        # What each exact read would add, were its source wider.
        self.reads: dict[int, float] = defaultdict(float)
        self._steps, self._draws, self._price_reads = steps, draws, price_reads

    def add(self, node: Node, slopes: Array, peaks: Mapping[int, Array]) -> None:
        steps = self._steps
        y, dtype = steps.values(node.index), slopes.dtype.type
        for position, arg in enumerate(node.args):
            if arg in steps.program.frozen and (maker := steps.maker(arg)) is not None:
                xs = [steps.values(i).real for i in node.args]
                alone = [
                    steps.of_constant(arg, dtype) if i == position else None for i in range(len(xs))
                ]
                if (effect := push(node, y.real, xs, alone, dtype)) is not None:
                    self.by_node[maker] += output_variance(node, slopes, effect, self._draws)
        if own := steps.own(node, peaks):
            if node.op == "cumsum":  # an addition's error is in all the later totals
                slopes = slopes[..., ::-1].cumsum(-1)[..., ::-1]
            known = output_variance(node, slopes, own.mean, self._draws)
            self.by_node[node.index] += known + output_variance(node, slopes, own.std)
        elif self._price_reads and node.role == Role.READ:
            keys = steps.table.layers[node.layer]
            rounding = keys.storing(keys.storage)
            if node.constant:
                error = deviation(round_array(y, rounding), y)
            else:
                error = np.hypot(*rounding_error(y, rounding))
            draws = self._draws if node.constant else 0
            self.reads[node.index] += output_variance(node, slopes, error, draws)


class Slopes:
    """Of random-sign sums of the outputs, each over its scale. One pass serves every format."""

    def __init__(
        self,
        program: Program,
        wanted: Collection[int],
        scales: Mapping[int, float],
        logits: Collection[int],
    ) -> None:
        """An error of the outputs that are `logits` weighs as much as the divergence it causes."""
        self._graph = graph = program.graph
        self._logits = logits
        self.scales = {i: scale for i, scale in scales.items() if not graph.nodes[i].constant}
        *offsets, self.width = accumulate((graph.nodes[i].size for i in self.scales), initial=0)
        self._offsets = dict(zip(self.scales, offsets, strict=True))
        builder = Builder.extending(graph)
        seeds = {i: builder.emit("input", (), graph.nodes[i].shape) for i in self.scales}
        steps_of: dict[int, range] = {}
        gradients = backward(builder, seeds, wanted, steps_of) if seeds else {}
        self._seeded = {tensor.node.index: index for index, tensor in seeds.items()}
        self._gradients = {index: tensor.node.index for index, tensor in gradients.items()}
        live = {x.index: x for x in builder.finish({}).ancestors(self._gradients.values())}
        # By the node that they differentiate.
        self._steps = {i: [live[j] for j in own if j in live] for i, own in steps_of.items()}

    def run(
        self,
        trace: Trace,
        hidden: Mapping[int, Array | None],
        groups: Sequence[Probes],
        readers: Sequence[SlopeReader],
    ) -> None:
        """Computes each stage of the reference again, from the last to the first.

        `hidden` has the outputs' values that are not judged.
        """
        walks = [Walk(partial(_step, x.dtype), {}, lambda i: trace(i).real) for x in groups]
        for number, (stage, owners) in reversed([*enumerate(self._stages(trace.stages))]):
            see = partial(self._see, owners, readers, trace.stage(number).peaks)
            seeds = self._seeded.keys() & {*owners, *(i for x in stage.nodes for i in x.args)}
            for walk, probes in zip(walks, groups, strict=True):
                for seed in seeds:
                    output = self._seeded[seed]
                    walk.values[seed] = self._direction(output, trace, hidden[output], probes)
                walk.advance(stage, owners, see)
                for seed in seeds:
                    walk.values.pop(seed, None)

    def _see(
        self,
        owners: Mapping[int, list[Node]],
        readers: Sequence[SlopeReader],
        peaks: Mapping[int, Array],
        gradient: int,
        slopes: Array,
    ) -> None:
        for node in owners[gradient]:
            for each in readers:
                each.add(node, slopes, peaks)

    def _stages(self, forward: Sequence[Stage]) -> list[tuple[Stage, dict[int, list[Node]]]]:
        """The backward steps of each stage, and the nodes that each of its gradients is of."""
        found, needed = [], set[int]()
        for stage in forward:
            steps = [x for node in reversed(stage.nodes) for x in self._steps.get(node.index, ())]
            owners: dict[int, list[Node]] = defaultdict(list)
            for node in stage.nodes:
                if node.index in self._gradients:
                    owners[self._gradients[node.index]].append(node)
            own = {node.index for node in steps}
            found.append((Stage(steps, frozenset(needed | (owners.keys() - own))), owners))
            needed = needed.union(owners, *(node.args for node in steps)) - own
            needed = {index for index in needed if index >= len(self._graph.nodes)}
        return found

    def _direction(self, output: int, trace: Trace, hidden: Array | None, probes: Probes) -> Array:
        """It is made only when it is needed, since an output may come in many tiles."""
        node, size = self._graph.nodes[output], 1 / self.scales[output]
        sizes = np.full((evaluations_in(trace.feed), *node.shape), size)
        sizes = sizes if hidden is None else np.where(hidden, 0.0, sizes)
        signs = probes.orthogonal(node, sizes, self._offsets[output], 1)
        return _by_kl(signs, trace(output).real) if output in self._logits else signs


def _by_kl(signs: Array, logits: Array) -> Array:
    """An error e costs KL = e (diag p - p p') e / 2, and d = sqrt(p) z - p sum(sqrt(p) z) has that
    matrix as its covariance. Times sqrt(classes), independent errors weigh about as they did.
    """
    p = np.nan_to_num(softmax(logits)[0]).astype(signs.dtype)
    weighted = signs * np.sqrt(p * p.shape[-1])
    return np.asarray(weighted - p * weighted.sum(-1, keepdims=True))


def _step(dtype: Native, node: Node, args: list[Array]) -> Array:
    if node.kind is Kind.IDENTITY:
        return args[0]
    if node.op == "dot":
        return product(args[0], args[1], dtype)
    if node.op not in ("mul", "add"):
        return FLOAT64.step(node, args)
    value: Array = FUNCTIONS[node.op](*args, dtype=dtype)
    if node.op == "mul" and not np.isfinite(value.sum()):  # the slope of sqrt at 0, or of a mask
        return np.where(np.isfinite(value), value, 0.0)
    return value


def _source_of(node: Node) -> Source:
    if node.role == Role.TWIN:
        source: Source = node.attrs["source"]
        return source
    if node.role:
        return _BY_ROLE[node.role]
    if node.op == "noise":
        return "noise"
    return "accumulate" if node.primitive.accumulates else "compute"


def shares(
    graph: Graph, variances: Mapping[int, float], overflow: tuple[int, float] | None = None
) -> list[SourceShare]:
    """`overflow` is the node where one arises, and the share of the error that is its doing."""
    variances = {
        index: min(variance, 1e300) for index, variance in variances.items() if variance > 0
    }
    total = sum(variances.values())
    parts = {index: variance / total for index, variance in variances.items()}
    if overflow:
        culprit, share = overflow
        share = share if parts else 1.0
        parts = {index: part * (1 - share) for index, part in parts.items()}
        parts[culprit] = parts.get(culprit, 0.0) + share
    merged: dict[tuple[str, Source], float] = defaultdict(float)
    for index, part in parts.items():
        node = graph.nodes[index]
        layer = graph.layers[node.owner]
        merged[layer.part_of or layer.name, _source_of(node)] += part
    ranked = sorted(merged.items(), key=lambda item: -item[1])
    return [
        SourceShare(layer=layer, source=source, share=share)
        for (layer, source), share in ranked
        if share > 0
    ]


def with_measured(
    linear: Sequence[SourceShare], measured: Mapping[str, float]
) -> list[SourceShare]:
    """The `measured` layers get those shares, and the others split the rest as to first order."""
    totals: dict[str | None, float] = defaultdict(float)
    for each in linear:
        totals[each.layer if each.layer in measured else None] += each.share
    rest = max(1 - sum(measured.values()), 0.0)

    def rescaled(x: SourceShare) -> SourceShare:
        total = totals[x.layer if x.layer in measured else None]
        return replace(x, share=x.share * measured.get(x.layer, rest) / total)

    found = [*map(rescaled, linear)]
    found += [
        SourceShare(layer=layer, source="input" if layer == INPUT_LAYER else "result", share=share)
        for layer, share in measured.items()
        if layer not in totals
    ]
    return sorted((x for x in found if x.share > 0), key=lambda x: -x.share)
