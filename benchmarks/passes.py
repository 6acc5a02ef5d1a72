"""Simulated passes and threads, each beside its yardstick in one process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import nnprec
from benchmarks.models import fetch, trained_resnet18
from benchmarks.timing import Row, fastest
from nnprec.engine import blas
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.frontends.job import load_job
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table

WIDTHS = (1024, 2048, 2048, 1024)


@contextmanager
def threads(count):
    os.environ["NNPREC_THREADS"] = str(count)
    torch.set_num_threads(count)
    with blas.single_threaded():
        yield
    del os.environ["NNPREC_THREADS"]


def bfloat16_pass(model):
    table = build_table(model.graph, Precision({"dtype": "bfloat16", "clamp_constants": True}))
    simulation = Simulation(Program(model.graph), table, model.seed)
    feed, (output,) = model.feed(range(model.evaluations)), model.graph.outputs.values()
    return lambda: simulation.run(feed, 0, {output})[output].squeeze(1)


def beside(name, ours, peer, theirs, goal):
    with threads(1):
        (seconds, found), (peer_seconds, wanted) = fastest(ours), fastest(theirs)
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted), name
    return Row(name, seconds, peer, peer_seconds, goal)


def wide_mlp(folder, samples):
    random = np.random.default_rng(0)
    weights = {}
    for i, (fan_in, units) in enumerate(pairwise(WIDTHS)):
        weights[f"fc{i}.weight"] = random.normal(0, fan_in**-0.5, (units, fan_in)).astype("f4")
        weights[f"fc{i}.bias"] = random.normal(0, 0.1, units).astype("f4")
    x = random.normal(size=(samples, WIDTHS[0])).astype("f4")
    np.savez(folder / "weights.npz", **weights)
    np.save(folder / "x.npy", x)
    layers = "".join(
        f"- {{type: dense, name: fc{i}, units: {units}, activation: relu}}\n"
        for i, units in enumerate(WIDTHS[1:])
    )
    path = folder / "net.yaml"
    path.write_text(f"input: {{data: x.npy}}\nweights: weights.npz\nlayers:\n{layers}")
    return path, weights, x


def mlp_row(folder):
    path, weights, x = wide_mlp(folder, 512)

    def plain():
        y = x
        for i in range(len(WIDTHS) - 1):
            y = np.maximum(y @ weights[f"fc{i}.weight"].T + weights[f"fc{i}.bias"], 0)
        return y

    ours = bfloat16_pass(load_job(path).model)
    return beside("A bfloat16 pass of a wide MLP", ours, "NumPy float32", plain, 1 / 3)


def resnet_row():
    path, data = fetch("resnet18")
    module, (images,) = trained_resnet18().eval(), np.load(data).values()

    def plain():
        with torch.inference_mode():
            return module(torch.from_numpy(images)).numpy()

    ours = bfloat16_pass(load_job(path, data=data).model)
    return beside("A bfloat16 pass of ResNet-18", ours, "PyTorch float32", plain, 1 / 8)


def cores_row(folder):
    path, _, _ = wide_mlp(folder, 8192)
    found = []
    for count in (2, 1):
        with threads(count):
            found.append(fastest(lambda: nnprec.analyze(path, dtype="bfloat16"), 3))
    (two, report), (one, same) = found
    assert report == same
    return Row("analyze on two cores, 8,192 samples", two, "one core", one, 1.7)


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        yield mlp_row(Path(folder))
        yield resnet_row()
        yield cores_row(Path(folder))
