"""The search for a smallest set, against brute force."""

import math
import random
from itertools import combinations

import pytest

from nnprec.diagnose.search import Search, fewest_parts
from nnprec.graph.nodes import Graph, Layer

SEEDS = range(200)


def subsets(items):
    return [frozenset(x) for size in range(len(items) + 1) for x in combinations(items, size)]


def monotone(seed):
    """Candidates, and a test that more of them never fail: any of a few sets, or enough weight."""
    draw = random.Random(seed)
    items = draw.sample(range(100), draw.randint(1, 9))
    if seed % 2:
        cures = [set(draw.sample(items, draw.randint(1, len(items)))) for _ in range(3)]
        return items, lambda chosen: any(cure <= chosen for cure in cures)
    weights = {item: draw.randint(1, 9) ** 2 for item in items}
    enough = draw.randint(1, sum(weights.values()))
    return items, lambda chosen: sum(weights[item] for item in chosen) >= enough


def erratic(seed):
    """As where a decision flips by chance: any set may suffice, and all together do."""
    draw, items = random.Random(seed), [*range(8)]
    good = {each for each in subsets(items) if each and draw.random() < 0.2} | {frozenset(items)}
    return items, good.__contains__


def counted(suffices):
    asked = []
    return asked, lambda chosen: asked.append(chosen) or suffices(chosen)


def test_the_set_suffices_and_no_part_of_it_does():
    for items, suffices in map(monotone, SEEDS):
        found = Search(suffices).smallest_set(items)
        assert [each for each in subsets(found) if suffices(each)] == [frozenset(found)]
        assert found == [item for item in items if item in found]


def test_the_first_candidate_that_suffices_alone_is_found_if_no_others_do_together():
    for alone in subsets(range(7))[1:]:
        search = Search(lambda chosen, alone=alone: bool(chosen & alone))
        assert search.smallest_set(range(7)) == [min(alone)]


def test_the_tipping_point_ends_the_shortest_prefix_that_suffices():
    for items, suffices in map(monotone, SEEDS):
        asked, counting = counted(suffices)
        first = next(x for i, x in enumerate(items) if suffices(frozenset(items[: i + 1])))
        assert Search(counting).tipping_point(items) == first
        assert len(asked) <= math.ceil(math.log2(len(items)))


@pytest.mark.parametrize("runs", [0, 1, 3, 6, math.inf])
@pytest.mark.parametrize("problem", [monotone, erratic])
def test_what_is_returned_suffices_however_soon_the_search_stops(problem, runs):
    for items, suffices in map(problem, SEEDS):
        (asked, counting), (needed, unlimited) = counted(suffices), counted(suffices)
        search = Search(counting, runs)
        assert suffices(frozenset(search.smallest_set(items)))
        assert len(set(asked)) == len(asked) <= runs
        Search(unlimited).smallest_set(items)
        assert search.cut_short == (len(needed) > runs)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_a_few_among_many_take_few_runs(count):
    culprits = set(random.Random(count).sample(range(1024), count))
    asked, counting = counted(lambda chosen: culprits <= chosen)
    assert Search(counting).smallest_set(range(1024)) == sorted(culprits)
    assert len(asked) <= 2 * count * 10


MODULES = {
    f"{kind}_{i}": f"blocks.{i}.{kind}" for i in range(30) for kind in ("norm", "attention", "mlp")
}
GRAPH = Graph((), tuple(Layer(name, "step", module) for name, module in MODULES.items()), {}, {})
NORMS = {f"norm_{i}" for i in range(30)}


def test_a_large_model_s_layers_are_found_one_by_one_if_there_is_time():
    found = fewest_parts(GRAPH, [*MODULES], {"norm_7", "mlp_21"}.issubset, runs=40)
    assert found == ([("norm_7",), ("mlp_21",)], False)


def test_they_are_found_by_kind_if_there_is_not():
    [group], cut_short = fewest_parts(GRAPH, [*MODULES], NORMS.issubset, runs=10)
    assert set(group) == NORMS and cut_short


def test_a_search_that_cannot_end_in_time_stops_early():
    asked, counting = counted(lambda chosen: len(chosen) == 512)
    assert Search(counting, 40).smallest_set_if_in_time(range(512)) is None
    assert len(asked) <= 10


@pytest.mark.parametrize("runs", [0, 1, 3, 6, 9])
@pytest.mark.parametrize("problem", [monotone, erratic])
def test_no_search_that_would_end_in_time_is_given_up(problem, runs):
    for items, suffices in map(problem, SEEDS):
        search = Search(suffices, runs)
        found = search.smallest_set(items)
        expected = None if search.cut_short else found
        assert Search(suffices, runs).smallest_set_if_in_time(items) == expected
