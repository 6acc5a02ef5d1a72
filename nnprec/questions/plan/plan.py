"""Picks the space that a request asks for, searches it, and reports the run that it ends on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnprec.engine import blas
from nnprec.engine.effort import Allowance, is_large
from nnprec.engine.model import Model
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement, Setup
from nnprec.questions.plan.dtypes import DtypeSpace, tf32_layers
from nnprec.questions.plan.max_bits import MaxBitsSpace, too_few_bits
from nnprec.questions.plan.request import WordRequest
from nnprec.questions.plan.results import Plan
from nnprec.questions.plan.search import Attempt, Confirmer, Space
from nnprec.questions.plan.word_lengths import WordLengthSpace
from nnprec.reference.model import ReferenceModel
from nnprec.results import ReferenceCheck, Report, Violation
from nnprec.verdict.budget import Budget


@dataclass(frozen=True)
class PlanResult:
    report: Report  # of the plan or, if there is none, of the best that was reached
    precision: Precision
    plan: Plan | None
    violations: list[Violation]


@blas.single_threaded()
def find_plan(
    model: Model,
    candidates: Sequence[Precision] | WordRequest,
    budget: Budget,
    setup: Setup,
    max_bits: float | None = None,
) -> PlanResult:
    def searched(
        reference: ReferenceModel,
    ) -> tuple[CheckedMeasurement, tuple[Space, Attempt, Plan | None]]:
        confirmer = Confirmer(reference, budget)
        for space in _spaces(reference, candidates, budget, max_bits):
            attempt, plan = space.find(confirmer)
            if plan:
                break
        return confirmer.with_own_check(attempt.checked), (space, attempt, plan)

    precisions = [candidates.typical] if isinstance(candidates, WordRequest) else candidates
    if max_bits is not None and (miss := too_few_bits(model.graph, precisions, max_bits)):
        return PlanResult(_unrun(model), precisions[0], None, [miss])
    first = setup.reference(model, precisions)
    checked, (space, attempt, plan) = setup.with_good_reference(first, searched)
    if plan and is_large(checked.reference.program):
        checked.reference.shortcuts.note(Allowance.SOUND_RUNS, 0, 1)
        run = attempt.run
    else:  # with the prediction, the shares and the causes, which the search had no need of
        run = checked.run(checked.figures()[0], trials=False)
    missed = [] if plan else space.violations(checked, run)
    run = replace(run, planned=bool(attempt.precision.layers))
    return PlanResult(checked.report([run]), attempt.precision, plan, missed)


def _spaces(
    reference: ReferenceModel,
    candidates: Sequence[Precision] | WordRequest,
    budget: Budget,
    max_bits: float | None,
) -> Iterator[Space]:
    """Each is searched only if those before it hold no plan.

    Turning tf32 off takes no bytes and adds digits, but it makes a model slower. So it is done
    where accuracy is the aim, or where the budget cannot be met otherwise.
    """
    if isinstance(candidates, WordRequest):
        yield WordLengthSpace(reference, candidates, budget)
        return
    has_tf32 = any(tf32_layers(reference.graph, each) for each in candidates)
    if max_bits is not None:
        yield MaxBitsSpace(reference, candidates, budget, max_bits, tf32_off=has_tf32)
        return
    yield DtypeSpace(reference, candidates, budget)
    if has_tf32:
        yield DtypeSpace(reference, candidates, budget, tf32_off=True)


def _unrun(model: Model) -> Report:
    reference = ReferenceCheck(kind="none", verified_digits=0.0)
    return Report(name=model.name, seed=model.seed, fan_in_rule=None, reference=reference, runs=[])
