"""Opens the user's data, whether it is a file of arrays or is held in memory."""

from collections.abc import Collection, Mapping
from pathlib import Path

from nnprec.config.input import Data
from nnprec.data.arrays import open_arrays
from nnprec.data.stored import Stored

_ENDINGS = ".npy, .npz, .safetensors or .csv"
_TABLE_ENDINGS = (".csv", ".tsv", ".txt")

_USUAL_NAMES = ("input", "inputs", "x", "data")


def is_table(data: object) -> bool:
    return isinstance(data, Path) and data.suffix.lower() in _TABLE_ENDINGS


def open_data(data: Data, origin: str) -> dict[str, Stored]:
    """Any but a CSV file. An array with no name has the name ''."""
    if isinstance(data, Path):
        return open_arrays(data, _ENDINGS)
    if isinstance(data, Mapping):
        return {name: Stored.holding(array, f"{origin}: '{name}'") for name, array in data.items()}
    return {"": Stored.holding(data, origin)}


def only_array(names: Collection[str], usual: Collection[str] = _USUAL_NAMES) -> str | None:
    """The name of a lone array, or of the one that has a usual name."""
    found = [name for name in names if len(names) == 1 or name.lower() in usual]
    return found[0] if len(found) == 1 else None
