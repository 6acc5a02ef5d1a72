"""Writes a precision as the `precision:` block that `--precision` reads."""

import io

from ruamel.yaml import YAML

from nnprec.precision.keys import Precision


def precision_yaml(precision: Precision, comment: str) -> str:
    block = dict(precision.keys)
    if precision.layers:
        rules = precision.layers.items()
        block["layers"] = {g: r["dtype"] if set(r) == {"dtype"} else dict(r) for g, r in rules}
    text, yaml = io.StringIO(), YAML()
    yaml.width = 10_000  # a long layer name stays on its line
    yaml.dump({"precision": block}, text)
    return f"# {comment}\n{text.getvalue()}"
