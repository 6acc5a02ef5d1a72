"""Bootstrap training, after Dupret and Koda: train on resamples, and judge on the original set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnprec.config import train
from nnprec.config.section import shown
from nnprec.data.draws import generator
from nnprec.errors import UserError, nearest
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.questions.train.loop import steps
from nnprec.questions.train.objective import VALUES_AT_ONCE, Objective
from nnprec.questions.train.optimizers import make_optimizer
from nnprec.questions.train.problem import NetworkProblem, TrainingProblem
from nnprec.questions.train.results import Difference, ReplicateMean, Resampling, TrainingRun


@dataclass(frozen=True)
class Sampling:
    """A way to resample the training set, with replacement and at its own size."""

    problem: NetworkProblem
    proportions: tuple[float, ...] | None = None

    def draw(self, replicate: int) -> Array:
        problem = self.problem
        random = generator(problem.config.seed, f"bootstrap {self.proportions}", replicate)
        if self.proportions is None:
            return random.integers(problem.count, size=problem.count)
        assert problem.labels is not None
        ends = np.rint(np.cumsum(self.proportions) * problem.count).astype(int)
        parts = [
            random.choice(np.flatnonzero(problem.labels == label), count)
            for label, count in enumerate(np.diff(ends, prepend=0))
        ]
        return random.permutation(np.concatenate(parts))


def samplings(problem: TrainingProblem) -> list[Sampling]:
    """The set as it is, and then with each of the user's class shares."""
    if not (config := problem.train.bootstrap) or not isinstance(problem, NetworkProblem):
        return []
    found = [Sampling(problem)]
    for given in config.proportions:
        if problem.labels is None or problem.labels.ndim > 1:
            raise config.mistake(
                "proportions", "`proportions` needs targets with one class for each sample"
            )
        present = np.bincount(problem.labels, minlength=problem.classes) > 0
        shares = _shares(config, given, present, problem.class_names)
        found.append(Sampling(problem, tuple((shares / shares.sum()).tolist())))
    return found


def _shares(
    config: train.Bootstrap, given: train.Sampling, present: Array, names: Sequence[str]
) -> Array:
    """A weight for each class. They need not add up to 1."""

    def mistake(cause: str, hint: str | None = None) -> UserError:
        return config.mistake("proportions", f"`proportions` {cause}", hint)

    if isinstance(given, Mapping):
        classes = [*map(str, range(len(present)))]
        numbers = dict(zip(names, classes, strict=False))
        given = {numbers.get(key, key): share for key, share in given.items()}
        if strangers := [name for name in given if name not in classes]:
            hint = f"classes are numbered from 0 to {classes[-1]}"
            hint = nearest(strangers[0], names) or hint
            raise mistake(f"names {shown(strangers[0])}, which is no class", hint)
        if missing := [str(label) for label in np.flatnonzero(present) if str(label) not in given]:
            raise mistake(f"has no share for class {missing[0]}", "a share of 0 leaves it out")
        given = tuple(given.get(name, 0.0) for name in classes)
    shares = np.array(present if given == "balanced" else given, float)
    if len(shares) != len(present):
        raise mistake(f"needs a share for each of {len(present)} classes, not {len(shares)}")
    if not shares.any():
        raise mistake("needs a share above 0")
    if (absent := np.flatnonzero((shares > 0) & ~present)).size:
        raise mistake(f"has a share for class {absent[0]}, but no sample is of that class")
    return shares


def resample(
    objective: Objective, sampling: Sampling, progress: Callable[[int, int], None]
) -> Resampling:
    """Every replicate starts from the same weights. Small ones advance side by side."""
    problem = sampling.problem
    assert problem.train.bootstrap
    replicates, length = problem.train.bootstrap.replicates, problem.steps
    at_once = max(1, VALUES_AT_ONCE // (problem.graph(problem.rows).values + problem.count))
    if problem.train.optimizer.type == "conjugate_gradient" or objective.is_dynamic:
        at_once = 1  # each has its own line search, or its own scale
    losses: list[float] = []
    correct: list[Array] = []
    for first in range(0, replicates, at_once):
        samples = np.stack([*map(sampling.draw, range(replicates)[first : first + at_once])])
        for step in steps(
            make_optimizer(objective), samples, stream_key(problem.config.seed, first)
        ):
            progress(first * length + step.number * len(samples), replicates * length)
        score = objective.score(step.update.weights, (len(samples),))
        sound = np.isfinite(score.loss)
        losses.extend(score.loss[sound])
        if score.classes is not None:
            correct.extend(_correct(problem, classes) for classes in score.classes[sound])
    counts = np.zeros(0) if problem.labels is None else _correct(problem, problem.labels)
    right = np.reshape(correct, (len(correct), len(counts)))
    recalls = right / counts
    return Resampling(
        proportions=sampling.proportions,
        replicates=replicates,
        diverged=replicates - len(losses),
        loss=_estimate(np.array(losses)),
        accuracy=_estimate(right.sum(1) / counts.sum()),
        recall=[*map(_estimate, recalls.T)],
        mean_recall=_estimate(recalls[:, counts > 0].sum(1) / np.count_nonzero(counts)),
    )


def differences(runs: Sequence[TrainingRun]) -> Iterator[Difference]:
    """Each later dtype's figures less the first's. All were trained on the same resamples."""
    figures: tuple[Literal["loss", "accuracy"], ...] = ("loss", "accuracy")
    for run in runs[1:]:
        for own, other in zip(run.bootstrap, runs[0].bootstrap, strict=True):
            for figure in figures:
                if (a := getattr(own, figure)) and (b := getattr(other, figure)):
                    gap, stderr = a.mean - b.mean, max(a.stderr, b.stderr)
                    yield Difference(
                        dtype=run.dtype,
                        against=runs[0].dtype,
                        proportions=own.proportions,
                        figure=figure,
                        difference=gap,
                        stderr=stderr,
                        exceeds_stderr=abs(gap) > stderr,
                    )


def _correct(problem: NetworkProblem, classes: Array) -> Array:
    """How many samples of each class are classified correctly."""
    assert problem.labels is not None
    return np.bincount(problem.labels[classes == problem.labels], minlength=problem.classes)


def _estimate(values: Array) -> ReplicateMean | None:
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    return ReplicateMean(mean=float(values.mean()), stderr=float(values.std(ddof=1)))
