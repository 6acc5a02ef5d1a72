"""Short lists of globs that pick out a set of layers."""

import re
from collections.abc import Collection, Sequence
from fnmatch import filter as matching


def short_globs(chosen: Sequence[str], names: Collection[str], slack: float = 0.0) -> list[str]:
    """Each glob may also match `slack` unchosen layers for every chosen one."""
    wanted, left, globs = set(chosen), set(chosen), []
    for name in chosen:
        if name not in left:
            continue
        best, covered = _literal(name, names), {name}
        for glob in _patterns(name):
            found = set(matching(names, glob))
            fits = len(found - wanted) <= slack * len(found & wanted)
            if fits and len(found & left) > len(covered):
                best, covered = glob, found & left
        globs.append(best)
        left -= covered
    return globs


def _escaped(name: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", name)


def _literal(name: str, names: Collection[str]) -> str:
    plain = name == _escaped(name) or set(matching(names, name)) <= {name}
    return name if plain else _escaped(name)


def _patterns(name: str) -> list[str]:
    """The name with any numbers, and each of its modules with all that is in it."""
    cuts = [match.end() for match in re.finditer(r"[./]", name) if match.start()]
    stems = [_escaped(name), *(_escaped(name[:cut]) + "*" for cut in reversed(cuts))]
    stems += [_escaped(re.sub(r"_?\d+$", "", name)) + "*"]
    return list(dict.fromkeys([*stems, *(re.sub(r"\d+\*?", "*", stem) for stem in stems)]))
