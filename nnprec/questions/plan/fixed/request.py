"""What the user asks of a fixed-point plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from nnprec.errors import UserError
from nnprec.precision.keys import Keys, Precision

FIXED = "fixed"  # the dtype that asks for it
SHORTEST, LONGEST = 2, 53  # that a Q format can be
_ANY_LENGTH = tuple(range(SHORTEST, 33))


@dataclass(frozen=True)
class WordRequest:
    keys: Keys  # for every layer, besides its formats
    lengths: tuple[int, ...]  # in bits, rising
    kept: Sequence[Keys]  # each layer's own keys, which the plan must not change
    hls: bool = False  # the plan is for hls4ml, whose sigmoid and tanh are tables

    @classmethod
    def of(cls, keys: Keys, lengths: object, kept: Sequence[Keys]) -> Self:
        if own := keys.keys() & {"storage", "weights"}:
            raise UserError(f"a fixed-point plan chooses the formats, so `{min(own)}` has no place")
        others = {key: value for key, value in keys.items() if key != "dtype"}
        request = cls(others, _ANY_LENGTH if lengths is None else _parsed(lengths), kept)
        if not any(request.chooses(layer, "storage") for layer in range(len(kept))):
            raise UserError("every layer has a format of its own, so nothing is left to plan")
        return request

    def chooses(self, layer: int, key: str) -> bool:
        """Whether the plan sets a layer's `storage` or `weights`."""
        return self.kept[layer].keys().isdisjoint(("dtype", key))

    @property
    def typical(self) -> Precision:
        """To choose the reference's arithmetic by, before any range is known."""
        return Precision({"dtype": "q8.8", **self.keys})


def _parsed(given: object) -> tuple[int, ...]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = [word.strip() for item in items for word in str(item).split(",")]
    known = {str(bits): bits for bits in range(SHORTEST, LONGEST + 1)}
    if not words or not all(word in known for word in words):
        cause = f"expected whole numbers of bits from {SHORTEST} to {LONGEST}, such as 8,16,32"
        raise UserError(cause, place="--word-lengths")
    return tuple(sorted({known[word] for word in words}))
