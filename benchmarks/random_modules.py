"""Analyses random PyTorch modules, and compares their digits with PyTorch really running so.

Each is run in float16, bfloat16, both autocast policies and fp8. Exits with 1 if any crashes.
"""

import argparse
import statistics
import sys
import traceback

from tests.frontends.torch.random_modules import draw, outcome

CLOSE = 0.15  # digits


def main() -> bool:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.random_modules", description=__doc__
    )
    parser.add_argument("count", nargs="?", type=int, default=200, help="how many modules")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first module")
    arguments = parser.parse_args()
    exits, gaps = {0: 0, 2: 0, 3: 0}, []
    for seed in range(arguments.first, arguments.first + arguments.count):
        title = f"{seed} ({', '.join(draw(seed))})"
        try:
            found = outcome(draw(seed), seed)
        except Exception:
            exits[3] += 1
            print(f"{title} crashed:\n{traceback.format_exc()}", flush=True)
            continue
        exits[2 if found.refusal else 0] += 1
        gaps += map(abs, found.gaps.values())
        far = [f"{gap:+.2f} in {name}" for name, gap in found.gaps.items() if not abs(gap) <= CLOSE]
        if found.refusal or far:
            print(
                f"{title}: {found.refusal.cause if found.refusal else ', '.join(far)}", flush=True
            )
    print("\nExit codes:", ", ".join(f"{code} for {count}" for code, count in exits.items()))
    if gaps:
        close = sum(gap <= CLOSE for gap in gaps)
        print(f"{close} of {len(gaps)} runs are within {CLOSE} digits of PyTorch.")
        print(f"The median gap is {statistics.median(gaps):.3f}, and the largest {max(gaps):.2f}.")
    return not exits[3]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
