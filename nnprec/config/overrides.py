"""A command's options, laid over the blocks of a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnprec.config.document import from_python
from nnprec.config.edits import Edit, edited
from nnprec.config.file import Config, read_config
from nnprec.config.input import InputConfig
from nnprec.config.precision import LayerPrecision, PrecisionConfig
from nnprec.config.settings import Settings, with_settings
from nnprec.errors import UserError
from nnprec.precision.keys import Precision


def input_with(input: InputConfig, data: object, text: object, **others: object) -> InputConfig:
    """The samples that an option gives replace the file's, of whichever kind those are."""
    replaced = ["text", "tokens"] * (data is not None)
    replaced += ["data", "distribution", "shape"] * (text is not None)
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
    block = with_settings(block or PrecisionConfig.empty(), LayerPrecision, "--set", settings)
    return block.with_options(dtype=dtypes or None)
