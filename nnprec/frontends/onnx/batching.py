"""Decides what a sample is, and how many of them go through the graph at once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.data.inputs import InputSpec, load_samples
from nnprec.engine.model import Model, Samples
from nnprec.errors import UserError
from nnprec.frontends.onnx.lowering import Lowering
from nnprec.frontends.onnx.mixing import TRIAL_ROWS, mixes_samples
from nnprec.frontends.onnx.network import Input, Network, Step
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.quantisation import is_quantised, with_purposes
from nnprec.frontends.onnx.types import BOOL, is_float

MAX_MIXED_VALUES = 2**30  # in all the layers of a model that must take every sample at once

_KEEP_INDICES = frozenset(
    {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
)


def build_model(network: Network, config: InputConfig, seed: int) -> Model:
    if not network.inputs:
        raise network.mistake("the model has no input")
    network = with_purposes(network)
    batched, rows = _batch_axis(list(network.inputs.values()))
    loaded = load_samples(_specs(network, config, batched), config, seed)
    samples, notes = loaded.samples, [*loaded.assumptions, *network.assumptions]

    def build(network: Network, rows: int) -> Lowering:
        shapes = {name: (rows,) * batched + loaded.shapes[name] for name in network.inputs}
        return Lowering(network, shapes, rows, config.measurement_noise)

    built = build(network, rows) if rows else _one_by_one(build, network, samples)
    if built is None:
        built = _all_at_once(build(network, samples.count))
        notes.append(f"The model mixes its samples, so all {samples.count:,} form one batch.")
    elif spare := -samples.count % built.graph.rows:
        notes.append(f"The last sample fills {spare:,} place(s) in the fixed batch of {rows:,}.")
    if not batched:
        notes.append("The inputs share no batch axis, so a sample is one whole tensor of each.")
    if folded := sorted({step.operator for step in network.steps} - OPERATORS.keys()):
        notes.append(f"Constants from {', '.join(folded)} come from onnx.reference, not simulated.")
    name = network.files[0].stem
    return Model(
        name,
        built.graph,
        samples,
        seed,
        tuple(notes),
        loaded.fingerprint,
        loaded.calibration,
        levels=built.levels(),
        quantised=is_quantised(network),
    )


def _batch_axis(inputs: list[Input]) -> tuple[bool, int | None]:
    """Whether the first axis counts samples, and the rows of one evaluation if they are fixed."""
    shapes = [(None,) if x.shape is None else x.shape for x in inputs]
    firsts = {shape[0] for shape in shapes if shape}
    if not all(shapes) or len(firsts) > 1:
        return False, 1
    (first,) = firsts
    # A vector of fixed length is one sample's features.
    return (False, 1) if first and all(len(shape) == 1 for shape in shapes) else (True, first)


def _specs(network: Network, config: InputConfig, batched: bool) -> list[InputSpec]:
    limits, specs = _table_sizes(network), []
    for name, x in network.inputs.items():
        integer, limit = not is_float(x.dtype), limits.get(name)
        if x.dtype == np.uint8:
            limit = min(limit or 256, 256)
        if x.dtype == BOOL and config.data is not None:  # drawn masks hide nothing
            limit = 2
        shape = None if x.shape is None else x.shape[batched:]
        specs.append(InputSpec(name, shape, integer, limit if integer else None))
    return specs


def _table_sizes(network: Network) -> dict[str, int]:
    """For each input that indexes stored tables, the rows of the smallest."""
    origins = {name: name for name in network.inputs}
    sizes: dict[str, int] = {}
    for step in network.steps:
        if step.operator in _KEEP_INDICES and step.inputs and step.inputs[0] in origins:
            origins[step.outputs[0]] = origins[step.inputs[0]]
        elif step.operator == "Gather" and len(step.inputs) == 2:
            table, origin = network.constants.get(step.inputs[0]), origins.get(step.inputs[1])
            axis = step.attributes.get("axis", 0)
            shape = table.values.shape if table else ()
            if origin and all(shape) and -len(shape) <= axis < len(shape):
                sizes[origin] = min(sizes.get(origin, shape[axis]), shape[axis])
    return sizes


def _one_by_one(
    build: Callable[[Network, int], Lowering], network: Network, samples: Samples
) -> Lowering | None:
    """The graph for a batch of one, if that gives each sample the result that any batch would."""
    if samples.count == 1:
        return build(network, 1)
    trial = None
    with suppress(UserError):  # exporters often leave a batch size of 1 inside
        trial = build(network, TRIAL_ROWS)
        network = replace(network, steps=[_keeping_batch(step, trial) for step in network.steps])
    try:
        single = build(network, 1)
    except UserError:  # if the fault is not in the batch size, the next attempt reports it
        return None
    return None if trial and mixes_samples(single, trial, samples) else single


def _keeping_batch(step: Step, trial: Lowering) -> Step:
    """A Squeeze that names no axes would take a batch axis of 1 too, and shift all the others."""
    if step.operator != "Squeeze" or step.attributes or any(step.inputs[1:]):
        return step
    axes = [axis for axis, length in enumerate(trial.shape(step.inputs[0])) if length == 1]
    step = replace(step, inputs=step.inputs[:1])
    return replace(step, attributes={"axes": axes}) if axes else replace(step, operator="Identity")


def _all_at_once(built: Lowering) -> Lowering:
    graph, network = built.graph, built.network
    if sum(graph.nodes[i].size for layer in graph.layers for i in layer.results) > MAX_MIXED_VALUES:
        cause = f"the model mixes its samples, and {graph.rows:,} are too many for one batch"
        raise network.mistake(cause, hint="take fewer with --samples")
    return built
