"""How often `verify` names the module in which a small bug was planted, and rejects a correct run.

`python -m benchmarks.planted_bugs [FIRST_SEED [SEEDS]]`. It lists each run judged wrongly.
"""

import sys
from collections import defaultdict
from itertools import product

import numpy as np
import torch

import nnprec
from tests.questions.verify.planted import (
    BUGS,
    DTYPES,
    deployed_copy,
    language_model,
    tokens,
    with_bug,
)

ATTENTIONS = ("eager", "sdpa")


def planted(seeds: range) -> None:
    rows = defaultdict(list)
    for seed, name, dtype in product(seeds, BUGS, DTYPES):
        model = language_model(seed, ATTENTIONS[seed % 2])
        deployed, path = with_bug(model, dtype, name)
        report = nnprec.verify(model, data=tokens(seed), outputs=deployed)
        located = report.first_departure == path
        rows[name].append((1, report.arrays[-1].outcome != "ok", not report.passed, located))
        if not located:
            print(f"{seed}, {dtype}, {name}: {report.first_departure!r}, and not '{path}'")
    rows["**All bugs**"] = [counts for row in rows.values() for counts in row]
    print("\n| Bug | Runs | The logits show it | Rejected | Located |\n|---|--:|--:|--:|--:|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(map(str, np.sum(row, 0)))} |")


def correct(seeds: range) -> None:
    """Each attention is held to each. Half of the models have Hugging Face's small weights."""
    runs, rejected = 0, 0
    dtypes = (*DTYPES, "autocast-float16", "autocast-bfloat16")
    for seed, dtype, ours, theirs in product(seeds, dtypes, ATTENTIONS, ATTENTIONS):
        model = language_model(seed, ours, spread=(0.1, 0.02)[seed % 2])
        data = tokens(seed, (None, "right", "left")[runs % 3])
        deployed = deployed_copy(model, dtype, theirs)
        report = nnprec.verify(model, data=data, dtype=dtype, outputs=deployed)
        runs, rejected = runs + 1, rejected + (not report.passed)
        if not report.passed:
            print(f"{seed}, {dtype}, {theirs} as {ours}, {report.first_departure}: {report.reason}")
    print(f"\n{rejected} of {runs} correct runs were rejected.")


def main(first: int = 100, count: int = 2) -> None:
    torch.set_num_threads(1)
    planted(range(first, first + count))
    correct(range(first, first + count))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
