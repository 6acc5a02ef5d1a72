"""Shares the user's text among the importance, the prices and the confirmation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.data.inputs import samples_taken
from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.tokenizing import tokenized
from nnprec.numerics.arrays import Array

_TOKENS, _SAMPLES = 128, 48  # by default
_FEWEST = 6  # llama-imatrix wants two whole pieces, and a tokenizer of its own may count fewer


@dataclass(frozen=True)
class Pieces:
    """Tokens, as (pieces, length)."""

    important: str  # the text that llama-imatrix reads
    priced: Array  # every other piece of that
    unseen: Array  # from later in the text
    count: int  # of them all

    @classmethod
    def of(cls, config: InputConfig, tokenizer: Any, longest: int) -> Self:
        """They are spread over the whole text, whose start may be on one subject."""
        length = config.tokens or min(_TOKENS, longest)
        whole = config.model_copy(update={"tokens": length, "samples": None})
        rows: Sequence[Sequence[int]] = tokenized(config.text, tokenizer, longest, whole).rows
        rows = [row for row in rows if len(row) == length]
        if len(rows) < _FEWEST:
            cause = f"a plan needs {_FEWEST} pieces of {length:,} tokens, and this has {len(rows)}"
            place = str(config.text) if isinstance(config.text, Path) else "text"
            raise UserError(cause, place=place, hint="give more text, or fewer --tokens")
        count, _ = samples_taken(config, len(rows), "the text")
        if count < _FEWEST:
            raise config.mistake("samples", f"a plan needs at least {_FEWEST}")
        count = config.samples or min(count, _SAMPLES)
        pieces = np.array([rows[i * len(rows) // count] for i in range(count)], np.int64)
        seen, unseen = np.split(pieces, [count - count // 3])
        text = tokenizer.decode(seen.ravel().tolist(), skip_special_tokens=True)
        return cls(text, seen[::2].copy(), unseen, count)
