"""The two passes of a training step, and the parameters that each step of them is about."""

from collections import defaultdict

from nnprec.graph.flow import downstream
from nnprec.graph.nodes import Graph

Names = frozenset[str]


def trained(graph: Graph) -> dict[int, str]:
    """The parameter's name for each output that is a gradient. Only a training step has any."""
    outputs = graph.outputs.items()
    return {i: name.partition("/")[2] for name, i in outputs if graph.nodes[i].is_gradient}


def backward_nodes(graph: Graph) -> set[int]:
    """Those of a training step that its loss does not depend on."""
    if not (gradients := trained(graph)):
        return set()
    forward = graph.ancestors(set(graph.outputs.values()) - gradients.keys())
    return set(range(len(graph.nodes))) - {node.index for node in forward}


def forward_values(graph: Graph) -> int:
    """In the forward layers' results. The backward pass needs most, so all are held at once."""
    results = (graph.nodes[i] for x in graph.layers if not x.backward for i in x.results)
    return sum(node.size for node in results if not node.constant)


def gradient_nodes(graph: Graph) -> set[int]:
    """Those that the loss scale reaches, which is the one number that only gradients depend on.

    What a backward pass computes again of the forward one is not among them.
    """
    own = backward_nodes(graph).intersection(graph.inputs.values())
    seeds = (index for index in own if not graph.nodes[index].shape)
    return downstream(graph.nodes, seeds)


def parameters_in(graph: Graph) -> dict[int, Names]:
    """For each node that no sample reaches, the parameters that it is made from."""
    found, inputs = dict[int, Names](), set(graph.inputs.values())
    for node in graph.nodes:
        # A run of several steps feeds its weights as inputs, which the graph does not list.
        is_fed = node.op == "input" and "name" in node.attrs and node.index not in inputs
        if node.is_parameter or is_fed:
            found[node.index] = frozenset({node.attrs["name"]})
        elif node.index not in inputs and all(arg in found for arg in node.args):
            found[node.index] = Names().union(*(found[arg] for arg in node.args))
    return found


def parts_of_gradients(graph: Graph) -> dict[int, Names]:
    """For each node that goes into parameters' gradients and meets no more samples, their names."""
    gradients, stored = gradient_nodes(graph), parameters_in(graph)
    found = defaultdict(Names, {i: frozenset({name}) for i, name in trained(graph).items()})
    passed_on: set[int] = set()
    for node in reversed(graph.nodes):
        if node.index in found:
            own = gradients.intersection(node.args)
            if node.index in passed_on or any(x not in own and x not in stored for x in node.args):
                passed_on |= own
            for arg in own:
                found[arg] |= Names() if arg in passed_on else found[node.index]
    return {index: names for index, names in found.items() if index not in passed_on}
