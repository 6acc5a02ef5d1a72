"""The loss scale with which a YAML network is trained again, if its gradients vanish."""

from nnprec.questions.train.gradients import summed
from nnprec.questions.train.stats import SampledStep, TrainingStats

_LOSS_SCALES = [4.0**power for power in range(21)]
SCALE_HEADROOM = 4.0  # for a loss scale: gradients may grow between the steps that were sampled
_NOTICEABLE = 0.5  # digits, that a loss scale gains or loses


def best_loss_scale(run_stats: TrainingStats) -> float:
    """Of the scales that do not overflow, the least that is within half a digit of the best."""
    objective = run_stats.objective
    largest, weakest = run_stats.largest_gradient, run_stats.most_underflows
    assert largest and weakest

    def digits(seen: SampledStep, scale: float) -> dict[str, float]:
        gradient = summed(objective, seen.step.weights, seen.step.batches, scale).gradient
        return run_stats.digits(seen, gradient, scale)

    def total(scale: float) -> float:
        return sum(sum(digits(seen, scale).values()) for seen in (weakest, largest))

    own = objective.loss_scale
    unharmed, totals = digits(largest, own), {own: total(own)}
    for scale in (scale for scale in _LOSS_SCALES if scale > own):
        stressed = digits(largest, scale * SCALE_HEADROOM)
        if any(stressed[layer] < unharmed[layer] - _NOTICEABLE for layer in unharmed):
            break
        totals[scale] = total(scale)
    return min(scale for scale in totals if totals[scale] > max(totals.values()) - _NOTICEABLE)
