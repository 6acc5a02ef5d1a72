"""A YAML network's training step: its graph, with a loss and a backward pass after it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from nnprec.config.file import Config
from nnprec.config.layers import Dropout, Softmax
from nnprec.config.train import TrainConfig
from nnprec.data.targets import load_targets, one_hot
from nnprec.engine.model import GRADIENT, LOSS, LOSS_SCALE, TARGETS, Model
from nnprec.frontends.shared.step import as_step, batch_size, projection, training_step
from nnprec.frontends.yaml import build_network
from nnprec.frontends.yaml.steps import flatten
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import (
    GRADIENT_LAYER,
    INPUT_LAYER,
    Graph,
    Layer,
    Node,
    Role,
    Trait,
    unused_name,
)
from nnprec.graph.noise import noises_of
from nnprec.graph.tensor import Tensor
from nnprec.ops import losses

_RUNNING = (".running_mean", ".running_var")  # as a state dict names them
STATISTICS = (*_RUNNING, ".mean", ".std")
_UNTRAINED = (*STATISTICS, ".constant")

Loss = Callable[[Builder], Tensor]  # records it in the builder's current layer


def load_step(model: Model, config: Config) -> Model:
    """`model` is the network alone, for one sample."""
    train, count = config.train or TrainConfig.empty(), model.samples.count
    shape, rows = model.graph.nodes[model.graph.inputs[INPUT_LAYER]].shape, batch_size(train, count)
    noise = next(iter(noises_of(model.graph)), None)
    network = build_network(config, shape[1:], rows, model.features, noise).graph
    notes, targets = inference_notes(config, network), None
    if train.targets.data is None:
        last = network.layers[network.nodes[max(network.outputs.values())].layer].name
        loss: Loss = partial(_projected, network.outputs, config.seed)
    else:
        last = scored_layer(config, train, network, notes)
        output = result_of(network, last)
        targets = load_targets(train, config.input, count, output.shape[1:])
        if targets.values.shape[1:] != output.shape[1:]:
            targets = replace(targets, values=one_hot(targets.values, output.shape))
        loss = partial(against_targets, train, output.index)
    graph = step_graph(network, last, loss, trainable(config, network))
    step = training_step(train, train.loss if targets else "projection", rows)
    model = replace(model, assumptions=(*model.assumptions, *notes))
    return as_step(model, _with_backward_layers(graph), step, targets)


def trainable(config: Config, network: Graph) -> list[str]:
    if names := [name for name in network.parameters if not name.endswith(_UNTRAINED)]:
        return names
    raise config.mistake("layers", "the network has no weights to train")


def result_of(graph: Graph, layer: str) -> Node:
    return graph.nodes[next(each for each in graph.layers if each.name == layer).results[0]]


def inference_notes(config: Config, network: Graph) -> list[str]:
    notes = []
    if any(isinstance(step.layer, Dropout) for step in flatten(config)[0]):
        notes.append("Dropout is off, as at inference.")
    if any(name.endswith(_RUNNING) for name in network.parameters):
        notes.append("batch_norm keeps its stored statistics, as at inference.")
    return notes


def scored_layer(config: Config, train: TrainConfig, network: Graph, notes: list[str]) -> str:
    """The layer whose result is held against the targets. Adds to `notes` if that is no output."""
    steps, outputs = flatten(config)
    if len(outputs) > 1:
        raise config.mistake("outputs", f"training takes one output, not {len(outputs)}")
    last = next(step for step in steps if step.name == outputs[0])
    layer, name = last.layer, last.name
    if train.loss == "mse":
        return name
    if isinstance(layer, Softmax) and layer.type != "logsumexp":
        if layer.axis not in (-1, len(result_of(network, name).shape) - 1):
            raise layer.mistake("axis", "cross_entropy takes the classes along the last axis")
        notes.append(f"cross_entropy takes the logits that go into {name}.")
        name = last.inputs[0]
    if result_of(network, name).shape[-1] == 1:
        cause = f"cross_entropy takes a logit for each class, but '{name}' gives one"
        raise train.mistake("loss", cause, "two classes take 2 units")
    return name


def against_targets(train: TrainConfig, output: int, builder: Builder) -> Tensor:
    """The targets have the output's shape, so classes are one-hot."""
    y = builder.tensor(output)
    targets = builder.cast(builder.given(TARGETS, y.shape), Role.CONSTANT)
    return (losses.mse if train.loss == "mse" else losses.cross_entropy)(y, targets)


def _projected(outputs: Mapping[str, int], seed: int, builder: Builder) -> Tensor:
    totals = []
    for name, index in outputs.items():
        y = builder.tensor(index)
        direction = builder.cast(builder.literal(projection(seed, name, y.shape)), Role.CONSTANT)
        totals.append((y * direction).reshape(-1).sum())
    return sum(totals[1:], totals[0])


def step_graph(network: Graph, last: str, loss: Loss, trained: Collection[str]) -> Graph:
    """Each step of the backward pass is in the layer that it differentiates.

    The loss is a layer with the name of the `last` one, so the same precision rules match it.
    """
    builder = Builder.extending(network)
    with builder.layer(last, LOSS):
        total = loss(builder)
        scale = builder.cast(builder.given(LOSS_SCALE, ()), Role.CONSTANT)
        seeds = {total.node.index: scale.broadcast_to(total.shape)}
    weights = {name: node for name, node in network.parameters.items() if name in trained}
    found, outputs = backward(builder, seeds, [x.index for x in weights.values()]), {LOSS: total}
    for name, node in weights.items():
        if node.index in found:
            builder.current = node.layer
            stored = builder.cast(found[node.index], Role.RESULT)
            outputs[GRADIENT + name] = builder.mark(stored, Trait.GRADIENT)
    return builder.finish(outputs)


def _with_backward_layers(graph: Graph) -> Graph:
    """The loss, each layer's backward steps and each gradient get a row of their own.

    They are in a module with the layer's name, so that its precision rules still match them.
    """
    *layers, scored = graph.layers
    loss, taken = graph.outputs[LOSS], {layer.name for layer in layers}
    layers.append(Layer(unused_name(LOSS, taken), LOSS, scored.name, results=[loss]))
    forward = [*layers]
    gradients = {index: name for name, index in graph.outputs.items() if name != LOSS}
    nodes, numbers = [*graph.nodes[: loss + 1]], dict[str, int]()
    for node in graph.nodes[loss + 1 :]:
        own, module = forward[node.layer], graph.layers[node.layer].name
        name = unused_name(gradients.get(node.index, f"{own.name}/backward"), taken)
        if name not in numbers:
            numbers[name] = len(layers)
            kind = GRADIENT_LAYER if node.index in gradients else f"{own.type}_backward"
            layers.append(Layer(name, kind, module, backward=True))
        if node.role == Role.RESULT:
            layers[numbers[name]].results.append(node.index)
        nodes.append(replace(node, layer=numbers[name]))
    for layer in layers:  # the first has no gradient to pass back
        if layer.backward and not layer.results:
            layer.part_of = next(x.name for x in layers if x.results and x.module == layer.module)
    return replace(graph, nodes=tuple(nodes), layers=tuple(layers))
