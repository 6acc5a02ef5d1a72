"""Holds a converted or quantised model against the original that it was made from.

The simulation runs the converted graph as it is. `matching` finds the layer results that the
original computes too, and `twins` puts a step after each, at which the reference takes the
original's value. So the outputs are always held against the original's, however the inner layers
match, and whatever the converter changed since the last twin is that step's own, known error.
"""

from collections.abc import Iterator
from dataclasses import replace

from nnprec.engine.model import Model
from nnprec.errors import quoted
from nnprec.frontends.original.matching import match
from nnprec.frontends.original.ports import with_same_inputs
from nnprec.frontends.original.twins import with_twins
from nnprec.graph.nodes import Graph


def with_original(model: Model, original: Model) -> Model:
    graph = replace(model.graph, original=with_same_inputs(model.graph, original.graph))
    graph = with_twins(graph, match(replace(model, graph=graph)))
    # What the original's front end knows of an output, such as that it holds logits, still holds.
    kinds = {name: x for name, x in original.output_kinds.items() if name in graph.outputs}
    return replace(
        model,
        graph=graph,
        assumptions=(*model.assumptions, *_notes(graph, original)),
        output_kinds={**kinds, **model.output_kinds},
        quantised=False,
        original=original.name,
        parts=(model, original),
    )


def _notes(graph: Graph, original: Model) -> Iterator[str]:
    layers = sum(bool(layer.results) for layer in graph.layers[1:])
    yield (
        f"The reference is '{original.name}'. Digits are given for the {layers:,} of "
        f"{len(graph.layers) - 1:,} layers whose results it also computes; "
        "another layer's share goes to the next of these."
    )
    paired = {graph.nodes[index].attrs.get("original") for index in graph.outputs.values()}
    unpaired = (name for name, index in original.graph.outputs.items() if index not in paired)
    if lost := [name for name in unpaired if name not in graph.outputs]:
        yield f"Only the original has the output {quoted(lost)}."
