"""Refuses a graph that is not the model. Reference and simulation share it, so they cannot tell."""

from nnprec.engine.witness import RunFailed
from nnprec.errors import UserError
from nnprec.precision.keys import Precision
from nnprec.precision.modes import precision_in
from nnprec.reference.model import ReferenceModel
from nnprec.witness.departure import first_departure
from nnprec.witness.trial import Kept, Trial, Values

# A wrong graph that keeps this many digits changes no 16-bit figure, and in float32 the real
# figures then take the simulated ones' place.
_AGREEING = 4.0
_LUCK = 1.5  # digits by which two correct runs may differ in their worst part
_TIED = 0.5  # of the indices, which equal values may put in another order
_HINT = "its code may differ while it is traced; if it mixes its samples, set `input.batch`"


def confirm(reference: ReferenceModel) -> tuple[Trial | None, list[str]]:
    """The trial, if the model has a witness; and what could not be confirmed, for the report."""
    model = reference.model
    trial = Trial(reference) if model.witness else None
    own = [Trial.of(part, reference) for part in model.parts if part.witness]
    notes = map(_confirm, own if model.parts else filter(None, [trial]))
    return trial, [note for note in notes if note]


def _confirm(trial: Trial) -> str | None:
    """In the first mode that the model runs in, which is float32 unless its code forbids that."""
    trial.reference.executor.announce("Running the model")
    failures = []
    for mode in trial.witness.modes:
        try:
            real = trial.real(mode, "cpu")
        except RunFailed as failure:
            failures.append(failure)
            continue
        except UserError as misfit:  # an output is missing, or has another shape
            raise _refusal(trial, precision_in(mode), misfit.cause) from None
        if difference := _unexplained(trial, precision_in(mode), real):
            raise _refusal(trial, precision_in(mode), difference)
        return None
    if (first := failures[0]).anywhere:
        raise UserError(f"the model fails on its samples: {first.cause}", place=first.place)
    return f"No real run confirmed that the traced graph is the model: {first.cause}."


def _unexplained(trial: Trial, precision: Precision, real: Values) -> str | None:
    """Rounding explains an error that the simulation has too, or one that float64 removes."""
    kept, changed = trial.outputs_kept(real), [*trial.changed_integers(real)]
    if all(x.part >= _AGREEING for x in kept) and all(x <= _TIED for x in changed):
        return None
    simulated = trial.simulated(precision)
    pairs = zip(changed, trial.changed_integers(simulated), strict=True)
    for point, (part, usual) in zip(trial.reference.points.integer_outputs, pairs, strict=True):
        if part > usual + _TIED:
            return f"{part:.0%} of the values of '{point.tensor}' differ"
    departing = [*map(_departs, kept, trial.outputs_kept(simulated))]
    if not any(departing):
        return None
    try:
        wide = trial.outputs_kept(trial.real("float64", "cpu"))
    except (RunFailed, UserError):
        wide = kept
    for point, departs, own, best in zip(
        trial.reference.points.outputs, departing, kept, wide, strict=True
    ):
        if departs and best.part < own.part + _LUCK:
            return f"'{point.tensor}' agrees to only {max(own.part, 0):.1f} digits"
    return None


def _departs(real: Kept, simulated: Kept) -> bool:
    return real.part < min(_AGREEING, simulated.part - _LUCK)


def _refusal(trial: Trial, precision: Precision, difference: str) -> UserError:
    module = first_departure(trial, precision, "cpu", _departs)
    where = f"'{module}'" if module else "the model's own code"
    cause = (
        f"the traced graph is not the model: in a real run in {precision.dtype}, {difference}, "
        f"and the difference starts in {where}"
    )
    return UserError(cause, place=trial.witness.place, hint=_HINT)
