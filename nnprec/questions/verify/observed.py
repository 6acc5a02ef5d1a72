"""What a runtime produced: its arrays, each matched to a node and checked against its shape."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnprec.config.input import Data, InputConfig
from nnprec.data.arrays import is_table, open_data
from nnprec.data.stored import Stored, exact_type
from nnprec.engine.model import Model
from nnprec.errors import UserError, nearest, quoted
from nnprec.frontends.job import Job
from nnprec.frontends.shared.ports import Port
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.tiles import whole_results
from nnprec.numerics.arrays import Array, Shape, squeezed
from nnprec.precision.globs import labels

_USUAL_NAME = re.compile(r"|y|out|arr_0|(output|result|prediction)(s|_?0)?", re.I)
_OURS, _REFERENCE = "simulated/", "reference/"  # as --dump writes them


@dataclass(frozen=True)
class Observed:
    name: str
    node: int
    output: bool
    stored: Stored
    shape: Shape  # the node's
    axis: int | None  # the node's axis of samples, if it has one
    module: str | None = None  # whose own code made it, where that is known

    def read(self, batch: range) -> Array:
        """As the engine lays a value out. The last sample fills what is left of a fixed batch."""
        if self.axis is None:
            constant = self.stored.shape == self.shape
            evaluations = None if constant else slice(batch.start, batch.stop)
            return self.stored.read(evaluations).astype(float)
        length = self.shape[self.axis]
        last = self.stored.shape[self.axis] - 1
        rows = np.minimum(np.arange(batch.start * length, batch.stop * length), last)
        values = np.asarray(self.stored.open()[(slice(None),) * self.axis + (rows,)], float)
        split = (*self.shape[: self.axis], len(batch), *self.shape[self.axis :])
        return np.ascontiguousarray(np.moveaxis(values.reshape(split), self.axis, 0))


def load_observed(
    given: Data, job: Job, layers: Mapping[str, int]
) -> tuple[list[Observed], list[str]]:
    """The arrays in the order of their nodes, and the names of those that cannot be judged."""
    graph = job.model.graph
    origin = str(given) if isinstance(given, Path) else "the outputs"
    wanted = {name: i for name, i in graph.outputs.items() if _has_digits(graph.nodes[i])}
    arrays = _open(given, origin)
    arrays = {
        name: stored
        for name, stored in arrays.items()
        if not (name.startswith(_REFERENCE) and _OURS + name.removeprefix(_REFERENCE) in arrays)
    }
    nodes = _nodes(arrays, job, layers, wanted, origin)
    if missing := [name for name, index in wanted.items() if index not in nodes.values()]:
        cause = f"the output '{missing[0]}' is missing; it has {quoted([*arrays]) or 'no arrays'}"
        raise UserError(cause, place=origin, hint=f"the model's outputs are {quoted([*wanted])}")

    observed, skipped = [], []
    for name, index in nodes.items():
        output, shown = index in wanted.values(), name.removeprefix(_OURS) or next(iter(wanted))
        node = None if index is None else graph.nodes[index]
        if node and _holds_labels(graph, node, arrays[name]):
            output = True
        if node is None or not (output or (_has_digits(node) and not node.constant)):
            skipped.append(shown)
        elif laid := _laid_out(arrays[name], node, job, output):
            stored, axis = laid
            exact_type(stored.dtype, stored.place)  # refuses what is not numbers
            module = _module(graph, name)
            observed.append(Observed(shown, node.index, output, stored, node.shape, axis, module))
        else:
            skipped.append(shown)
    return sorted(observed, key=lambda each: each.node), skipped


def _module(graph: Graph, name: str) -> str | None:
    port, is_inner = Port.named(name), name in graph.module_outputs and name not in graph.outputs
    return port.path if is_inner and not port.is_input else None


def _has_digits(node: Node) -> bool:
    return not node.integer and node.size > 0


def _holds_labels(graph: Graph, node: Node, stored: Stored) -> bool:
    """Whether this is an integer or boolean output that varies, and is given as numbers."""
    varies = node.integer and node.size > 0 and not node.constant
    return varies and node.index in graph.outputs.values() and stored.dtype.kind not in "OSU"


def _open(given: Data, origin: str) -> dict[str, Stored]:
    if not (isinstance(given, Path) and is_table(given)):
        return open_data(given, origin)
    from nnprec.data.table import read_table

    table = read_table(given, InputConfig.empty(), finite=False)
    return {"": Stored.holding(table, origin)}


def _nodes(
    arrays: Mapping[str, Stored],
    job: Job,
    layers: Mapping[str, int],
    wanted: Mapping[str, int],
    origin: str,
) -> dict[str, int | None]:
    """Each array's node. A name means a tensor, or else a layer, or else a module."""
    graph = job.model.graph
    named: dict[str, int | None] = {layer.name: None for layer in graph.layers} | dict(layers)
    known = _module_results(graph) | named | {_OURS + name: index for name, index in named.items()}
    if job.onnx and any(x and x not in graph.outputs and not x.startswith(_OURS) for x in arrays):
        from nnprec.frontends.onnx.reading import tensor_nodes

        known |= tensor_nodes(job.onnx, graph) | _stored_inputs(graph)
    known |= {name: i for name, i in graph.module_outputs.items() if graph.nodes[i].op == "cast"}
    known |= graph.outputs
    strangers = [name for name in arrays if name not in known]
    absent = set(wanted.values()) - {known.get(name) for name in arrays}
    if len(wanted) == len(absent) == len(strangers) == 1 and _USUAL_NAME.fullmatch(strangers[0]):
        known[strangers.pop()] = absent.pop()
    if "" in strangers:
        cause = f"the model has the outputs {quoted([*wanted])}"
        raise UserError(cause, place=origin, hint="give them by name, in an .npz file")
    if strangers:
        hint = nearest(strangers[0], known) or f"the model's outputs are {quoted([*wanted])}"
        cause = f"'{strangers[0]}' names no output or layer of the model"
        raise UserError(cause, place=origin, hint=hint)
    return {name: known[name] for name in arrays}


def _module_results(graph: Graph) -> dict[str, int | None]:
    """Each module's last result that depends on the data. None if that comes in tiles."""
    return {
        module: None if later else index
        for layer in graph.layers
        for index, *later in whole_results(graph, layer.results[:2])[:1]
        if not graph.nodes[index].constant
        for module in labels(layer.name, layer.module)[1:]
    }


def _stored_inputs(graph: Graph) -> dict[str, int]:
    floats = [name for name, index in graph.inputs.items() if not graph.nodes[index].integer]
    return dict(zip(floats, graph.layers[0].results, strict=True))


def _laid_out(
    stored: Stored, node: Node, job: Job, output: bool
) -> tuple[Stored, int | None] | None:
    """The array and its axis of samples, or None if they cannot be told apart."""
    model, shape, own = job.model, stored.shape, node.shape
    count, rows = model.samples.count, model.graph.rows
    if node.constant and squeezed(shape) == squeezed(own):
        return stored.reshaped(own), None
    if own[:1] == (rows,):
        if job.config.input.samples and job.config.input.data is not None and shape:
            count = max(count, shape[0])  # the runtime may have had the whole data file
        whole = (count, *own[1:])
        flat = shape == (count, math.prod(own[1:]))
        leads = shape[:1] == (count,) or count == 1
        if flat or (leads and squeezed(shape) == squeezed(whole)):
            return stored.reshaped(whole), 0
    if shape == (model.evaluations, *own) or (shape == own and model.evaluations == 1):
        return stored.reshaped((model.evaluations, *own)), None
    for axis, length in enumerate(own):
        if shape == (*own[:axis], length * model.samples.count // rows, *own[axis + 1 :]):
            # An axis of batch x heads may be ordered by sample or by head, and we cannot tell.
            apart = length == rows or model.evaluations == 1 or output
            return (stored, axis) if apart else None
    raise _misshapen(stored, node, model, drawn=job.config.input.data is None)


def _misshapen(stored: Stored, node: Node, model: Model, drawn: bool) -> UserError:
    count, own = model.samples.count, node.shape
    expected = (count, *own[1:]) if own[:1] == (model.graph.rows,) else (model.evaluations, *own)
    hint = None
    if squeezed(stored.shape[1:]) == squeezed(expected[1:]):
        hint = "it needs one row for each sample of the data"
        if drawn:
            hint = f"{count:,} inputs were drawn: give those that the runtime had with --data"
    cause = f"the shape is {list(stored.shape)}, but the model gives {list(expected)}"
    return UserError(cause, place=stored.place, hint=hint)
