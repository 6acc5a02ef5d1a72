"""Which layers a glob picks. Loads neither NumPy nor numba."""

import re
from fnmatch import translate
from functools import lru_cache


def labels(name: str, module: str = "") -> list[str]:
    """All that a layer is known by: its name, its module, and each module around that."""
    parts = module.split(".") if module else []
    return [name, *(".".join(parts[:depth]) for depth in range(len(parts), 0, -1))]


def matches(name: str, glob: str, module: str = "") -> bool:
    """A label that is spelt out always matches, even if it has brackets in it."""
    return any(label == glob or pattern(glob).match(label) for label in labels(name, module))


@lru_cache(maxsize=4096)
def pattern(glob: str) -> re.Pattern[str]:
    """The shell's wildcards, and one list of alternatives: `block.{0,3}.*`."""
    braces = re.fullmatch(r"([^{]*)\{([^{}]*,[^{}]*)\}(.*)", glob, re.DOTALL)
    globs = [braces[1] + each + braces[3] for each in braces[2].split(",")] if braces else [glob]
    return re.compile("|".join(map(translate, globs)))
