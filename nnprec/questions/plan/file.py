"""Writes a precision as the `precision:` block that `--precision` reads."""

import io
from typing import Any

from ruamel.yaml import YAML

from nnprec.precision.keys import OPERAND_KEYS, Keys, Precision
from nnprec.precision.mappings import fields_of


def precision_yaml(precision: Precision, comment: str) -> str:
    block = _written(precision.keys)
    if precision.layers:
        rules = precision.layers.items()
        block["layers"] = {g: r["dtype"] if set(r) == {"dtype"} else _written(r) for g, r in rules}
    text, yaml = io.StringIO(), YAML()
    yaml.width = 10_000  # a long layer name stays on its line
    yaml.dump({"precision": block}, text)
    return f"# {comment}\n{text.getvalue()}"


def _written(keys: Keys) -> dict[str, Any]:
    """A scaled format's name may be a mapping's text."""
    mappings = (key for key in OPERAND_KEYS if fields_of(keys.get(key, "")))
    return {**keys, **{key: YAML().load(keys[key]) for key in mappings}}
