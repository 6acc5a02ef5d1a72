"""A problem's loss and gradient, as one precision computes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.diagnose.ranges import without_floor
from nnprec.engine.constants import Constants
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation, Step
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import Stream, gaussian, stream_key
from nnprec.numerics.float64 import lift
from nnprec.numerics.formats import FLOAT32, parse_format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table, build_table, resolve_layers
from nnprec.questions.train.problem import NetworkProblem, Params, TrainingBatch, TrainingProblem
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner

VALUES_AT_ONCE = 2**22  # the most that stacked batches, probes or runs may compute together

_IN_FLOAT64 = Precision({"dtype": FLOAT64.name})


@dataclass(frozen=True)
class Score:
    """On the whole training set, in float64: of a network's outputs, or a module's weights."""

    loss: Array
    classes: Array | None = None  # the network's pick for each sample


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
        graph, holders = problem.graph(problem.rows).graph, problem.holders
        with_holders = replace(graph, layers=(*graph.layers, *holders.values()))
        layers = resolve_layers(with_holders, precision or _IN_FLOAT64)
        self.keys = dict(zip(holders, layers[len(graph.layers) :], strict=True))
        self.storage = {name: keys.storing(keys.storage) for name, keys in self.keys.items()}
        self.master = self.roundings(problem.train.master_weights)
        self.sums = self.roundings(problem.train.gradient_dtype)  # of gradients, over batches
        self.float64: Objective = Objective(problem) if precision else self
        self._simulations: dict[int, Simulation] = {}

    @property
    def is_dynamic(self) -> bool:
        """Whether the loss scale follows the gradients. float64 needs none."""
        return self.precision is not None and self.problem.train.loss_scale == "dynamic"

    def roundings(self, format: str) -> dict[str, Rounding]:
        """Of an array in this format beside each parameter. In float64, none is narrower."""
        own = None if format == "storage" or not self.precision else parse_format(format)
        return {name: keys.computing(own or keys.storage) for name, keys in self.keys.items()}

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
            **batch.given,
            **{index: weights[name] for name, index in step.weights.items()},
            step.scale: np.asarray(scale, np.float64),
        }

    def loss(self, weights: Params, batch: TrainingBatch) -> Array:
        return self._loss(self.feed(weights, batch), batch)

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
        if not isinstance(problem, NetworkProblem):
            # In a few steps the loss may fall by less than a narrow forward pass could show.
            each = (problem.batch(np.array([i])) for i in range(problem.count))
            return Score(np.mean([self.float64.loss(weights, batch) for batch in each], 0))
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
            scored = problem.scored(batch.rows)
            output = self._value(scored, self.feed(weights, batch), batch)
            losses = self.float64._loss({**batch.given, scored: output}, batch)
            loss += (losses * (batch.rows / problem.count)).sum(0)
            classes.extend(problem.classify(output))
        return Score(loss, None if problem.labels is None else np.concatenate(classes, len(runs)))

    def _loss(self, given: dict[int, Array], batch: TrainingBatch) -> Array:
        step = self.problem.graph(batch.rows)
        loss = lift(self._value(step.loss, given, batch))
        return loss.reshape(loss.shape[: loss.ndim - len(step.graph.nodes[step.loss].shape)])

    def _value(self, index: int, given: dict[int, Array], batch: TrainingBatch) -> Array:
        return self.simulation(batch.rows).compute(given, [index], batch.seed)[index]

    def _noise_reaction(self, weights: Params, batch: TrainingBatch, scale: float) -> Params:
        """The mean of z (L(w + std z) - L(w - std z)) / (2 std), over standard normal z."""
        probes, std = self.problem.train.gradient.probes, self.problem.train.gradient.std
        at_once = max(1, VALUES_AT_ONCE // (self.problem.graph(batch.rows).values * batch.runs))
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
        name: rounded(array, roundings[name], stream_key(seed, number))
        for number, (name, array) in enumerate(arrays.items())
    }


def rounded(values: Array, rounding: Rounding, seed: int) -> Array:
    """In float32 if that holds the format, to spare memory."""
    narrow = FLOAT32.holds(rounding.format) and not rounding.format.fixed
    return round_array(values, rounding, Stream(seed), np.float32 if narrow else np.float64)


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
