"""The loss scale to try on a run whose gradients underflow."""

from nnprec.questions.train.examination import Examination, Examined

_SCALES = [4.0**power for power in range(21)]
_HEADROOM = 4.0  # gradients may grow between the steps that were examined
_NOTICEABLE = 0.5  # digits


def best_loss_scale(examination: Examination) -> float:
    """The least scale that gains about as much as any that leaves the largest gradient whole."""
    objective, faintest, loudest = examination.objective, examination.faintest, examination.loudest
    assert faintest and loudest

    def digits(seen: Examined, scale: float) -> dict[int, float]:
        gradient = objective.gradient(seen.step.weights, seen.step.batch, scale)
        return examination.digits(seen, gradient, scale)

    def total(scale: float) -> float:
        return sum(sum(digits(seen, scale).values()) for seen in (faintest, loudest))

    own = objective.loss_scale
    unharmed, totals = digits(loudest, own), {own: total(own)}
    for scale in (scale for scale in _SCALES if scale > own):
        stressed = digits(loudest, scale * _HEADROOM)
        if any(stressed[layer] < unharmed[layer] - _NOTICEABLE for layer in unharmed):
            break
        totals[scale] = total(scale)
    return min(scale for scale in totals if totals[scale] > max(totals.values()) - _NOTICEABLE)
