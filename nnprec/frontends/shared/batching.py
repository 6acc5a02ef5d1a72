"""Decides what a sample is, and how many of them go through the graph at once.

A model mixes its samples if one's result depends on the batch that it is in. No list of operators
covers every way to do that, so a small batch is followed through the primitives.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Protocol, TypeVar

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.data.inputs import InputSpec, OpenShape, empty_inputs, load_samples
from nnprec.engine.model import Model, Samples
from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import BOOL, DType, is_float
from nnprec.graph.nodes import Graph
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Array, Shape
from nnprec.reference.owners import SEVERAL, owners

MAX_MIXED_VALUES = 2**30  # in all the layers of a model that must take every sample at once
_SHARING_VALUES = 2**26  # and of one whose samples share only their scales
# The most that a batch may have, if it is tried only to see whether samples are mixed.
_TRIAL_VALUES, _TRIAL_LAYERS = 2**24, 256

TRIAL_ROWS = 3


class Lowered(Protocol):
    """A model as a graph, for one batch size."""

    graph: Graph
    levels: frozenset[str]

    def from_shapes(self) -> Iterable[tuple[object, Array]]:
        """Operands that may come from shapes, as 1 / batch does: where each is, and its values."""
        ...


L = TypeVar("L", bound=Lowered)


@dataclass(frozen=True)
class InputType:
    dtype: DType
    shape: OpenShape | None  # None for a length, or a rank, that the model leaves open
    limit: int | None = None  # the rows of the smallest table that it indexes
    quantity: bool = False  # integers that are measured, as pixels are, and used only as floats


class GivenInputs:
    """The user's samples, as a model with these inputs takes them."""

    def __init__(
        self, inputs: Mapping[str, InputType], config: InputConfig, seed: int, place: str
    ) -> None:
        if not inputs:
            raise UserError("the model has no input", place=place)
        self._batched, rows = _batch_axis([*inputs.values()])
        self.rows = rows or config.batch  # of a batch, if they are fixed
        specs = [_spec(name, x, config, self._batched) for name, x in inputs.items()]
        self._empty = empty_inputs(specs, config)
        self.loaded = load_samples([x for x in specs if x.name not in self._empty], config, seed)
        self._each = {name: (self.loaded.shapes | self._empty)[name] for name in inputs}
        self._seed = seed

    def shapes(self, rows: int) -> dict[str, Shape]:
        return {name: (rows, *x) if self._batched else x for name, x in self._each.items()}

    def model(self, built: Lowered, notes: list[str]) -> Model:
        """With no name yet."""
        loaded, empty = self.loaded, self._empty
        if empty:
            notes = [f"{len(empty):,} input(s) are empty, such as '{next(iter(empty))}'.", *notes]
        if not self._batched:
            notes.append("The inputs share no batch axis, so a sample is one whole tensor of each.")
        return Model(
            "",
            built.graph,
            loaded.samples,
            self._seed,
            (*loaded.assumptions, *notes),
            loaded.fingerprint,
            loaded.calibration,
            levels=built.levels,
            features=loaded.features,
            box=loaded.box,
        )


def batched_model(
    inputs: Mapping[str, InputType],
    lower: Callable[[Mapping[str, Shape], int, Mapping[str, Noise], L | None], L],
    config: InputConfig,
    seed: int,
    place: str,
    independent: bool = False,
    shares_scales: bool = False,
) -> Model:
    """A model with no name yet. `lower` takes the inputs' shapes, a batch's rows and their noise.

    For one row it may also get a larger batch's result, to tell the batch axis from other 1s.
    If the samples are known to be `independent`, no trial need show it. If a batch `shares_scales`,
    it is as large as is practical, since a larger one has coarser scales.
    """
    given = GivenInputs(inputs, config, seed, place)
    samples, notes = given.loaded.samples, list[str]()
    rows = given.rows or (1 if independent else 0)

    def build(rows: int, trial: L | None) -> L:
        return lower(given.shapes(rows), rows, given.loaded.noise, trial)

    built: L | None
    if shares_scales and not rows:
        built = _practical_batch(build, samples.count)
        rows = built.graph.rows
        batch = f"{rows:,} samples" if rows > 1 else "1 sample"
        notes.append(f"Dynamic scales are shared by a batch of {batch}.")
    else:
        built = build(rows, None) if rows else _one_by_one(build, samples)
    if built is None:
        built = build(samples.count, None)
        _check_mixed_size(built.graph, place)
        notes.append(f"The model mixes its samples, so all {samples.count:,} form one batch.")
    elif spare := -samples.count % built.graph.rows:
        notes.append(f"The last sample fills {spare:,} place(s) in the fixed batch of {rows:,}.")
    return given.model(built, notes)


def _batch_axis(inputs: list[InputType]) -> tuple[bool, int | None]:
    """Whether the first axis counts samples, and the rows of one evaluation if they are fixed."""
    shapes = [(None,) if x.shape is None else x.shape for x in inputs]
    firsts = {shape[0] for shape in shapes if shape}
    if not all(shapes) or len(firsts) > 1:
        return False, 1
    (first,) = firsts
    # A vector of fixed length is one sample's features.
    return (False, 1) if first and all(len(shape) == 1 for shape in shapes) else (True, first)


def _spec(name: str, x: InputType, config: InputConfig, batched: bool) -> InputSpec:
    integer, limit = not is_float(x.dtype), x.limit
    if x.dtype == np.uint8:
        limit = min(limit or 256, 256)
    if x.dtype == BOOL and config.data is not None:  # with no limit, a drawn mask is all 1
        limit = 2
    shape = x.shape[1:] if batched and x.shape is not None else x.shape
    return InputSpec(name, shape, integer, limit if integer else None, x.quantity)


def _one_by_one(build: Callable[[int, L | None], L], samples: Samples) -> L | None:
    """The graph for a batch of one, if that gives each sample the result that any batch would."""
    if samples.count == 1:
        return build(1, None)
    trial = None
    with suppress(UserError):  # exporters often leave a batch size of 1 inside
        trial = build(TRIAL_ROWS, None)
    try:
        single = build(1, trial)
    except UserError:  # if the fault is not in the batch size, the next attempt reports it
        return None
    if trial is None:
        return single
    if _mixes_samples(single, trial, samples):
        return None
    # x[7:] - x[:-7] shows only in a larger batch.
    rows = min(samples.count, _TRIAL_VALUES // _result_values(single.graph))
    if (added := len(trial.graph.layers) - len(single.graph.layers)) > 0:  # as by a loop over it
        rows = min(rows, _TRIAL_LAYERS * (TRIAL_ROWS - 1) // added)
    if rows > TRIAL_ROWS:
        with suppress(UserError):
            return None if _mixes_samples(single, build(rows, None), samples) else single
    return single


def _practical_batch(build: Callable[[int, L | None], L], count: int) -> L:
    """The graph for even batches, or for single samples if the model takes no more."""
    most = max(_SHARING_VALUES // _result_values(build(1, None).graph), 1)
    rows = math.ceil(count / math.ceil(count / most))
    try:
        return build(rows, None)
    except UserError:  # exporters often leave a batch size of 1 inside
        return build(1, None)


def _result_values(graph: Graph) -> int:
    nodes = (graph.nodes[index] for layer in graph.layers for index in layer.results)
    return max(sum(node.size for node in nodes if not node.constant), 1)


def _check_mixed_size(graph: Graph, place: str) -> None:
    if _result_values(graph) > MAX_MIXED_VALUES:
        cause = f"the model mixes its samples, and {graph.rows:,} are too many for one batch"
        raise UserError(cause, place=place, hint="take fewer with --samples")


def _mixes_samples(single: Lowered, trial: Lowered, samples: Samples) -> bool:
    """From one model, lowered for a batch of one and for a larger one."""
    if _computing(single.graph) != _computing(trial.graph):
        return True
    for one, several in zip_longest(single.from_shapes(), trial.from_shapes()):
        if one is None or several is None or one[0] != several[0]:
            return True
        if not np.array_equal(np.unique(one[1]), np.unique(several[1]), equal_nan=True):
            return True
    rows = owners(trial.graph, samples, set(trial.graph.outputs.values()))
    for name, index in trial.graph.outputs.items():
        node, alone = trial.graph.nodes[index], single.graph.nodes[single.graph.outputs[name]]
        if node.constant:
            continue
        if node.size != trial.graph.rows * alone.size or (rows[index] == SEVERAL).any():
            return True
        seen, firsts = np.unique(rows[index], return_index=True)
        if (np.diff(firsts[seen >= 0]) < 0).any():  # they have changed places, as in a roll
            return True
    return False


def _computing(graph: Graph) -> set[tuple[str, str]]:
    """The modules and kinds of the layers that compute. Code may choose them by a batch's size."""
    steps = (node for node in graph.nodes if node.primitive.elementwise and not node.constant)
    return {(layer.module, layer.type) for layer in (graph.layers[node.layer] for node in steps)}
