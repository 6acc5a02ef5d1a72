"""What becomes of the gradients between the backward pass and the optimiser: their sum over
batches or ranks, and their clipping.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.numerics.float64 import lift
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.norms import norms
from nnprec.numerics.rules import Rounding
from nnprec.questions.train.objective import Objective, rounded
from nnprec.questions.train.problem import Params, TrainingBatch, TrainingProblem
from nnprec.questions.train.tallies import ErrorNorms, norm

_ADDITION_WORK = 30  # of adding and rounding one value, in terms of a dot product
_FEWEST_FOLLOWED = 256  # of a parameter's values
_NORM_EPS = 1e-6  # that clip_grad_norm_ adds to the norm


@dataclass(frozen=True)
class Summed:
    gradient: Params  # times the loss scale
    # Of the values that were followed through every addition. The size is the true sum's or, if
    # the terms cancel, what it would be if they were unrelated.
    errors: Mapping[str, ErrorNorms] = field(default_factory=dict)


def mean_gradient(
    problem: TrainingProblem,
    batches: Sequence[TrainingBatch],
    gradient: Callable[[TrainingBatch], Params],
) -> Params:
    """The exact sum of a step's terms. The batches take turns until there are enough."""
    terms = problem.train.accumulate_steps
    if terms == 1:
        return gradient(batches[0])
    totals: dict[str, Array] = {}
    for turn, batch in enumerate(batches):
        times = len(range(turn, terms, len(batches)))
        for name, term in gradient(batch).items():
            totals[name] = totals.get(name, 0.0) + times * lift(term)
    return totals


def followed_share(problem: TrainingProblem) -> float:
    """Of the gradient's values, those that go through every addition. The rest round only once."""
    values = sum(value.size for value in problem.start.values())
    each = _ADDITION_WORK * problem.train.accumulate_steps
    return affordable(Allowance.ACCUMULATION, each, values) / values


def summed(
    objective: Objective, weights: Params, batches: Sequence[TrainingBatch], scale: float
) -> Summed:
    """As `(loss / K).backward()` adds to `.grad` K times, or as a ring of K ranks adds them up."""
    problem, train = objective.problem, objective.problem.train
    count = train.accumulate_steps

    def term(batch: TrainingBatch) -> Params:
        return objective.gradient(weights, batch, scale / count)

    if not objective.precision or (count == 1 and train.gradient_dtype == "storage"):
        return Summed(mean_gradient(problem, batches, term))

    share, seed = followed_share(problem), batches[0].seed
    places = {name: _spread(value.size, share) for name, value in weights.items()}
    followed = defaultdict[str, list[Array]](list)

    def noted_term(batch: TrainingBatch) -> Params:
        gradient = term(batch)
        for name, value in gradient.items():
            followed[name].append(value.flat[places[name]])
        return gradient

    exact = dict(mean_gradient(problem, batches, noted_term))
    sums = _in_turn(followed, objective.sums, count, seed)
    gradient, errors = {}, {}
    for number, name in enumerate(weights):
        whole, key = exact.pop(name), stream_key(seed, count, number)
        true = lift(whole.flat[places[name]])
        apart = math.sqrt(count / len(batches)) * norm(*followed[name])
        errors[name] = ErrorNorms(norm(sums[name] - true), max(norm(true), apart))
        total = np.array(rounded(whole, objective.sums[name], key))
        total.flat[places[name]] = sums[name]
        gradient[name] = rounded(total, objective.master[name], key)
    return Summed(gradient, errors)


def _spread(size: int, share: float) -> Array | slice:
    count = max(math.ceil(size * share), _FEWEST_FOLLOWED)
    return slice(None) if count >= size else np.linspace(0, size - 1, count).astype(int)


def _in_turn(
    terms: Mapping[str, Sequence[Array]], roundings: Mapping[str, Rounding], count: int, seed: int
) -> dict[str, Array]:
    """All the parameters of one format are added up together, since `count` may be large."""
    sums: dict[str, Array] = {}
    for rounding in dict.fromkeys(roundings.values()):
        names = [name for name in terms if roundings[name] == rounding]
        joined = [
            rounded(np.concatenate(parts), rounding, stream_key(seed, 0, turn))
            for turn, parts in enumerate(zip(*(terms[name] for name in names), strict=True))
        ]
        total = joined[0]
        for turn in range(1, count):
            exact = np.add(total, joined[turn % len(joined)], dtype=np.float64)
            total = rounded(exact, rounding, stream_key(seed, 1, turn))
        ends = np.cumsum([len(terms[name][0]) for name in names])
        sums |= dict(zip(names, np.split(total, ends[:-1]), strict=True))
    return sums


@dataclass(frozen=True)
class Clipped:
    gradient: Params  # with no loss scale
    norm: Array  # as it was computed
    true_norms: Params  # of each parameter's


def clipped(objective: Objective, gradient: Params, scale: float, seed: int) -> Clipped:
    """As `clip_grad_norm_`, on the gradients that the optimiser reads: each result is stored."""
    problem, master = objective.problem, objective.master
    limit, widest = problem.train.max_grad_norm, max(master.values(), key=lambda x: x.format.bits)
    assert limit

    def store(values: Array, rounding: Rounding = widest) -> Array:
        return rounded(np.asarray(values), rounding, seed)

    def store_norm(size: Array, rounding: Rounding) -> Array:
        """Its squares are added up in float32, unless that is too narrow for the format."""
        overflows = FLOAT32.holds(rounding.format) and size > math.sqrt(FLOAT32.largest)
        return lift(store(np.where(overflows, math.inf, size), rounding))

    if scale != 1:
        gradient = {name: store(lift(x) / scale, master[name]) for name, x in gradient.items()}
    true_norms = {}
    for name, value in gradient.items():
        runs = value.shape[: value.ndim - problem.start[name].ndim]
        true_norms[name] = norms(value, math.prod(runs)).reshape(runs)
    parts = [store_norm(each, master[name]) for name, each in true_norms.items()]
    whole = store_norm(np.hypot.reduce(parts), widest)
    reciprocal = store(1 / lift(store(whole + _NORM_EPS)))  # PyTorch's number / tensor
    factor = lift(store(lift(reciprocal) * limit))
    if not (factor >= 1).all():
        factor = np.minimum(factor, 1.0)
        gradient = {
            name: store((lift(x).T * factor.T).T, master[name]) for name, x in gradient.items()
        }
    return Clipped(gradient, whole, true_norms)
