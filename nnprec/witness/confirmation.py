"""Refuses a graph that is not the model. Reference and simulation share it, so they cannot tell."""

from operator import ge

from nnprec.engine.witness import RunFailed
from nnprec.errors import UserError
from nnprec.harm import APART
from nnprec.precision.keys import Precision
from nnprec.precision.modes import precision_in
from nnprec.reference.model import ReferenceModel
from nnprec.witness.first_samples import FirstSamples, Kept, KeptDigits
from nnprec.witness.riding import riding_samples

# A wrong graph that keeps this many digits changes no 16-bit figure, and in float32 the real
# figures then take the simulated ones' place. Nor does one that keeps a digit more than any run.
_AGREEING = 4.0
_LUCK = 1.5  # digits by which two correct runs may differ in their worst part
_TIED = 0.5  # of the indices, which equal values may put in another order
_HINT = "its code may differ while it is traced; if it mixes its samples, set `input.batch`"


def confirm(
    reference: ReferenceModel, first: FirstSamples | None = None
) -> tuple[FirstSamples | None, list[str]]:
    """The first samples, if the model is a module, and notes on what could not be confirmed."""
    model = reference.model
    if model.witness and not first:
        first = _first_samples(reference)
    if model.parts:  # a converted model and its original are each confirmed alone
        parts = (reference.of_model(part) for part in model.parts if part.witness)
        notes = [_confirm(_first_samples(part)) for part in parts]
    else:
        notes = [_confirm(first)] if first else []
    return first, [note for note in notes if note]


def _first_samples(reference: ReferenceModel) -> FirstSamples:
    return riding_samples(reference) or FirstSamples(reference)


def _confirm(first: FirstSamples) -> str | None:
    """In the first mode that the model runs in, which is float32 unless its code forbids that."""
    first.reference.executor.announce("Running the model")
    failures = []
    for mode in first.witness.modes:
        try:
            real = first.of_real(mode, "cpu")
        except RunFailed as error:
            failures.append(error)
            continue
        except UserError as misfit:  # an output is missing, or has another shape
            raise _refusal(first, precision_in(mode), misfit.cause) from None
        if difference := _unexplained(first, precision_in(mode), real):
            raise _refusal(first, precision_in(mode), difference)
        return None
    if (failure := failures[0]).anywhere:
        raise UserError(f"the model fails on its samples: {failure.cause}", place=failure.place)
    return f"No real run confirmed that the traced graph is the model: {failure.cause}."


def _unexplained(first: FirstSamples, precision: Precision, real: Kept) -> str | None:
    """Rounding explains an error that the simulation has too, or one that float64 removes."""
    kept, changed = real.outputs, real.changed
    needed = (min(_AGREEING, digits + APART) for digits in first.most_simulated())
    if all(map(ge, (x.part for x in kept), needed)) and all(x <= _TIED for x in changed):
        return None
    simulated = first.of_simulated(precision)
    pairs = zip(changed, simulated.changed, strict=True)
    for point, (part, usual) in zip(first.reference.points.integer_outputs, pairs, strict=True):
        if part > usual + _TIED:
            return f"{part:.0%} of the values of '{point.tensor}' differ"
    departing = [*map(_departs, kept, simulated.outputs)]
    if not any(departing):
        return None
    try:
        wide = first.of_real("float64", "cpu").outputs
    except (RunFailed, UserError):
        wide = kept
    for point, departs, own, best in zip(
        first.reference.points.outputs, departing, kept, wide, strict=True
    ):
        if departs and best.part < own.part + _LUCK:
            return f"'{point.tensor}' agrees to only {max(own.part, 0):.1f} digits"
    return None


def _departs(real: KeptDigits, simulated: KeptDigits) -> bool:
    return real.part < min(_AGREEING, simulated.part - _LUCK)


def _refusal(first: FirstSamples, precision: Precision, difference: str) -> UserError:
    module = first.first_departure(precision, "cpu", _departs)
    where = f"'{module}'" if module else "the model's own code"
    cause = (
        f"the traced graph is not the model: in a real run in {precision.dtype}, {difference}, "
        f"and the difference starts in {where}"
    )
    return UserError(cause, place=first.witness.place, hint=_HINT)
