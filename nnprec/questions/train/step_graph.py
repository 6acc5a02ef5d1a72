"""One graph of the network, its loss and its gradients, with the weights among its inputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from nnprec.engine.program import Program
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import INPUT_LAYER, Graph, Node, Role
from nnprec.graph.primitives import MOVEMENT
from nnprec.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class StepGraph:
    """For batches of one size. The fields after `graph` are indices of its nodes."""

    graph: Graph
    inputs: int
    targets: int
    scale: int
    output: int
    loss: int
    weights: dict[str, int]
    gradients: dict[str, int]  # of the loss times the scale

    @cached_property
    def program(self) -> Program:
        return Program(self.graph)

    @cached_property
    def values(self) -> int:
        """How many a step computes."""
        return sum(node.size for node in self.graph.nodes if node.op not in MOVEMENT)


def build_step(
    network: Graph,
    output_layer: str,
    loss_function: Callable[[Tensor, Tensor], Tensor],
    trainable: Collection[str],
) -> StepGraph:
    builder = Builder.extending(network)
    output = builder.tensor(result_of(network, output_layer).index)
    # The loss is a layer with the output layer's name, so the same precision rules match it.
    with builder.layer(output_layer, "loss"):
        targets = builder.emit("input", (), output.shape, name="targets")
        loss = loss_function(output, builder.cast(targets, Role.CONSTANT))
        scale = builder.scalar(1.0, "loss_scale")
        seeds = {loss.node.index: scale.broadcast_to(loss.shape)}
    weights = {name: node.index for name, node in parameters(network).items() if name in trainable}
    found, gradients = backward(builder, seeds, weights.values()), {}
    for name, index in weights.items():
        builder.current = network.nodes[index].layer
        gradients[name] = builder.cast(found[index], Role.RESULT)
    graph = builder.finish({"loss": loss, **gradients})
    return StepGraph(
        _with_inputs(graph, {*weights.values(), scale.node.args[0]}),
        inputs=network.inputs[INPUT_LAYER],
        targets=targets.node.index,
        scale=scale.node.args[0],
        output=output.node.index,
        loss=loss.node.index,
        weights=weights,
        gradients={name: gradient.node.index for name, gradient in gradients.items()},
    )


def result_of(graph: Graph, name: str) -> Node:
    return graph.nodes[next(layer for layer in graph.layers if layer.name == name).results[0]]


def parameters(graph: Graph) -> dict[str, Node]:
    return {node.attrs["name"]: node for node in graph.nodes if node.is_parameter}


def _with_inputs(graph: Graph, leaves: Collection[int]) -> Graph:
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
    return replace(graph, nodes=tuple(nodes))
