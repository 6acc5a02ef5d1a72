"""A step of training is one graph, so it is simulated, scaled and diagnosed like any other."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

from nnprec.engine.model import GRADIENT, LOSS, LOSS_SCALE
from nnprec.engine.program import Program
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Kind


class StepGraph:
    """The network, its loss and its gradients, for batches of one size, with the weights that are
    trained among its inputs. Its numbers are indices of the graph's nodes.
    """

    def __init__(self, graph: Graph, trains: Callable[[str], bool]) -> None:
        self.scale, self.loss = graph.inputs[LOSS_SCALE], graph.outputs[LOSS]
        self.gradients = {  # of the loss times the scale
            name: graph.outputs[GRADIENT + name] for name in differentiated(graph) if trains(name)
        }
        stored = graph.parameters
        self.stored = {name: stored[name] for name in self.gradients}
        self.weights = {name: node.index for name, node in self.stored.items()}
        outputs = {GRADIENT + name: index for name, index in self.gradients.items()}
        self.graph = replace(
            graph,
            nodes=_with_inputs(graph, set(self.weights.values())),
            outputs={LOSS: self.loss, **outputs},
        )

    @cached_property
    def program(self) -> Program:
        return Program(self.graph)

    @cached_property
    def values(self) -> int:
        """How many a step computes."""
        return sum(node.size for node in self.graph.nodes if node.kind is not Kind.MOVEMENT)


def differentiated(graph: Graph) -> list[str]:
    """The parameters that a step has a gradient of."""
    return [name.removeprefix(GRADIENT) for name in graph.outputs if name != LOSS]


def _with_inputs(graph: Graph, leaves: Collection[int]) -> tuple[Node, ...]:
    """These constants become inputs. Their casts keep their roles, and so their formats."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.index in leaves:
            nodes.append(
                replace(node, op="input", constant=False, attrs={"name": node.attrs["name"]})
            )
        else:
            constant = node.constant and all(nodes[arg].constant for arg in node.args)
            nodes.append(replace(node, constant=constant))
    return tuple(nodes)
