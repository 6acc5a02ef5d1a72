"""How well predictions, intervals and plans hold up, on seeds that the tests do not use."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nnprec
from benchmarks.shares import MLPS, share_gap
from tests.analysis.exhaustive import SMALL, optimum
from tests.analysis.networks import SUITE, dense, gaps, run_of, write

SEEDS = (11, 12, 13)
PRECISIONS = [
    ["float64,float32,float16,bfloat16"],
    ["tf32,fp8,mxfp8,mxfp6,mxfp4,nvfp4,int8,w4a16"],
    ["float8_e4m3fn,float8_e5m2,e5m6,q8.8,q16.16"],
    *(
        ["float32,float16,bfloat16", f"rounding={mode}"]
        for mode in ("nearest_away", "toward_zero", "up", "down", "stochastic")
    ),
    ["float16,bfloat16", "compute=storage", "order=sequential", "fma=false"],
    ["float16,bfloat16", "compute=storage", "order=pairwise"],
]


def prediction(folder):
    for dtypes, *settings in PRECISIONS:
        found = []
        for seed in SEEDS:
            for network in SUITE.values():
                path = write(folder, **network(), seed=seed)
                runs = nnprec.analyze(path, dtype=dtypes, set=settings).runs
                found += [gap for run in runs for gap in gaps(run).values()]
        print(
            f"{' '.join([dtypes, *settings])}: {len(found)} layers, "
            f"median gap {np.median(found):.3f}, worst {max(found):.3f}"
        )


def coverage(folder):
    random = np.random.default_rng(1)
    weights = {
        "a.weight": random.normal(size=(32, 24)) / 5,
        "b.weight": random.normal(size=(3, 32)),
    }
    layers = [dense(32, "gelu", name="a", bias=False), dense(3, name="b", bias=False)]
    path = write(folder, layers, shape=24, weights=weights)
    for dtype in ("float32", "float16", "bfloat16"):
        truth = run_of(path, dtype, samples=200_000, seed=9999).output.digits
        ranges = [run_of(path, dtype, seed=seed).output.digits_interval for seed in range(200, 400)]
        print(f"{dtype}: {np.mean([a <= truth <= b for a, b in ranges]):.1%} of intervals cover")


def shares(folder):
    for by_setting in (False, True):
        found = [
            share_gap(write(folder, **SUITE[name]()), dtype, by_setting)
            for name in MLPS
            for dtype in ("float16", "bfloat16")
        ]
        print(f"Shares, one layer at a time{' by --set' * by_setting}: worst gap {max(found):.3f}")


def plans(folder):
    ratios, simulations = [], []
    for network in SMALL.values():
        path = write(folder, **network(), seed=SEEDS[0])
        for narrow, more in (("float16", 0.06), ("float16", 0.2), ("bfloat16", 0.35)):
            dtypes, budget = [narrow, "float32"], run_of(path, narrow).output.digits + more
            report = nnprec.plan(path, dtype=dtypes, min_digits=budget)
            ratios.append(report.runs[0].bytes / optimum(path, dtypes, budget))
            simulations.append(report.plan.simulations)
    print(
        f"{len(ratios)} plans: {ratios.count(1)} optimal, worst {max(ratios) - 1:.1%} over; "
        f"{np.mean(simulations):.1f} simulations on average, {max(simulations)} at most"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        for part in (prediction, coverage, shares, plans):
            part(Path(temporary))
