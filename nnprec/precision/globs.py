"""Which layers a glob picks. Loads neither NumPy nor numba."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import translate
from functools import lru_cache


def labels(name: str, module: str = "") -> list[str]:
    """All that a layer is known by: its name, its module, and each module around that."""
    parts = module.split(".") if module else []
    return [name, *(".".join(parts[:depth]) for depth in range(len(parts), 0, -1))]


def matches(name: str, glob: str, module: str = "") -> bool:
    """A label that is spelt out always matches, even if it has brackets in it."""
    return any(label == glob or pattern(glob).match(label) for label in labels(name, module))


class GlobIndex:
    """Globs by the plain text that they start with, since a plan may have one for each layer."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._by_start: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for position, glob in enumerate(globs):
            self._by_start[re.split(r"[*?\[{]", glob)[0]].append((position, glob))
        self._lengths = {len(start) for start in self._by_start}

    def last_match(self, name: str, module: str = "") -> str | None:
        starts = {label[:length] for label in labels(name, module) for length in self._lengths}
        found = sorted(each for start in starts for each in self._by_start.get(start, ()))
        return next((glob for _, glob in reversed(found) if matches(name, glob, module)), None)


@lru_cache(maxsize=4096)
def pattern(glob: str) -> re.Pattern[str]:
    """The shell's wildcards, and one list of alternatives: `block.{0,3}.*`."""
    braces = re.fullmatch(r"([^{]*)\{([^{}]*,[^{}]*)\}(.*)", glob, re.DOTALL)
    globs = [braces[1] + each + braces[3] for each in braces[2].split(",")] if braces else [glob]
    return re.compile("|".join(map(translate, globs)))
