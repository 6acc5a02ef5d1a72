"""Holds the PyTorch front end's reference to PyTorch itself, on its OpInfo samples.

Exits with 1 if any operator is wrong or crashes.
"""

import argparse
import gc
import sys
from collections import Counter

import torch

from tests.frontends.torch.opinfo import (
    AGREES,
    CRASHED,
    REFUSED,
    WRONG,
    differentiated,
    operators,
    outcomes,
    samples_of,
)

PARTLY = "partly refused"
TYPES = "float64", "complex128", "int64", "uint8", "bool"
TOGETHER = 32  # samples in one trace
LARGE = 2**18  # values in a sample, which then has a trace to itself


def sweep(cases: list) -> list[tuple[str, str]]:
    """An operator whose first, middle and last samples are refused is tried no further."""
    tried = []
    for place in dict.fromkeys((0, len(cases) // 2, len(cases) - 1) if cases else ()):
        tried += outcomes([cases[place]])
        if tried[-1][0] != REFUSED:
            large = any(torch.is_tensor(x.input) and x.input.numel() > LARGE for _, x in cases)
            count = 1 if large else TOGETHER
            starts = range(0, len(cases), count)
            return [each for i in starts for each in outcomes(cases[i : i + count])]
    return tried


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo names (default: all)")
    parser.add_argument("--dtype", default="float64", choices=TYPES)
    parser.add_argument("--most", type=int, metavar="N", help="samples of each operator")
    parser.add_argument(
        "--gradients", type=int, nargs="?", const=1, metavar="ORDER", help="hold those, in float64"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - operators().keys():
        parser.error(f"no operator is named {', '.join(sorted(unknown))}")
    gc.freeze()  # or each trace would have the collector go through all the samples
    by_operator, by_sample = Counter[str](), Counter[str]()
    for name in arguments.names or operators():
        if arguments.gradients:
            cases = differentiated(operators()[name], arguments.gradients, arguments.most)
        else:
            cases = samples_of(operators()[name], getattr(torch, arguments.dtype), arguments.most)
        found = sweep(cases)
        if not found:
            continue
        reasons = dict(reversed(found))
        worst = next(each for each in (CRASHED, WRONG, REFUSED, AGREES) if each in reasons)
        verdict = PARTLY if worst == REFUSED and AGREES in reasons else worst
        by_operator[verdict] += 1
        by_sample.update(each for each, _ in found)
        if verdict != AGREES:
            print(f"{verdict}: {name}: {reasons[worst]}", flush=True)
    print(f"\n{'':16}{'operators':>10}{'samples':>10}")
    for verdict in (AGREES, PARTLY, REFUSED, WRONG, CRASHED):
        print(f"{verdict:16}{by_operator[verdict]:>10,}{by_sample[verdict]:>10,}")
    return not (by_operator[WRONG] or by_operator[CRASHED])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
