"""What a model does with a sequence: which positions only pad it, and whether it is causal.

Padding is marked by `attention_mask`, or for a decoder's own sequence by `decoder_attention_mask`.

Shapes cannot tell where it lies: an embedding may be as wide as the sequence is long. So the
sequence's axis is followed through the graph. It is kept as a stride s, which no reshape changes:
the value with the flat index i lies at the position (i // s) % length.

Nor can the mask's name. It is 0 at padding for Hugging Face and True for PyTorch, and a model may
not heed it. So the reference runs on inputs that were changed at each kind of position, to see
which the model ignores. Changed tokens likewise tell a causal language model from a masked one.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.model import Model, token_inputs
from nnprec.engine.program import Program
from nnprec.graph.flow import axis_after
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.tiles import with_whole_shapes
from nnprec.numerics.arrays import Array, Shape, deviation
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trace import outputs_of

_UNMOVED = 1e-9  # a relative change that is more than the reference's own rounding
_WATCHED_CLASSES = 1024  # of the logits, in the test of causality

MASK_INPUT, DECODER_MASK_INPUT = "attention_mask", "decoder_attention_mask"
_MASK_INPUTS = MASK_INPUT, DECODER_MASK_INPUT

Feed = Mapping[int, Array]


@dataclass(frozen=True)
class _Mask:
    node: Node
    inputs: frozenset[int]  # the others that lie along its sequence
    strides: Mapping[int, int]  # by node
    zero_pads: bool = True  # or else every other value does

    def padded(self, feed: Feed) -> Array:
        """In the mask's shape. A sequence of nothing but padding is taken to have none."""
        marked = (feed[self.node.index].real == 0) == self.zero_pads
        return np.asarray(marked & ~marked.all(-1, keepdims=True))

    def spread(self, padded: Array, node: Node) -> Array:
        """In a node's shape."""
        length, stride = self.node.shape[-1], self.strides[node.index]
        rows = self.node.size // length
        shape = (len(padded), rows, node.size // (rows * length * stride), length, stride)
        return np.broadcast_to(padded.reshape(-1, rows, 1, length, 1), shape).reshape(
            -1, *node.shape
        )


class Padding:
    def __init__(
        self, model: Model, program: Program, nodes: Collection[int] | None = None
    ) -> None:
        """In the model's and its modules' outputs, unless other `nodes` are given."""
        self._graph = graph = model.graph
        ports = (*graph.outputs.values(), *graph.module_outputs.values())
        inputs = (graph.nodes[graph.inputs[name]] for name in _MASK_INPUTS if name in graph.inputs)
        masks = [
            _followed(model, mask, ports if nodes is None else nodes)
            for mask in inputs
            if mask.size and mask.shape and mask.size == graph.rows * mask.shape[-1]
        ]
        if not model.text:  # for which the padding is our own, and no part of the user's samples
            masks = [_as_heeded(model, program, mask) for mask in masks]
        self._masks = masks

    def find(self, feed: Feed) -> dict[int, Array]:
        """By node, for one batch."""
        found: dict[int, Array] = {}
        for mask in self._masks:
            padded = mask.padded(feed)
            if not padded.any():
                continue
            for index in mask.strides:
                where = mask.spread(padded, self._graph.nodes[index])
                found[index] = found[index] | where if index in found else where
        return found

    def removed(self, feed: Feed) -> dict[int, Array]:
        """The same inputs, with masks that make every position a real one."""
        unpadded = dict(feed)
        for mask in self._masks:
            values = feed[mask.node.index]
            unpadded[mask.node.index] = np.full_like(values, values.max() if mask.zero_pads else 0)
        return unpadded


def _as_heeded(model: Model, program: Program, mask: _Mask) -> _Mask:
    """With only the nodes whose real positions owe nothing to the padding."""
    feed = _example(model, program, mask) if mask.strides and mask.inputs else None
    if feed is None:
        return replace(mask, strides={})
    runner, values = ReferenceRunner(program, FLOAT64), feed[mask.node.index]
    changes = _ChangedInputs(runner, mask, feed)
    if not any(mask.node.index in node.args for node in program.live):
        # It only tells us the padding. Booleans, which are read as bytes, may mean either.
        zero_pads = None if values.dtype == np.uint8 else True
    elif not (zero_pads := changes.zero_pads()):
        # A position may count for less by its place alone, as a causal model's last one does.
        swapped = np.where(values == 0, values.flat[np.abs(values).argmax()], 0)
        again = _ChangedInputs(runner, mask, {**feed, mask.node.index: swapped})
        if (second := again.zero_pads()) is not None:
            zero_pads = second
        elif zero_pads is None:  # padded rows that are masked whole read every position
            zero_pads = _is_less(*(changes.leaks(x) | again.leaks(x) for x in (True, False)))
    if zero_pads is None:
        return replace(mask, strides={})
    mask = replace(mask, zero_pads=zero_pads)
    leaks = changes.leaks(zero_pads)
    sound = set(model.graph.outputs.values()) - leaks if leaks else mask.strides.keys()
    return replace(mask, strides={i: x for i, x in mask.strides.items() if i in sound})


def _example(model: Model, program: Program, mask: _Mask) -> Feed | None:
    """One evaluation's inputs: of the first that have padding, that with most of both kinds."""
    for batch in program.batches(model.evaluations):
        feed = model.feed(batch)
        zeros = mask.padded(feed).sum(-1).reshape(len(batch), -1)
        fewer = np.minimum(zeros, mask.node.shape[-1] - zeros).max(1)
        if fewer.any():
            return {index: x[[fewer.argmax()]].real for index, x in feed.items()}
    return None


class _ChangedInputs:
    """Changes one evaluation's inputs at some positions, and sees which outputs move."""

    def __init__(self, runner: ReferenceRunner, mask: _Mask, feed: Feed) -> None:
        self._runner, self._mask, self._feed = runner, mask, feed
        self._graph = graph = runner.program.graph
        self._outputs = [i for i in graph.outputs.values() if not graph.nodes[i].constant]
        (self._before,) = outputs_of(runner, [feed], self._outputs)

    def zero_pads(self) -> bool | None:
        """Padding is the kind of position that the model makes less use of. None if neither is."""
        return _is_less(*(self._uses(replace(self._mask, zero_pads=x)) for x in (True, False)))

    def leaks(self, zero_pads: bool) -> set[int]:
        """The outputs that padding reaches anywhere but at its own positions."""
        padded = replace(self._mask, zero_pads=zero_pads).padded(self._feed)
        return {i for i, moved in self._moved(padded) if (moved & ~self._at(padded, i)).any()}

    def _uses(self, mask: _Mask) -> set[tuple[int, str]]:
        """What the first marked position reaches in each output: itself, and the other marked
        ones or a pooled result. Real and padded positions may each reach the other kind, so
        that tells nothing.
        """
        marked = mask.padded(self._feed)
        first, uses = marked & (marked.cumsum(-1) == 1), set()
        for index, moved in self._moved(first):
            if (moved & self._at(first, index)).any():
                uses.add((index, "itself"))
            if (moved & ~self._at(first | ~marked, index)).any():
                uses.add((index, "others"))
        return uses

    def _moved(self, where: Array) -> Iterator[tuple[int, Array]]:
        feed = {**self._feed, **_changed(self._mask, self._feed, where)}
        (after,) = outputs_of(self._runner, [feed], self._outputs)
        return ((i, _moved_values(self._before[i], after[i])) for i in self._outputs)

    def _at(self, where: Array, output: int) -> Array:
        if output not in self._mask.strides:
            return np.zeros((), bool)
        return np.asarray(self._mask.spread(where, self._graph.nodes[output])[0])


def _is_less(first: Set[object], second: Set[object]) -> bool | None:
    """None if neither is a proper part of the other."""
    return first < second if first < second or second < first else None


def _changed(mask: _Mask, feed: Feed, where: Array) -> dict[int, Array]:
    """Each value goes to the further end of its feature's range, and so is still a valid one."""
    axis, changed = where.ndim - 1, {}
    for index in mask.inputs:
        x = feed[index]
        low, high = x.min(axis, keepdims=True), x.max(axis, keepdims=True)
        other = np.where(x / 2 > low / 4 + high / 4, low, high)
        changed[index] = np.where(where.reshape(*where.shape, *[1] * (x.ndim - axis - 1)), other, x)
    return changed


@np.errstate(all="ignore")
def _moved_values(before: Array, after: Array) -> Array:
    sizes = np.abs(before[np.isfinite(before)])
    usual = np.median(sizes) if sizes.size else 0.0
    return ~np.isclose(after, before, _UNMOVED, _UNMOVED * usual, equal_nan=True)


def _followed(model: Model, mask: Node, nodes: Collection[int]) -> _Mask:
    graph, length = with_whole_shapes(model.graph), mask.shape[-1]
    decoder = {index for name, index in graph.inputs.items() if name.startswith("decoder_")}
    side = decoder if mask.index in decoder else {*graph.inputs.values()} - decoder
    inputs = (graph.nodes[index] for index in side)
    aligned = {x.index for x in inputs if x.size and x.shape[: len(mask.shape)] == mask.shape}
    paths = {index: _strides(graph, {index}, mask.shape) for index in aligned}
    # A decoder's tokens may be as many as the encoder's, but the mask never lies along them.
    meeting = {i for i in aligned if any(map(set.intersection, paths[i], paths[mask.index]))}
    padded = meeting if len(meeting) > 1 else aligned
    strides = _strides(graph, padded, mask.shape)
    # A recurrence takes the axis apart, but a language model's logits show where it lies.
    for name, index in graph.outputs.items():
        if not strides[index] and padded.intersection(token_inputs(model, name)):
            strides[index] = {graph.nodes[index].shape[-1]}
    # Of an attention map's two axes, the queries' comes first. The batch must lie outside it.
    found = {index: max(strides[index]) for index in nodes if strides[index]}
    whole = {
        index: stride
        for index, stride in found.items()
        if (node := graph.nodes[index]).size
        and node.shape == model.graph.nodes[index].shape  # which a tile's is not
        and node.size % (graph.rows * length * stride) == 0
        and (graph.rows == 1 or node.shape[0] % graph.rows == 0 < stride * length < node.size)
    }
    masks = {graph.inputs.get(name) for name in _MASK_INPUTS}
    return _Mask(mask, frozenset(padded - masks), whole)


def _strides(graph: Graph, inputs: set[int], mask: Shape) -> list[set[int]]:
    """For each node, where the sequence's axis of these inputs lies in it."""
    strides: list[set[int]] = []
    for node in graph.nodes:
        if node.index in inputs:
            strides.append({math.prod(node.shape[len(mask) :])})
        elif node.op == "reshape":
            strides.append(strides[node.args[0]])
        else:
            operands = ((place, s) for place, arg in enumerate(node.args) for s in strides[arg])
            strides.append(
                {x for each in operands for x in _strides_after(graph, node, *each, mask[-1])}
            )
    return strides


def _strides_after(graph: Graph, node: Node, place: int, stride: int, length: int) -> Iterator[int]:
    """The stride in a step's result, if the sequence's axis in one operand survives the step."""
    shape = graph.nodes[node.args[place]].shape
    for axis in range(-len(shape), 0):
        inner, rest = divmod(stride, _stride(shape, axis) or 1)
        if rest or not inner or shape[axis] % (inner * length):
            continue
        target = axis_after(node, place, axis)
        if target is not None and node.shape[target] == shape[axis]:
            yield _stride(node.shape, target) * inner


def _stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[len(shape) + axis + 1 :])


def predicted_tokens(model: Model, runner: ReferenceRunner, padding: Padding) -> dict[int, int]:
    """For each output node that predicts the next token, the input node with those tokens."""
    return {
        output: tokens
        for name, output in model.graph.outputs.items()
        for tokens in token_inputs(model, name)
        if model.tokens is not None or _is_causal(model, runner, padding, tokens, output)
    }


@np.errstate(all="ignore")
def _is_causal(
    model: Model, runner: ReferenceRunner, padding: Padding, tokens: int, output: int
) -> bool:
    """The last token is changed, and then all but the first, which shows up a two-way prefix."""
    graph = model.graph
    *_, length, classes = graph.nodes[output].shape
    starts = [length, length - 1, 1]
    # Padding would hide a changed token.
    feed = padding.removed({i: x.real for i, x in model.feed(range(1)).items()})
    own = feed[tokens].astype(np.int64)
    feeds = [
        {**feed, tokens: np.where(np.arange(length) < start, own, (own + 1) % classes)}
        for start in starts
    ]
    every = classes // _WATCHED_CLASSES + 1  # all of them may take gigabytes
    changes = outputs_of(runner, feeds, [output])
    original, *changed = (each[output][..., ::every].copy() for each in changes)
    moved = (np.abs(deviation(each, original)) for each in changed)
    return all(
        x[..., :start, :].max() < _UNMOVED * x[..., start:, :].max()
        for x, start in zip(moved, starts[1:], strict=True)
    )
