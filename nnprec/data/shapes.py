"""Fits an array to the shape of a sample, of which a model may leave some axes open."""

import math
from collections.abc import Sequence

from nnprec.data.stored import Stored
from nnprec.errors import UserError
from nnprec.limits import MAX_AXES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Shape, squeezed

OpenShape = tuple[int | None, ...]


def as_samples(stored: Stored, wanted: OpenShape | None) -> Stored:
    """With samples along the first axis. Only axes of length 1 may be added or dropped."""
    shape = stored.shape
    if wanted is None:
        shape = shape if len(shape) > 1 else (math.prod(shape), 1)
    elif not (shape and fits(shape[1:], wanted)):
        known = tuple(length or 0 for length in wanted)
        if fits(shape, wanted):
            shape = (1, *shape)
        elif shape and squeezed(shape[1:]) == squeezed(wanted):
            shape = (shape[0], *known)
        else:
            takes = shown_shape(("samples", *wanted))
            cause = f"the shape is {list(shape)}, but the model takes {takes}"
            raise UserError(cause, place=stored.place)
    if not shape[0]:
        raise UserError("there are no samples", place=stored.place)
    check_size(shape[1:], stored.place)
    return stored.reshaped(shape)


def check_size(shape: Shape, place: str) -> None:
    if not 0 < math.prod(shape) <= MAX_VALUES_PER_SAMPLE or len(shape) > MAX_AXES:
        hint = f"it may have 1 to {MAX_VALUES_PER_SAMPLE:,} values, on up to {MAX_AXES} axes"
        raise UserError(f"a sample cannot have the shape {list(shape)}", place=place, hint=hint)


def fits(shape: Shape, wanted: OpenShape | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(want in (None, length) for length, want in zip(shape, wanted, strict=True))
    )


def shown_shape(shape: Sequence[int | str | None] | None) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape or ())}]"
