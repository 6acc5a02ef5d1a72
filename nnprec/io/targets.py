"""The targets of training: read from the user's data, and checked against the network's output."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnprec.errors import UserError
from nnprec.io.arrays import Stored, first_index, open_arrays
from nnprec.io.config import InputConfig
from nnprec.io.config.train import Targets, TrainConfig
from nnprec.io.inputs import DATA_ENDINGS, is_table
from nnprec.numerics.arrays import Array, Shape, squeezed

_USUAL_NAMES = ("targets", "target", "y", "labels", "label")
_SUM_TOLERANCE = 0.01  # probabilities may have been saved with few digits


def load_targets(train: TrainConfig, input: InputConfig, count: int, shape: Shape) -> Array:
    """A row for each of `count` samples: of the output's shape or, for class numbers, one less."""
    stored = _open(train, input)
    values = np.atleast_1d(stored.read())
    if len(values) < count or (len(values) > count and input.samples is None):
        cause = f"there are {len(values):,} targets for {count:,} samples"
        hint = "`input.samples` sets how many inputs are drawn" if input.data is None else None
        raise UserError(cause, place=stored.place, hint=hint)
    values = values[:count].astype(np.float64)
    _require(np.isfinite(values), values, "targets must be finite", stored.place)
    if train.loss == "cross_entropy" and _fits(values, shape[:-1]):
        values = values.reshape(count, *shape[:-1])
        rule = f"classes are numbered from 0 to {shape[-1] - 1}"
        _require(np.isin(values, np.arange(shape[-1])), values, rule, stored.place)
        return values
    if not _fits(values, shape):
        cause = f"a target has the shape {list(values.shape[1:])}, but the output has {list(shape)}"
        hint = "class numbers take `loss: cross_entropy`" if _fits(values, shape[:-1]) else None
        raise UserError(cause, place=stored.place, hint=hint)
    values = values.reshape(count, *shape)
    if train.loss == "cross_entropy":
        _require(values >= 0, values, "probabilities cannot be negative", stored.place)
        sums = values.sum(-1)
        rule = "cross_entropy takes class numbers, or probabilities with the sum 1"
        _require(abs(sums - 1) <= _SUM_TOLERANCE, sums, rule, stored.place, "the sum ")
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


def _open(train: TrainConfig, input: InputConfig) -> Stored:
    targets = train.targets
    if (data := targets.data) is None:
        hint = "a file, or a list with a row for each sample"
        raise train.mistake("targets", "`targets` is missing", hint)
    place = str(targets.file or targets.place() or "the targets")
    if isinstance(data, Path) and is_table(data):
        return Stored.holding(_read_columns(data, targets, input), place)
    if targets.columns:
        raise targets.mistake("columns", "only a CSV file has columns")
    if isinstance(data, Path):
        arrays = open_arrays(data, DATA_ENDINGS)
    else:
        named = data if isinstance(data, Mapping) else {"": data}
        arrays = {name: Stored.holding(array, place) for name, array in named.items()}
    usual = [name for name in arrays if len(arrays) == 1 or name.lower() in _USUAL_NAMES]
    if len(usual) != 1:
        cause = f"cannot tell which array holds the targets, of {', '.join([*arrays][:12])}"
        raise UserError(cause, place=place, hint="name just one of them targets, y or labels")
    return arrays[usual[0]]


def _read_columns(path: Path, targets: Targets, input: InputConfig) -> Array:
    from nnprec.io.table import read_table
    from nnprec.io.table.layout import columns_named, find_layout
    from nnprec.io.table.rows import read_sheet

    # A file of its own need not have a header just because the inputs' file has one.
    header = input.header if isinstance(input.data, Path) and path == input.data else None
    config = input.model_copy(update={"exclude_columns": (), "header": header})
    if not targets.columns:
        return read_table(path, config)
    sheet = read_sheet(path, decimal_comma=config.decimal == "comma")
    names = find_layout(sheet, config).names
    wanted = [i for column in targets.columns for i in columns_named(sheet, names, column)]
    others = tuple(name for i, name in names.items() if i not in wanted)
    table = read_table(path, config.model_copy(update={"exclude_columns": others}))
    in_file = sorted(set(wanted))
    return table[:, [in_file.index(i) for i in wanted]]
