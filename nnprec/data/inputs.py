"""The samples that a model is fed: read from the user's data and checked, or drawn."""

import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnprec.config.input import Data, Distribution, Features, InputConfig
from nnprec.data.arrays import GIVEN_DATA, is_table, only_array, open_data
from nnprec.data.box import box_around, ends_of
from nnprec.data.draws import DrawnInput, Fill
from nnprec.data.input_error import input_error
from nnprec.data.stored import Stored, first_index
from nnprec.engine.model import Box, Samples, StoredSamples
from nnprec.errors import UserError, nearest, quoted
from nnprec.graph.noise import Noise
from nnprec.limits import MAX_AXES, MAX_SAMPLES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Array, Shape, squeezed
from nnprec.results import InputOrigin, Note

if TYPE_CHECKING:
    from nnprec.data.table import CsvTable

_DEFAULT_SAMPLES = 256
_CHECKED_AT_ONCE = 2**20  # values
_PIXELS = "8- and 16-bit inputs can err, if the model only casts them to floating point"

OpenShape = tuple[int | None, ...]  # of a sample, with None for an axis that the model leaves open


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: OpenShape | None  # one sample's; None, for an axis or for all, where the data decides
    integer: bool = False
    limit: int | None = None  # the values are indices into a table of this many rows
    quantity: bool = False  # integers that are measured, as pixels are, and used only as floats


@dataclass(frozen=True)
class LoadedSamples:
    samples: Samples
    shapes: dict[str, Shape]
    assumptions: Sequence[Note]
    fingerprint: str  # of the samples that are run
    calibration: Samples | None = None
    header: tuple[str, ...] = ()  # the names of the columns that were read or drawn, if any
    noise: Mapping[str, Noise] = field(default_factory=dict)  # of each input that errs
    box: Box | None = None

    @property
    def features(self) -> tuple[str, ...]:
        """The header, if it names the first axis of the only input."""
        lengths = [shape[:1] for shape in self.shapes.values()]
        return self.header if lengths == [(len(self.header),)] else ()


def load_samples(specs: Sequence[InputSpec], config: InputConfig, seed: int) -> LoadedSamples:
    if not (is_table(config.data) or is_table(config.calibration)):
        if config.columns and config.data is None and not (config.distribution or config.range):
            hint = "give `data`, or a `distribution` or a `range` to draw them"
            raise config.mistake("columns", "only a CSV file has columns to choose", hint)
        if config.exclude_columns:
            raise config.mistake("exclude_columns", "only a CSV file has columns to leave out")
    if config.range and (integers := [spec.name for spec in specs if spec.integer]):
        cause = f"`range` is for floating-point inputs, and '{integers[0]}' takes integers"
        raise config.mistake("range", cause)
    shapes = {spec.name: _wanted_shape(spec, config, alone=len(specs) == 1) for spec in specs}
    if config.data is None:
        loaded = _drawn(specs, shapes, config, seed)
    else:
        loaded = _from_data(config.data, GIVEN_DATA, specs, shapes, config)
    loaded = _with_error(loaded, specs, config, seed)
    if config.calibration is None:
        return loaded
    whole = config.model_copy(update={"samples": None})
    other = _from_data(config.calibration, "the calibration data", specs, loaded.shapes, whole)
    _check_same_header(loaded.header, other.header, str(config.calibration))
    return replace(loaded, calibration=other.samples)


def empty_inputs(specs: Sequence[InputSpec], config: InputConfig) -> dict[str, Shape]:
    """Those whose open axis has length 0 in the data, and the caches that the data leaves out."""
    open_ended = [spec for spec in specs if spec.shape and spec.shape.count(None) == 1]
    if len(specs) == 1 or not open_ended or is_table(config.data):
        return {}
    arrays = {} if config.data is None else open_data(config.data, GIVEN_DATA)
    empty = {}
    for spec in open_ended:
        shape, given = tuple(length or 0 for length in spec.shape or ()), arrays.get(spec.name)
        if given.shape[1:] == shape if given else _is_cache(spec):
            empty[spec.name] = shape
    return empty if len(empty) < len(specs) else {}


def samples_taken(
    config: InputConfig, held: int, origin: str
) -> tuple[int, tuple[int, int] | None]:
    """How many of those held, and the `part` of their `InputOrigin`."""
    count = config.samples or held
    if count > held:
        cause = f"{count:,} samples are asked for, but {origin} has {held:,}"
        raise config.mistake("samples", cause)
    return count, (count, held) if count < held else None


@dataclass(frozen=True)
class _Sources:
    count: int
    sources: Mapping[str, Stored | DrawnInput]

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        rows = slice(start, min(stop, self.count))
        return {name: source.read(rows) for name, source in self.sources.items()}

    def part(self, start: int, stop: int) -> Samples:
        if all(isinstance(source, DrawnInput) for source in self.sources.values()):
            return self
        return StoredSamples(self.read(start, stop), start, self.count)


def _with_error(
    loaded: LoadedSamples, specs: Sequence[InputSpec], config: InputConfig, seed: int
) -> LoadedSamples:
    erring = _erring(specs)
    if not erring and config.quantize:
        raise config.mistake("quantize", "the inputs are integers, which are exact", _PIXELS)
    if not erring and config.noise and config.noise.model_dump(exclude_defaults=True):
        raise config.mistake("noise", "the inputs are integers, which take no noise", _PIXELS)
    inputs = {x.name: _features(x, specs, loaded.shapes[x.name], loaded.features) for x in erring}
    box = box_around(config, loaded.samples, inputs) if config.range else None
    error = input_error(config, loaded.samples, inputs, seed, box)
    assumptions = [*loaded.assumptions, *error.assumptions]
    return replace(
        loaded, samples=error.samples, assumptions=assumptions, noise=error.noise, box=box
    )


def _features(
    spec: InputSpec, specs: Sequence[InputSpec], shape: Shape, names: tuple[str, ...]
) -> Features:
    if len(specs) == 1:
        return Features(shape, names)
    inputs = tuple(x.name for x in _erring(specs))
    return Features(shape, names, f"a sample of '{spec.name}'", spec.name, inputs)


def _erring(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The floating-point inputs take `noise` and `quantize`, or else integers such as pixels."""
    return [x for x in specs if not x.integer] or [x for x in specs if x.quantity]


def _check_same_header(own: Sequence[str], other: Sequence[str], place: str) -> None:
    for number, (wanted, found) in enumerate(zip(own, other, strict=False), 1):
        if wanted.casefold() != found.casefold():
            cause = f"input {number} is the column '{found}' here, but '{wanted}' in the data"
            raise UserError(cause, place=place, hint="`input.columns` picks both files' by name")


def _wanted_shape(spec: InputSpec, config: InputConfig, *, alone: bool) -> OpenShape | None:
    """`input.shape` settles the axes that the model leaves open."""
    if config.shape is None:
        return spec.shape
    if _fits(config.shape, spec.shape):
        return config.shape
    if alone:
        cause = (
            f"the model takes samples of shape {_shown_shape(spec.shape)}, not {list(config.shape)}"
        )
        raise config.mistake("shape", cause, "leave out the batch axis")
    return spec.shape


def _drawn(
    specs: Sequence[InputSpec],
    shapes: Mapping[str, OpenShape | None],
    config: InputConfig,
    seed: int,
) -> LoadedSamples:
    if config.distribution and all(spec.integer for spec in specs):
        raise config.mistake("distribution", "the inputs are integers, which take no distribution")
    spread = config.distribution or Distribution.model_validate("normal")
    sources, origins = {}, []
    for spec in specs:
        wanted = shapes[spec.name]
        if wanted is None and config.columns:
            wanted = (len(config.columns),)
        elif wanted is None and isinstance(config.range, list):
            wanted = (len(config.range),)
        if wanted is None or None in wanted:
            partly = f": {_shown_shape(wanted)}" if wanted else ""
            cause = f"the shape of '{spec.name}' is not known{partly}"
            raise config.mistake(None, cause, "give --data, or `input.shape` in a YAML file")
        shape = tuple(length or 0 for length in wanted)
        _check_size(shape, config.place("shape") or spec.name)
        names = _feature_names(config, shape, alone=len(specs) == 1)
        values: Fill | range
        input = spec.name if len(specs) > 1 else None
        if spec.limit is not None:
            values = range(spec.limit)
            origins.append(InputOrigin("drawn as", f"random indices below {spec.limit:,}", input))
        elif spec.integer:
            values = range(1, 2)
            origins.append(InputOrigin("all set to", "1", input))
        elif config.range and not config.distribution:
            low, high = ends_of(config, _features(spec, specs, shape, names))
            values = Fill("uniform", (low, high))
            origins.append(InputOrigin("drawn from", "a uniform distribution in `range`", input))
        else:
            values = Fill.of(spread, _features(spec, specs, shape, names))
            origins.append(InputOrigin("drawn from", str(spread), input))
        sources[spec.name] = DrawnInput(seed, spec.name, shape, values)
    samples = _Sources(config.samples or _DEFAULT_SAMPLES, sources)
    return LoadedSamples(
        samples,
        {name: source.shape for name, source in sources.items()},
        origins,
        _fingerprint(samples.count, {name: source.identity for name, source in sources.items()}),
        header=names,
    )


def _feature_names(config: InputConfig, shape: Shape, *, alone: bool) -> tuple[str, ...]:
    """With no table to pick from, `columns` names the features."""
    names = config.columns
    if alone and shape[:1] == (len(names),):
        return names
    if not names or is_table(config.calibration):
        return ()
    has = f"a sample has the shape {list(shape)}" if alone else "the model has several inputs"
    raise config.mistake("columns", f"`columns` names {len(names):,} feature(s), but {has}")


def _from_data(
    data: Data,
    role: str,
    specs: Sequence[InputSpec],
    shapes: Mapping[str, OpenShape | None],
    config: InputConfig,
) -> LoadedSamples:
    origin = str(data) if isinstance(data, Path) else role
    header: tuple[str, ...] = ()
    notes = []
    if is_table(data):
        from nnprec.data.table import CsvTable

        table = CsvTable.open(Path(origin), config)
        wanted = shapes[specs[0].name] if len(specs) == 1 else None
        arrays = open_data(_filled(table, wanted), origin)
        header, notes = table.header, [f"The inputs are {table.described}."]
    else:
        arrays = open_data(data, origin)
    picked = {spec.name: _pick(arrays, spec, specs, origin) for spec in specs}
    _refuse_lone_numbers(picked, shapes)
    sources = {name: _as_samples(stored, shapes[name]) for name, stored in picked.items()}
    if not is_table(data):
        first, *others = sources.values()
        header = _feature_names(config, first.shape[1:], alone=not others)
    count, part = samples_taken(config, _common_count(sources, origin), origin)
    if count > MAX_SAMPLES:
        cause = f"{count:,} samples are past the limit of {MAX_SAMPLES:,}"
        raise UserError(cause, place=origin, hint="take fewer with --samples")
    checksums = {spec.name: _check_values(sources[spec.name], spec, count) for spec in specs}
    name = data.name if isinstance(data, Path) else "the arrays given"
    return LoadedSamples(
        _Sources(count, sources),
        {name: source.shape[1:] for name, source in sources.items()},
        [InputOrigin("read from", name, part=part), *notes],
        _fingerprint(count, checksums),
        header=header,
    )


def _fingerprint(count: int, inputs: Mapping[str, object]) -> str:
    """Baselines store it, so it must not change. Names only put the inputs in order."""
    text = " ".join(map(str, [count, *(inputs[name] for name in sorted(inputs))]))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _filled(table: "CsvTable", wanted: OpenShape | None) -> Array:
    """Each row as one sample: 784 columns become [28, 28] if the model takes that."""
    if wanted is None or None in wanted:
        return table.numbers()
    shape = [length or 0 for length in wanted]
    return table.numbers(math.prod(shape)).reshape(-1, *shape)


def _pick(
    arrays: Mapping[str, Stored], spec: InputSpec, specs: Sequence[InputSpec], origin: str
) -> Stored:
    if spec.name in arrays:
        return arrays[spec.name]
    if len(specs) == 1 and (only := only_array(arrays)) is not None:
        return arrays[only]
    if "" in arrays:
        cause = f"the model has the inputs {quoted([spec.name for spec in specs])}"
        raise UserError(cause, place=origin, hint="give them by name, in an .npz file")
    cause = f"no array is named '{spec.name}'; it has {quoted([*arrays]) or 'none at all'}"
    spare = set(arrays) - {spec.name for spec in specs}
    raise UserError(cause, place=origin, hint=nearest(spec.name, sorted(spare)))


def _refuse_lone_numbers(
    arrays: Mapping[str, Stored], shapes: Mapping[str, OpenShape | None]
) -> None:
    """One is a sample only where every other array is a single sample too."""
    numbers = [x for x in arrays.values() if not x.shape]
    others = [_as_samples(x, shapes[name]) for name, x in arrays.items() if x.shape]
    if numbers and (count := max((x.shape[0] for x in others), default=1)) > 1:
        cause = (
            f"this is a single number, and each input needs a value for each of {count:,} samples"
        )
        hint = "repeat it, or make it a constant of the model, such as an argument's default"
        raise UserError(cause, place=numbers[0].place, hint=hint)


def _common_count(sources: Mapping[str, Stored], origin: str) -> int:
    counts = {name: source.shape[0] for name, source in sources.items()}
    if len(set(counts.values())) > 1:
        each = ", ".join(f"'{name}' has {count:,}" for name, count in counts.items())
        raise UserError(f"the inputs differ in their numbers of samples: {each}", place=origin)
    return min(counts.values())


def _check_values(stored: Stored, spec: InputSpec, count: int) -> int:
    """Gives their checksum, in the same pass. A CRC tells files apart at a third of SHA's cost."""
    checksum = 0
    step = max(1, _CHECKED_AT_ONCE // math.prod(stored.shape[1:]))
    for start in range(0, count, step):
        values = stored.read(slice(start, min(start + step, count)))
        rules = {"values must be finite": np.isfinite(values)}
        if spec.integer and values.dtype.kind == "f":
            rules[f"'{spec.name}' takes whole numbers"] = values == np.floor(values)
        if spec.limit is not None:
            rule = f"'{spec.name}' takes indices from 0 to {spec.limit - 1}"
            rules[rule] = (values >= 0) & (values < spec.limit)
        for rule, holds in rules.items():
            if not holds.all():
                sample, *position = first_index(~holds)
                value = str(values[sample, *position]).replace("nan", "NaN")
                cause = f"sample {start + sample} has {value} at {position}, but {rule}"
                raise UserError(cause, place=stored.place, hint="counted from 0")
        # Equal values have equal bytes in float64, once adding 0 has turned -0 into 0.
        checksum = zlib.crc32(np.add(values, 0.0, dtype=np.float64).data, checksum)
    return checksum


def _is_cache(spec: InputSpec) -> bool:
    """Exporters name them so, and shape them as (heads, length, width)."""
    return spec.name.startswith("past") and len(spec.shape or ()) == 3 and not spec.integer


def _as_samples(stored: Stored, wanted: OpenShape | None) -> Stored:
    """With samples along the first axis. Only axes of length 1 may be added or dropped."""
    shape = stored.shape
    if wanted is None:
        shape = shape if len(shape) > 1 else (math.prod(shape), 1)
    elif not (shape and _fits(shape[1:], wanted)):
        known = tuple(length or 0 for length in wanted)
        if _fits(shape, wanted):
            shape = (1, *shape)
        elif shape and squeezed(shape[1:]) == squeezed(wanted):
            shape = (shape[0], *known)
        else:
            takes = _shown_shape(("samples", *wanted))
            cause = f"the shape is {list(shape)}, but the model takes {takes}"
            raise UserError(cause, place=stored.place)
    if not shape[0]:
        raise UserError("there are no samples", place=stored.place)
    _check_size(shape[1:], stored.place)
    return stored.reshaped(shape)


def _check_size(shape: Shape, place: str) -> None:
    if not 0 < math.prod(shape) <= MAX_VALUES_PER_SAMPLE or len(shape) > MAX_AXES:
        hint = f"it may have 1 to {MAX_VALUES_PER_SAMPLE:,} values, on up to {MAX_AXES} axes"
        raise UserError(f"a sample cannot have the shape {list(shape)}", place=place, hint=hint)


def _fits(shape: Shape, wanted: OpenShape | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(want in (None, length) for length, want in zip(shape, wanted, strict=True))
    )


def _shown_shape(shape: Sequence[int | str | None] | None) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape or ())}]"
