"""Holds the proofs and the search for the worst input to their goals.

Usage: python -m benchmarks.proofs soundness [COUNT]
       python -m benchmarks.proofs controllers FOLDER [NAME ...]
       python -m benchmarks.proofs search FOLDER [NAME ...]

FOLDER has a YAML file with an `input.range` for each network, such as the 18 controllers of Lohar,
Jeangoudoux, Volkova and Darulova (2023). Exits with 1 if a goal is missed.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

import nnprec
from benchmarks.hardware.comparison import print_table
from nnprec.frontends.job import load_job
from nnprec.prove.search import WorstInputSearch
from nnprec.questions.analyze.worst_case import flat_box
from tests.engine.running import simulation_of
from tests.prove.plants import PLANTS, planted
from tests.prove.soundness import escapes, function, imported, network

WHOLE_BOX_EVERY = 3  # of the networks, which also get a proof with splitting and a search
FEWEST_PLANS = {1e-3: 17, 1e-5: 15}  # of 18
MOST_SECONDS, MEDIAN_RATIO, LARGE_RATIO = 60, 2, 10
SAMPLES = 10**6


def soundness(count: int) -> bool:
    wrong = 0
    for seed in range(count):
        found = [*escapes(network, seed, seed % WHOLE_BOX_EVERY == 0), *escapes(function, seed)]
        if found := [*found, *escapes(imported, seed)]:
            wrong += 1
            print(f"Seed {seed}: {', '.join(found)}", flush=True)
    print(f"{count:,} networks, functions and ONNX models each: {wrong} with a false bound.")
    cases, missed = (cache(function), cache(network), cache(imported)), []
    for name in PLANTS:
        with planted(name):
            if not any(escapes(case, seed) for seed in range(count) for case in cases):
                missed.append(name)
    print(f"{len(PLANTS) - len(missed)} of {len(PLANTS)} planted mistakes are found.", *missed)
    return not wrong and not missed


def controllers(files: Sequence[Path]) -> bool:
    """With truncation, as in the paper."""
    rows, ratios, seconds = [], {limit: [] for limit in FEWEST_PLANS}, []
    for file in files:
        rows.append([file.stem])
        for limit in FEWEST_PLANS:
            start = time.process_time()
            budget = {"max_proved_error": limit}
            report = nnprec.plan(file, dtype="fixed", set={"rounding": "down"}, budget=budget)
            seconds.append(time.process_time() - start)
            case, cells = report.runs[0].worst_case, ["none", ""]
            if report.plan:
                ratios[limit].append(case.proved_error / case.error)
                cells = [f"{report.plan.bits_per_weight:.1f}", f"{ratios[limit][-1]:.2f}"]
            rows[-1] += [*cells, f"{seconds[-1]:.0f}"]
        print(*rows[-1], file=sys.stderr, flush=True)
    titles = [f"{x}, {limit:g}" for limit in FEWEST_PLANS for x in ("Bits", "Proved / found", "s")]
    print_table(["Network", *titles], rows)
    met = [max(seconds) < MOST_SECONDS]
    for limit, found in ratios.items():
        median, large = statistics.median(found), sum(x > LARGE_RATIO for x in found)
        print(
            f"{limit:g}: {len(found)} plans, with a median ratio of {median:.2f}; {large} over 10."
        )
        met += [
            len(files) - len(found) <= 18 - FEWEST_PLANS[limit],
            median <= MEDIAN_RATIO,
            large <= 1,
        ]
    return all(met)


def search(files: Sequence[Path]) -> bool:
    """In 24-bit words that hold every value. Both sides simulate with the same code."""
    rows, met = [], []
    for file in files:
        model = load_job(file).model
        values = simulation_of(model, {"dtype": "float64"}).run(model.feed(range(256)), 0)
        whole = int(np.log2(max(np.abs(x).max() for x in values.values()))) + 4
        keys = {"dtype": f"q{whole}.{max(24 - whole, 0)}"}
        simulation, box = simulation_of(model, keys), flat_box(model)
        points = np.random.default_rng(0).uniform(box.low, box.high, (SAMPLES, len(box.low)))
        WorstInputSearch(simulation, box).errors(points[:2048])  # which compiles the kernels
        start = time.process_time()
        sampled = WorstInputSearch(simulation, box).errors(points).max()
        middle = time.process_time()
        found = WorstInputSearch(simulation, box).run(box.middle[None]).errors.max()
        part = (time.process_time() - middle) / (middle - start)
        rows.append([file.stem, f"{found / sampled:.2f}", f"{part:.3f}"])
        met.append(found >= sampled and part <= 0.1)
    print_table(["Network", "Error found / sampled", "Time"], rows)
    print(f"{sum(met)} of {len(met)} meet both goals.")
    return all(met)


def main(arguments: Sequence[str]) -> bool:
    match arguments:
        case ["soundness", *count]:
            return soundness(int(count[0]) if count else 2000)
        case ["controllers" | "search" as part, folder, *names]:
            files = [x for x in sorted(Path(folder).glob("*.yaml")) if not names or x.stem in names]
            return (controllers if part == "controllers" else search)(files)
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
