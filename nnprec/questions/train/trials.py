"""Tries each trouble's cures by training again, and reports the mildest that works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnprec.errors import counted
from nnprec.questions.train.findings import Trouble
from nnprec.questions.train.remedies import Adjustment, Cure
from nnprec.questions.train.results import Advice


@dataclass(frozen=True)
class Retrial:
    """The same run again, with an adjustment."""

    troubles: Sequence[Trouble]
    steps: int
    final_loss: float | None

    def ends(self, trouble: Trouble) -> bool:
        """A run that diverges shows only the troubles that made it."""
        same = (x for x in self.troubles if (x.code, x.part) == (trouble.code, trouble.part))
        remains = any(x.layer == trouble.layer and x.severity != "info" for x in same)
        return self.final_loss is not None and not remains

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
    return [_advice(trouble, retry, is_module) for trouble in troubles]


def _advice(trouble: Trouble, retry: Callable[[Adjustment], Retrial], is_module: bool) -> Advice:
    def retrial(cure: Cure) -> Retrial | None:
        return retry(cure.adjustment) if cure.adjustment and not cure.is_tried else None

    works = (x for x in trouble.cures if (again := retrial(x)) and again.ends(trouble))
    cure = next(works, trouble.cures[0])
    again = retrial(cure)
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
