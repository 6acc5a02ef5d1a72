"""The one error that is the user's to fix, and words for its messages.

Any other exception is a fault in nnprec.
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec


class UserError(Exception):
    """Bad input or usage: what is wrong, where, and what to try."""

    def __init__(self, cause: str, *, place: str | None = None, hint: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place
        self.hint = hint

    def __str__(self) -> str:
        message = f"{self.place}: {self.cause}" if self.place else self.cause
        return f"{message} ({self.hint})" if self.hint else message


class DtypeError(UserError):
    """The model fails in one of the dtypes, and the hint is to choose others."""


class OptionPlace(str):
    """The place of a value that an option gave, and not a file: `--set fma=false`."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """A hint that names the known word closest to a mistyped one, if any is close."""
    by_lowercase = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lowercase, n=1)
    return f"did you mean '{by_lowercase[close[0]]}'?" if close else None


def quoted(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    few = ", ".join(f"'{name}'" for name in names[:12])
    return f"{few}, ..." if len(names) > 12 else few


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(words: Sequence[str]) -> str:
    """`a, b, c, d, e and 5 more`."""
    few = ", ".join(words[:5])
    return f"{few} and {len(words) - 5:,} more" if len(words) > 5 else few


def listed(words: Sequence[str], limit: int | None = None) -> str:
    """`a, b and c`, or `a, b and 5 more`."""
    if limit is not None and len(words) > limit + 1:
        words = [*words[:limit], f"{len(words) - limit} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def require(extra: str, purpose: str, place: str | None, package: str | None = None) -> None:
    """Call it before importing an optional package, so that a user is told how to get it."""
    if find_spec(package or extra) is None:
        hint = (
            f'in a clone, run: pip install ".[{extra}]"; '
            f'or run: pip install "nnprec[{extra}] @ git+URL", with the repository\'s URL'
        )
        raise UserError(f"{purpose} needs the {extra} extra", place=place, hint=hint)
