"""How far loss scaling can help a run whose gradients underflow."""

from dataclasses import dataclass

from nnprec.training.examination import Examination, Examined

_SCALES = [4.0**power for power in range(21)]
_HEADROOM = 4.0  # gradients may grow between the steps that were examined
_HARM = 0.5  # digits


@dataclass(frozen=True)
class ScaleTrial:
    """Each layer's gradient digits at the examined step with the most underflow."""

    scale: float
    before: dict[int, float]
    after: dict[int, float]


def try_loss_scales(examination: Examination) -> ScaleTrial:
    """The least scale that gains about as much as any that leaves the largest gradient whole."""
    objective, faintest, loudest = examination.objective, examination.faintest, examination.loudest
    assert faintest and loudest

    def digits(seen: Examined, scale: float) -> dict[int, float]:
        gradient = objective.gradient(seen.step.weights, seen.step.batch, scale)
        return examination.digits(seen, gradient, scale)

    own = objective.loss_scale
    loud, tried = digits(loudest, own), {own: digits(faintest, own)}
    for scale in (scale for scale in _SCALES if scale > own):
        stressed = digits(loudest, scale * _HEADROOM)
        if any(stressed[layer] < loud[layer] - _HARM for layer in loud):
            break
        tried[scale] = digits(faintest, scale)
    totals = {scale: sum(by_layer.values()) for scale, by_layer in tried.items()}
    best = min(scale for scale in totals if totals[scale] > max(totals.values()) - _HARM)
    return ScaleTrial(best, tried[own], tried[best])
