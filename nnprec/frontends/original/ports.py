"""Pairs the inputs and the outputs of a converted model with its original's, one to one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from nnprec.config.input import Data
from nnprec.data.arrays import GivenDataPlace
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.errors import UserError, listed, quoted
from nnprec.frontends.shared.batching import TRIAL_ROWS
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array, squeezed
from nnprec.reference.arithmetic import FLOAT64

SAME_CONSTANT = 2.0**-8  # as bfloat16 would round it


def unrelated(cause: str, also: str = "") -> UserError:
    hint = "give the floating-point model that this one was converted or quantised from"
    if also:
        hint += f"; {also}"
    return UserError(f"the models do not belong together: {cause}", place="--original", hint=hint)


@contextmanager
def blaming_the_pair() -> Iterator[None]:
    """The samples suit the converted model, so it is no fault of theirs if they do not fit."""
    try:
        yield
    except UserError as error:
        if not isinstance(error.place, GivenDataPlace):
            raise
        cause = f"the original cannot take these samples: {error.cause}"
        raise unrelated(cause, "several inputs must have the same names in both") from error


def samples_for_original(model: Model) -> Data:
    """One batch, which gives the original its shapes. A lone input may have any name."""
    rows = model.graph.rows
    arrays = model.samples.read(0, min(rows if rows > 1 else TRIAL_ROWS, model.samples.count))
    plain = {name: np.asarray(x.real) for name, x in arrays.items()}
    return plain if len(plain) > 1 else next(iter(plain.values()))


def sample_size(graph: Graph, index: int) -> float:
    return graph.nodes[index].size / graph.rows


def with_same_inputs(graph: Graph, original: Graph) -> Graph:
    """The original, whose inputs have the converted model's names."""
    inputs = dict(original.inputs)
    if len(inputs) == len(graph.inputs) == 1:
        inputs = dict(zip(graph.inputs, inputs.values(), strict=True))
    if missing := [name for name in inputs if name not in graph.inputs]:
        raise unrelated(f"only the original has the input {quoted(missing)}")
    for name, index in inputs.items():
        own, other = graph.nodes[graph.inputs[name]], original.nodes[index]
        if sample_size(graph, own.index) != sample_size(original, index):
            shapes = f"{list(own.shape)}, and {list(other.shape)} in the original"
            raise unrelated(f"the input '{name}' has the shape {shapes}")
    return replace(original, inputs=inputs)


def paired_outputs(graph: Graph, original: Graph) -> dict[int, int]:
    """By name, or else by position. Values must not decide: they would hide two swapped outputs."""
    found: dict[int, int] = {}
    spare = [index for name, index in original.outputs.items() if name not in graph.outputs]
    for name, index in graph.outputs.items():
        node = graph.nodes[index]
        candidates = [original.outputs[name]] if name in original.outputs else spare
        if not node.size:
            continue
        fitting = [twin for twin in candidates if _fits(graph, index, original, twin)]
        if not fitting:
            what = "is the constant" if node.constant else "has the shape of"
            cause = f"no output of the original {what} '{name}', {list(node.shape)}"
            theirs = [
                f"'{x}', {list(original.nodes[i].shape)}" for x, i in original.outputs.items()
            ]
            raise unrelated(f"{cause}; it has {listed(theirs, limit=6)}")
        twin = fitting[0]
        if name not in original.outputs:
            spare.remove(twin)
        if not node.constant and found.setdefault(index, twin) != twin:
            raise unrelated(f"the output '{name}' repeats another, and the original's does not")
    return found


def constant_values(graph: Graph, index: int) -> Array:
    return evaluate(graph.ancestors([index]), FLOAT64.step, {}, {index})[index].ravel()


def _sample_axes(graph: Graph, index: int) -> list[int | None]:
    axes = squeezed(graph.nodes[index].shape)
    if graph.rows in axes:
        axes.remove(graph.rows)
    return axes


def _fits(graph: Graph, index: int, original: Graph, twin: int) -> bool:
    """A constant has no twin, so it must be the original's."""
    node, other = graph.nodes[index], original.nodes[twin]
    if (node.integer, node.constant) != (other.integer, other.constant):
        return False
    if not node.constant:
        # Flattening keeps the values' order, but another shape of the same rank is another layout.
        own, theirs = _sample_axes(graph, index), _sample_axes(original, twin)
        laid_alike = own == theirs or len(own) != len(theirs)
        return laid_alike and sample_size(graph, index) == sample_size(original, twin)
    a, b = constant_values(graph, index), constant_values(original, twin)
    return a.size == b.size and np.allclose(a, b, rtol=SAME_CONSTANT, atol=0)
