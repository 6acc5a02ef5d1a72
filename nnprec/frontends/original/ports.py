"""Pairs the inputs of a converted model with its original's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from nnprec.config.input import Data
from nnprec.engine.model import Model
from nnprec.errors import UserError, quoted
from nnprec.frontends.shared.mixing import TRIAL_ROWS
from nnprec.graph.nodes import Graph


def unrelated(cause: str, also: str = "") -> UserError:
    hint = "give the floating-point model that this one was converted or quantised from"
    hint += f"; {also}" * bool(also)
    return UserError(f"the models do not belong together: {cause}", place="--original", hint=hint)


@contextmanager
def blaming_the_pair() -> Iterator[None]:
    """The samples suit the converted model, so it is no fault of theirs if they do not fit."""
    try:
        yield
    except UserError as error:
        if not (error.place or "").startswith("the data"):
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
