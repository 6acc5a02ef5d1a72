"""What is trained on what: the samples, and a graph of the network, its loss and its gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.config import Config
from nnprec.config.layers import Softmax
from nnprec.config.train import TrainConfig
from nnprec.data.draws import generator
from nnprec.data.targets import load_targets
from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.frontends.job import Job
from nnprec.frontends.yaml.network import build_network
from nnprec.frontends.yaml.steps import flatten
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import INPUT_LAYER, Graph, Node, Role
from nnprec.numerics.arrays import Array
from nnprec.ops import losses

# Arrays by parameter name. Leading axes, here and in a batch, are runs that advance together.
Weights = Mapping[str, Array]

MAX_VALUES = 2**32  # in the training set, and in the graph of one step
LOSS = "loss"  # the type of the layer that computes it

_STATISTICS = (".running_mean", ".running_var")
_UNTRAINED = {
    "dropout": "Dropout is off, as at inference.",
    "batch_norm": "batch_norm keeps its stored statistics, as at inference.",
}


@dataclass(frozen=True)
class TrainingBatch:
    inputs: Array
    targets: Array
    rows: int
    seed: int = 0  # of stochastic rounding, and of the noise that `snr` injects


@dataclass(frozen=True, eq=False)
class StepGraph:
    """For batches of one size. The fields are indices of nodes."""

    graph: Graph
    inputs: int
    targets: int
    scale: int
    output: int
    loss: int
    weights: dict[str, int]
    gradients: dict[str, int]  # times the scale

    @cached_property
    def values(self) -> int:
        """How many a step computes."""
        return sum(node.size for node in self.graph.nodes if node.op not in MOVEMENT)


class Problem:
    """Checks all that the user gave, and loads no kernel."""

    def __init__(self, model: Model, config: Config, train: TrainConfig) -> None:
        self.name, self.config, self.train = model.name, config, train
        self.count = model.samples.count
        self.rows = min(train.batch_size or self.count, self.count)
        self.assumptions = [
            text.replace("Weights were", "The first weights were").replace(", not trained", "")
            for text in model.assumptions
        ]
        self.output = self._output_layer(model.graph)
        self.shape = model.graph.nodes[model.graph.inputs[INPUT_LAYER]].shape[1:]
        self.output_shape = _result(model.graph, self.output).shape[1:]
        if train.loss == "cross_entropy" and self.output_shape[-1] == 1:
            cause = f"cross_entropy takes a logit for each class, but '{self.output}' gives one"
            raise train.mistake("loss", cause, "two classes take 2 units")
        self._graphs: dict[int, StepGraph] = {}
        self._check_size()

        step = self.graph(self.rows)
        nodes, layers = step.graph.nodes, step.graph.layers
        self.start = {name: nodes[index].value for name, index in step.weights.items()}
        self.layer_of = {name: nodes[index].layer for name, index in step.weights.items()}
        self.layers = layers
        self.statistics = {
            name: node.value
            for name, node in _parameters(model.graph).items()
            if name.endswith(_STATISTICS)
        }
        types = {layer.type for layer in layers}
        self.assumptions += [text for type, text in _UNTRAINED.items() if type in types]
        with np.errstate(all="ignore"):  # values near float64's limit are the run's to report
            targets = load_targets(train, config.input, self.count, self.output_shape)
            self.targets, self.class_names = targets.values, targets.class_names
            self.assumptions += targets.assumptions
            self.inputs = self._measured(model.samples.read(0, self.count)[INPUT_LAYER].real)
            self.labels = self._labels()

    def graph(self, rows: int) -> StepGraph:
        if rows not in self._graphs:
            self._graphs[rows] = self._build(rows)
        return self._graphs[rows]

    def batch(self, samples: Array, seed: int = 0) -> TrainingBatch:
        """`samples` holds their numbers along its last axis."""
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

    def _measured(self, inputs: Array) -> Array:
        """A training set is measured once, so its noise is the same in every epoch."""
        if not (noise := self.config.input.measurement_noise):
            return inputs
        self.assumptions.append("Measurement noise was added to the inputs once.")
        random = generator(self.config.seed, "measurement noise")
        return random.normal(inputs, noise.std_at(inputs))

    def _output_layer(self, graph: Graph) -> str:
        steps, outputs = flatten(self.config)
        if len(outputs) > 1:
            raise self.config.mistake("outputs", f"training takes one output, not {len(outputs)}")
        last = next(step for step in steps if step.name == outputs[0])
        layer = last.layer
        if self.train.loss == "mse" or not isinstance(layer, Softmax) or layer.type == "logsumexp":
            return last.name
        if layer.axis not in (-1, len(_result(graph, last.name).shape) - 1):
            raise layer.mistake("axis", "cross_entropy takes the classes along the last axis")
        self.assumptions.append(f"cross_entropy takes the logits that go into {last.name}.")
        return last.inputs[0]

    def _check_size(self) -> None:
        if (values := self.count * int(np.prod(self.shape))) > MAX_VALUES:
            cause = f"a training set of {values:,} values is past the limit of {MAX_VALUES:,}"
            raise self.config.input.mistake("samples", cause, "take fewer with --samples")
        if (values := self.graph(self.rows).values) > MAX_VALUES:
            cause = f"a step of {values:,} values is past the limit of {MAX_VALUES:,}"
            raise self.train.mistake("batch_size", cause, "set a smaller `batch_size`")

    def _build(self, rows: int) -> StepGraph:
        quiet = self.config.input.model_copy(update={"noise": None})
        config = self.config.model_copy(update={"input": quiet})
        network = build_network(config, self.shape, rows).graph
        builder = Builder.extending(network)
        output = builder.tensor(_result(network, self.output).index)
        # Under the output layer's name, the loss takes that layer's precision.
        with builder.layer(self.output, LOSS):
            targets = builder.emit("input", (), output.shape)
            function = losses.mse if self.train.loss == "mse" else losses.cross_entropy
            loss = function(output, builder.cast(targets, Role.CONSTANT))
            scale = builder.scalar(1.0, "loss_scale")
            seeds = {loss.node.index: scale.broadcast_to(loss.shape)}
        trainable = {
            name: node
            for name, node in _parameters(network).items()
            if not name.endswith((*_STATISTICS, ".constant"))
        }
        if not trainable:
            raise self.config.mistake("layers", "the network has no weights to train")
        weights = {name: node.index for name, node in trainable.items()}
        found, gradients = backward(builder, seeds, weights.values()), {}
        for name, node in trainable.items():
            builder.current = node.layer
            gradients[name] = builder.cast(found[node.index], Role.RESULT).node.index
        return StepGraph(
            builder.finish({LOSS: loss}),
            inputs=network.inputs[INPUT_LAYER],
            targets=targets.node.index,
            scale=scale.node.args[0],
            output=output.node.index,
            loss=loss.node.index,
            weights=weights,
            gradients=gradients,
        )


def load_problem(job: Job, **options: object) -> Problem:
    """The options win over the keys of the `train:` block. With `targets`, there may be none."""
    if job.onnx:
        hint = "write its layers in a YAML file, and give the weights with `weights:`"
        raise UserError("an ONNX model cannot be trained", place=str(job.onnx), hint=hint)
    if job.config.train is None and options.get("targets") is None:
        hint = "`nnprec init train-stall` prints an example"
        raise UserError("there is no `train:` block", place=job.place, hint=hint)
    train = (job.config.train or TrainConfig.model_validate({})).with_options(**options)
    return Problem(job.model, job.config, train)


def _result(graph: Graph, name: str) -> Node:
    return graph.nodes[next(layer for layer in graph.layers if layer.name == name).results[0]]


def _parameters(graph: Graph) -> dict[str, Node]:
    return {node.attrs["name"]: node for node in graph.nodes if node.is_parameter}
