"""The inputs that a routine is tested on, with the outputs that the simulation gives them."""

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np

from nnprec.engine.model import Model
from nnprec.firmware.integers import codes_of
from nnprec.firmware.routine import Routine
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift

_CASES = 64  # of each kind, at most
_VALUES = 2**12  # and of their inputs and outputs, so that the test fits in a small flash
_FEWEST_CASES = 2


def vectors(
    routine: Routine, model: Model, worst: Mapping[str, Array]
) -> Iterator[tuple[str, Array, Array]]:
    """Each kind's title, and its input and output codes by row. `worst` is one evaluation."""
    size = sum(port.size for port in routine.inputs) + sum(x.size for x in routine.outputs)
    count = min(max(_VALUES // size, _FEWEST_CASES), _CASES)
    random, graph = np.random.default_rng(model.seed), model.graph
    feed = model.feed(range(min(count, model.evaluations)))
    samples = _codes(routine, {name: feed[index] for name, index in graph.inputs.items()})
    low, high = (_codes(routine, ends)[0] for ends in _declared_ends(model) or sample_ends(model))
    ends = np.transpose([codes_of(port.rounding.format) for port in routine.inputs])
    least, most = np.repeat(ends, [port.size for port in routine.inputs], 1)
    kinds = {"The first samples.": samples}
    if worst:
        kinds["The input with the largest error that was found."] = _codes(routine, worst)
    kinds["Corners of the inputs' range."] = _corners(low, high, count, random)
    kinds["Corners of the inputs' words."] = _corners(least, most, count // 2 + 1, random)
    for title, codes in kinds.items():
        yield title, codes, simulated_codes(routine, codes)


def simulated_codes(routine: Routine, codes: Array) -> Array:
    """The outputs for these inputs, by row."""
    simulation, given = routine.simulation, {}
    for port in routine.inputs:
        given[port.node] = codes[:, port.start + port.places] * port.last_places
    found = simulation.compute(given, [port.node for port in routine.outputs], simulation.seed)
    columns = []
    for each in routine.outputs:
        shape = len(codes), *simulation.table.graph.nodes[each.node].shape
        values = np.broadcast_to(lift(found[each.node]), shape)
        columns.append(np.ldexp(values, each.point).reshape(len(codes), -1))
    return np.hstack(columns).astype(np.int64)


def _codes(routine: Routine, readings: Mapping[str, Array]) -> Array:
    """Without any Gaussian noise."""
    simulation, graph = routine.simulation, routine.simulation.table.graph
    given = {}
    for name, index in graph.inputs.items():
        given[index] = lift(readings[name]).reshape(-1, *graph.nodes[index].shape)
    for node in graph.nodes:
        if node.op == "noise":
            given[node.index] = node.attrs["noise"].quantized(given[node.args[0]])
    found = simulation.compute(given, [port.node for port in routine.inputs], simulation.seed)
    columns = []
    for port in routine.inputs:
        values = lift(found[port.node])
        columns.append(np.zeros((len(values), port.size), np.int64))
        columns[-1][:, port.places] = np.nan_to_num(values / port.last_places)
    return np.hstack(columns)


def _declared_ends(model: Model) -> list[dict[str, Array]]:
    """The lowest and the highest evaluation in `input.range`, if there is one."""
    if not (box := model.box):
        return []
    return [{name: model.range_of(name)[side] for name in box} for side in range(2)]


def sample_ends(model: Model) -> tuple[dict[str, Array], dict[str, Array]]:
    """The least and the largest of each input's values, by place."""
    lows, highs = dict[str, Array](), dict[str, Array]()
    for start in range(0, model.evaluations, _VALUES):
        feed = model.feed(range(start, min(start + _VALUES, model.evaluations)))
        for name, index in model.graph.inputs.items():
            values = lift(feed[index])
            lows[name] = np.minimum(values.min(0), lows.get(name, np.inf))
            highs[name] = np.maximum(values.max(0), highs.get(name, -np.inf))
    return lows, highs


def _corners(low: Array, high: Array, count: int, random: np.random.Generator) -> Array:
    """All of them, unless they are more than `count`: then the two extremes, and random ones."""
    if 2 ** len(low) <= count:
        return np.array([*product(*zip(low, high, strict=True))])
    return np.vstack([low, high, np.where(random.random((count - 2, len(low))) < 0.5, low, high)])
