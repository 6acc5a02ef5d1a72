"""Holds `plan --dtype fixed` to random networks: it must not crash, nor miss a plan that exists.

    python -m benchmarks.random_plans [COUNT] [FIRST_SEED]

It needs PyTorch. `check` judges each plan, and its rules judge single formats where there is none.
"""

import sys
import time
import traceback
from collections import Counter

from tests.questions.plan.random_networks import draw, outcome

RIGHT = ("planned", "impossible")


def main(count: int = 500, first: int = 0) -> int:
    counts: Counter[tuple[str, str]] = Counter()
    for seed in range(first, first + count):
        kind = "undrawn"
        try:
            case = draw(seed)
            kind, found = case.kind, outcome(case)
        except Exception:
            found = traceback.format_exc(limit=-3)
        if found not in RIGHT:
            print(f"seed {seed}, {kind}: {found}", flush=True)
        counts[kind, found if found in RIGHT else "wrong"] += 1
        if counts.total() % 50 == 0:
            print(f"{counts.total()} done, in {time.process_time():.0f} s", file=sys.stderr)
    print(f"{'':14}{'planned':>11}{'impossible':>11}{'wrong':>11}")
    for kind in dict.fromkeys(kind for kind, _ in counts):
        print(f"{kind:14}", *(f"{counts[kind, x]:10}" for x in (*RIGHT, "wrong")))
    print(f"{time.process_time():.0f} s of CPU")
    return int(any(found == "wrong" for _, found in counts))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
