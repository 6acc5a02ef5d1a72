"""Inputs with no values, such as a language model's past keys and values on its first pass."""

from collections.abc import Sequence

from nnprec.config.input import InputConfig
from nnprec.data.inputs import InputSpec
from nnprec.data.opening import is_table, open_data
from nnprec.numerics.arrays import Shape


def empty_inputs(specs: Sequence[InputSpec], config: InputConfig) -> dict[str, Shape]:
    """Those whose open axis has length 0 in the data, and the caches that the data leaves out."""
    open_ended = [spec for spec in specs if spec.shape and spec.shape.count(None) == 1]
    if len(specs) == 1 or not open_ended or is_table(config.data):
        return {}
    arrays = {} if config.data is None else open_data(config.data, "the data")
    empty = {}
    for spec in open_ended:
        shape, given = tuple(length or 0 for length in spec.shape or ()), arrays.get(spec.name)
        if given.shape[1:] == shape if given else _is_cache(spec):
            empty[spec.name] = shape
    return empty if len(empty) < len(specs) else {}


def _is_cache(spec: InputSpec) -> bool:
    """Exporters name them so, and shape them as (heads, length, width)."""
    return spec.name.startswith("past") and len(spec.shape or ()) == 3 and not spec.integer
