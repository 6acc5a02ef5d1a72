"""A command's options, laid over the blocks of a file.

`--set` and `--budget` give single keys of a block, for all layers or for those of a glob.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nnprec.config.document import from_option, from_python
from nnprec.config.file import Config, read_config
from nnprec.config.input import InputConfig
from nnprec.config.precision import LayerPrecision, PrecisionConfig, is_of_scaled_format
from nnprec.config.section import Section, shown, spelled
from nnprec.config.train import TrainConfig
from nnprec.config.vary import Edit, edited
from nnprec.errors import OptionPlace, UserError
from nnprec.precision.cache import CACHE_KEY, PARTS
from nnprec.precision.keys import OVERLAYS, Precision

S = TypeVar("S", bound=Section)

Settings = Mapping[str, object] | str | Sequence[str]  # {key: value}, or "key=value"
_EXAMPLES = {"--budget": "min_digits=3", "--train": "loss_scale=1024"}


def input_with(input: InputConfig, data: object, text: object, **others: object) -> InputConfig:
    """The samples that an option gives replace the file's, of whichever kind those are."""
    replaced = []
    if data is not None:
        replaced += ["text", "tokens"]
    if text is not None:
        replaced += ["data", "distribution", "shape"]
    input = input.model_copy(update=dict.fromkeys(replaced))
    return input.with_options(data=data, text=text, **others)


def precision_with(
    config: Config,
    source: Path | Mapping[str, Any] | Precision | None,
    settings: Settings,
    dtypes: Sequence[object],
    edits: Sequence[Edit],
) -> PrecisionConfig:
    """The `source`'s block replaces the file's own. The edits apply to whichever is used."""
    edits = [edit for edit in edits if edit.is_of_precision]
    block = config.precision
    if isinstance(source, Precision):
        source = {**source.keys, "layers": source.layers}
    if isinstance(source, Mapping):
        keys = from_python(source, "precision", keyed=True)
        document = edited({"precision": keys.get("precision", keys)}, edits)
        block = Config.model_validate(document).precision
    elif source is not None and (block := read_config(source, edits).precision) is None:
        raise UserError("the file has no `precision:` block", place=str(source))
    return after_set(block, settings).with_options(dtype=dtypes or None)


def train_with(
    block: TrainConfig | None, settings: Settings, targets: object = None
) -> TrainConfig | None:
    for place, key, value in _each("--train", settings):
        block = (block or TrainConfig.empty()).with_key(place, key.removeprefix("train."), value)
    if targets is not None:
        block = (block or TrainConfig.empty()).with_options(targets=targets)
    return block


def after_set(
    block: PrecisionConfig | None, settings: Settings, option: str = "--set"
) -> PrecisionConfig:
    return with_settings(block or PrecisionConfig.empty(), LayerPrecision, option, settings)


def with_settings(block: S, rule: type[Section], option: str, settings: Settings) -> S:
    """A key is one of the block's, layers.GLOB, or layers.GLOB.KEY for a key of a `rule`."""
    for place, key, value in _each(option, settings):
        key, value = _nested(rule, key, value)
        if spelled(key) == "layers" and isinstance(value, Mapping):  # by glob, as in a file
            for glob, keys in value.items():
                place = _place(option, f"layers.{glob}", keys)
                block = _with_rule(block, rule, place, str(glob), keys)
        elif spelled(key).startswith("layers."):
            glob, keys = _glob_and_keys(rule, key.partition(".")[2], value)
            block = _with_rule(block, rule, place, glob, keys)
        else:
            block = block.overridden(block.model_validate(from_option(place, key, value)))
    return block


def _nested(rule: type[Section], key: str, value: Any) -> tuple[str, Any]:
    """`weights.group=32` is `weights={group: 32}`. A layer's own name may hold `.weights.` too."""
    outer, _, field = key.rpartition(".")
    glob, _, last = outer.removeprefix("layers.").rpartition(".")
    if last in PARTS and spelled(glob.rpartition(".")[2]) == CACHE_KEY:
        return _nested(rule, outer, {field: value})
    if spelled(last) not in rule.model_fields.keys() & OVERLAYS:
        return key, value
    in_rule = glob and (is_of_scaled_format(field) or spelled(last) == CACHE_KEY)
    return (outer, {field: value}) if in_rule or outer == last else (key, value)


def _each(option: str, settings: Settings) -> Iterator[tuple[str, str, Any]]:
    """Each one's place, key and value."""
    for setting in settings if isinstance(settings, list | tuple) else [settings]:
        if isinstance(setting, Mapping):
            for key, value in setting.items():
                yield _place(option, key, value), _own(str(key)), value
            continue
        if not isinstance(setting, str):
            cause = f"expected KEY=VALUE or a mapping, not {shown(setting)}"
            raise UserError(cause, place=option)
        key, _, value = (part.strip() for part in setting.rpartition("="))
        if not key or not value:
            hint = f"as in {_EXAMPLES.get(option, 'accumulate=float16')}"
            raise UserError("expected KEY=VALUE", place=f"{option} {setting}", hint=hint)
        yield f"{option} {setting}", _own(key), value


def _place(option: str, key: object, value: object) -> str:
    return f"{option} {key}={value}" if isinstance(value, str | int | float) else f"{option} {key}"


def _own(key: str) -> str:
    return key.strip().removeprefix("precision.").removeprefix("budget.")


def _glob_and_keys(kind: type[Section], target: str, value: Any) -> tuple[str, Any]:
    """What follows the last dot is a key of the rule, or else part of the layer's name."""
    glob, _, key = target.rpartition(".")
    return (glob, {key: value}) if glob and spelled(key) in kind.model_fields else (target, value)


def _with_rule(block: S, kind: type[Section], place: str, glob: str, keys: Any) -> S:
    keys = keys if isinstance(keys, Mapping) else {kind.shorthand: keys}
    rule = kind.model_validate(from_python(keys, OptionPlace(place)))
    rules = dict(vars(block)["layers"] or {})
    earlier = rules.pop(glob, None)
    rules[glob] = earlier.overridden(rule) if earlier else rule
    return block.model_copy(update={"layers": rules})
