"""Tries each trouble's cures by training again, and reports the mildest that works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnprec.errors import counted
from nnprec.questions.train.findings.evidence import Trouble
from nnprec.questions.train.remedies import Adjustment, Cure
from nnprec.questions.train.results import Advice

_PASSES = ("forward", "backward")


@dataclass(frozen=True)
class Retrial:
    """The same run again, with an adjustment."""

    troubles: Sequence[Trouble]
    steps: int
    final_loss: float | None

    def ends(self, trouble: Trouble) -> bool:
        """A run that diverges shows only the troubles that made it.

        A pass shows only its first value that is not finite, and a cure may merely move that on.
        """
        if trouble.part in _PASSES:
            same = [x for x in self.troubles if x.part in _PASSES]
        else:
            own = trouble.code, trouble.part, trouble.layer
            same = [x for x in self.troubles if (x.code, x.part, x.layer) == own]
        return self.final_loss is not None and all(x.severity == "info" for x in same)

    def in_words(self, trouble: Trouble) -> str:
        lead = f"Tried for {counted(self.steps, 'step')}:"
        errors = [x for x in self.troubles if x.severity == "error"]
        other = next((x for x in errors if x.part != trouble.part), next(iter(errors), None))
        left = f"an error in the {other.part.replace('_', ' ')} of {other.layer}" if other else ""
        if self.final_loss is None:
            return f"{lead} the run diverges, with {left}"
        if not self.ends(trouble):
            return f"{lead} that is not enough"
        if other:
            return f"{lead} this is gone, but there is {left}"
        return f"{lead} this is gone, and the loss ends at {self.final_loss:.4g}"


def advice_for(
    troubles: Sequence[Trouble], retry: Callable[[Adjustment], Retrial], is_module: bool
) -> list[Advice]:
    """Many troubles share a cure, so `retry` should remember its results."""

    def retrial(cure: Cure) -> Retrial | None:
        return retry(cure.adjustment) if cure.adjustment and not cure.is_tried else None

    advice = []
    for trouble in troubles:
        works = (x for x in trouble.cures if (again := retrial(x)) and again.ends(trouble))
        cure = next(works, trouble.cures[0])
        advice.append(_advice(trouble, cure, retrial(cure), is_module))
    return advice


def _advice(trouble: Trouble, cure: Cure, again: Retrial | None, is_module: bool) -> Advice:
    return Advice(
        code=trouble.code,
        severity=trouble.severity,
        layer=trouble.layer,
        message=trouble.message,
        remedy=cure.words,
        options=(str(cure.adjustment),) if cure.adjustment else (),
        part=trouble.part,
        tried=again.in_words(trouble) if again else "",
        cured=again.ends(trouble) if again else None,
        pytorch=cure.pytorch if is_module else "",
    )
