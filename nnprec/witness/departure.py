"""Finds the first module whose real results leave the simulated ones behind."""

from collections.abc import Callable
from contextlib import suppress

from nnprec.engine.witness import RunFailed
from nnprec.errors import UserError
from nnprec.precision.keys import Precision
from nnprec.precision.modes import mode_of
from nnprec.witness.trial import Kept, Trial


def first_departure(
    trial: Trial, precision: Precision, device: str, departs: Callable[[Kept, Kept], bool]
) -> str:
    """The module's path, or "" for the model's own code. `departs` takes real, then simulated."""
    with suppress(UserError, RunFailed):  # hooks may be more than the model can take
        inner = trial.with_modules()
        recording = inner.inside(mode_of(precision.keys), device)
        simulated = inner.simulated(precision)
        for each in recording.arrays:
            if inner.judges(each.node):
                values = each.values, simulated[each.node]
                if departs(*(inner.kept(each.node, x) for x in values)):
                    return each.maker
        return next(iter(recording.misshapen), "")
    return ""
