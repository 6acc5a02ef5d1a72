"""Time and peak memory of whole commands as each dimension grows tenfold.

`python -m benchmarks.scaling [WORD]` runs the cases whose names hold the word.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.frontends.onnx.building import normal
from tests.frontends.onnx.quantising import named, static
from tests.networks import dense, mlp, repeat, skip, write
from tests.questions.plan.heads import many_outputs

DEPTHWISE = {"type": "conv2d", "channels": 32, "kernel": 3, "groups": 32, "activation": "relu"}
CONV = {"type": "conv2d", "channels": 16, "kernel": 3, "activation": "relu"}
ATTENTION = {"type": "attention", "heads": 4, "causal": True}
FAN_IN = mlp(100, 100, 1, activation="tanh")
USUAL = mlp(101, 101, 1, activation="tanh")


def blocks(times):
    return [repeat(times, "rms_norm", dense(32, "gelu"), dense(32, name="out"), skip("out"))]


def narrow(times, activation=None):
    layer = dense(16, name="out", init={"type": "normal", "std": 0.25 / times**0.5})
    return [repeat(times, dense(16, activation), layer, skip("out"))]


HALF, FEW = "analyze --dtype float16", "--samples 64"

# The sizes, and for one of them the network's shape and layers, and the command.
CASES = {
    "1024-100-100-1 samples": (
        (256, 10_000, 1_000_000),
        lambda n: (1024, FAN_IN, f"analyze --samples {n}"),
    ),
    "samples": ((1, 10_000, 100_000), lambda n: (64, USUAL, f"analyze --samples {n}")),
    "width": ((101, 1001, 10_001), lambda n: (777, mlp(n, 333, 1), HALF)),
    "depth": ((10, 100, 1000), lambda n: (32, blocks(n), HALF)),
    "depthwise images": (
        (8, 80),
        lambda n: ([32, 56, 56], [DEPTHWISE] * 3, f"{HALF} --samples {n}"),
    ),
    "float64 CNN images": (
        (8, 80),
        lambda n: ([3, 32, 32], [CONV] * 3, f"analyze --dtype float64 --samples {n}"),
    ),
    "tokens": ((100, 1000), lambda n: ([n, 64], [ATTENTION], f"{HALF} --samples 4")),
    "compare samples": ((256, 2560, 25_600), lambda n: (64, USUAL, f"compare --samples {n}")),
    "check samples": (
        (2560, 25_600),
        lambda n: (64, USUAL, f"check --dtype float16 --min-digits 2 --samples {n}"),
    ),
    "float64 depth": (
        (20, 200),
        lambda n: (16, narrow(n, "tanh"), f"analyze --dtype float64 {FEW}"),
    ),
    "unstable depth": (  # the deeper one loses its digits in float32, and gets a cause and a remedy
        (25, 250),
        lambda n: (
            16,
            [repeat(n, dense(16, "tanh"), dense(16, name="out"), skip("out"))],
            "analyze",
        ),
    ),
    "plan narrow depth": ((100, 1000), lambda n: (16, narrow(n), f"plan --min-digits 3 {FEW}")),
    "plan depth": ((10, 100), lambda n: (32, blocks(n), "plan --min-digits 3.4")),
    "plan --max-bits depth": ((10, 100), lambda n: (32, blocks(n), "plan --max-bits 12")),
    "fixed plan depth": (
        (3, 30),
        lambda n: (16, mlp(*[24] * n, 1, activation="tanh"), "plan --dtype fixed --min-digits 2"),
    ),
    "--vary values": (
        (3, 30),
        lambda n: (
            64,
            USUAL,
            f"compare --dtype float16 --vary seed={','.join(map(str, range(n)))}",
        ),
    ),
    "--device samples": (
        (256, 2560, 25_600),
        lambda n: (777, mlp(333, 333, 1), f"{HALF} --device h100 --samples {n}"),
    ),
}


CLOSENESS = """
import sys, torch, nnprec
x, gelu = torch.randn(int(sys.argv[1]) // 1000, 1000).half(), torch.nn.functional.gelu
nnprec.assert_close(gelu(x), gelu, x)
"""


def measured(arguments, program=("-m", "nnprec")):
    """Seconds and megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *program, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def verifying_every_layer(folder, depth):
    options = [write(folder, narrow(depth), shape=16), "--dtype", "float32", *FEW.split()]
    measured(["analyze", *options, "--dump", folder / "dump.npz"])
    return measured(["verify", *options, "--outputs", folder / "dump.npz"])


def quantised_file(folder, depth):
    text = " ".join(f"h{i} = MatMul(a{i}, w{i}) a{i + 1} = Tanh(h{i})" for i in range(depth))
    weights = {f"w{i}": normal(48, 48, seed=i) / 6 for i in range(depth)}
    ports = f"(float[N,48] x) => (float[N,48] a{depth})"
    original = named(folder, "original", f"{ports} {{ a0 = Identity(x) {text} }}", **weights)
    converted = static(original, normal(256, 48))
    return measured(["analyze", converted, "--original", original])


def planning_outputs(folder, count):
    return measured(["plan", many_outputs(folder, count), "--min-digits", "3", *FEW.split()])


def asserting(_, values):
    return measured([str(values)], ("-c", CLOSENESS))


# The sizes, and what measures one of them in a folder.
OTHER_CASES = {
    "verify depth": ((100, 1000), verifying_every_layer),
    "--original depth": ((3, 30, 300), quantised_file),
    "plan outputs": ((20, 200), planning_outputs),
    "assert_close values": ((10**6, 10**7), asserting),
}


def show(name, size, seconds, memory):
    print(f"{name:24} {size:10,} {seconds:7.2f} s {memory:6.0f} MB", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for name, (sizes, case) in CASES.items():
            for size in sizes if "".join(sys.argv[1:]) in name else ():
                shape, layers, command = case(size)
                seconds, memory = measured(
                    [*command.split(), write(Path(folder), layers, shape=shape)]
                )
                show(name, size, seconds, memory)
        for name, (sizes, measure) in OTHER_CASES.items():
            for size in sizes if "".join(sys.argv[1:]) in name else ():
                show(name, size, *measure(Path(folder), size))
