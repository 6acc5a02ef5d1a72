"""Holds `nnprec check` against two oracles, on random cases with planted hazards.

An independent evaluator judges ONNX networks, and PyTorch really running judges modules that are
written in odd ways. Exits with 1 on any false pass, case without a verdict or changed module, on
1% of false alarms or 3% of refused modules, or unless widening the blamed layers recovers half of
the lost digits in 95% of the networks that name a cause.
"""

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from tests.differential import cases, oracle, scoring
from tests.differential.modules import cases as module_cases
from tests.differential.modules import oracle as module_oracle
from tests.differential.modules import scoring as module_scoring
from tests.differential.scoring import MISSES, Score

MOST_FALSE_ALARMS = 0.01  # of the cases that must pass
MOST_WRONG_BLAMES = 0.05  # of the cases that name a cause
MOST_REFUSED = 0.03  # of the modules


class Kind(NamedTuple):
    cases: int
    draw: Callable
    oracle: Callable
    score: Callable


KINDS = {
    "networks": Kind(1200, cases.draw, oracle.Oracle, scoring.score),
    "modules": Kind(1000, module_cases.draw, module_oracle.Oracle, module_scoring.score),
}


def score_seed(kind: Kind, seed: int) -> Score:
    with threadpool_limits(1):  # each core has a process
        return kind.score(kind.draw(seed))


def show(kind: Kind, seed: int) -> None:
    case = kind.draw(seed)
    result = kind.score(case)
    misses = [f"{miss}: {evidence}" for miss, evidence in result.misses.items()]
    print(case, kind.oracle(case), result.report, "\n".join(misses) or "No miss.", sep="\n\n")


def counts(scores: Sequence[Score]) -> dict[str, int]:
    return {
        "must fail": sum(each.verdict == "fail" for each in scores),
        "must pass": sum(each.verdict == "pass" for each in scores),
        "too close": sum(each.verdict == "close" for each in scores),
        "blames": sum(each.blamed_share is not None for each in scores),
        "large losses": sum(each.large_loss for each in scores),
        "trials": sum(each.trials for each in scores),
        "raises": sum(each.raises for each in scores),
        "corrected": sum(each.corrected for each in scores),
        **{miss: sum(miss in each.misses for each in scores) for miss in MISSES},
    }


def print_table(scores: Sequence[Score]) -> None:
    hazards = dict.fromkeys(each.hazard for each in scores)
    groups = {name: [each for each in scores if each.hazard == name] for name in hazards}
    titles = [title for title, count in counts(scores).items() if count]
    print(f"{'hazard':16}", *titles, sep="  ")
    for name, group in {**groups, "all": scores}.items():
        cells = [f"{counts(group)[title] or '.':>{len(title)}}" for title in titles]
        print(f"{name:16}", *cells, sep="  ")
    print()
    for miss in MISSES:
        if seeds := [each.seed for each in scores if miss in each.misses]:
            print(f"Seeds with {miss}:", *seeds)


def meets_goals(scores: Sequence[Score]) -> bool:
    total = counts(scores)

    def share(part: str, whole: str) -> float:
        fraction = total[part] / max(total[whole], 1)
        if total[whole]:
            print(f"{part}: {total[part]} of {total[whole]} {whole} ({fraction:.1%})")
        return fraction

    total["cases"] = len(scores)
    print()
    share("too close", "cases")
    share("corrected", "cases")
    goals = [
        share("no verdict", "cases") == 0,
        share("changed", "cases") == 0,
        share("refused", "cases") < MOST_REFUSED,
        share("false pass", "must fail") == 0,
        share("false alarm", "must pass") < MOST_FALSE_ALARMS,
        share("wrong blame", "blames") <= MOST_WRONG_BLAMES,
    ]
    share("no cause", "large losses")
    share("no remedy", "large losses")
    share("wrong trial", "trials")
    # Blaming every layer would always be confirmed.
    if shares := [each.blamed_share for each in scores if each.blamed_share]:
        print(f"The median blame names {statistics.median(shares):.0%} of the layers.")
    return all(goals)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.differential", description=__doc__)
    parser.add_argument("count", nargs="?", type=int, help="how many cases of each kind")
    parser.add_argument("--kind", choices=KINDS, help="only this kind of case")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first case")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one case in full")
    arguments = parser.parse_args()
    if arguments.show is not None:
        show(KINDS[arguments.kind or "networks"], arguments.show)
        return True
    if arguments.count is not None and arguments.count < 1:
        parser.error("the count must be 1 or more")
    met = []
    for name in [arguments.kind] if arguments.kind else KINDS:
        kind = KINDS[name]
        seeds = range(arguments.first, arguments.first + (arguments.count or kind.cases))
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            scores = list(pool.map(partial(score_seed, kind), seeds))
        print(f"\n{len(scores):,} {name}\n")
        print_table(scores)
        met.append(meets_goals(scores))
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
