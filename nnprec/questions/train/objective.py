"""A problem's loss and gradient, as one precision computes them."""

from dataclasses import dataclass, replace

import numpy as np

from nnprec.errors import UserError
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import Stream, gaussian, stream_key
from nnprec.numerics.float64 import lift
from nnprec.numerics.formats import FLOAT64, INT32, parse_format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Precision
from nnprec.precision.table import resolve_layers
from nnprec.questions.train.problem import Problem, TrainingBatch, Weights
from nnprec.questions.train.runner import Runner, Values, stand_in

VALUES_AT_ONCE = 2**22  # that evaluations side by side may compute


@dataclass(frozen=True)
class Score:
    """On the whole training set: the precision's own outputs, judged in float64."""

    loss: Array
    classes: Array | None  # that the network picks for each sample


class Objective:
    """With no precision it computes in plain float64."""

    def __init__(
        self,
        problem: Problem,
        precision: Precision | None = None,
        loss_scale: float = 1.0,
        underflow: bool = True,
    ) -> None:
        self.problem, self.precision, self.loss_scale = problem, precision, loss_scale
        self.underflow = underflow
        graph = problem.graph(problem.rows).graph
        self.keys = resolve_layers(graph, precision or Precision({"dtype": FLOAT64.name}))
        master = problem.train.master_weights if precision else "storage"
        self.storage: dict[str, Rounding] = {}
        self.master: dict[str, Rounding] = {}
        for name, layer in problem.layer_of.items():
            keys = self.keys[layer]
            self.storage[name] = keys.storing(keys.storage)
            self.master[name] = keys.computing(
                keys.storage if master == "storage" else parse_format(master)
            )
        if precision and any(keys.dot_accumulate == INT32 for keys in self.keys):
            cause = f"{precision.dtype} cannot be trained with exact integer sums"
            raise UserError(cause, hint="--set accumulate=float32 trains on its rounded operands")
        self.float64: Objective = Objective(problem) if precision else self
        self._runners: dict[int, Runner] = {}

    def held(self, weights: Weights, seed: int) -> dict[str, Array]:
        """Any weights, in the format that the optimiser holds them in."""
        return _rounded(weights, self.master, seed)

    def runner(self, rows: int) -> Runner:
        if rows not in self._runners:
            step = self.problem.graph(rows)
            nodes = list(step.graph.nodes)
            for name, index in step.weights.items():
                value = stand_in(self.master[name].format, nodes[index].shape)
                nodes[index] = replace(nodes[index], attrs={"name": name, "value": value})
            graph = replace(step.graph, nodes=tuple(nodes))
            self._runners[rows] = Runner(graph, self.precision, self.underflow)
        return self._runners[rows]

    def loss(self, weights: Weights, batch: TrainingBatch) -> Array:
        loss = self.problem.graph(batch.rows).loss
        values = self.runner(batch.rows).run(self._feed(weights, batch), [loss], batch.seed)
        return lift(values[loss][..., 0])

    def gradient(self, weights: Weights, batch: TrainingBatch, scale: float) -> Weights:
        """Of the loss times `scale`, in each layer's storage format."""
        if self.problem.train.gradient.type == "snr":
            return self._noise_reaction(weights, batch, scale)
        values = self.backpropagate(weights, batch, scale)
        return {name: values[i] for name, i in self.problem.graph(batch.rows).gradients.items()}

    def backpropagate(
        self, weights: Weights, batch: TrainingBatch, scale: float, keep_all: bool = False
    ) -> Values:
        step = self.problem.graph(batch.rows)
        given = self._feed(weights, batch) | {step.scale: np.asarray(scale)}
        return self.runner(batch.rows).run(given, step.gradients.values(), batch.seed, keep_all)

    def score(self, weights: Weights, runs: tuple[int, ...] = ()) -> Score:
        """`runs` is the shape of the weights' leading axes."""
        problem = self.problem
        whole = problem.count - problem.count % problem.rows
        batches = np.arange(whole).reshape(-1, *(1,) * len(runs), problem.rows)
        at_once = max(
            1, VALUES_AT_ONCE // (problem.graph(problem.rows).values * int(np.prod(runs)))
        )
        groups = [batches[i : i + at_once] for i in range(0, len(batches), at_once)]
        if whole < problem.count:
            groups.append(np.arange(whole, problem.count).reshape(*batches[:1].shape[:-1], -1))
        loss = np.zeros(runs)
        classes: list[Array] = []
        for number, samples in enumerate(groups):
            batch = problem.batch(samples, stream_key(problem.config.seed, number))
            step = problem.graph(batch.rows)
            values = self.runner(batch.rows).run(
                self._feed(weights, batch), [step.output], batch.seed
            )
            given = {step.output: values[step.output], step.targets: batch.targets}
            losses = self.float64.runner(batch.rows).run(given, [step.loss], 0)[step.loss]
            loss += (losses[..., 0] * (batch.rows / problem.count)).sum(0)
            classes.extend(problem.classify(values[step.output]))
        return Score(loss, None if problem.labels is None else np.concatenate(classes, len(runs)))

    def _feed(self, weights: Weights, batch: TrainingBatch) -> Values:
        step = self.problem.graph(batch.rows)
        feed = {index: weights[name] for name, index in step.weights.items()}
        return feed | {step.inputs: batch.inputs, step.targets: batch.targets}

    def _noise_reaction(self, weights: Weights, batch: TrainingBatch, scale: float) -> Weights:
        """The mean of z (L(w + std z) - L(w - std z)) / (2 std), over standard normal z."""
        probes, std = self.problem.train.gradient.probes, self.problem.train.gradient.std
        runs = batch.inputs.size // (batch.rows * int(np.prod(self.problem.shape)))
        at_once = max(1, VALUES_AT_ONCE // (self.problem.graph(batch.rows).values * runs))
        totals = {name: np.zeros(value.shape) for name, value in weights.items()}
        for first in range(0, probes, at_once):
            count, seed = min(at_once, probes - first), stream_key(batch.seed, first)
            noise = {
                name: gaussian(Stream(stream_key(seed, number, 0)), (count, *value.shape))
                for number, (name, value) in enumerate(weights.items())
            }
            above, below = (
                self.loss(
                    self.held({n: weights[n] + by * z for n, z in noise.items()}, seed), batch
                )
                for by in (std, -std)
            )
            for name, z in noise.items():
                totals[name] += (z.T * (above - below).T).T.sum(0)
        means = {name: total * (scale / (2 * std * probes)) for name, total in totals.items()}
        return _rounded(means, self.storage, batch.seed)


def _rounded(arrays: Weights, roundings: dict[str, Rounding], seed: int) -> dict[str, Array]:
    return {
        name: round_array(array, roundings[name], Stream(stream_key(seed, number)))
        for number, (name, array) in enumerate(arrays.items())
    }
