"""Random networks in random fixed-point formats, and their C under a compiler's strictest eye."""

import shutil
import subprocess

import numpy as np

import nnprec

COMPILER = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
SANITISED = ["-fsanitize=undefined", "-fno-sanitize-recover=all"]
MODES = [
    *("nearest_even", "nearest_up", "nearest_down", "nearest_zero", "nearest_away"),
    *("toward_zero", "up", "down"),
]
SAMPLES = 96
ANY_ERROR = {"max_abs_error": 1e30}

# Reads readings as doubles, and writes the results.
_DRIVER = """
#include <stdio.h>
#include "net.h"
int drive(void);
int drive(void)
{
    double x[NET_INPUTS], y[NET_OUTPUTS];
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    while (fread(x, sizeof x, 1, in) == 1) {
        net_run_double(x, y);
        fwrite(y, sizeof y, 1, out);
    }
    return fclose(in) | fclose(out);
}
#define main own_test
int main(void);
#include "net_test.c"
#undef main
int main(void) { return drive() | own_test(); }
"""


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def activation(random):
    kind = pick(random, "relu", "relu", "tanh", "sigmoid", "leaky_relu", "elu", "silu")
    if kind in ("tanh", "sigmoid") and random.random() < 0.3:
        return {"type": kind, "variant": "table", "entries": pick(random, 16, 96, 256), "range": 3}
    return {"type": kind, "slope": pick(random, 0.01, 0.1, 0.125)} if kind == "leaky_relu" else kind


def dense(random, units=None):
    init = {"type": "normal", "std": pick(random, 0.3, 0.7)}
    return {"type": "dense", "units": units or int(random.integers(1, 9)), "init": init}


def perceptron(random):
    hidden = [x for _ in range(random.integers(1, 3)) for x in (dense(random), activation(random))]
    return [int(random.integers(1, 7))], [*hidden, dense(random)]


def scaled(random):
    shape, layers = perceptron(random)
    mean, std = random.normal(size=shape).tolist(), random.uniform(0.5, 3, shape).tolist()
    units = [{"type": "mul", "constant": 2.7}, {"type": "add", "constant": -1.3}]
    return shape, [{"type": "standardize", "mean": mean, "std": std}, *layers, *units]


def classifier(random):
    shape, layers = perceptron(random)
    return shape, [*layers[:-1], dense(random, 3), pick(random, "softmax", "softmax", "sigmoid")]


def branching(random):
    join = {"type": pick(random, "add", "add", "mul", "concat"), "inputs": ["a", "b"]}
    a, b = ({**dense(random, 3), "name": name} for name in "ab")
    return [2], [a, activation(random), b, join, pick(random, "relu", "batch_norm"), dense(random)]


def convolutional(random):
    rank = pick(random, 1, 2)
    conv = {
        "type": f"conv{rank}d",
        "channels": 4,
        "kernel": pick(random, 1, 2, 3),
        **{key: pick(random, 1, 1, 2) for key in ("stride", "dilation", "groups")},
        "padding": pick(random, 0, 1, "same"),
    }
    pool = {
        "type": pick(random, "max_pool", "avg_pool"),
        "kernel": pick(random, 2, 3),
        "padding": 1,
    }
    end = pick(random, "flatten", "flatten", "global_avg_pool", "global_max_pool")
    return [2, *[7] * rank], [conv, activation(random), pool, end, dense(random)]


KINDS = [perceptron, scaled, classifier, branching, convolutional]


def network(seed):
    random = np.random.default_rng(seed)
    shape, layers = KINDS[seed % len(KINDS)](random)
    readings = random.normal(size=(SAMPLES, *shape)) * pick(random, 1, 1, 4)
    readings[::3] = np.rint(readings[::3] * 32) / 32  # ties
    return {"seed": seed, "layers": layers}, readings


def formats(seed):
    """Keys that a user might set, with formats narrow enough to saturate and to wrap."""
    random = np.random.default_rng([seed, 1])
    whole, fraction = int(random.integers(2, 7)), pick(random, 2, 4, 7, 10, 13, 18)
    keys = {
        "dtype": f"q{whole}.{fraction}",
        "rounding": MODES[seed // len(KINDS) % len(MODES)],
        "overflow": pick(random, "saturate", "saturate", "wrap"),
        "table_step": pick(random, "1", "1/8", "1/64"),
        "constants": f"q3.{pick(random, 5, 13)}",
    }
    if random.random() < 0.4:
        keys["weights"] = pick(random, "q2.6", "q1.15", "q3.1")
    if random.random() < 0.4:
        keys["accumulate"] = pick(random, "storage", f"q{whole + 3}.{fraction + 2}")
        keys["order"] = pick(random, "sequential", "pairwise", "blocked:1", "blocked:3")
        keys |= {key: bool(random.integers(2)) for key in ("fma", "bias_first")}
    if random.random() < 0.15:
        keys[pick(random, "compute", "operands")] = f"q{whole + 1}.{fraction + 1}"
    if random.random() < 0.3:
        keys["layers"] = {"dense*": {"storage": pick(random, "uq3.5", "q9.3", "fixed<6,-1>")}}
    return keys


def plan_options(seed):
    """For `plan --export`."""
    random = np.random.default_rng([seed, 2])
    keys = {"rounding": pick(random, *MODES), "overflow": pick(random, "saturate", "wrap")}
    lengths, bits = pick(random, ("8,16", 32), ("8,16", 32), (None, None), ("6,11,13", 24))
    return {"set": keys, "word_lengths": lengths, "accumulator_bits": bits}


def results_of_c(folder, readings, flags=()):
    """Of net.c in that folder, once its own test has passed."""
    (folder / "driver.c").write_text(_DRIVER)
    np.asarray(readings, float).tofile(folder / "in.bin")
    build = [COMPILER, *STRICT, *flags, "-DNET_WITH_DOUBLE", "net.c", "driver.c", "-o", "driver"]
    for command in (build, [folder / "driver"]):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return np.fromfile(folder / "out.bin").reshape(len(readings), -1)


def simulated(folder, model, readings, **options):
    """The outputs, as `--dump` gives them to a user."""
    path = folder / "dump.npz"
    report = nnprec.analyze(model, data=readings, measure=False, dump=path, **options)
    with np.load(path) as dump:
        return dump[f"simulated/{report.runs[0].output.name}"].reshape(len(readings), -1)
