"""How a model's own file stores its weights, and the settings that it records beside them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Grid:
    """No step of a quantised type is wider than 2 x peak / `levels`, for a group's peak."""

    levels: int
    group: int | None  # of neighbours along the axis that is summed; None for the whole tensor


@dataclass(frozen=True)
class StoredTensor:
    name: str  # in the file
    type: str
    bytes: int  # with its scales
    grid: Grid | None = None  # None for floats of 16 bits or more
    transposed: bool = False  # the parameter's first axis is the one that is summed


@dataclass(frozen=True)
class Setting:
    name: str  # in the file
    value: float | tuple[float, ...]


@dataclass(frozen=True)
class Activations:
    """How a checkpoint quantises what its dense layers read."""

    words: str
    operands: str | None = None  # the scaled format that does the same, if there is one


@dataclass(frozen=True)
class Checkpoint:
    # By parameter. There are none unless it is a GGUF file or is quantised.
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    settings: Mapping[str, Setting] = field(default_factory=dict)  # by transformers' name
    activations: Activations | None = None

    @property
    def code_bits(self) -> int | None:
        """Of the narrowest codes, if it is quantised."""
        grids = (tensor.grid for tensor in self.tensors.values())
        return min((math.ceil(math.log2(grid.levels)) for grid in grids if grid), default=None)
