"""A problem's loss and gradient, as one precision computes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.diagnose.ranges import without_floor
from nnprec.engine.constants import Constants
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation, Step
from nnprec.errors import UserError
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import Stream, gaussian, stream_key
from nnprec.numerics.float64 import lift
from nnprec.numerics.formats import INT32, parse_format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table, build_table, resolve_layers
from nnprec.questions.train.problem import Params, TrainingBatch, TrainingProblem
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner

VALUES_AT_ONCE = 2**22  # the most that stacked batches, probes or runs may compute together

_IN_FLOAT64 = Precision({"dtype": FLOAT64.name})


@dataclass(frozen=True)
class Score:
    """On the whole training set: the precision's own outputs, judged in float64."""

    loss: Array
    classes: Array | None  # the network's pick for each sample


class Objective:
    """With no precision it is plain float64. Without `underflow`, formats have no least value."""

    def __init__(
        self,
        problem: TrainingProblem,
        precision: Precision | None = None,
        loss_scale: float = 1.0,
        underflow: bool = True,
    ) -> None:
        self.problem, self.precision, self.loss_scale = problem, precision, loss_scale
        self.underflow = underflow
        graph = problem.graph(problem.rows).graph
        self.keys = resolve_layers(graph, precision or _IN_FLOAT64)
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
        self._simulations: dict[int, Simulation] = {}

    def held(self, weights: Params, seed: int) -> dict[str, Array]:
        """Any weights, in the format that the optimiser holds them in."""
        return _rounded(weights, self.master, seed)

    def simulation(self, rows: int) -> Simulation:
        if rows not in self._simulations:
            step = self.problem.graph(rows)
            held = {index: self.master[name] for name, index in step.weights.items()}
            simulation = simulation_of(step.program, self.precision, held)
            if not self.underflow:
                rules = {i: without_floor(rule) for i, rule in simulation.table.rules.items()}
                simulation = replace(simulation, table=replace(simulation.table, rules=rules))
            self._simulations[rows] = simulation
        return self._simulations[rows]

    def feed(self, weights: Params, batch: TrainingBatch, scale: float = 1.0) -> dict[int, Array]:
        step = self.problem.graph(batch.rows)
        return {
            **{index: weights[name] for name, index in step.weights.items()},
            step.inputs: batch.inputs,
            step.targets: batch.targets,
            step.scale: np.asarray(scale, np.float64),
        }

    def loss(self, weights: Params, batch: TrainingBatch) -> Array:
        loss = self.problem.graph(batch.rows).loss
        return lift(self._value(loss, self.feed(weights, batch), batch)[..., 0])

    def gradient(self, weights: Params, batch: TrainingBatch, scale: float) -> Params:
        """Of the loss times `scale`, in each layer's storage format."""
        if self.problem.train.gradient.type == "snr":
            return self._noise_reaction(weights, batch, scale)
        gradients, feed = self.problem.graph(batch.rows).gradients, self.feed(weights, batch, scale)
        values = self.simulation(batch.rows).compute(feed, gradients.values(), batch.seed)
        return {name: values[index] for name, index in gradients.items()}

    def score(self, weights: Params, runs: tuple[int, ...] = ()) -> Score:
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
            output = self._value(step.output, self.feed(weights, batch), batch)
            given = {step.output: output, step.targets: batch.targets}
            losses = self.float64._value(step.loss, given, batch)
            loss += (losses[..., 0] * (batch.rows / problem.count)).sum(0)
            classes.extend(problem.classify(output))
        return Score(loss, None if problem.labels is None else np.concatenate(classes, len(runs)))

    def _value(self, index: int, given: dict[int, Array], batch: TrainingBatch) -> Array:
        return self.simulation(batch.rows).compute(given, [index], batch.seed)[index]

    def _noise_reaction(self, weights: Params, batch: TrainingBatch, scale: float) -> Params:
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


def _rounded(arrays: Params, roundings: dict[str, Rounding], seed: int) -> dict[str, Array]:
    return {
        name: round_array(array, roundings[name], Stream(stream_key(seed, number)))
        for number, (name, array) in enumerate(arrays.items())
    }


class _PlainFloat64(Simulation):
    """Runs the reference's arithmetic, which follows no rule of a table."""

    @cached_property
    def constants(self) -> Constants:
        return ReferenceRunner(self.program, FLOAT64).constants

    def step_from(self, first: int) -> Step:
        return FLOAT64.step


def simulation_of(
    program: Program, precision: Precision | None, held: Mapping[int, Rounding]
) -> Simulation:
    """With no precision, in plain float64. `held` says how inputs were already rounded."""
    graph = program.graph
    if precision is None:
        table = Table(graph, _IN_FLOAT64, resolve_layers(graph, _IN_FLOAT64))
        return _PlainFloat64(program, table, 0)
    # Weights and gradients change in size as they train, so static scales would soon be wrong.
    return Simulation(program, build_table(graph, precision, dynamic=True, held=held), 0)
