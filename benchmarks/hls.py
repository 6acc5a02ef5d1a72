"""Holds the ap_fixed recipes against hls4ml's C simulation: the same bits, in less time.

Usage: python -m benchmarks.hls. hls4ml compiles each network with g++.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from benchmarks.timing import Row, fastest
from nnprec.engine import blas
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.frontends.job import load_job
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table

DEFAULT, NARROW, ROUNDED = "ap_fixed<16,6>", "ap_fixed<12,4>", "ap_fixed<18,5,AP_RND,AP_SAT>"
TIMED_SAMPLES = 100_000
# Each network's input shape and modules.
NETWORKS = {
    "dense": (
        (16,),
        lambda: [
            *(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()),
            *(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5)),
        ],
    ),
    "convolutional": (
        (2, 8, 8),
        lambda: [
            *(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 3, 3)),
            *(nn.Flatten(), nn.Linear(12, 4)),
        ],
    ),
    "tables": (
        (8,),
        lambda: [nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 4)],
    ),
}


def module_of(name):
    """With weights large enough for sums to leave the formats' ranges."""
    torch.manual_seed(0)
    module = nn.Sequential(*NETWORKS[name][1]()).eval()
    for parameter in module.parameters():
        parameter.data *= 3
    return module


def samples_of(name, count):
    """From small to so large that they overflow."""
    random, shape = np.random.default_rng(0), NETWORKS[name][0]
    sizes = np.geomspace(0.1, 20, count).reshape(-1, *[1] * len(shape))
    return random.normal(size=(count, *shape)) * sizes


def layer_of(module):
    match module:
        case nn.Linear():
            return {"type": "dense", "units": module.out_features}
        case nn.Conv2d():
            keys = {"kernel": module.kernel_size[0], "padding": module.padding[0]}
            return {"type": "conv2d", "channels": module.out_channels, **keys}
        case nn.MaxPool2d():
            return {"type": "max_pool", "kernel": module.kernel_size}
    return {"type": type(module).__name__.lower()}


def our_pass(module, x, keys):
    layers = [{"name": f"m{i}", **layer_of(each)} for i, each in enumerate(module)]
    weights = {f"m{name}": each.detach().numpy() for name, each in module.named_parameters()}
    model = load_job({"layers": layers}, data=x, weights=weights).model
    program, (output,) = Program(model.graph), model.graph.outputs.values()
    simulation = Simulation(program, build_table(model.graph, Precision(keys)), model.seed)

    def run():
        batches = program.batches(model.evaluations)
        parts = [simulation.run(model.feed(b), b.start, {output})[output] for b in batches]
        return np.concatenate(parts).reshape(len(x), -1)

    return run


@contextmanager
def their_pass(module, x, dtype):
    import hls4ml  # slow to load, and the other parts of `make validate` do without it

    with TemporaryDirectory() as folder:
        with redirect_stdout(io.StringIO()):
            config = hls4ml.utils.config_from_pytorch_model(
                module, x.shape[1:], default_precision=dtype, granularity="model"
            )
            compiled = hls4ml.converters.convert_from_pytorch_model(
                module, hls_config=config, output_dir=str(Path(folder, "hls")), backend="Vivado"
            )
            compiled.compile()
        yield lambda: compiled.predict(x).reshape(len(x), -1)


def checks() -> Iterator[tuple[str, str, str, bool]]:
    """Some outputs must depend on the overflow mode, or else that mode was not checked."""
    for name in NETWORKS:
        module, x = module_of(name), samples_of(name, 2000)
        for dtype in (DEFAULT, NARROW, ROUNDED):
            with their_pass(module, x, dtype) as run:
                theirs = run()
            ours = our_pass(module, x, {"dtype": dtype})()
            other = {"dtype": dtype, "overflow": "wrap" if dtype == ROUNDED else "saturate"}
            equal, past = (ours == theirs).sum(), (ours != our_pass(module, x, other)()).sum()
            got = f"{equal:,} equal, {past:,} after an overflow"
            yield f"{name}, {dtype}", got, f"{ours.size:,} equal", equal == ours.size and past > 0


def rows() -> Iterator[Row]:
    for name in NETWORKS:
        module, x = module_of(name), samples_of(name, TIMED_SAMPLES)
        with their_pass(module, x, DEFAULT) as run, blas.single_threaded():
            seconds, ours = fastest(our_pass(module, x, {"dtype": DEFAULT}), 2)
            peer_seconds, theirs = fastest(run, 2)
        assert np.array_equal(ours, theirs), name
        title = f"{DEFAULT}, {name}, {TIMED_SAMPLES:,} samples"
        yield Row(title, seconds, "hls4ml's C", peer_seconds, 2)


if __name__ == "__main__":
    for what, got, wanted, met in checks():
        print(f"{what}: {got}; wanted {wanted}{'' if met else ': missed'}", flush=True)
