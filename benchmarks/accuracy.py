"""How well predictions, intervals and plans hold up, on seeds that the tests do not use."""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nnprec
from benchmarks.shares import MLPS, share_gap
from nnprec.precision.devices import DEVICES
from tests.engine import test_devices as units
from tests.networks import SUITE, dense, drawn, gaps, mlp, repeat, run_of, skip, write
from tests.questions.plan.exhaustive import SMALL, optimum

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
_CONV = {"type": "conv2d", "channels": 32, "kernel": 3, "padding": "same", "activation": "relu"}
_ATTENTION = {"type": "attention", "name": "attn", "heads": 4, "causal": True}
_MIXER = dense(256, "gelu"), dense(128, name="out")
# Each has over 1e8 terms in all its samples' dot products.
LARGE = {
    "wide": drawn(1024, mlp(2048, 2048, 10)),
    "one output": drawn(784, mlp(1024, 512, 1, activation="tanh")),
    "deep": drawn(256, [repeat(12, "rms_norm", *_MIXER, dense(256, name="up"), skip("up"))]),
    "cnn": drawn([3, 32, 32], [*[_CONV] * 3, "global_avg_pool", dense(10)], input={"samples": 32}),
    "transformer": drawn(
        [48, 128],
        [
            repeat(
                3,
                "layer_norm",
                _ATTENTION,
                {**skip("attn"), "name": "mixed"},
                "layer_norm",
                *_MIXER,
                {"type": "add", "inputs": ["mixed", "out"]},
            )
        ],
        input={"samples": 16},
    ),
}


def prediction(folder):
    for dtypes, *settings in PRECISIONS:
        _gaps(folder, SUITE, dtypes, settings)


def large(folder):
    for dtypes in ("float32,float16,bfloat16", "tf32,fp8,int8,w4a16"):
        _gaps(folder, LARGE, dtypes, [])


def _gaps(folder, networks, dtypes, settings):
    found, covered = [], []
    for seed in SEEDS:
        for name, network in networks.items():
            path = write(folder, **network(), seed=seed)
            for run in nnprec.analyze(path, dtype=dtypes, set=settings).runs:
                found += [(gap, name, run.dtype) for gap in gaps(run).values()]
                covered += [
                    layer.predicted_interval[0] <= layer.digits <= layer.predicted_interval[1]
                    for layer in run.layers
                    if layer.digits >= 1.5 and layer.predicted_interval and layer.max_abs_error
                ]
    worst, *where = max(found)
    print(
        f"{' '.join([dtypes, *settings])}: {len(found)} layers, median gap "
        f"{np.median([each[0] for each in found]):.3f}, worst {worst:.3f} ({', '.join(where)}), "
        f"{np.mean(covered):.1%} inside the interval",
        flush=True,
    )


def matrix_units(_):
    """Of single products, whose operands need no rounding. A positive gap is too optimistic."""
    for device, format in product(DEVICES, ("float16", "bfloat16", "tf32", units.E4M3)):
        if not any(format in row.operands for row in DEVICES[device].rows):
            continue
        found = []
        for terms, positive in product((32, 256, 4096), (False, True)):
            model = units.dense(*units.operands(format, terms, rows=24, positive=positive))
            (run,) = nnprec.analyze(**model, **units.only_sums(format), device=device).runs
            if run.output.max_abs_error:
                found.append(run.output.predicted_digits - run.output.digits)
        print(f"{device}, {format}: gaps of {min(found):+.2f} to {max(found):+.2f}", flush=True)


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
    for samples in (256, 32):
        _plans(folder, samples)


def _plans(folder, samples):
    ratios, simulations = [], []
    for network in SMALL.values():
        path = write(folder, **network(), seed=SEEDS[0])
        for narrow, more in (("float16", 0.06), ("float16", 0.2), ("bfloat16", 0.35)):
            dtypes = [narrow, "float32"]
            budget = run_of(path, narrow, samples=samples).output.digits + more
            report = nnprec.plan(path, dtype=dtypes, min_digits=budget, samples=samples)
            ratios.append(report.runs[0].bytes / optimum(path, dtypes, budget, samples=samples))
            simulations.append(report.plan.simulations)
    print(
        f"{len(ratios)} plans on {samples} samples: {ratios.count(1)} optimal, "
        f"worst {max(ratios) - 1:.1%} over; "
        f"{np.mean(simulations):.1f} simulations on average, {max(simulations)} at most"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        for part in (prediction, large, matrix_units, coverage, shares, plans):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(temporary))
