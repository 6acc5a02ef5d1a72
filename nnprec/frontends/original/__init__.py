"""Holds a converted or quantised model against the original that it was made from.

The simulation runs the converted graph as it is. `matching` finds the layer results that the
original computes too, and each gets a *twin*: a step after it, at which the reference takes the
original's value. So the outputs are always held against the original's, however the inner layers
match, and whatever the converter changed since the last twin is that step's own, known error.

A checkpoint runs its original's own code. So its results are paired by `parameters`, and
`checkpoints` also compares each of its tensors.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from nnprec.engine.model import Model
from nnprec.errors import quoted
from nnprec.frontends.original.checkpoints import changed_settings, compared_tensors
from nnprec.frontends.original.matching import match
from nnprec.frontends.original.parameters import rounded_buffers, twins_by_module
from nnprec.frontends.original.ports import paired_outputs, with_same_inputs
from nnprec.graph.nodes import Graph, Layer, Node, Role, Trait
from nnprec.graph.tiles import output_tiles
from nnprec.results import Source


def with_original(model: Model, original: Model) -> Model:
    compared = compared_tensors(model, original)
    theirs = with_same_inputs(model.graph, compared.original)
    graph = replace(model.graph, original=theirs)
    if compared.tensors:
        twins = twins_by_module(graph, theirs) | paired_outputs(graph, theirs)
        changed = {x.parameter for x in compared.tensors if x.error}
        changed |= rounded_buffers(graph, theirs, model.checkpoint.tensors)
    else:
        twins, changed = match(replace(model, graph=graph)), None
    twins = _by_tiles(graph, theirs, twins)
    graph = _with_twins(graph, twins, _sources(graph, twins, changed))
    # What the original's front end knows of an output, such as that it holds logits, still holds.
    kinds = {name: x for name, x in original.output_kinds.items() if name in graph.outputs}
    return replace(
        model,
        graph=graph,
        assumptions=(*model.assumptions, *_notes(graph, original), *compared.notes),
        output_kinds={**kinds, **model.output_kinds},
        quantised=False,
        original=original.name,
        tensors=(*compared.tensors,),
        changed_settings=(*changed_settings(model, original),),
        parts=(model, original),
    )


def _by_tiles(graph: Graph, original: Graph, twins: Mapping[int, int]) -> dict[int, int]:
    """Outputs that come in the same tiles are paired by those, so that neither need be whole."""
    found, theirs = dict(twins), output_tiles(original)
    for index, tiles in output_tiles(graph).items():
        others = theirs.get(twins.get(index, -1), ())
        if [graph.nodes[i].shape for i in tiles] == [original.nodes[i].shape for i in others]:
            del found[index]
            found |= dict(zip(tiles, others, strict=True))
    return found


def _notes(graph: Graph, original: Model) -> Iterator[str]:
    layers = sum(bool(layer.results) for layer in graph.layers[1:])
    yield (
        f"The reference is '{original.name}'. Digits are given for the {layers:,} of "
        f"{len(graph.layers) - 1:,} layers whose results it also computes; "
        "another layer's share goes to the next of these."
    )
    own = (part for index in graph.outputs.values() for part in graph.nodes[index].tiles or [index])
    paired, theirs = {graph.nodes[i].attrs.get("original") for i in own}, original.graph
    unpaired = (
        x for x, i in theirs.outputs.items() if paired.isdisjoint([i, *theirs.nodes[i].tiles])
    )
    if lost := [name for name in unpaired if name not in graph.outputs]:
        yield f"Only the original has the output {quoted(lost)}."


def _with_twins(graph: Graph, twins: Mapping[int, int], sources: Mapping[int, Source]) -> Graph:
    """Only twins remain as results, since no other value has a true one to be held against."""
    moved, nodes = dict[int, int](), list[Node]()
    for node in graph.nodes:
        nodes.append(replace(node, index=len(nodes), args=tuple(moved[i] for i in node.args)))
        if node.index in twins:
            attrs = {"original": twins[node.index], "source": sources[node.index]}
            twin = replace(node, op="cast", attrs=attrs, role=Role.TWIN, traits=Trait.NONE)
            nodes.append(replace(twin, index=len(nodes), args=(len(nodes) - 1,)))
        moved[node.index] = len(nodes) - 1
    kept = {*twins, *graph.layers[0].results, *graph.outputs.values()}
    layers = [
        replace(layer, results=[moved[index] for index in layer.results if index in kept])
        for layer in graph.layers
    ]
    _name_heirs(nodes, layers)
    return graph.renumbered(nodes, layers, moved)


def _sources(graph: Graph, twins: Mapping[int, int], changed: set[str] | None) -> dict[int, Source]:
    """What a converter can have changed since the last twin: weights, a range, or a formula.

    Of a checkpoint, it is known which stored values have `changed`.
    """
    stored: set[int] = set()
    found: dict[int, Source] = {}
    for node in graph.nodes:
        is_tensor = node.op == "constant" and node.size > 1
        if changed is not None:
            is_tensor = node.is_parameter and node.attrs["name"] in changed
        if is_tensor or any(arg in stored and arg not in twins for arg in node.args):
            stored.add(node.index)
        if node.index not in twins:
            continue
        if node.index in stored:
            found[node.index] = "weights"
        else:
            restored = Trait.RESTORED in graph.traits_of_result(node.index)
            found[node.index] = "codes" if restored else "compute"
    return found


def _name_heirs(nodes: list[Node], layers: list[Layer]) -> None:
    """A layer with no result counts as part of the first layer with one that it feeds."""
    for node in reversed(nodes):
        layer = layers[node.layer]
        for arg in node.args:
            earlier = layers[nodes[arg].layer]
            if nodes[arg].layer and earlier is not layer and not earlier.results:
                earlier.part_of = layer.part_of or layer.name
