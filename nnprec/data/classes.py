"""Targets that are class names, as class numbers."""

import unicodedata

import numpy as np

from nnprec.data.stored import Stored
from nnprec.errors import UserError, quoted
from nnprec.numerics.arrays import Array, Shape


def holds_names(stored: Stored) -> bool:
    """pandas keeps text as objects."""
    array = stored.open()
    texts = array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat)
    return texts or array.dtype.kind == "U"


def number_classes(stored: Stored, shape: Shape, loss: str) -> tuple[Array, list[str]]:
    """Targets for an output of this shape, and the names in sorted order, as scikit-learn has them.

    `mse` takes one-hot rows, or 0 and 1 where the output is a single number.
    """
    words = np.atleast_1d(stored.open()).astype(str)
    plain = np.array([_plain(word) for word in words.flat], str).reshape(words.shape)
    found, numbers = np.unique(plain, return_inverse=True)
    names, units = [str(name) for name in found], shape[-1]
    if len(names) > max(units, 2):
        cause = f"there are {len(names):,} classes, but the output has {units:,}: {quoted(names)}"
        hint = "each needs a unit; in a CSV file, `targets.columns` names their column"
        raise UserError(cause, place=stored.place, hint=hint)
    if loss == "mse" and units > 1:
        return numbers[..., None] == np.arange(units), names
    return numbers, names


def _plain(word: str) -> str:
    """Names that look the same are one class, however their accents and spaces were typed."""
    return " ".join(unicodedata.normalize("NFKC", word).split())
