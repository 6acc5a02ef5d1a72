"""Holds `nnprec check` against an independent evaluator, on random networks with planted hazards.

Exits with 1 on any false pass or case without a verdict, on 1% of false alarms, or unless widening
the blamed layers recovers half of the lost digits in 95% of the cases that name a cause.
"""

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from threadpoolctl import threadpool_limits

from tests.differential.cases import draw
from tests.differential.oracle import Oracle
from tests.differential.scoring import MISSES, Score, score

MOST_FALSE_ALARMS = 0.01  # of the cases that must pass
MOST_WRONG_BLAMES = 0.05  # of the cases that name a cause


def score_seed(seed: int) -> Score:
    with threadpool_limits(1):  # each core has a process
        return score(draw(seed))


def show(seed: int) -> None:
    case = draw(seed)
    result = score(case)
    misses = [f"{miss}: {evidence}" for miss, evidence in result.misses.items()]
    print(case, Oracle(case), result.report, "\n".join(misses) or "No miss.", sep="\n\n")


def counts(scores: Sequence[Score]) -> dict[str, int]:
    return {
        "must fail": sum(each.verdict == "fail" for each in scores),
        "must pass": sum(each.verdict == "pass" for each in scores),
        "too close": sum(each.verdict == "close" for each in scores),
        "blames": sum(each.blamed_share is not None for each in scores),
        "large losses": sum(each.large_loss for each in scores),
        "trials": sum(each.trials for each in scores),
        **{miss: sum(miss in each.misses for each in scores) for miss in MISSES},
    }


def print_table(scores: Sequence[Score]) -> None:
    hazards = dict.fromkeys(each.hazard for each in scores)
    groups = {name: [each for each in scores if each.hazard == name] for name in hazards}
    print(f"{'hazard':16}", *counts(scores), sep="  ")
    for name, group in {**groups, "all": scores}.items():
        cells = [f"{count or '.':>{len(title)}}" for title, count in counts(group).items()]
        print(f"{name:16}", *cells, sep="  ")
    print()
    for miss in MISSES:
        if seeds := [each.seed for each in scores if miss in each.misses]:
            print(f"Seeds with {miss}:", *seeds)


def meets_goals(scores: Sequence[Score]) -> bool:
    total = counts(scores)

    def share(part: str, whole: str) -> float:
        fraction = total[part] / max(total[whole], 1)
        print(f"{part}: {total[part]} of {total[whole]} {whole} ({fraction:.1%})")
        return fraction

    total["cases"] = len(scores)
    print()
    share("too close", "cases")
    goals = [
        share("no verdict", "cases") == 0,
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
    parser.add_argument("count", nargs="?", type=int, default=1200, help="how many cases")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first case")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one case in full")
    arguments = parser.parse_args()
    if arguments.show is not None:
        show(arguments.show)
        return True
    if arguments.count < 1:
        parser.error("the count must be 1 or more")
    seeds = range(arguments.first, arguments.first + arguments.count)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        scores = list(pool.map(score_seed, seeds))
    print_table(scores)
    return meets_goals(scores)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
