"""Runs a real model on the samples, and keeps each tensor that the graph has a node for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from nnprec.config.document import as_array
from nnprec.engine.executor import Progress, silent
from nnprec.engine.model import Model
from nnprec.engine.witness import Recorded, Recording
from nnprec.errors import UserError, quoted
from nnprec.frontends.shared.ports import Port
from nnprec.frontends.torch.model.borrowing import See
from nnprec.frontends.torch.model.user_model import TorchModel
from nnprec.graph.nodes import Node
from nnprec.graph.tiles import output_tiles, results_and_joins
from nnprec.numerics.arrays import Array

_BATCH_VALUES = 2**26
# From the inputs, and what to show each module's tensors to: the outputs, and the modules' calls.
_Run = Callable[[Mapping[str, Array], See], tuple[dict[str, Any], Counter[str]]]
_Key = tuple[str, bool]  # a name, and whether it is an output's: a module may have the same


class Recorder:
    def __init__(self, source: TorchModel, run: _Run, model: Model, most: int) -> None:
        """`most` is the evaluations that one call may get."""
        self._source, self._call, self._model, self._most = source, run, model, most
        graph = model.graph
        results = results_and_joins(graph)
        inner = ((name, graph.nodes[i]) for name, i in graph.module_outputs.items())
        self._nodes = {(x, False): n for x, n in inner if n.index in results or n.integer}
        self._nodes |= {(name, True): graph.nodes[i] for name, i in graph.outputs.items()}
        self._nodes = {key: node for key, node in self._nodes.items() if node.size}
        self._tiled = output_tiles(graph)
        self._calls = Counter[str]()  # in the graph
        for port in map(Port.named, graph.module_outputs):
            self._calls[port.path] = max(self._calls[port.path], port.call)
        self._makers: dict[_Key, str] = {}  # of all that the deployed side has given
        self._shapes: dict[str, list[int]] = {}  # of its latest outputs
        self._ran: dict[str, None] = {}  # its modules that gave an output

    def record(self, evaluations: range, progress: Progress = silent) -> Recording:
        size = self._batch_size()
        parts: dict[_Key, list[Array]] = defaultdict(list)
        wanted = set(self._nodes)
        for start in range(0, len(evaluations), size):
            progress("Running the deployed model", start, len(evaluations))
            found = self._batch(evaluations[start : start + size], wanted)
            wanted &= found.keys()
            self._check_outputs(wanted)
            for key, values in found.items():
                parts[key].append(values)

        arrays, joined = [], dict[tuple[int, ...], Array]()
        identities = {x: (*map(id, parts[x]),) for x in self._makers if x in wanted}
        for key, identity in identities.items():
            (name, output), own, is_new = key, parts.pop(key), identity not in joined
            if is_new:
                joined[identity] = own[0] if len(own) == 1 else np.concatenate(own)
            if is_new or output or not Port.named(name).is_input:
                node, maker = self._nodes[key].index, self._makers[key]
                arrays.append(Recorded(name, node, maker, output, joined[identity]))
        unlike = [name for name, output in self._makers if (name, output) not in wanted]
        both = self._ran.keys() & self._calls.keys()
        ours = (port.path for port in map(Port.named, self._model.graph.module_outputs))
        unmatched = [x for x in dict.fromkeys([*ours, *self._ran]) if x not in both]
        misshapen = [maker for key, maker in self._makers.items() if key not in wanted]
        return Recording(arrays, unlike, unmatched if self._source.modules else [], misshapen)

    def _batch_size(self) -> int:
        graph = self._model.graph
        if any(graph.nodes[index].shape[:1] != (1,) for index in graph.inputs.values()):
            return 1
        values = sum(node.size for node in self._nodes.values())
        return min(max(_BATCH_VALUES // max(values, 1), 1), self._most)

    def _batch(self, batch: range, wanted: Collection[_Key]) -> dict[_Key, Array]:
        """A tensor that merges the batch axis with another is taken from runs of single samples."""
        given = self._run(batch, wanted)
        split = {key: _split(x, self._nodes[key], len(batch)) for key, x in given.items()}
        found = {key: values for key, values in split.items() if values is not None}
        alone: dict[_Key, list[Array]] = {key: [] for key in split if key not in found}
        for i in batch:
            if len(batch) == 1 or not alone:
                break
            single = self._batch(range(i, i + 1), alone)
            alone = {key: [*alone[key], values] for key, values in single.items()}
        found |= {key: np.concatenate(parts) for key, parts in alone.items() if parts}
        # Mostly one module's output is the next one's input, and need not be kept twice.
        kept: dict[int, list[Array]] = defaultdict(list)
        for key, values in found.items():
            others = kept[self._nodes[key].index]
            found[key] = next((x for x in others if np.array_equal(x, values)), values)
            if found[key] is values:
                others.append(values)
        return found

    def _run(self, batch: range, wanted: Collection[_Key]) -> dict[_Key, Array]:
        found: dict[_Key, Array] = {}

        def see(name: str, tensor: Any, maker: str, output: bool = False) -> None:
            if not output and not (port := Port.named(name)).is_input:
                self._ran[port.path] = None
            if (key := (name, output)) in wanted and (output or _is_like(tensor, self._nodes[key])):
                while maker and maker not in self._calls:  # the model has no such module
                    maker = maker.rpartition(".")[0]
                self._makers.setdefault(key, maker)
                # A later step may write to it, but not to a gradient or to a long text's logits.
                values, node = as_array(tensor, name), self._nodes[key]
                is_final = node.is_gradient or (output and node.index in self._tiled)
                found[key] = values if is_final else np.array(values)

        outputs, calls = self._call(inputs_of(self._model, batch), see)
        # A module's second call on one side need not be its second on the other.
        ports = {key: Port.named(key[0]) for key in found}
        found = {x: found[x] for x, (path, *_) in ports.items() if calls[path] == self._calls[path]}
        ours = [*self._model.graph.outputs]
        if len(ours) == len(outputs) and outputs.keys().isdisjoint(ours):
            outputs = dict(zip(ours, outputs.values(), strict=True))
        self._shapes = {name: list(tensor.shape) for name, tensor in outputs.items()}
        for name, tensor in outputs.items():
            see(name, tensor, "", output=True)
        return found

    def _check_outputs(self, found: Collection[_Key]) -> None:
        place = self._source.place
        for (name, output), node in self._nodes.items():
            if not output or (name, output) in found:
                continue
            if name in self._shapes:
                cause = f"'{name}' has the shape {self._shapes[name]}"
                raise UserError(f"{cause}, where the model gives {list(node.shape)}", place=place)
            if not node.integer:
                has = quoted([*self._shapes]) or "no tensor"
                raise UserError(f"the output '{name}' is missing; it gives {has}", place=place)


def inputs_of(model: Model, batch: range) -> Mapping[str, Array]:
    graph, feed, inputs = model.graph, model.feed(batch), {}
    for name, index in graph.inputs.items():
        values = feed[index].real
        if graph.nodes[index].integer and values.dtype.kind == "f":
            values = values.astype(np.int64)
        inputs[name] = values[0] if len(batch) == 1 else values[:, 0]
    return inputs


def _is_like(tensor: Any, node: Node) -> bool:
    """One attention takes a mask of booleans, where another takes one that it adds."""
    is_plain = not (
        tensor.is_nested or tensor.is_sparse or tensor.is_quantized or tensor.is_complex()
    )
    return is_plain and node.integer != tensor.is_floating_point()


def _split(values: Array, node: Node, count: int) -> Array | None:
    """As (count, *the node's shape), if the batch has an axis to itself."""
    own = node.shape
    if values.shape == own and (count == 1 or node.constant):
        return np.broadcast_to(values, (count, *own))
    for axis, length in enumerate(own):
        if length == 1 and values.shape == (*own[:axis], count, *own[axis + 1 :]):
            return np.moveaxis(values, axis, 0).reshape(count, *own)
    return None
