"""What is trained on what: the network, its first weights, the samples and their targets.

A step of training is one graph, so it is simulated, scaled and diagnosed like any other.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.config.file import Config
from nnprec.config.layers import Dropout, Softmax
from nnprec.config.train import TrainConfig
from nnprec.data.draws import generator
from nnprec.data.targets import load_targets
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.errors import UserError
from nnprec.frontends.job import Job
from nnprec.frontends.yaml import build_network
from nnprec.frontends.yaml.steps import flatten
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import INPUT_LAYER, Graph, Node, Role
from nnprec.graph.noise import noises_of
from nnprec.graph.primitives import Kind
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.ops import losses

# An array for each parameter, by name. Extra leading axes, here and in a batch, stack several runs.
Params = Mapping[str, Array]

_MAX_VALUES = 2**32  # in the training set, and in the graph of one step

_RUNNING = (".running_mean", ".running_var")  # as a state dict names them
_STATISTICS = (*_RUNNING, ".mean", ".std")
_UNTRAINED = (*_STATISTICS, ".constant")


@dataclass(frozen=True)
class TrainingBatch:
    inputs: Array
    targets: Array
    rows: int
    seed: int = 0  # of stochastic rounding, and of the noise that `snr` injects


class TrainingProblem:
    """Checks all that the user gave before any kernel is loaded, so that mistakes show at once."""

    def __init__(self, model: Model, config: Config, train: TrainConfig) -> None:
        self.name, self.config, self.train = model.name, config, train
        self.count, self.features = model.samples.count, model.features
        self.rows = min(train.batch_size or self.count, self.count)
        self.assumptions = [*model.assumptions]
        self.output = self._output_layer(model.graph)
        self.shape = model.graph.nodes[model.graph.inputs[INPUT_LAYER]].shape[1:]
        self.output_shape = _result_of(model.graph, self.output).shape[1:]
        if train.loss == "cross_entropy" and self.output_shape[-1] == 1:
            cause = f"cross_entropy takes a logit for each class, but '{self.output}' gives one"
            raise train.mistake("loss", cause, "two classes take 2 units")
        stored = _parameters(model.graph)
        self.layer_of = {n: node.layer for n, node in stored.items() if not n.endswith(_UNTRAINED)}
        if not self.layer_of:
            raise config.mistake("layers", "the network has no weights to train")
        self._graphs: dict[int, StepGraph] = {}
        self._check_size()

        self.layers = self.graph(self.rows).graph.layers
        # Copied, because each array that is mapped from a file holds a file descriptor.
        self.start = {name: np.array(stored[name].value) for name in self.layer_of}
        self.statistics = {n: np.array(stored[n].value) for n in stored if n.endswith(_STATISTICS)}
        if any(isinstance(step.layer, Dropout) for step in flatten(config)[0]):
            self.assumptions.append("Dropout is off, as at inference.")
        if any(name.endswith(_RUNNING) for name in self.statistics):
            self.assumptions.append("batch_norm keeps its stored statistics, as at inference.")
        with np.errstate(all="ignore"):  # values near float64's limit are the run's to report
            targets = load_targets(train, config.input, self.count, self.output_shape)
            self.targets, self.class_names = targets.values, targets.class_names
            self.assumptions += targets.assumptions
            self.inputs = self._measured(model)
            self.labels = self._labels()

    def graph(self, rows: int) -> "StepGraph":
        if rows not in self._graphs:
            self._graphs[rows] = self._build(rows)
        return self._graphs[rows]

    def batch(self, samples: Array, seed: int = 0) -> TrainingBatch:
        """The last axis of `samples` lists the batch's samples, by their place in the set."""
        targets = self.targets[samples]
        if self.targets.shape[1:] != self.output_shape:
            targets = targets[..., None] == np.arange(self.output_shape[-1])
        inputs, targets = (np.asarray(x, np.float64) for x in (self.inputs[samples], targets))
        return TrainingBatch(inputs, targets, samples.shape[-1], seed)

    @property
    def classes(self) -> int:
        return max(self.output_shape[-1], 2)

    def classify(self, outputs: Array) -> Array:
        """A single output stands for two classes, 0 and 1."""
        return outputs.argmax(-1) if outputs.shape[-1] > 1 else (outputs[..., 0] > 0.5).astype(int)

    def _labels(self) -> Array | None:
        """Each sample's class, if the targets are classes: numbered, one-hot, or 0 and 1."""
        targets = self.targets
        if targets.shape[1:] != self.output_shape:
            return targets.astype(int)
        one_hot = targets.shape[-1] == 1 or (targets.sum(-1) == 1).all()
        binary = one_hot and set(np.unique(targets)) == {0, 1}
        return self.classify(targets) if binary or self.train.loss == "cross_entropy" else None

    def _measured(self, model: Model) -> Array:
        """A training set is measured once, so its error is the same in every epoch."""
        inputs = model.samples.read(0, self.count)[INPUT_LAYER].real
        for noise in noises_of(model.graph):
            if noise.is_random:
                self.assumptions.append("Measurement noise was added to the inputs once.")
            if noise.quantizer:
                self.assumptions.append("Every run trains on the quantised inputs.")
            draws = generator(self.config.seed, "measurement noise").standard_normal(inputs.shape)
            inputs = noise.erring(inputs, draws).real
        return inputs

    def _output_layer(self, graph: Graph) -> str:
        steps, outputs = flatten(self.config)
        if len(outputs) > 1:
            raise self.config.mistake("outputs", f"training takes one output, not {len(outputs)}")
        last = next(step for step in steps if step.name == outputs[0])
        layer = last.layer
        if self.train.loss == "mse" or not isinstance(layer, Softmax) or layer.type == "logsumexp":
            return last.name
        if layer.axis not in (-1, len(_result_of(graph, last.name).shape) - 1):
            raise layer.mistake("axis", "cross_entropy takes the classes along the last axis")
        self.assumptions.append(f"cross_entropy takes the logits that go into {last.name}.")
        return last.inputs[0]

    def _check_size(self) -> None:
        if (values := self.count * int(np.prod(self.shape))) > _MAX_VALUES:
            cause = f"a training set of {values:,} values is past the limit of {_MAX_VALUES:,}"
            raise self.config.input.mistake("samples", cause, "take fewer with --samples")
        if (values := self.graph(self.rows).values) > _MAX_VALUES:
            cause = f"a step of {values:,} values is past the limit of {_MAX_VALUES:,}"
            raise self.train.mistake("batch_size", cause, "set a smaller `batch_size`")

    def _build(self, rows: int) -> "StepGraph":
        network = build_network(self.config, self.shape, rows, self.features).graph
        loss = losses.mse if self.train.loss == "mse" else losses.cross_entropy
        return _build_step(network, self.output, loss, self.layer_of)


def load_problem(job: Job, **options: object) -> TrainingProblem:
    """The options win over the keys of the `train:` block. With `targets`, there may be none."""
    if job.config.imported:
        hint = "write its layers in a YAML file, and give the weights with `weights:`"
        raise UserError(
            f"{job.config.imported} cannot be trained", place=str(job.onnx or job.place), hint=hint
        )
    if job.config.train is None and options.get("targets") is None:
        hint = "`nnprec init train-stall` prints an example"
        raise UserError("there is no `train:` block", place=job.place, hint=hint)
    train = (job.config.train or TrainConfig.empty()).with_options(**options)
    return TrainingProblem(job.model, job.config, train)


@dataclass(frozen=True, eq=False)
class StepGraph:
    """The network, its loss and its gradients, for batches of one size, with the weights among its
    inputs. The fields after `graph` are indices of its nodes.
    """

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
        return sum(node.size for node in self.graph.nodes if node.kind is not Kind.MOVEMENT)


def _build_step(
    network: Graph,
    output_layer: str,
    loss_function: Callable[[Tensor, Tensor], Tensor],
    trainable: Collection[str],
) -> StepGraph:
    builder = Builder.extending(network)
    output = builder.tensor(_result_of(network, output_layer).index)
    # The loss is a layer with the output layer's name, so the same precision rules match it.
    with builder.layer(output_layer, "loss"):
        targets = builder.emit("input", (), output.shape, name="targets")
        loss = loss_function(output, builder.cast(targets, Role.CONSTANT))
        scale = builder.scalar(1.0, "loss_scale")
        seeds = {loss.node.index: scale.broadcast_to(loss.shape)}
    weights = {name: node.index for name, node in _parameters(network).items() if name in trainable}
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


def _result_of(graph: Graph, name: str) -> Node:
    return graph.nodes[next(layer for layer in graph.layers if layer.name == name).results[0]]


def _parameters(graph: Graph) -> dict[str, Node]:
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
