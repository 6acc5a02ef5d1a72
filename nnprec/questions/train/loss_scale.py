"""The loss scale to try on a run whose gradients underflow."""

from nnprec.questions.train.stats import SampledStep, TrainingStats

_SCALES = [4.0**power for power in range(21)]
_HEADROOM = 4.0  # gradients may grow between the steps that were sampled
_NOTICEABLE = 0.5  # digits


def best_loss_scale(run_stats: TrainingStats) -> float:
    """Of the scales that do not overflow, the least that is within half a digit of the best."""
    objective = run_stats.objective
    largest, weakest = run_stats.largest_gradient, run_stats.most_underflows
    assert largest and weakest

    def digits(seen: SampledStep, scale: float) -> dict[int, float]:
        gradient = objective.gradient(seen.step.weights, seen.step.batch, scale)
        return run_stats.digits(seen, gradient, scale)

    def total(scale: float) -> float:
        return sum(sum(digits(seen, scale).values()) for seen in (weakest, largest))

    own = objective.loss_scale
    unharmed, totals = digits(largest, own), {own: total(own)}
    for scale in (scale for scale in _SCALES if scale > own):
        stressed = digits(largest, scale * _HEADROOM)
        if any(stressed[layer] < unharmed[layer] - _NOTICEABLE for layer in unharmed):
            break
        totals[scale] = total(scale)
    return min(scale for scale in totals if totals[scale] > max(totals.values()) - _NOTICEABLE)
