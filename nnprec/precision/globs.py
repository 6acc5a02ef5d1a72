"""Which layers a glob picks, and short globs for given layers. Loads neither NumPy nor numba."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import lru_cache


def labels(name: str, module: str = "") -> list[str]:
    """All that a layer is known by: its name, its module, and each module around that."""
    parts = module.split(".") if module else []
    return [name, *(".".join(parts[:depth]) for depth in range(len(parts), 0, -1))]


def matches(name: str, glob: str, module: str = "", line: str = "") -> bool:
    """A label that is spelt out always matches, even if it has brackets in it.

    A layer in no module is also known by its `line`, as `model.py:12`. That takes a glob with a
    colon, so that `model*` does not pick it by chance.
    """
    known = labels(name, module) + ([line] if line and not module and ":" in glob else [])
    return any(label == glob or pattern(glob).match(label) for label in known)


class GlobIndex:
    """Globs by the plain text that they start with, since a plan may have one for each layer."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._by_start: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for position, glob in enumerate(globs):
            self._by_start[re.split(r"[*?\[{]", glob)[0]].append((position, glob))
        self._lengths = {len(start) for start in self._by_start}

    def last_match(self, name: str, module: str = "", line: str = "") -> str | None:
        known = [*labels(name, module), line]
        starts = {label[:length] for label in known for length in self._lengths}
        found = sorted(each for start in starts for each in self._by_start.get(start, ()))
        return next((x for _, x in reversed(found) if matches(name, x, module, line)), None)


@lru_cache(maxsize=4096)
def pattern(glob: str) -> re.Pattern[str]:
    """The shell's wildcards, and one list of alternatives: `block.{0,3}.*`."""
    braces = re.fullmatch(r"([^{]*)\{([^{}]*,[^{}]*)\}(.*)", glob, re.DOTALL)
    globs = [braces[1] + each + braces[3] for each in braces[2].split(",")] if braces else [glob]
    return re.compile("|".join(map(translate, globs)))


class GlobWriter:
    """For one model, given the module of each of its layers."""

    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        self._layers: dict[str, set[str]] = defaultdict(set)  # by label
        for name, module in modules.items():
            for label in labels(name, module):
                self._layers[label].add(name)
        self._matched: dict[str, set[str]] = {}

    def matched(self, glob: str) -> set[str]:
        if glob not in self._matched:
            found = [*filter(pattern(glob).match, self._layers), *{glob} & self._layers.keys()]
            self._matched[glob] = set().union(*(self._layers[label] for label in found))
        return self._matched[glob]

    def cover(self, chosen: Iterable[str], slack: float = 0.0) -> list[str]:
        """Each glob may also match `slack` unchosen layers for every chosen one."""
        chosen = list(chosen)
        wanted, left, globs = set(chosen), set(chosen), []
        for name in chosen:
            if name not in left:
                continue
            best, covered = self.literal(name), {name}
            for glob in self._patterns(name):
                found = self.matched(glob)
                fits = len(found - wanted) <= slack * len(found & wanted)
                if fits and len(found & left) > len(covered):
                    best, covered = glob, found & left
            globs.append(best)
            left -= covered
        return globs

    def literal(self, name: str) -> str:
        """The layer's module if that holds nothing else, since reports print it; or its name."""
        module = self._modules[name]
        label = module if module and not name.startswith(module) else name
        label = label if self._layers[label] == {name} else name
        plain = label == _escaped(label) or self.matched(label) == {name}
        return label if plain else _escaped(label)

    def _patterns(self, name: str) -> list[str]:
        """Those of its modules, then those of its name; each also with any numbers."""
        _, *modules = labels(name, self._modules[name])
        words = [word for module in modules[:1] for word in re.findall(r"[^\W\d_]{3,}", module)]
        cuts = [match.end() for match in re.finditer(r"[./]", name) if match.start()]
        endings = [name[cut - 1 :] for cut in reversed(cuts)]
        stems = [*map(_escaped, modules), *(f"*{word}*" for word in reversed(words))]
        stems += [_escaped(name), *(_escaped(name[:cut]) + "*" for cut in reversed(cuts))]
        stems += [_escaped(re.sub(r"_?\d+$", "", name)) + "*"]
        stems += ["*" + _escaped(ending) for ending in endings]
        general = (re.sub(r"\*?\d+\*?", "*", stem) for stem in stems)
        return list(dict.fromkeys(x for pair in zip(stems, general, strict=True) for x in pair))


def _escaped(name: str) -> str:
    return re.sub(r"[*?\[{]", r"[\g<0>]", name)
