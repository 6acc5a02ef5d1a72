"""How a run turned out, by its loss."""

import numpy as np

from nnprec.diagnose.severity import DIGIT
from nnprec.questions.train.problem import NetworkProblem, TrainingProblem
from nnprec.questions.train.results import Curve, TrainingOutcome

_BLOW_UP = 100.0  # times the first loss
_LEARNING = 1e-4  # a loss beats another only if it is lower by this share
_KEEPING_UP = 0.9  # the loss must fall by this share of what float64's does
_EXCESS = 0.5  # of float64's last loss: a run may end so far above it
_CONVERGED = 1e-8  # an excess over float64's loss is ignored below this share of the first loss


def constant_loss(problem: TrainingProblem) -> float | None:
    """The least loss of an answer that ignores the input. That answer is the targets' mean.

    None where all samples have one target, since then a constant is all there is to learn.
    """
    if not isinstance(problem, NetworkProblem):
        return None
    targets = problem.targets
    if (targets == targets[0]).all():
        return None
    if problem.train.loss == "mse":
        return float(targets.var(0).mean())
    if targets.shape[1:] == problem.output_shape:
        shares = targets.mean(0).reshape(-1, problem.classes)
    else:
        positions = targets.reshape(problem.count, -1).T.astype(int)
        shares = np.array([np.bincount(x, minlength=problem.classes) for x in positions])
        shares = shares / problem.count
    return float(-(shares * np.log(np.where(shares > 0, shares, 1))).sum(-1).mean())  # the entropy


def outcome(curve: Curve, constant: float | None, behind: bool = False) -> TrainingOutcome:
    """To learn is to beat both the first weights and the best constant."""
    first, final = curve.losses[0], curve.final_loss
    if first is None or final is None or final > _BLOW_UP * first > 0:
        return "diverges"
    if not _beats(final, first) or (constant is not None and not _beats(final, constant)):
        return "does_not_learn"
    return "falls_behind" if behind else "learns"


def falls_behind(curve: Curve, reference: Curve, floor: float | None) -> bool:
    """`floor` is the loss of float64's last weights once rounded: what the format itself costs.

    A run of a few steps has none, since it is not meant to come near the least loss.
    """
    first, final, start, goal = (x for c in (curve, reference) for x in (c.losses[0], c.final_loss))
    if first is None or final is None or start is None or goal is None or not _beats(goal, start):
        return False
    if first - final < _KEEPING_UP * (start - goal):
        return True
    if floor is None:
        return False
    return final - goal > max(_EXCESS * goal, DIGIT * abs(floor - goal), _CONVERGED * start)


def _beats(loss: float, other: float) -> bool:
    return loss < other - _LEARNING * abs(other)
