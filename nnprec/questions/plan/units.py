"""What a plan gives one dtype to: a layer or, in a PyTorch model, all of a module's own layers."""

from nnprec.engine.cost import stored_tensors
from nnprec.engine.program import Program
from nnprec.graph.nodes import Graph


def units_of(graph: Graph) -> list[int]:
    """Each layer's unit. They are numbered in the order of their first layers."""
    numbers: dict[object, int] = {}
    keys = (layer.module if layer.formats else i for i, layer in enumerate(graph.layers))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def tied_units(program: Program) -> list[int]:
    """With those that share weights joined, since a second format would store them twice."""
    units, first = units_of(program.graph), dict[int, int]()
    for cast, leaf in stored_tensors(program):
        kept, joined = units[first.setdefault(leaf.index, cast.layer)], units[cast.layer]
        if kept != joined and leaf.size > 1:
            units = [kept if unit == joined else unit for unit in units]
    numbers: dict[int, int] = {}
    return [numbers.setdefault(unit, len(numbers)) for unit in units]
