"""Holds a checkpoint's tensors and settings against its original's, one by one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.checkpoint import Setting, StoredTensor
from nnprec.engine.model import Model
from nnprec.errors import counted
from nnprec.frontends.original.faults import judged, sketch
from nnprec.frontends.original.folding import with_folds
from nnprec.frontends.original.parameters import Pair, dropped_parameters, paired_parameters
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array, Shape
from nnprec.results import ChangedSetting, TensorFault, TensorResult

_SAME_SETTING = 1e-5  # files hold them in float32, in which the rotary table is worked out too
_UNPAIRED = "The tensors were not compared one by one, since {}."


@dataclass(frozen=True)
class Compared:
    original: Graph  # with the checkpoint's folded scales
    tensors: Sequence[TensorResult] = ()
    notes: Sequence[str] = ()


def compared_tensors(model: Model, original: Model) -> Compared:
    if not (stored := model.checkpoint.tensors):
        return Compared(original.graph)
    if not (pairs := paired_parameters(model.graph, original.graph, stored)):
        why = "the original's have other names or shapes"
        return Compared(original.graph, notes=[_UNPAIRED.format(why)])
    graph, folds = with_folds(original, pairs, stored)
    pairs = [replace(pair, original=graph.nodes[pair.original.index]) for pair in pairs]
    tensors = [*_results(model.graph, pairs, stored), *_missing(model.graph, graph)]
    matrices = {pair.name for pair in pairs if len(pair.own.shape) > 1}
    differing = (x for x in tensors if x.fault and x.fault.kind == "differs")
    if 2 * sum(x.error >= 1 and x.parameter in matrices for x in differing) > len(matrices):
        why = "most are unlike the original's, as they are after a rotation"
        return Compared(original.graph, notes=[_UNPAIRED.format(why)])
    note = (
        f"The checkpoint has scales folded into neighbouring weights in {counted(folds, 'place')}, "
        "as AWQ and SmoothQuant do. The original was given the same, which changes no output."
    )
    return Compared(graph, tensors, [note] if folds else [])


def _results(
    graph: Graph, pairs: Sequence[Pair], stored: Mapping[str, StoredTensor]
) -> Iterator[TensorResult]:
    uses = defaultdict[str, list[Pair]](list)
    sketches = defaultdict[Shape, dict[str, Array]](dict)
    for pair in pairs:
        uses[pair.name].append(pair)
        sketches[pair.own.shape].setdefault(stored[pair.name].name, sketch(pair.original.value))
    for name, own in uses.items():
        node, tensor = own[0].own, stored[name]
        originals = {pair.original.index: pair.original for pair in own}.values()
        others = {x: values for x, values in sketches[node.shape].items() if x != tensor.name}
        found = (judged(node.value, x.value, tensor, others) for x in originals)
        error, fault = max(found, key=lambda x: (x[1] is not None, x[0]))
        yield TensorResult(
            name=tensor.name,
            parameter=name,
            type=tensor.type,
            values=node.size,
            bytes=tensor.bytes,
            bits=8 * tensor.bytes / node.size,
            layers=[graph.layers[layer].name for pair in own for layer in pair.layers],
            error=error,
            fault=fault,
        )


def _missing(graph: Graph, original: Graph) -> Iterator[TensorResult]:
    """A dropped bias belongs to its module's last layer. A dropped block has no layer."""
    layers = {layer.module: layer.name for layer in graph.layers}
    for name, (node, module) in dropped_parameters(graph, original).items():
        yield TensorResult(
            name=name,
            parameter=name,
            type="none",
            values=node.size,
            bytes=0,
            bits=0.0,
            layers=[layers[module]] if module in layers else [],
            error=1.0,
            fault=TensorFault(kind="missing"),
        )


def changed_settings(model: Model, original: Model) -> list[ChangedSetting]:
    theirs = original.checkpoint.settings if model.checkpoint.tensors else {}
    return [
        ChangedSetting(name=own.name, value=_shown(own), original=_shown(theirs[key]))
        for key, own in model.checkpoint.settings.items()
        if key in theirs and not _agree(own, theirs[key])
    ]


def _agree(own: Setting, other: Setting) -> bool:
    same_shape = np.shape(own.value) == np.shape(other.value)
    return same_shape and np.allclose(own.value, other.value, rtol=_SAME_SETTING, atol=0)


def _shown(setting: Setting) -> float | None:
    return None if isinstance(setting.value, tuple) else setting.value
