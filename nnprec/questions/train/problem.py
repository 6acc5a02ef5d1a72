"""What is trained on what: the network, its first weights, its batches, and for how many steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np

from nnprec.config.file import Config
from nnprec.config.train import TrainConfig
from nnprec.data.draws import generator
from nnprec.data.targets import load_targets, one_hot
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.memory import free_bytes
from nnprec.engine.model import TARGETS, Model
from nnprec.errors import UserError
from nnprec.frontends.job import Job
from nnprec.frontends.shared.step import batch_size
from nnprec.frontends.yaml import build_network
from nnprec.frontends.yaml import step as yaml_step
from nnprec.graph.nodes import INPUT_LAYER, Layer
from nnprec.graph.noise import noises_of
from nnprec.graph.passes import forward_values
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift
from nnprec.precision.keys import DECLARED
from nnprec.questions.train.step_graph import StepGraph, differentiated
from nnprec.results import LossKind

# An array for each parameter, by name. Extra leading axes, here and in a batch, stack several runs.
Params = Mapping[str, Array]

_MAX_VALUES = 2**32  # in the training set, and in the graph of one step
_COPIES = 6  # of a trained weight in float64: before and after, gradient, moments, and the first
_SAMPLED_STEPS = 20  # of a run, at which it is held against float64
_FEW_STEPS, _FEWEST_STEPS = 10, 3  # of a module, by default


@dataclass(frozen=True)
class TrainingBatch:
    given: Mapping[int, Array]  # the step's inputs, but for the weights and the loss scale
    rows: int
    seed: int = 0  # of stochastic rounding, and of the noise that `snr` injects
    runs: int = 1  # that it stacks


class TrainingProblem(ABC):
    """Checks all that the user gave before any kernel is loaded, so that mistakes show at once."""

    is_module: ClassVar[bool]  # whose few steps stand for a long run
    count: int  # of the things that batches are made of
    rows: int  # of those, in one batch
    samples: int
    batch_size: int
    loss: LossKind
    start: Params
    holders: dict[str, Layer]  # each parameter's layer or module, whose formats are its own
    chose_steps = False  # nnprec did, since the user did not say how long to train
    labels: Array | None = None  # each sample's class, if the targets are classes

    def __init__(self, model: Model, config: Config, train: TrainConfig) -> None:
        self.name, self.config, self.train = model.name, config, train
        self.assumptions = [*model.assumptions]
        self.statistics: Params = {}  # stored beside the weights, and not trained
        train.refuse_idle_keys()

    @abstractmethod
    def graph(self, rows: int) -> StepGraph: ...

    @abstractmethod
    def batch(self, samples: Array, seed: int = 0) -> TrainingBatch:
        """The last axis of `samples` lists the batch's samples, by their place in the set."""

    def with_train(self, train: TrainConfig) -> Self:
        """For keys that change neither the graph nor the batches."""
        other = copy(self)
        other.train = train
        return other

    @cached_property
    def layer_of(self) -> dict[str, str]:
        return {name: holder.name for name, holder in self.holders.items()}

    @property
    def batches(self) -> int:
        return math.ceil(self.count / self.rows)

    @property
    def batches_in_step(self) -> int:
        """That differ. A step that accumulates more goes round these again."""
        return min(self.train.accumulate_steps, self.batches)

    @property
    def steps_in_epoch(self) -> int:
        return math.ceil(self.batches / self.batches_in_step)

    @property
    def steps(self) -> int:
        return self.train.steps or self.train.epochs * self.steps_in_epoch

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_in_epoch)

    @property
    def sampled_steps(self) -> int:
        return _SAMPLED_STEPS

    @property
    def shuffles(self) -> bool:
        return self.train.shuffle and self.rows < self.count

    @property
    def step_work(self) -> float:
        return self.graph(self.rows).program.batch_work(1) * self.batches_in_step


class NetworkProblem(TrainingProblem):
    """A YAML network, which is built for batches of any size, and trained to the end."""

    is_module = False

    def __init__(self, model: Model, config: Config, train: TrainConfig) -> None:
        super().__init__(model, config, train)
        network, notes = model.graph, list[str]()
        self.count = self.samples = model.samples.count
        self.rows = self.batch_size = batch_size(train, self.count)
        self.loss, self.features = train.loss, model.features
        self.output = yaml_step.scored_layer(config, train, network, notes)
        self.shape = network.nodes[network.inputs[INPUT_LAYER]].shape[1:]
        self.output_shape = yaml_step.result_of(network, self.output).shape[1:]
        self._trainable = yaml_step.trainable(config, network)
        train.optimizer.refuse_strangers(self._trainable)
        self._graphs: dict[int, StepGraph] = {}
        self._check_size()

        stored = network.parameters
        trained = self.graph(self.rows).weights
        self.holders = {name: network.layers[stored[name].layer] for name in trained}
        # Copied, because each array that is mapped from a file holds a file descriptor.
        self.start = {name: np.array(stored[name].value) for name in trained}
        kept = (x for x in stored if x.endswith(yaml_step.STATISTICS) or x in self._trainable)
        self.statistics = {x: np.array(stored[x].value) for x in kept if x not in trained}
        self.assumptions += [*notes, *yaml_step.inference_notes(config, network)]
        with np.errstate(all="ignore"):  # values near float64's limit are the run's to report
            targets = load_targets(train, config.input, self.count, self.output_shape)
            self.targets, self.class_names = targets.values, targets.class_names
            self.assumptions += targets.assumptions
            self.inputs = self._measured(model)
            self.labels = self._labels()

    def graph(self, rows: int) -> StepGraph:
        if rows not in self._graphs:
            network = build_network(self.config, self.shape, rows, self.features).graph
            output = yaml_step.result_of(network, self.output).index
            loss = partial(yaml_step.against_targets, self.train, output)
            step = yaml_step.step_graph(network, self.output, loss, self._trainable)
            self._graphs[rows] = StepGraph(step, self.train.optimizer.trains)
        return self._graphs[rows]

    def scored(self, rows: int) -> int:
        """The node that the loss holds against the targets."""
        return yaml_step.result_of(self.graph(rows).graph, self.output).index

    def batch(self, samples: Array, seed: int = 0) -> TrainingBatch:
        targets, rows = self.targets[samples], samples.shape[-1]
        if self.targets.shape[1:] != self.output_shape:
            targets = one_hot(targets, self.output_shape)
        nodes, arrays = self.graph(rows).graph.inputs, self.inputs[samples]
        given = {nodes[INPUT_LAYER]: arrays, nodes[TARGETS]: targets}
        given = {index: np.asarray(x, np.float64) for index, x in given.items()}
        return TrainingBatch(given, rows, seed, samples.size // rows)

    @property
    def classes(self) -> int:
        return max(self.output_shape[-1], 2)

    def classify(self, outputs: Array) -> Array:
        """A single output stands for two classes, 0 and 1."""
        return outputs.argmax(-1) if outputs.shape[-1] > 1 else (outputs[..., 0] > 0.5).astype(int)

    def _labels(self) -> Array | None:
        """Classes may be numbered, one-hot, or 0 and 1."""
        targets = self.targets
        if targets.shape[1:] != self.output_shape:
            return targets.astype(int)
        is_one_hot = targets.shape[-1] == 1 or (targets.sum(-1) == 1).all()
        binary = is_one_hot and set(np.unique(targets)) == {0, 1}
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

    def _check_size(self) -> None:
        if (values := self.count * int(np.prod(self.shape))) > _MAX_VALUES:
            cause = f"a training set of {values:,} values is past the limit of {_MAX_VALUES:,}"
            raise self.config.input.mistake("samples", cause, "take fewer with --samples")
        if (values := self.graph(self.rows).values) > _MAX_VALUES:
            cause = f"a step of {values:,} values is past the limit of {_MAX_VALUES:,}"
            raise self.train.mistake("batch_size", cause, "set a smaller `batch_size`")


class ModuleProblem(TrainingProblem):
    """A PyTorch model, whose step is traced for one size of batch. So it counts whole batches."""

    is_module = True
    rows = 1

    def __init__(self, model: Model, config: Config, train: TrainConfig) -> None:
        super().__init__(model, config, train)
        assert model.step
        if train.bootstrap:
            raise train.mistake("bootstrap", "`bootstrap` needs a YAML network")
        if train.gradient.type == "snr":
            raise train.mistake("gradient", "'snr' needs a YAML network")
        train.optimizer.refuse_strangers(differentiated(model.graph))
        self._model, self._graph = model, StepGraph(model.graph, train.optimizer.trains)
        if not self._graph.weights:
            raise UserError(
                "the loss depends on none of the optimiser's parameters", place=self.name
            )
        self._check_memory()
        self.start = {name: node.value for name, node in self._graph.stored.items()}
        self.holders = self._holders()

        self.count, self.loss, self.batch_size = (
            model.evaluations,
            model.step.loss,
            model.step.batch_size,
        )
        self.chose_steps = not (train.steps or "epochs" in train.model_fields_set)
        if self.chose_steps:
            few = affordable(Allowance.TRAINING, self.step_work, _FEW_STEPS, _FEWEST_STEPS)
            self.train = train.model_copy(update={"steps": few})
        self.count = min(self.count, self.steps * self.batches_in_step)
        self.samples = self.count * self.batch_size
        if self.count < model.evaluations:
            used = f"{self.count:,} of the {model.evaluations:,}"
            self.assumptions.append(f"These steps take only the first {used} batches.")

    def graph(self, rows: int) -> StepGraph:
        return self._graph

    def batch(self, samples: Array, seed: int = 0) -> TrainingBatch:
        first = int(samples.item())
        feed = self._model.feed(range(first, first + 1))
        return TrainingBatch({index: lift(x.real)[0, ...] for index, x in feed.items()}, 1, seed)

    @property
    def batches_in_step(self) -> int:
        each = self._graph.program.batch_work(1) * _FEW_STEPS
        wanted = super().batches_in_step
        return affordable(Allowance.TRAINING, each, wanted, least=2)

    @property
    def sampled_steps(self) -> int:
        return affordable(Allowance.TRAINING_CHECKS, self.step_work, _SAMPLED_STEPS, least=2)

    @property
    def shuffles(self) -> bool:
        return super().shuffles and "shuffle" in self.train.model_fields_set

    def _check_memory(self) -> None:
        graph = self._graph.graph
        trained = sum(node.size for node in self._graph.stored.values())
        needed = 8 * (_COPIES * trained + forward_values(graph))
        if needed > (free := free_bytes()):
            cause = f"training needs about {needed / 1e9:,.1f} GB of memory"
            cause += f", and {free / 1e9:,.1f} GB are free"
            hint = "train only some blocks, with --train optimizer.parameters=GLOB"
            raise UserError(cause, place=self.name, hint=hint)

    def _holders(self) -> dict[str, Layer]:
        """Each has the type of the first kernel that computes with one of its parameters."""
        graph, stored, types = self._graph.graph, self._graph.stored, dict[str, str]()
        modules = {name: name.rpartition(".")[0] or name for name in stored}
        holds = {node.index: modules[name] for name, node in stored.items()}
        for node in graph.nodes:
            for module in [holds[arg] for arg in node.args if arg in holds]:
                if node.primitive.copies and node.op != "take":
                    holds[node.index] = module
                else:
                    types.setdefault(module, graph.layers[node.layer].type)
        holders = {}
        for name, module in modules.items():
            formats = stored[name].attrs["formats"]  # under autocast, float32
            kind = types.get(module, "")
            holders[name] = Layer(module, kind, module, formats.get(DECLARED), formats)
        return holders


def load_problem(
    job: Job, optimizer: Mapping[str, object] | None = None, **options: object
) -> TrainingProblem:
    """The options win over the keys of the `train:` block, which a PyTorch model can do without.

    `optimizer` has keys for that block's own, which count unless the user has set them.
    """
    if job.config.train is None and options.get("targets") is None and not job.model.step:
        hint = "`nnprec init train-stall` prints an example"
        raise UserError("there is no `train:` block", place=job.place, hint=hint)
    train = job.config.train or TrainConfig.empty()
    for key, value in (optimizer or {}).items():
        if key not in train.optimizer.model_fields_set:
            train = train.with_key("optimizer", "optimizer", {key: value})
    train = train.with_options(**options)
    return (ModuleProblem if job.model.step else NetworkProblem)(job.model, job.config, train)
