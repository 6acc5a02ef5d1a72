"""The targets of training: read from the user's data, and checked against the network's output."""

import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.config.train import Targets, TrainConfig
from nnprec.data.arrays import is_table, only_array, open_data
from nnprec.data.stored import Stored, first_index
from nnprec.errors import UserError, quoted
from nnprec.numerics.arrays import Array, Shape, squeezed

_USUAL_NAMES = ("targets", "target", "y", "labels", "label")
_SUM_TOLERANCE = 0.01  # probabilities may have been saved with few digits


@dataclass(frozen=True)
class LoadedTargets:
    values: Array  # a row for each sample: of the output's shape or, for class numbers, one less
    class_names: list[str]  # by number, where the targets were names
    assumptions: list[str]


def one_hot(classes: Array, shape: Shape) -> Array:
    """Class numbers, as targets for an output of this shape."""
    return np.asarray(classes[..., None] == np.arange(shape[-1]))


def load_targets(train: TrainConfig, input: InputConfig, count: int, shape: Shape) -> LoadedTargets:
    stored, assumptions = _open(train, input)
    if _holds_names(stored):
        values, names = _number_classes(stored, shape, train.loss)
        first = ", ".join(f"{number} for {name}" for number, name in enumerate(names[:12]))
        rest = ", and so on" if len(names) > 12 else ""
        assumptions.append(f"The classes are numbered in sorted order: {first}{rest}.")
    else:
        values, names = np.atleast_1d(stored.read()), []
    if len(values) < count or (len(values) > count and input.samples is None):
        cause = f"there are {len(values):,} targets for {count:,} samples"
        hint = "`input.samples` sets how many inputs are drawn" if input.data is None else None
        if is_table(train.targets.data) and abs(len(values) - count) == 1:
            hint = "`targets.header` says whether the first row is a header"
        raise UserError(cause, place=stored.place, hint=hint)
    values = _checked(values[:count].astype(np.float64), train.loss, shape, stored.place)
    return LoadedTargets(values, names, assumptions)


def _checked(values: Array, loss: str, shape: Shape, place: str) -> Array:
    count = len(values)
    _require(np.isfinite(values), values, "targets must be finite", place)
    if loss == "cross_entropy" and _fits(values, shape[:-1]):
        values = values.reshape(count, *shape[:-1])
        rule = f"classes are numbered from 0 to {shape[-1] - 1}"
        _require(np.isin(values, np.arange(shape[-1])), values, rule, place)
        return values
    if not _fits(values, shape):
        cause = f"a target has the shape {list(values.shape[1:])}, but the output has {list(shape)}"
        hint = "class numbers take `loss: cross_entropy`" if _fits(values, shape[:-1]) else None
        raise UserError(cause, place=place, hint=hint)
    values = values.reshape(count, *shape)
    if loss == "cross_entropy":
        _require(values >= 0, values, "probabilities cannot be negative", place)
        sums = values.sum(-1)
        rule = "cross_entropy takes class numbers, or probabilities with the sum 1"
        _require(abs(sums - 1) <= _SUM_TOLERANCE, sums, rule, place, "the sum ")
    return values


def _fits(values: Array, shape: Shape) -> bool:
    """Axes of length 1 do not count, and a table's row may hold any shape."""
    flat = values.ndim == 2 and values.shape[1] == math.prod(shape)
    return flat or squeezed(values.shape[1:]) == squeezed(shape)


def _require(holds: Array, values: Array, rule: str, place: str, what: str = "") -> None:
    if not holds.all():
        position = first_index(~holds)
        value = f"{values[*position]:g}".replace("nan", "NaN")
        cause = f"sample {position[0]} has {what}{value}, but {rule}"
        raise UserError(cause, place=place, hint="counted from 0")


def _open(train: TrainConfig, input: InputConfig) -> tuple[Stored, list[str]]:
    """The targets, and what the report says of their source."""
    targets = train.targets
    if (data := targets.data) is None:
        hint = "a file, or a list with a row for each sample"
        raise train.mistake("targets", "`targets` is missing", hint)
    place = str(targets.file or targets.place() or "the targets")
    if isinstance(data, Path) and is_table(data):
        return _read_columns(data, targets, input)
    if targets.columns:
        raise targets.mistake("columns", "only a CSV file has columns")
    arrays = open_data(data, place)
    if (name := only_array(arrays, _USUAL_NAMES)) is None:
        cause = f"cannot tell which array holds the targets, of {', '.join([*arrays][:12])}"
        raise UserError(cause, place=place, hint="name just one of them targets, y or labels")
    return arrays[name], []


def _read_columns(path: Path, targets: Targets, input: InputConfig) -> tuple[Stored, list[str]]:
    from nnprec.data.table import CsvTable

    shared = targets.share_file(input)
    if shared and targets.columns:  # laid out as for the inputs, so that the rows are the same
        table = CsvTable.open(path, input).targets(targets.columns)
    else:
        header = input.header if shared else targets.header
        keys = {"columns": targets.columns, "exclude_columns": (), "header": header}
        table = CsvTable.open(path, input.model_copy(update=keys), "targets")
    names = table.class_names()
    stored = Stored.holding(table.numbers() if names is None else names, str(path))
    return stored, [f"The targets, in {path.name}, are {table.described}."]


def _holds_names(stored: Stored) -> bool:
    """pandas keeps text as objects."""
    array = stored.open()
    texts = array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat)
    return texts or array.dtype.kind == "U"


def _number_classes(stored: Stored, shape: Shape, loss: str) -> tuple[Array, list[str]]:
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
