"""The report of `plan`, which other commands take as their `precision`."""

from dataclasses import dataclass
from typing import Any

from nnprec.precision.keys import Precision
from nnprec.report import planning


@dataclass(frozen=True, kw_only=True, repr=False)
class Planning(planning.Planning):
    """With the very rules that `out` writes, which the JSON gives only as they resolve."""

    precision: Precision

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "precision"}
