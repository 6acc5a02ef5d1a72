"""Finds the fewest layers whose widening does what is asked, by halving."""

import re
from collections.abc import Callable, Mapping, Sequence

_ONE_BY_ONE = 48  # more layers are tried in kinds, such as every block's norm

Group = Sequence[str]  # layers that are widened together


def groups_of(layers: Group, modules: Mapping[str, str]) -> list[Group]:
    """Each layer alone or, if there are many, each kind of layer."""
    if len(layers) <= _ONE_BY_ONE:
        return [[name] for name in layers]
    kinds: dict[str, list[str]] = {}
    for name in layers:
        kinds.setdefault(re.sub(r"\d+", "", modules[name] or name), []).append(name)
    return list(kinds.values())


class LayerSearch:
    def __init__(self, is_enough: Callable[[frozenset[str]], bool], runs: int) -> None:
        """`is_enough` runs the model with some layers widened. It is asked about `runs` times."""
        self._is_enough, self._runs = is_enough, runs
        self._answers: dict[frozenset[str], bool] = {}

    @property
    def cut_short(self) -> bool:
        return len(self._answers) >= self._runs

    def fewest(self, layers: Group, modules: Mapping[str, str]) -> list[Group]:
        """Of layers that are enough together. The earlier ones are preferred.

        Among kinds of layer first, in a large model; then one by one, if that ends in time.
        """
        coarse = self._needed([], groups_of(layers, modules))
        if len(layers) <= _ONE_BY_ONE:
            return coarse
        members = {name for kind in coarse for name in kind}
        fine = self._needed([], [[name] for name in layers if name in members])
        return coarse if self.cut_short else fine

    def _needed(self, settled: list[Group], candidates: list[Group]) -> list[Group]:
        """Of candidates that are enough together with the settled groups, those that it takes."""
        if len(candidates) == 1 or self.cut_short:
            return candidates
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        for half in (early, late):
            if self._suffices(settled + half):
                return self._needed(settled, half)
        late = self._needed(settled + early, late)
        return self._needed(settled + late, early) + late

    def _suffices(self, groups: list[Group]) -> bool:
        layers = frozenset(name for group in groups for name in group)
        if layers not in self._answers:
            self._answers[layers] = self._is_enough(layers)
        return self._answers[layers]
