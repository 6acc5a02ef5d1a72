"""The one search: for a smallest set of suspects that is enough to do a harm, or to cure it.

It halves the candidates again and again, so k of n take at most 2k log2(n) runs.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from nnprec.graph.nodes import Graph

_ONE_BY_ONE = 48  # more layers are tried in kinds, such as every block's norm

T = TypeVar("T", bound=Hashable)
Group = tuple[str, ...]  # layers that are widened together


class Search(Generic[T]):
    """Among candidates that suffice all together, where the empty set does not.

    `suffices` runs the model, so no set is tried twice, and after `runs` the search stops with the
    smallest set so far. What it returns has been seen to suffice, even where more is not better.
    """

    def __init__(self, suffices: Callable[[frozenset[T]], bool], runs: float = math.inf) -> None:
        self._suffices, self._runs = suffices, runs
        self._answers: dict[frozenset[T], bool] = {}
        self.cut_short = False

    def smallest_set(self, candidates: Sequence[T]) -> list[T]:
        """One from which no member can be dropped, and within one half if that is enough."""
        return [*self._needed(frozenset(), candidates, in_order=False)][::-1]

    def smallest_set_if_in_time(self, candidates: Sequence[T]) -> list[T] | None:
        """It gives up as soon as the runs that are left cannot be enough."""
        found = [*self._needed(frozenset(), candidates, in_order=False, owed=0)][::-1]
        return None if self.cut_short else found

    def tipping_point(self, candidates: Sequence[T]) -> T:
        """The one with which they first suffice, taken in order. It takes log2(n) runs."""
        return next(self._needed(frozenset(), candidates, in_order=True))

    def suffices(self, chosen: frozenset[T], owed: int | None = None) -> bool:
        """False, with no run, if that would leave fewer runs than are `owed` to other sets."""
        if chosen not in self._answers:
            if self.cut_short or len(self._answers) + (owed or 0) >= self._runs:
                self.cut_short = True
                return False
            self._answers[chosen] = self._suffices(chosen)
        return self._answers[chosen]

    def _needed(
        self,
        settled: frozenset[T],
        candidates: Sequence[T],
        in_order: bool,
        owed: int | None = None,
    ) -> Iterator[T]:
        """From the last to the first. `settled` suffices with all the candidates, but not alone.

        If the search must end, the halves that wait their turn are `owed` at least so many runs.
        """
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        if not early:
            yield from late
        elif self.suffices(settled.union(early), owed):
            yield from self._needed(settled, early, in_order, owed)
        elif not in_order and self.suffices(settled.union(late), owed):
            yield from self._needed(settled, late, in_order, owed)
        else:
            with_early = None if owed is None else owed + len(early).bit_length() - 1
            for each in self._needed(settled.union(early), late, in_order, with_early):
                yield each
                settled |= {each}
            yield from self._needed(settled, early, in_order, owed)


def parts_of(graph: Graph) -> dict[str, str]:
    """By layer: the least that a user can widen with it.

    A training step's layers go with their backward pass: by module or, in the model's own
    `forward`, by line of code. Any other layer is a part by itself.
    """
    if not graph.is_step:
        return {layer.name: layer.name for layer in graph.layers}
    modules = set(graph.modules.values())
    return {
        x.name: x.name if x.name in modules else x.module or x.short_line or x.name
        for x in graph.layers
    }


def groups_of(graph: Graph, layers: Sequence[str]) -> list[Group]:
    """Each part alone or, if there are many, each kind of part."""
    parts, modules = _by_part(graph, layers), graph.modules
    if len(parts) <= _ONE_BY_ONE:
        return [*parts.values()]
    kinds = defaultdict[str, list[str]](list)
    for part, names in parts.items():
        kinds[re.sub(r"\d+", "", modules.get(part) or part)] += names
    return [*map(tuple, kinds.values())]


def fewest_parts(
    graph: Graph, layers: Sequence[str], suffice: Callable[[frozenset[str]], bool], runs: int
) -> tuple[list[Group], bool]:
    """The groups that it takes, and whether the search was cut short.

    A large model is searched by kinds of part first, and then one by one if that ends in time.
    """
    search = Search[Group](lambda groups: suffice(frozenset().union(*groups)), runs)
    parts, kinds = _by_part(graph, layers), search.smallest_set(groups_of(graph, layers))
    if len(parts) <= _ONE_BY_ONE:
        return kinds, search.cut_short
    members = frozenset().union(*kinds)
    singles = search.smallest_set_if_in_time([x for x in parts.values() if x[0] in members])
    return kinds if singles is None else singles, search.cut_short


def _by_part(graph: Graph, layers: Sequence[str]) -> dict[str, Group]:
    parts, members = parts_of(graph), defaultdict[str, list[str]](list)
    for name in layers:
        members[parts[name]].append(name)
    return {part: tuple(names) for part, names in members.items()}
